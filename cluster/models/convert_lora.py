"""Converts a LoRA adapter to the GGUF file that llama.cpp loads beside its base, and checks it against that base.

llama.cpp does not start with an adapter that does not fit, so whatever it would refuse is refused here.
"""

import json
import math
import re
from pathlib import Path

import gguf
import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file

from cluster.common.errors import SlotbookError
from cluster.models.convert import Floats, permute_for_rope

_ARCHITECTURES = {
    gguf.MODEL_ARCH_NAMES[arch]: arch
    for arch in map(gguf.MODEL_ARCH.__getitem__, ("LLAMA", "QWEN2", "QWEN3", "GEMMA2", "GEMMA3", "PHI3"))
}
"""llama.cpp stores these architectures' matrices as transformers does, but for the rows of Llama's queries and keys."""
_PEFT_TENSOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
_UNSUPPORTED = ("use_dora", "alpha_pattern", "alora_invocation_tokens", "layer_replication", "use_qalora")
_CHANGES_THE_BASE = re.compile(r"pissa|olora|corda|loftq", re.IGNORECASE)


def convert_lora(adapter: Path, base: Path, output: Path) -> None:
    """Writes an adapter, which is PEFT's safetensors or already GGUF, for the model in the GGUF file `base`."""
    parts = sorted(base.parent.glob(base.name.replace("-00001-of-", "-*-of-"))) if "-00001-of-" in base.name else [base]
    readers = [gguf.GGUFReader(part) for part in parts]
    shapes = {tensor.name: tuple(map(int, tensor.shape[::-1])) for reader in readers for tensor in reader.tensors}
    architecture = readers[0].fields["general.architecture"].contents()
    try:
        alpha, tensors = _from_gguf(adapter) if adapter.suffix == ".gguf" else (0, _from_peft(adapter, readers[0]))
    except (SafetensorError, KeyError, ValueError, TypeError) as error:
        raise SlotbookError(f"It is damaged, or was made for another model ({error!r}).") from error
    _require_fit(tensors, shapes)
    writer = gguf.GGUFWriter(output, architecture)
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, alpha)
    for name, values in tensors.items():
        writer.add_tensor(name, values.astype(np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _from_gguf(path: Path) -> tuple[float, dict[str, Floats]]:
    reader = gguf.GGUFReader(path)
    tensors = {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in reader.tensors}
    return reader.fields[gguf.Keys.Adapter.LORA_ALPHA].contents(), tensors


def _from_peft(path: Path, base: gguf.GGUFReader) -> dict[str, Floats]:
    """Returns the tensors under llama.cpp's names. Each B has its scale folded in, so that their alpha is 0."""
    config = json.loads(path.with_name("adapter_config.json").read_bytes())
    if (architecture := base.fields["general.architecture"].contents()) not in _ARCHITECTURES:
        raise SlotbookError(f"Slotbook cannot convert an adapter for {architecture}. Give it one in GGUF, or use vLLM.")
    unsupported = [key for key in _UNSUPPORTED if config.get(key)]
    if unsupported := unsupported or _CHANGES_THE_BASE.findall(str(config.get("init_lora_weights"))):
        raise SlotbookError(f"It was trained with {unsupported[0]}, which is more than plain LoRA. Merge it instead.")

    def setting(name: str) -> int:
        return int(base.fields[f"{architecture}.{name}"].contents())

    names = gguf.get_tensor_name_map(_ARCHITECTURES[architecture], setting("block_count"))
    rotated = {"attn_q": "head_count", "attn_k": "head_count_kv"} if architecture == "llama" else {}
    tensors = {}
    for key, stored in load_file(path).items():
        match = _PEFT_TENSOR.fullmatch(key.replace("language_model.", ""))
        if not match or not (name := names.get_name(match[1])):
            raise SlotbookError(f"Its tensor {key[:200]} is no LoRA of a layer of this model. Check its base.")
        values = stored.astype(np.float32)
        if match[2] == "B":
            rank = values.shape[1]
            values *= config["lora_alpha"] / (math.sqrt(rank) if config.get("use_rslora") else rank)
            if heads := rotated.get(name.rpartition(".")[2]):
                values = permute_for_rope(values, setting(f"attention.{heads}"))
        tensors[f"{name}.weight.lora_{match[2].lower()}"] = values
    return tensors


def _require_fit(tensors: dict[str, Floats], shapes: dict[str, tuple[int, ...]]) -> None:
    """Raises unless the tensors are pairs, each of whose products has the shape of one of the base's matrices."""
    if not tensors:
        raise SlotbookError("It has no tensors.")
    for name in sorted({name.rpartition(".")[0] for name in tensors}):
        a, b = (tensors[key].shape if (key := f"{name}.lora_{part}") in tensors else (0,) for part in "ab")
        if (b[0], a[-1]) != shapes.get(name) or a[0] != b[-1] or name.startswith("token_embd"):
            raise SlotbookError(f"Its {name[:200]} does not fit this model. Check that it was trained on this base.")
