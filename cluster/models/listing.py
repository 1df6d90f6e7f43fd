"""Lists the files that a source offers, and selects those that a model needs."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from cluster.common.errors import SlotbookError
from cluster.config.engine_args import flag_value
from cluster.config.engines import ENGINES, WeightsFormat
from cluster.config.models import ModelConfig

_PART = re.compile(r"-\d{5}-of-\d{5}(?=\.gguf$)")
"""This matches the part number in the name of a GGUF file that was split."""
_NESTED_COMPANION = re.compile(r"\d+_\w+/[\w.]+\.(json|safetensors)|additional_chat_templates/\w+\.jinja")
"""This matches the layers that sentence-transformers adds after the model, such as 1_Pooling, and named templates."""
_LISTED = ("*", "onnx/*", "[0-9]*_*/*", "additional_chat_templates/*")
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
    def digest(self) -> str:
        """Returns a hash that identifies these exact files, provided that each has its own hash."""
        lines = sorted(f"{file.name} {file.sha256 or file.git_sha1}\n" for file in self.files)
        return hashlib.sha256("".join(lines).encode()).hexdigest()


def list_folder(folder: Path) -> FileListing:
    paths = sorted(path for pattern in _LISTED for path in folder.glob(pattern))
    files = (ModelFile(str(path.relative_to(folder)), path.stat().st_size) for path in paths if path.is_file())
    return FileListing(None, tuple(files))


def select(model: ModelConfig, listing: FileListing, named: str | None) -> FileSelection:
    """Chooses an ONNX graph if the model can use one, or else safetensors, or else a GGUF file.

    `named` is the one GGUF file that the source points at, if it does.
    """
    format: WeightsFormat = "onnx"
    weights = _onnx_graph(model, listing)
    if not weights:
        format = "safetensors"
        weights = [file for file in listing.files if re.fullmatch(r"[^/]+\.safetensors", file.name)]
        # Some repositories hold the same weights twice, once under their publisher's own names.
        weights = [file for file in weights if file.name.startswith("model")] or weights
    if named or not weights:
        return _select_gguf(model, listing, named)
    if all(file.name != "config.json" for file in listing.files):
        raise SlotbookError(f"{model.source} has no config.json. Point the source at a whole model.")
    remote_code = flag_value(model.engine_args, "--trust-remote-code") is not None
    suffixes = _COMPANIONS | ({".py"} if remote_code else set())
    companions = [
        file
        for file in listing.files
        if _NESTED_COMPANION.fullmatch(file.name)
        or ("/" not in file.name and PurePosixPath(file.name).suffix in suffixes)
    ]
    return FileSelection(format, tuple(weights), tuple(companions))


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
        if file.name.endswith(".gguf") and "mmproj" not in file.name:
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
    return FileSelection("gguf", tuple(choices[chosen[0]]))
