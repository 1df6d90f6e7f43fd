"""The model files on one node's disk. The ModelCache actor and `slotbook doctor` both work through this."""

import hashlib
import json
import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from io import FileIO
from pathlib import Path
from urllib.parse import quote

from filelock import FileLock
from pydantic import TypeAdapter, ValidationError

from cluster.common import files
from cluster.common.errors import SlotbookError
from cluster.common.units import MIB
from cluster.config.cluster import CacheConfig
from cluster.config.models import ModelConfig
from cluster.config.source import parse_source
from cluster.devices.convertible import converted_bytes, target_type
from cluster.models import hub
from cluster.models.cache_disk import CacheDisk
from cluster.models.digests import DigestCache
from cluster.models.download import download, partial_of
from cluster.models.listing import FileListing, FileSelection, ModelFile, check_sha256, list_folder, select
from cluster.models.metadata import from_gguf_settings, from_transformers_config, read_gguf_settings
from cluster.protocol.models import ModelMetadata, OnProgress, Weights, cache_key, ignore_progress

_CONVERTER_VERSION = 1
"""Raise it when a conversion's output changes, so that cached ones are made again."""
_LISTING = TypeAdapter(FileListing)


@dataclass(frozen=True)
class _Origin:
    selection: FileSelection
    folder: Path
    """Where its files are, or will be."""
    cached_in: Path
    """Its folder in the cache, which for a local source holds only conversions."""
    repo: str | None = None
    commit: str | None = None


