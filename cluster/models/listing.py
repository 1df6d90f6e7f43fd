"""Lists the files that a source offers, and selects those that a model needs."""

import hashlib
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from cluster.common.errors import SlotbookError
from cluster.common.units import MIB
from cluster.config.engine_args import flag_value
from cluster.config.engines import ENGINES, WeightsFormat
from cluster.config.models import ModelConfig

INDEX = "model.safetensors.index.json"
_LONGEST_INDEX_BYTES = 256 * MIB
_PART = re.compile(r"-\d{5}-of-\d{5}(?=\.gguf$)")
"""This matches the part number in the name of a GGUF file that was split."""
_NESTED_COMPANION = re.compile(r"\d+_\w+/[\w.]+\.(json|safetensors)|additional_chat_templates/\w+\.jinja")
"""This matches the layers that sentence-transformers adds after the model, such as 1_Pooling, and named templates."""
_LISTED = ("*", "onnx/*", "[0-9]*_*/*", "additional_chat_templates/*")
_PROJECTOR_TYPES = ("[^b]f16", "bf16", "f32", "")
"""Projectors are preferred in this order. They are small, and lose much when they are quantised."""
_PROJECTOR_FLAGS = ("--mmproj", "-mm", "--mmproj-url", "-mmu", "--no-mmproj", "--no-mmproj-auto")
_PEFT_CONFIG, _PEFT_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_COMPANIONS = {".json", ".txt", ".model", ".jinja", ".tiktoken"}


@dataclass(frozen=True)
class ModelFile:
    name: str
    size: int
    sha256: str | None = None
    git_sha1: str | None = None
    """The hub gives a small file this hash in place of a SHA-256."""


@dataclass(frozen=True)
class FileListing:
    """All the files of a source. A hub repository's listing is stored in the cache, to pin its revision."""

    revision: str | None
    """A hub repository has a commit here, and a local path has None."""
    files: tuple[ModelFile, ...]
    shards: tuple[str, ...] = ()
    """The index of safetensors names these files, if the source has an index."""


@dataclass(frozen=True)
class FileSelection:
    """The files that one model needs. Its `companions` are those beside the weights, such as the tokenizer."""

    format: WeightsFormat
    weights: tuple[ModelFile, ...]
    companions: tuple[ModelFile, ...] = ()

    @property
    def files(self) -> tuple[ModelFile, ...]:
        return self.companions + self.weights

    @property
    def projector(self) -> str | None:
        """Names the `mmproj` file, with which a GGUF model reads images or audio."""
        return self.companions[0].name if self.format == "gguf" and self.companions else None

    @property
    def is_mistral_format(self) -> bool:
        """vLLM then reads the model with Mistral's own library, which needs no chat template."""
        return self.weights[0].name.startswith("consolidated")

    @property
    def digest(self) -> str:
        """Returns a hash that identifies these exact files, provided that each has its own hash."""
        lines = sorted(f"{file.name} {file.sha256 or file.git_sha1}\n" for file in self.files)
        return hashlib.sha256("".join(lines).encode()).hexdigest()


def list_folder(folder: Path) -> FileListing:
    shards = read_shards([(folder / INDEX).read_bytes()], folder) if (folder / INDEX).is_file() else ()
    paths = {path for pattern in _LISTED for path in folder.glob(pattern)}
    paths |= {folder / name for name in shards if ".." not in name and not name.startswith("/")}
    files = (ModelFile(str(path.relative_to(folder)), path.stat().st_size) for path in sorted(paths) if path.is_file())
    return FileListing(None, tuple(files), shards)


def read_shards(index: Iterable[bytes], source: object) -> tuple[str, ...]:
    """Returns the files that an index of safetensors names."""
    text = bytearray()
    for chunk in index:
        text += chunk
        if len(text) > _LONGEST_INDEX_BYTES:
            break
    try:
        return tuple(sorted({str(name) for name in json.loads(text)["weight_map"].values()}))
    except (ValueError, LookupError, TypeError, AttributeError):
        raise SlotbookError(f"{INDEX} of {source} is damaged. Check that the source is a whole model.") from None


def select(model: ModelConfig, listing: FileListing, named: str | None, *, as_onnx: bool = False) -> FileSelection:
    """Chooses safetensors, or else a GGUF file. An ONNX graph comes first if it is asked for or is the only choice.

    `named` is the one GGUF file that the source points at, if it does.
    """
    graph = _onnx_graph(model, listing)
    # A hash or a quantization that is written for a model with a graph is meant for the graph.
    takes_graph = bool(graph and (as_onnx or model.engine != "auto" or model.sha256 or model.quantization))
    safetensors = [] if named or takes_graph else _safetensors(model, listing)
    format: WeightsFormat = "safetensors" if safetensors else "onnx"
    weights = safetensors or graph
    if named or not weights:
        return _select_gguf(model, listing, named)
    if all(file.name != "config.json" for file in listing.files):
        is_adapter = any(file.name == _PEFT_CONFIG for file in listing.files)
        cure = (
            "It is a LoRA adapter, so list it under its base's adapters"
            if is_adapter
            else "Point the source at a whole model"
        )
        raise SlotbookError(f"{model.source} has no config.json. {cure}.")
    remote_code = flag_value(model.engine_args, "--trust-remote-code") is not None
    suffixes = _COMPANIONS | ({".py"} if remote_code else set())
    companions = [
        file
        for file in listing.files
        if _NESTED_COMPANION.fullmatch(file.name)
        or ("/" not in file.name and PurePosixPath(file.name).suffix in suffixes)
    ]
    if not {file.name for file in weights} >= set(listing.shards) and safetensors:
        companions = [file for file in companions if file.name != INDEX]  # vLLM would look for what it names.
    return FileSelection(format, tuple(weights), tuple(companions))


