"""Converts a Llama-family model's safetensors and tokenizer to GGUF, one tensor at a time and without torch."""

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes  # noqa: F401  (importing it teaches numpy bfloat16)
import numpy as np
from gguf import GGMLQuantizationType
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from cluster.common.errors import SlotbookError
from cluster.devices.per_slot import NotConvertible
from cluster.models.gguf_tokenizer import LLAMA_3_SPLIT
from cluster.protocol.models import FetchProgress, OnProgress

Floats = NDArray[np.float32]
# llama.cpp knows ways of splitting text by name. A wrong one still runs, and answers worse.
_SPLITTERS = {
    ("ByteLevel",): "gpt-2",
    ("Digits", "ByteLevel"): "smollm",
    (LLAMA_3_SPLIT, "ByteLevel"): "llama-bpe",
}


@dataclass(frozen=True)
class _Tensor:
    """One tensor of the output. It is loaded only when it is written, so that a whole model never is in memory."""

    name: str
    shape: tuple[int, ...]
    load: Callable[[], Floats]

    def stored_as(self, target: GGMLQuantizationType) -> GGMLQuantizationType:
        """Returns the type that this tensor gets, since not every shape can be quantised to `target`."""
        if len(self.shape) == 1:
            return GGMLQuantizationType.F32  # llama.cpp takes norms in no other type.
        block, _ = gguf.GGML_QUANT_SIZES[target]
        return target if self.shape[-1] % block == 0 else GGMLQuantizationType.F16


