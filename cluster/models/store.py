"""Provides the files of models on one node's disk. The ModelCache actor, `up` and `doctor` all work through this."""

import hashlib
import json
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from io import FileIO
from pathlib import Path
from typing import Any
from urllib.parse import quote

from filelock import FileLock
from pydantic import TypeAdapter, ValidationError

from cluster.common import files
from cluster.common.errors import SlotbookError
from cluster.common.ids import stable_hash
from cluster.common.units import MIB
from cluster.config.models import ModelConfig
from cluster.config.schema import CacheConfig
from cluster.config.source import parse_source
from cluster.devices.per_slot import converted_bytes, target_type
from cluster.models import hub
from cluster.models.cache_disk import CacheDisk
from cluster.models.chat_template import gguf_template, read_template, with_template
from cluster.models.download import DigestCache, download, partial_of
from cluster.models.gguf_header import from_gguf_settings, read_gguf_settings
from cluster.models.gguf_tokenizer import named_tokens, tokenizer_of
from cluster.models.listing import FileListing, FileSelection, ModelFile, check_sha256, list_folder, select, select_lora
from cluster.models.metadata import from_transformers_config, max_seq_length
from cluster.protocol.engine_choice import has_own_template, speculation
from cluster.protocol.models import ModelMetadata, OnProgress, Weights, cache_key, ignore_progress

_CONVERTER_VERSION = 1
"""Raise this when a conversion's output changes, so that cached conversions are made again."""
_LISTING = TypeAdapter(FileListing)


@dataclass(frozen=True)
class _Origin:
    """Where one model's files come from. Its `repo` and `commit` are None for a local source."""

    selection: FileSelection
    folder: Path
    """The files are in this folder, or will be once they are downloaded."""
    cached_in: Path
    """The source has this folder in the cache, which for a local source holds only conversions."""
    repo: str | None = None
    commit: str | None = None

    @property
    def tokenizer(self) -> Path | None:
        has_one = any(file.name == "tokenizer.json" for file in self.selection.companions)
        return self.folder / "tokenizer.json" if has_one else None


