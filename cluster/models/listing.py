"""The files that a source offers, and which of them a model needs."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Literal

from cluster.config import ModelConfig
from cluster.engines.arguments import flag_value
from cluster.errors import SlotbookError

Format = Literal["safetensors", "gguf"]

_PART = re.compile(r"-\d{5}-of-\d{5}(?=\.gguf$)")
_COMPANIONS = {".json", ".txt", ".model", ".jinja", ".tiktoken"}


@dataclass(frozen=True)
class ModelFile:
    name: str
    size: int
    sha256: str | None = None
    git_sha1: str | None = None
    """The hub gives small files this in place of a SHA-256."""


@dataclass(frozen=True)
class Listing:
    revision: str | None
    """A commit on the hub; None for a local path."""
    files: tuple[ModelFile, ...]


@dataclass(frozen=True)
class Selection:
    format: Format
    weights: tuple[ModelFile, ...]
    companions: tuple[ModelFile, ...] = ()

    @property
    def files(self) -> tuple[ModelFile, ...]:
        return self.companions + self.weights

    @property
    def digest(self) -> str:
        """Names these exact files, once each has its hash."""
        lines = sorted(f"{file.name} {file.sha256 or file.git_sha1}\n" for file in self.files)
        return hashlib.sha256("".join(lines).encode()).hexdigest()


def list_folder(folder: Path) -> Listing:
    files = [path for path in sorted(folder.iterdir()) if path.is_file()]
    return Listing(None, tuple(ModelFile(path.name, path.stat().st_size) for path in files))


def select(model: ModelConfig, listing: Listing, named: str | None) -> Selection:
    """`named` is the one file that the source points at, if it does."""
    top = [file for file in listing.files if "/" not in file.name]
    weights = [file for file in top if file.name.endswith(".safetensors")]
    if named or not weights:
        return _select_gguf(model, listing, named)
    if all(file.name != "config.json" for file in top):
        raise SlotbookError(f"{model.source} has no config.json. Point the source at a whole model.")
    # Some repositories hold the same weights twice, once under their maker's own names.
    weights = [file for file in weights if file.name.startswith("model")] or weights
    remote_code = flag_value(model.engine_args, "--trust-remote-code") is not None
    suffixes = _COMPANIONS | ({".py"} if remote_code else set())
    companions = [file for file in top if PurePosixPath(file.name).suffix in suffixes]
    return Selection("safetensors", tuple(weights), tuple(companions))


def _select_gguf(model: ModelConfig, listing: Listing, named: str | None) -> Selection:
    choices: dict[str, list[ModelFile]] = {}
    for file in sorted(listing.files, key=lambda file: file.name):
        if file.name.endswith(".gguf") and "mmproj" not in file.name:
            choices.setdefault(_PART.sub("", file.name), []).append(file)
    if not choices:
        raise SlotbookError(f"{model.source} has no safetensors or GGUF weights. Choose a source that has.")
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
    return Selection("gguf", tuple(choices[chosen[0]]))