class ModelStore:
    """Safe to call from several threads. What it has fetched stays out of eviction until it is released."""

    def __init__(self, root: Path, limits: CacheConfig) -> None:
        self._root = root
        self._digests = DigestCache(root / ".digests")
        self._disk = CacheDisk(root, limits)
        self._holds: dict[str, tuple[Path, FileIO]] = {}
        self._holds_lock = threading.Lock()

    def set_limits(self, limits: CacheConfig) -> None:
        self._disk.limits = limits

    def inspect(self, model: ModelConfig) -> ModelMetadata:
        """Reads the model's metadata, and none of its weights."""
        origin = self._locate(model)
        chosen = origin.selection
        size = sum(file.size for file in chosen.weights)
        try:
            if chosen.format == "gguf":
                return from_gguf_settings(read_gguf_settings(self._first_bytes(origin)), size, origin.commit)
            with self._disk.hold(origin.cached_in):  # which is no use of it, as far as eviction goes
                self._obtain(origin, [file for file in chosen.files if file.name == "config.json"], ignore_progress)
                config = json.loads((origin.folder / "config.json").read_bytes())
            return replace(from_transformers_config(config, size, origin.commit), format=chosen.format)
        except (ValueError, TypeError, AttributeError) as error:
            raise SlotbookError(
                f"The metadata of {model.source} cannot be read: {error}. Check that the source is a whole model."
            ) from error

    def fetch(self, model: ModelConfig, on_progress: OnProgress, *, as_gguf: bool) -> Weights:
        """The model's files, checked against their hashes. Needs no network once they are here."""
        self.hold(model)
        origin = self._hashed(self._locate(model), on_progress)
        chosen = origin.selection
        check_sha256(model, chosen)
        if as_gguf and chosen.format != "gguf":
            return self._converted(model, origin, on_progress)
        self._obtain(origin, chosen.files, on_progress)
        return Weights(origin.folder, chosen.weights[0].name, chosen.digest)

    def is_intact(self, model: ModelConfig, *, as_gguf: bool, digest: str | None = None) -> bool | None:
        """Whether its files have the right hashes, and if given that digest. None if some are not here."""
        origin = self._locate(model)
        if as_gguf and origin.selection.format != "gguf":
            converted = self._conversion(model, self._hashed(origin, ignore_progress))
            if not converted.path.exists():
                return None
            return self._is_converted(converted, ignore_progress) and digest in (None, converted.digest)
        if not all((origin.folder / file.name).exists() for file in origin.selection.files):
            return None
        if origin.repo and self._missing(origin, origin.selection.files, ignore_progress):
            return False
        return digest is None or digest == self._hashed(origin, ignore_progress).selection.digest

    def hold(self, model: ModelConfig) -> None:
        folder = self._locate(model).cached_in
        with self._holds_lock:
            self._holds[cache_key(model)] = (folder, self._disk.hold(folder))
            self._disk.note_use(folder)

    def release_all_but(self, keys: Collection[str]) -> None:
        with self._holds_lock:
            for key in self._holds.keys() - set(keys):
                folder, hold = self._holds.pop(key)
                hold.close()
                self._disk.note_use(folder)

    def _locate(self, model: ModelConfig) -> _Origin:
        assert model.source is not None
        source = parse_source(model.source)
        if not isinstance(source, Path):
            listing = self._pinned(source.repo, model.revision or "main")
            folder = self._root / f"{source.repo.replace('/', '--')}@{listing.revision}"
            return _Origin(select(model, listing, source.file), folder, folder, source.repo, listing.revision)
        if not source.exists():
            raise SlotbookError(f"{source} does not exist. Correct the source of model {model.name}.")
        folder, named = (source, None) if source.is_dir() else (source.parent, source.name)
        if named and not named.endswith(".gguf"):
            raise SlotbookError(f"{source} is not a .gguf file. Point the source at one, or at a model's folder.")
        cached_in = self._root / f"local@{hashlib.sha256(bytes(source)).hexdigest()[:40]}"
        return _Origin(select(model, list_folder(folder), named), folder, cached_in)

    def _pinned(self, repo: str, revision: str) -> FileListing:
        """A branch stays at the commit that it had when first fetched, so a restart changes no weights."""
        pin = self._root / ".pins" / quote(f"{repo}@{revision}", safe="")
        with suppress(FileNotFoundError, ValidationError):
            return _LISTING.validate_json(pin.read_bytes())
        listing = hub.list_repo(repo, revision)
        files.replace(pin, _LISTING.dump_json(listing))
        return listing

    def _first_bytes(self, origin: _Origin) -> Iterator[bytes]:
        file = origin.selection.weights[0]
        if origin.repo and origin.commit and self._missing(origin, [file], ignore_progress):
            yield from hub.read(origin.repo, origin.commit, file.name)
            return
        with (origin.folder / file.name).open("rb") as local:
            yield from iter(lambda: local.read(MIB), b"")

    def _hashed(self, origin: _Origin, on_progress: OnProgress) -> _Origin:
        """Local files come with no hashes, so they are read."""
        if origin.repo:
            return origin

        def hashed(local: Sequence[ModelFile]) -> tuple[ModelFile, ...]:
            return tuple(replace(f, sha256=self._digests.sha256(origin.folder / f.name, on_progress)) for f in local)

        chosen = origin.selection
        return replace(
            origin, selection=FileSelection(chosen.format, hashed(chosen.weights), hashed(chosen.companions))
        )

    def _missing(self, origin: _Origin, wanted: Sequence[ModelFile], on_progress: OnProgress) -> list[ModelFile]:
        return [file for file in wanted if not self._digests.matches(origin.folder / file.name, file, on_progress)]

    def _obtain(
        self, origin: _Origin, wanted: Sequence[ModelFile], on_progress: OnProgress, then_bytes: int = 0
    ) -> None:
        """`then_bytes` will be needed next; without room for those too, nothing is downloaded."""
        if not (origin.repo and origin.commit and self._missing(origin, wanted, on_progress)):
            return
        with self._writing(origin):
            missing = self._missing(origin, wanted, on_progress)  # another process may have fetched them
            for file in missing:
                (origin.folder / file.name).unlink(missing_ok=True)
            begun = [partial_of(origin.folder / file.name) for file in missing]
            need = sum(file.size for file in missing) - sum(path.stat().st_size for path in begun if path.exists())
            with self._disk.reserved(origin.cached_in, need + then_bytes, origin.repo):
                for file in missing:
                    download(origin.repo, origin.commit, file, origin.folder / file.name, self._digests, on_progress)

    def _conversion(self, model: ModelConfig, origin: _Origin) -> Weights:
        """Named after its recipe, so that it is made once whichever model asks for it."""
        target = target_type(model)
        recipe = hashlib.sha256(f"{origin.selection.digest} {target} {_CONVERTER_VERSION}".encode()).hexdigest()
        return Weights(origin.cached_in / ".converted" / recipe[:16], f"{target}.gguf", recipe)

    def _is_converted(self, converted: Weights, on_progress: OnProgress) -> bool:
        with suppress(FileNotFoundError):
            expected = (converted.folder / "sha256").read_bytes()
            return expected == self._digests.sha256(converted.path, on_progress).encode()
        return False

    def _converted(self, model: ModelConfig, origin: _Origin, on_progress: OnProgress) -> Weights:
        converted = self._conversion(model, origin)
        with self._writing(origin):
            if not self._is_converted(converted, on_progress):
                size = converted_bytes(model, self.inspect(model))
                self._obtain(origin, origin.selection.files, on_progress, then_bytes=size)
                with self._disk.reserved(origin.cached_in, size, f"the GGUF form of {model.source}"):
                    self._convert(origin, converted, on_progress)
        return converted

    def _convert(self, origin: _Origin, converted: Weights, on_progress: OnProgress) -> None:
        from cluster.models.convert import convert  # numpy, which an idle cache need not hold

        path, partial = converted.path, partial_of(converted.path)
        converted.folder.mkdir(parents=True, exist_ok=True)
        try:
            convert(origin.folder, [file.name for file in origin.selection.weights], partial, path.stem, on_progress)
            digest = self._digests.sha256(partial, on_progress)
            self._digests.publish(partial, path, digest)
        finally:
            partial.unlink(missing_ok=True)
        files.replace(converted.folder / "sha256", digest.encode())

    @contextmanager
    def _writing(self, origin: _Origin) -> Iterator[None]:
        with FileLock(self._root / ".locks" / f"{origin.cached_in.name}.write", is_singleton=True):
            yield
