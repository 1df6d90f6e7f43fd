"""The model files on one node's disk. The ModelCache actor and `slotbook doctor` both work through this."""

import hashlib
import json
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import quote

from filelock import FileLock
from pydantic import TypeAdapter, ValidationError

from cluster import files
from cluster.config import ModelConfig
from cluster.errors import SlotbookError
from cluster.models import hub
from cluster.models.convertible import converted_bytes, target_type
from cluster.models.digests import Digests
from cluster.models.download import download, partial_of
from cluster.models.facts import Facts, from_gguf_settings, from_transformers_config
from cluster.models.gguf_header import read_settings
from cluster.models.listing import Listing, ModelFile, Selection, list_folder, select
from cluster.models.progress import OnProgress, unwatched
from cluster.models.source import parse_source
from cluster.models.weights import Weights
from cluster.units import MIB, format_size

_CONVERTER_VERSION = 1
"""Raise it when a conversion's output changes, so that cached ones are made again."""
_SPARE_BYTES = 256 * MIB
_LISTING = TypeAdapter(Listing)


@dataclass(frozen=True)
class _Origin:
    """A model's files and the folder that holds them, or will."""

    folder: Path
    selection: Selection
    repo: str | None = None
    commit: str | None = None


class ModelStore:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._digests = Digests(root / ".digests")

    def inspect(self, model: ModelConfig) -> Facts:
        """Reads the model's metadata, and none of its weights."""
        origin = self._locate(model)
        size = sum(file.size for file in origin.selection.weights)
        try:
            if origin.selection.format == "gguf":
                return from_gguf_settings(read_settings(self._first_bytes(origin)), size, origin.commit)
            self._obtain(origin, [f for f in origin.selection.files if f.name == "config.json"], unwatched)
            config = json.loads((origin.folder / "config.json").read_bytes())
            return from_transformers_config(config, size, origin.commit)
        except (ValueError, TypeError, AttributeError) as error:
            raise SlotbookError(
                f"The metadata of {model.source} cannot be read: {error}. Check that the source is a whole model."
            ) from error

    def fetch(self, model: ModelConfig, on_progress: OnProgress, *, as_gguf: bool) -> Weights:
        """The model's files, checked against their hashes. Needs no network once they are here."""
        origin = self._hashed(self._locate(model), on_progress)
        _check_pin(model, origin.selection)
        if as_gguf and origin.selection.format != "gguf":
            return self._converted(model, origin, on_progress)
        self._obtain(origin, origin.selection.files, on_progress)
        first = origin.folder / origin.selection.weights[0].name
        return Weights(first if as_gguf else origin.folder, origin.selection.digest)

    def has(self, model: ModelConfig, *, as_gguf: bool) -> bool:
        """Whether `fetch` would find nothing to download or convert."""
        origin = self._hashed(self._locate(model), unwatched)
        if as_gguf and origin.selection.format != "gguf":
            return self._is_intact(self._conversion(model, origin), unwatched)
        return not self._missing(origin, origin.selection.files, unwatched)

    def _locate(self, model: ModelConfig) -> _Origin:
        assert model.source is not None
        source = parse_source(model.source)
        if not isinstance(source, Path):
            listing = self._pinned(source.repo, model.revision or "main")
            folder = self._root / f"{source.repo.replace('/', '--')}@{listing.revision}"
            return _Origin(folder, select(model, listing, source.file), source.repo, listing.revision)
        if not source.exists():
            raise SlotbookError(f"{source} does not exist. Correct the source of model {model.name}.")
        folder, named = (source, None) if source.is_dir() else (source.parent, source.name)
        if named and not named.endswith(".gguf"):
            raise SlotbookError(f"{source} is not a .gguf file. Point the source at one, or at a model's folder.")
        return _Origin(folder, select(model, list_folder(folder), named))

    def _pinned(self, repo: str, revision: str) -> Listing:
        """A branch stays at the commit that it had when first fetched, so a restart changes no weights."""
        pin = self._root / ".pins" / quote(f"{repo}@{revision}", safe="")
        with suppress(FileNotFoundError, ValidationError):
            return _LISTING.validate_json(pin.read_bytes())
        listing = hub.list_repo(repo, revision)
        files.replace(pin, _LISTING.dump_json(listing))
        return listing

    def _first_bytes(self, origin: _Origin) -> Iterator[bytes]:
        file = origin.selection.weights[0]
        path = origin.folder / file.name
        if origin.repo and origin.commit and not self._digests.matches(path, file, unwatched):
            yield from hub.read(origin.repo, origin.commit, file.name)
            return
        with path.open("rb") as local:
            yield from iter(lambda: local.read(MIB), b"")

    def _hashed(self, origin: _Origin, on_progress: OnProgress) -> _Origin:
        """Local files come with no hashes, so they are read."""
        if origin.repo:
            return origin

        def hashed(local: tuple[ModelFile, ...]) -> tuple[ModelFile, ...]:
            return tuple(
                replace(file, sha256=self._digests.sha256(origin.folder / file.name, on_progress)) for file in local
            )

        chosen = origin.selection
        return replace(origin, selection=Selection(chosen.format, hashed(chosen.weights), hashed(chosen.companions)))

    def _missing(self, origin: _Origin, wanted: Sequence[ModelFile], on_progress: OnProgress) -> list[ModelFile]:
        return [file for file in wanted if not self._digests.matches(origin.folder / file.name, file, on_progress)]

    def _obtain(self, origin: _Origin, wanted: Sequence[ModelFile], on_progress: OnProgress) -> None:
        if not (origin.repo and origin.commit):
            return
        with self._locked(origin.folder):
            missing = self._missing(origin, wanted, on_progress)
            begun = [partial_of(origin.folder / file.name) for file in missing]
            need = sum(file.size for file in missing) - sum(p.stat().st_size for p in begun if p.exists())
            self._require_space(need, origin.repo)
            for file in missing:
                download(origin.repo, origin.commit, file, origin.folder / file.name, self._digests, on_progress)

    def _conversion(self, model: ModelConfig, origin: _Origin) -> Weights:
        """Named after its recipe, so that it is made once whichever model asks for it."""
        target = target_type(model, self.inspect(model))
        recipe = hashlib.sha256(f"{origin.selection.digest} {target} {_CONVERTER_VERSION}".encode()).hexdigest()
        return Weights(self._root / f"converted@{recipe[:40]}" / f"{target}.gguf", recipe)

    def _is_intact(self, converted: Weights, on_progress: OnProgress) -> bool:
        with suppress(FileNotFoundError):
            return _receipt(converted).read_bytes() == self._digests.sha256(converted.path, on_progress).encode()
        return False

    def _converted(self, model: ModelConfig, origin: _Origin, on_progress: OnProgress) -> Weights:
        converted = self._conversion(model, origin)
        with self._locked(converted.path.parent):
            if not self._is_intact(converted, on_progress):
                self._obtain(origin, origin.selection.files, on_progress)
                self._require_space(converted_bytes(model, self.inspect(model)), f"the GGUF form of {model.source}")
                self._convert(origin, converted, on_progress)
        return converted

    def _convert(self, origin: _Origin, converted: Weights, on_progress: OnProgress) -> None:
        from cluster.models.convert import convert  # numpy, which an idle cache need not hold

        path, partial = converted.path, partial_of(converted.path)
        path.parent.mkdir(exist_ok=True)
        try:
            convert(origin.folder, [file.name for file in origin.selection.weights], partial, path.stem, on_progress)
            digest = self._digests.sha256(partial, on_progress)
            self._digests.publish(partial, path, digest)
        finally:
            partial.unlink(missing_ok=True)
        files.replace(_receipt(converted), digest.encode())

    def _require_space(self, need_bytes: int, purpose: str) -> None:
        free = shutil.disk_usage(self._root).free
        if need_bytes > 0 and free < need_bytes + _SPARE_BYTES:
            raise SlotbookError(
                f"The disk is too full for {purpose}: it needs {format_size(need_bytes)} and "
                f"{format_size(_SPARE_BYTES)} to spare, and {self._root} has {format_size(free)} free. "
                "Free some space, or set SLOTBOOK_CACHE_DIR to a larger disk."
            )

    @contextmanager
    def _locked(self, folder: Path) -> Iterator[None]:
        """Other state directories share this cache, from other processes."""
        with FileLock(self._root / ".locks" / folder.name):
            yield


def _receipt(converted: Weights) -> Path:
    return converted.path.with_name("sha256")


def _check_pin(model: ModelConfig, selection: Selection) -> None:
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