def select_lora(lora: ModelConfig, listing: FileListing, named: str | None) -> FileSelection:
    """Chooses PEFT's two files of an adapter, or else its GGUF file."""
    files = {file.name: file for file in listing.files}
    if not named and files.keys() >= {_PEFT_CONFIG, _PEFT_WEIGHTS}:
        return FileSelection("safetensors", (files[_PEFT_WEIGHTS],), (files[_PEFT_CONFIG],))
    if not any(name.endswith(".gguf") for name in files):
        raise SlotbookError(f"{lora.source} is no LoRA adapter: it lacks {_PEFT_CONFIG} or {_PEFT_WEIGHTS}.")
    return _select_gguf(lora, listing, named)


def check_sha256(model: ModelConfig, selection: FileSelection) -> None:
    """Raises unless the weights have the hash that the model's `sha256` key demands, if it has one."""
    if model.sha256 is None:
        return
    if len(selection.weights) > 1:
        raise SlotbookError(
            f"{model.source} has several weights files, so one sha256 cannot pin it. Use the revision key."
        )
    if (found := selection.weights[0].sha256) != model.sha256:
        raise SlotbookError(
            f"{selection.weights[0].name} of {model.source} has the SHA-256 {found}, not the {model.sha256} "
            "that the configuration demands. Check the source and revision, or correct the sha256 key."
        )


def _safetensors(model: ModelConfig, listing: FileListing) -> list[ModelFile]:
    """Returns one whole set of weights. A repository may also hold another, such as one under its publisher's names."""
    files = {file.name: file for file in listing.files}
    found = [file for file in listing.files if re.fullmatch(r"[^/]+\.safetensors", file.name)]
    if "tekken.json" in files and "tokenizer.json" not in files:  # vLLM takes that tokenizer only with these weights.
        return [file for file in found if file.name.startswith("consolidated")] or found
    missing = [name for name in listing.shards if name not in files]
    # An index may name any file, such as a pickle.
    if listing.shards and not missing and all(name.endswith(".safetensors") for name in listing.shards):
        return [files[name] for name in listing.shards]
    if "model.safetensors" in files:
        return [files["model.safetensors"]]
    if missing and found:
        raise SlotbookError(
            f"{model.source} lacks {missing[0]}, which its {INDEX} names. Point the source at a whole model."
        )
    return [file for file in found if file.name.startswith("model")] or found


def _onnx_graph(model: ModelConfig, listing: FileListing) -> list[ModelFile]:
    """Returns the ONNX graph and then the file in which a large one keeps its weights, or nothing."""
    may_be_onnx = model.engine == "auto" or ENGINES[model.engine].weights_format == "onnx"
    if not model.is_pooling or not may_be_onnx or model.gpus > 1:
        return []
    graph = f"model_{model.quantization}.onnx" if model.quantization else "model.onnx"
    for path in (f"onnx/{graph}", graph):
        if found := [file for file in listing.files if file.name in (path, f"{path}_data", f"{path}.data")]:
            return sorted(found, key=lambda file: len(file.name))
    return []


def _select_gguf(model: ModelConfig, listing: FileListing, named: str | None) -> FileSelection:
    """Chooses the one GGUF file, with all its parts, that is `named` or that has the model's quantization."""
    choices: dict[str, list[ModelFile]] = {}
    for file in sorted(listing.files, key=lambda file: file.name):
        if file.name.endswith(".gguf") and not _is_projector(file):
            choices.setdefault(_PART.sub("", file.name), []).append(file)
    if not choices:
        wanted = "model.onnx or safetensors" if model.is_pooling else "safetensors or GGUF"
        lacks_task = not model.is_pooling and any(".onnx" in file.name for file in listing.files)
        hint = ", or add task: embed or rerank" if lacks_task else ""
        raise SlotbookError(f"{model.source} has no {wanted} weights. Choose a source that has{hint}.")
    if named:
        chosen = [name for name in choices if name == _PART.sub("", named)]
    else:
        ending = f"{model.quantization or ''}.gguf".lower()
        chosen = [name for name in choices if name.lower().endswith(ending)]
    if len(chosen) != 1:
        offered = ", ".join(parts[0].name for parts in list(choices.values())[:12])
        raise SlotbookError(
            f"{model.source} does not name exactly one GGUF file. End the source with one of: {offered}."
        )
    # A lone file on disk may lie beside the projectors of other models.
    is_lone_file = named and listing.revision is None
    is_written = flag_value(model.engine_args, *_PROJECTOR_FLAGS) is not None or "LLAMA_ARG_MMPROJ" in model.engine_env
    projector = () if is_lone_file or is_written else _projector(listing, chosen[0])
    return FileSelection("gguf", tuple(choices[chosen[0]]), projector)


def _projector(listing: FileListing, weights: str) -> tuple[ModelFile, ...]:
    """Returns the best projector beside the weights or else at the top, or nothing."""
    for folder in (PurePosixPath(weights).parent, PurePosixPath()):
        near = [file for file in listing.files if _is_projector(file) and PurePosixPath(file.name).parent == folder]
        for pattern in _PROJECTOR_TYPES:
            if typed := [file for file in near if re.search(pattern, file.name.lower())]:
                return (typed[0],)
    return ()


def _is_projector(file: ModelFile) -> bool:
    return file.name.endswith(".gguf") and "mmproj" in file.name.lower()