class _Llama:
    """A model's config.json, with the defaults that transformers would fill in."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.config = config
        self.heads = int(config["num_attention_heads"])
        self.kv_heads = int(config.get("num_key_value_heads") or self.heads)
        self.head_size = int(config.get("head_dim") or config["hidden_size"] // self.heads)
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        self.rope = {"rope_type": rope.get("type", "default"), "rope_theta": config.get("rope_theta", 10_000.0), **rope}


def convert(folder: Path, shards: Sequence[str], output: Path, target: str, on_progress: OnProgress) -> None:
    """Writes the model in `folder`, whose weights are the files `shards`, as one GGUF file of the type `target`."""
    config = json.loads((folder / "config.json").read_bytes())
    kind = GGMLQuantizationType[target.upper()]
    writer = gguf.GGUFWriter(output, "llama")
    try:
        _add_dimensions(writer, llama := _Llama(config))
        writer.add_file_type(gguf.LlamaFileType["ALL_F32" if target == "f32" else f"MOSTLY_{kind.name}"])
        _add_vocabulary(writer, folder, config["vocab_size"])
        tensors = [*_rope_factors(llama), *_weights(llama, [folder / shard for shard in shards])]
        _write(writer, tensors, kind, on_progress)
    except (SafetensorError, KeyError, ValueError) as error:
        raise SlotbookError(
            f"The model in {folder} is damaged or incomplete ({error!r}). Copy it again, or use a GGUF file."
        ) from error
    finally:
        writer.close()


def _add_dimensions(writer: gguf.GGUFWriter, llama: _Llama) -> None:
    config = llama.config
    if config.get("hidden_act", "silu") != "silu":
        raise NotConvertible(f"a model whose activation is {config['hidden_act']}")
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(llama.heads)
    writer.add_head_count_kv(llama.kv_heads)
    writer.add_key_length(llama.head_size)
    writer.add_value_length(llama.head_size)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_dimension_count(llama.head_size)
    writer.add_rope_freq_base(llama.rope["rope_theta"])


def _rope_factors(llama: _Llama) -> Iterator[_Tensor]:
    """Yields the tensor by which Llama 3.1 slows its long wavelengths. llama.cpp takes one divisor per frequency."""
    rope = llama.rope
    if rope["rope_type"] == "default":
        return
    if rope["rope_type"] != "llama3":
        raise NotConvertible(f"a model with {rope['rope_type']} rope scaling")
    wavelengths = 2 * math.pi * rope["rope_theta"] ** (np.arange(0, llama.head_size, 2) / llama.head_size)
    turns = rope["original_max_position_embeddings"] / wavelengths
    speeds = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [1 / rope["factor"], 1])
    yield _Tensor("rope_freqs.weight", speeds.shape, lambda: (1 / speeds).astype(np.float32))


def _weights(llama: _Llama, shards: Sequence[Path]) -> Iterator[_Tensor]:
    """Yields the model's tensors under the names that llama.cpp knows them by."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, llama.config["num_hidden_layers"])
    for shard in shards:
        with safe_open(shard, framework="numpy") as file:
            shapes = {key: tuple(file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118
        for key, shape in shapes.items():
            if key.endswith("rotary_emb.inv_freq"):
                continue
            name = names.get_name(key, try_suffixes=(".weight", ".bias"))
            if name is None:
                raise NotConvertible(f"a model with the tensor {key}")
            rotated_heads = {"q_proj": llama.heads, "k_proj": llama.kv_heads}.get(key.split(".")[-2])
            yield _Tensor(name, shape, partial(_load, shard, key, rotated_heads))


def _load(shard: Path, key: str, rotated_heads: int | None) -> Floats:
    with safe_open(shard, framework="numpy") as file:
        values: Floats = file.get_tensor(key).astype(np.float32)
    return values if rotated_heads is None else permute_for_rope(values, rotated_heads)


def permute_for_rope(values: Floats, heads: int) -> Floats:
    """transformers rotates row i of a head with row i + half, whereas llama.cpp rotates neighbouring rows."""
    rows = np.arange(len(values)).reshape(heads, 2, -1).transpose(0, 2, 1)
    return values.take(rows.ravel(), axis=0)


def _write(
    writer: gguf.GGUFWriter, tensors: Sequence[_Tensor], target: GGMLQuantizationType, on_progress: OnProgress
) -> None:
    """Writes the file. GGUF lists every tensor's size before any data, so this takes two passes."""
    sizes = []
    for tensor in tensors:
        kind = tensor.stored_as(target)
        sizes.append(math.prod(gguf.quant_shape_to_byte_shape(tensor.shape, kind)))
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), sizes[-1], raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for count, tensor in enumerate(tensors, start=1):
        writer.write_tensor_data(gguf.quantize(tensor.load(), tensor.stored_as(target)))
        on_progress(FetchProgress("converting", "GGUF", sum(sizes[:count]), sum(sizes)))


def _add_vocabulary(writer: gguf.GGUFWriter, folder: Path, size: int) -> None:
    """Adds the tokenizer in `folder` to a GGUF file, padded to `size` tokens."""
    if not (folder / "tokenizer.json").is_file():
        raise NotConvertible("a model without a tokenizer.json")
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    if tokenizer["model"]["type"] != "BPE":
        raise NotConvertible(f"a model with a {tokenizer['model']['type']} tokenizer")
    sentencepiece = bool(tokenizer["model"].get("byte_fallback"))

    tokens = {number: (f"[PAD{number}]", gguf.TokenType.UNUSED) for number in range(size)}
    for text, number in tokenizer["model"]["vocab"].items():
        is_byte = sentencepiece and re.fullmatch("<0x[0-9A-F]{2}>", text)
        tokens[number] = (text, gguf.TokenType.BYTE if is_byte else gguf.TokenType.NORMAL)
    for added in tokenizer["added_tokens"]:
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        tokens[added["id"]] = (added["content"], kind)
    texts, kinds = zip(*(tokens[number] for number in range(size)), strict=True)

    writer.add_tokenizer_model("llama" if sentencepiece else "gpt2")
    writer.add_tokenizer_pre("default" if sentencepiece else _splitter(tokenizer["pre_tokenizer"] or {}))
    writer.add_token_list(texts)
    writer.add_token_types(kinds)
    if sentencepiece:
        writer.add_token_scores(_scores(texts, tokenizer["model"]["merges"]))
    special = gguf.SpecialVocab(folder, load_merges=not sentencepiece, n_vocab=size)
    special.add_special_token.setdefault("bos", False)  # llama.cpp would otherwise guess.
    special.add_to_gguf(writer, quiet=True)


def _splitter(pre_tokenizer: Mapping[str, Any]) -> str:
    """Returns llama.cpp's name for the way in which this tokenizer splits text."""
    steps = pre_tokenizer.get("pretokenizers", [pre_tokenizer])
    signature = tuple(step.get("pattern", {}).get("Regex", step.get("type")) for step in steps)
    if signature not in _SPLITTERS:
        raise NotConvertible("a model whose tokenizer splits text in a way of its own")
    return _SPLITTERS[signature]


def _scores(texts: tuple[str, ...], merges: list[str | list[str]]) -> list[float]:
    """Returns a score for each token. llama.cpp joins the pair that scores highest, so earlier merges score higher."""
    ranks: dict[str, int] = {}
    for rank, merge in enumerate(merges):
        ranks.setdefault("".join(merge.split(" ") if isinstance(merge, str) else merge), rank)
    return [-float(ranks.get(text, len(merges))) for text in texts]