class ModelStore:
    """Inspects, fetches and checks models. Its methods block, and are safe to call from several threads.

    What it has fetched is kept from eviction until it is released.
    """

    def __init__(
        self, root: Path, limits: CacheConfig, list_local: Callable[[Path], FileListing] = list_folder
    ) -> None:
        self._root = root
        self._list_local = list_local
        self._digests = DigestCache(root / ".digests")
        self.disk = CacheDisk(root, limits)
        self._commits: dict[tuple[str | None, str | None], str] = {}
        self._holds: dict[tuple[str, Path], FileIO] = {}
        self._holds_lock = threading.Lock()

    def inspect(self, model: ModelConfig) -> ModelMetadata:
        """Reads the metadata of the model and of its draft model, and none of their weights."""
        metadata = self._inspect(model)
        if source := speculation(model).source:
            with suppress(SlotbookError, ValidationError):  # The engine takes formats that Slotbook does not read.
                return replace(metadata, draft=self._inspect(ModelConfig(name=model.name, source=source)))
        return metadata

    def _inspect(self, model: ModelConfig) -> ModelMetadata:
        origin = self._locate(model)
        selection = origin.selection
        size = sum(file.size for file in (selection.files if selection.format == "gguf" else selection.weights))
        try:
            if selection.format == "gguf":
                settings = read_gguf_settings(self._first_bytes(origin))
                metadata = from_gguf_settings(settings, size, origin.commit)
                return with_template(replace(metadata, projector=selection.projector), gguf_template(settings))
            metadata = from_transformers_config(self._read_json(origin, "config.json"), size, origin.commit)
            metadata = replace(metadata, format=selection.format)
            if selection.is_mistral_format:
                return replace(metadata, tool_parser="mistral", reasoning_parser="mistral")
            if not model.is_pooling:
                return with_template(metadata, read_template(lambda name: self._read(origin, name)))
            configs = (self._read_json(origin, f"{name}_config.json") for name in ("sentence_bert", "tokenizer"))
            for_cpu = self._locate(model, as_onnx=True).selection
            return replace(
                metadata,
                max_seq_length=max_seq_length(metadata.longest_context, *configs),
                onnx_bytes=sum(file.size for file in for_cpu.weights) if for_cpu.format == "onnx" else 0,
            )
        except (ValueError, TypeError, AttributeError, LookupError, OverflowError) as error:
            raise SlotbookError(
                f"The metadata of {model.source} cannot be read: {error}. Check that the source is a whole model."
            ) from error

    def fetch(self, model: ModelConfig, on_progress: OnProgress, *, as_gguf: bool, as_onnx: bool = False) -> Weights:
        """Returns the model's files, checked against their hashes. It needs no network once they are here.

        With `as_gguf`, safetensors are converted. With `as_onnx`, a source that has both gives its ONNX graph.
        """
        self.hold(model)
        origin = self._hashed(self._locate(model, as_onnx=as_onnx), on_progress)
        selection = origin.selection
        check_sha256(model, selection)
        if as_gguf and selection.format != "gguf":
            return self._converted(model, origin, on_progress)
        self._obtain(origin, selection.files, on_progress)
        return Weights(origin.folder, selection.weights[0].name, selection.digest, origin.tokenizer)

    def fetch_lora(self, base: ModelConfig, lora: ModelConfig, *, as_gguf: bool) -> Weights:
        """Returns an adapter's files, checked against their hashes. With `as_gguf` they are converted for `base`."""
        origin = self._hashed(self._locate(lora, as_lora=True), ignore_progress)
        self._hold(base, origin.cached_in)
        selection = origin.selection
        check_sha256(lora, selection)
        if selection.format == "gguf" and not as_gguf:
            raise SlotbookError(f"{lora.source} is a GGUF file, which vLLM cannot load. Use its PEFT form.")
        self._obtain(origin, selection.files, ignore_progress)
        fetched = Weights(origin.folder, selection.weights[0].name, selection.digest)
        return (
            self._converted_lora(origin, fetched, self.fetch(base, ignore_progress, as_gguf=True))
            if as_gguf
            else fetched
        )

    def fetch_tokenizer(self, model: ModelConfig) -> Path | None:
        """Writes the model's tokenizer and chat template into one file, in the form that gateways' workers read."""
        origin = self._locate(model)
        if origin.selection.format == "gguf":
            settings = read_gguf_settings(self._first_bytes(origin))
            definition = json.dumps(found).encode() if (found := tokenizer_of(settings)) else None
            tokens, template = named_tokens(settings), gguf_template(settings)
        else:
            definition, template = self._read(origin, "tokenizer.json"), read_template(partial(self._read, origin))
            named = self._read_json(origin, "tokenizer_config.json").items()
            tokens = {name: v["content"] if isinstance(v, dict) else v for name, v in named if name.endswith("_token")}
        if definition is None:
            return None
        chat = {"tokens": tokens, "template": template if has_own_template(model) else None}
        content = b"%b\0%b" % (json.dumps(chat).encode(), definition)
        files.replace(path := self._root / ".tokenizers" / hashlib.sha256(content).hexdigest(), content)
        return path

    def is_intact(
        self, model: ModelConfig, *, as_gguf: bool, as_onnx: bool = False, digest: str | None = None
    ) -> bool | None:
        """Says whether the model's files have the right hashes, and `digest` if given, or None if some are missing."""
        origin = self._locate(model, as_onnx=as_onnx)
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

    def pin(self, model: ModelConfig, commit: str) -> None:
        """Has the model's revision stand for this commit, whichever it stood for here before."""
        self._commits[model.source, model.revision] = commit

    def hold(self, model: ModelConfig) -> None:
        """Keeps the model's files from eviction until `release_all_but` leaves out its cache key."""
        self._hold(model, self._locate(model).cached_in)

    def release_all_but(self, keys: Collection[str]) -> None:
        with self._holds_lock:
            for key, folder in [(key, folder) for key, folder in self._holds if key not in keys]:
                self._holds.pop((key, folder)).close()
                self.disk.note_use(folder)

    def _hold(self, model: ModelConfig, folder: Path) -> None:
        with self._holds_lock:
            self._holds[cache_key(model), folder] = self.disk.hold(folder)
            self.disk.note_use(folder)

    def _locate(self, model: ModelConfig, *, as_onnx: bool = False, as_lora: bool = False) -> _Origin:
        """Resolves the model's source to its files and folders. It downloads nothing but a listing."""
        assert model.source is not None
        source, choose = parse_source(model.source), select_lora if as_lora else partial(select, as_onnx=as_onnx)
        if not isinstance(source, Path):
            listing = self._pinned(
                source.repo, self._commits.get((model.source, model.revision), model.revision or "main")
            )
            folder = self._root / f"{source.repo.replace('/', '--')}@{listing.revision}"
            return _Origin(choose(model, listing, source.file), folder, folder, source.repo, listing.revision)
        if not source.exists():
            raise SlotbookError(f"{source} does not exist. Correct the source of model {model.name}.")
        folder, named = (source, None) if source.is_dir() else (source.parent, source.name)
        if named and not named.endswith(".gguf"):
            raise SlotbookError(f"{source} is not a .gguf file. Point the source at one, or at a model's folder.")
        cached_in = self._root / f"local@{hashlib.sha256(bytes(source)).hexdigest()[:40]}"
        return _Origin(choose(model, self._list_local(folder), named), folder, cached_in)

    def _pinned(self, repo: str, revision: str) -> FileListing:
        """Lists a repository. A branch stays at the commit that it had at first, so a restart changes no weights."""
        pin = self._root / ".pins" / quote(f"{repo}@{revision}", safe="")
        if listing := _read_pin(pin):
            return listing
        listing = hub.list_repo(repo, revision)
        with FileLock(self._root / ".locks" / "pins"):
            if earlier := _read_pin(pin):  # Another process has pinned it meanwhile, and may be serving that commit.
                return earlier
            files.replace(pin, _LISTING.dump_json(listing))
        return listing

    def _read_json(self, origin: _Origin, name: str) -> Any:
        """Parses one file of settings. A model that lacks the file has none of them."""
        return {} if (content := self._read(origin, name)) is None else json.loads(content)

    def _read(self, origin: _Origin, name: str) -> bytes | None:
        """Downloads and returns a small file, if the model has it."""
        wanted = [file for file in origin.selection.companions if file.name == name]
        with self.disk.hold(origin.cached_in):  # This hold does not count as a use for eviction.
            self._obtain(origin, wanted, ignore_progress)
            return (origin.folder / name).read_bytes() if wanted else None

    def _first_bytes(self, origin: _Origin) -> Iterator[bytes]:
        """Yields the start of the first weights file, from the hub if it is not here yet."""
        file = origin.selection.weights[0]
        if origin.repo and origin.commit and self._missing(origin, [file], ignore_progress):
            yield from hub.read(origin.repo, origin.commit, file)
            return
        with (origin.folder / file.name).open("rb") as local:
            yield from iter(lambda: local.read(MIB), b"")

    def _hashed(self, origin: _Origin, on_progress: OnProgress) -> _Origin:
        """Returns the origin with a hash for each file. Local files come with none, so they are read."""
        if origin.repo:
            return origin

        def hashed(local: Sequence[ModelFile]) -> tuple[ModelFile, ...]:
            return tuple(replace(f, sha256=self._digests.sha256(origin.folder / f.name, on_progress)) for f in local)

        weights, companions = hashed(origin.selection.weights), hashed(origin.selection.companions)
        return replace(origin, selection=FileSelection(origin.selection.format, weights, companions))

    def _missing(self, origin: _Origin, wanted: Sequence[ModelFile], on_progress: OnProgress) -> list[ModelFile]:
        return [file for file in wanted if not self._digests.matches(origin.folder / file.name, file, on_progress)]

    def _obtain(
        self, origin: _Origin, wanted: Sequence[ModelFile], on_progress: OnProgress, then_bytes: int = 0
    ) -> None:
        """Downloads those of the `wanted` files that are missing or damaged.

        `then_bytes` more will be needed next, and nothing is downloaded unless there is space for those too.
        """
        if not (origin.repo and origin.commit and self._missing(origin, wanted, on_progress)):
            return
        with self._write_lock(origin):
            missing = self._missing(origin, wanted, on_progress)  # Another process may have fetched them meanwhile.
            for file in missing:
                (origin.folder / file.name).unlink(missing_ok=True)
            begun = [partial_of(origin.folder / file.name) for file in missing]
            need = sum(file.size for file in missing) - sum(path.stat().st_size for path in begun if path.exists())
            with self.disk.reserved(origin.cached_in, need + then_bytes, origin.repo):
                for file in missing:
                    download(origin.repo, origin.commit, file, origin.folder / file.name, self._digests, on_progress)

    def _conversion(self, model: ModelConfig, origin: _Origin) -> Weights:
        """Names a conversion after all that goes into it, so that it is made once whichever model asks for it."""
        target = target_type(model)
        recipe = hashlib.sha256(f"{origin.selection.digest} {target} {_CONVERTER_VERSION}".encode()).hexdigest()
        return Weights(origin.cached_in / ".converted" / recipe[:16], f"{target}.gguf", recipe, origin.tokenizer)

    def _is_converted(self, converted: Weights, on_progress: OnProgress) -> bool:
        with suppress(FileNotFoundError):
            expected = (converted.folder / "sha256").read_bytes()
            return expected == self._digests.sha256(converted.path, on_progress).encode()
        return False

    def _converted(self, model: ModelConfig, origin: _Origin, on_progress: OnProgress) -> Weights:
        """Returns the model as GGUF, and first downloads and converts it if that has not been done."""
        from cluster.models.convert import convert  # It imports numpy, which an idle cache need not hold.

        converted = self._conversion(model, origin)
        with self._write_lock(origin):
            if not self._is_converted(converted, on_progress):
                size = converted_bytes(model, self.inspect(model))
                self._obtain(origin, origin.selection.files, on_progress, then_bytes=size)
                space = self.disk.reserved(origin.cached_in, size, f"the GGUF form of {model.source}")
                with space, self._writing(converted, on_progress) as output:
                    shards = [file.name for file in origin.selection.weights]
                    convert(origin.folder, shards, output, converted.path.stem, on_progress)
        return converted

    def _converted_lora(self, origin: _Origin, lora: Weights, base: Weights) -> Weights:
        from cluster.models.convert_lora import convert_lora

        recipe = stable_hash(lora.digest, base.digest, _CONVERTER_VERSION)
        converted = Weights(origin.cached_in / ".converted" / recipe, "lora.gguf", lora.digest)
        with self._write_lock(origin):
            if not self._is_converted(converted, ignore_progress):
                space = self.disk.reserved(origin.cached_in, lora.path.stat().st_size, "the GGUF form of an adapter")
                with space, self._writing(converted, ignore_progress) as output:
                    convert_lora(lora.path, base.path, output)
        return converted

    @contextmanager
    def _writing(self, converted: Weights, on_progress: OnProgress) -> Iterator[Path]:
        """Yields the file to write a conversion to, which gets its name and its hash only once it is whole."""
        output = partial_of(converted.path)
        converted.folder.mkdir(parents=True, exist_ok=True)
        try:
            yield output
            digest = self._digests.sha256(output, on_progress)
            self._digests.publish(output, converted.path, digest)
        finally:
            output.unlink(missing_ok=True)
        files.replace(converted.folder / "sha256", digest.encode())

    def _write_lock(self, origin: _Origin) -> FileLock:
        """Returns the lock that threads and processes take to write to the source's folder."""
        return FileLock(self._root / ".locks" / f"{origin.cached_in.name}.write", is_singleton=True)


def _read_pin(pin: Path) -> FileListing | None:
    with suppress(FileNotFoundError, ValidationError):
        return _LISTING.validate_json(pin.read_bytes())
    return None
