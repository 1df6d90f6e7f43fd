"""A store keeps the log's files, in a folder or in an S3 bucket. Both kinds raise OSError when they fail."""

import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import timedelta
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from obstore.exceptions import AlreadyExistsError, BaseError
from obstore.store import S3Store

from cluster.common import files
from cluster.common.errors import SlotbookError
from cluster.common.paths import Paths
from cluster.config.schema import LedgerConfig
from cluster.ledger.bucket_address import locate

_SUFFIX = ".record"
_READS_AT_ONCE = 16
_PROBED = 1000
LARGE_FILES = "00-"
"""The names of compaction's folders begin with this. It sorts before every record, and is not hidden from a copy."""


def name_of(number: int) -> str:
    """Returns the file name of the record with this number."""
    return f"{number:012}{_SUFFIX}"


def _number_of(name: str) -> int:
    """Returns the number of the record in this file, or 0 if the file is no record."""
    stem = name.removesuffix(_SUFFIX)
    return int(stem) if stem != name and stem.isascii() and stem.isdecimal() else 0


def open_store(config: LedgerConfig, folder: Path) -> "Store":
    return Bucket(config) if config.url else Folder(folder)


def open_beside_log(config: LedgerConfig, folder: Path) -> "Store":
    """In a bucket the store's prefix sorts before every record, so that a search for later records never lists it."""
    return open_store(config.model_copy(update={"url": config.url and f"{config.url}/.{folder.name}"}), folder)


class SharedStores(NamedTuple):
    """The stores that all gateways share, which hold prompts and answers."""

    runs: "Store"
    """Responses, background runs among them."""
    files: "Store"
    """Uploaded files and the results of batches."""

    @classmethod
    def open(cls, config: LedgerConfig, paths: Paths) -> "SharedStores":
        return cls(open_beside_log(config, paths.background_runs), open_beside_log(config, paths.files))


def read_back(store: "Store", name: str, content: bytes) -> None:
    """Raises unless the store gives back exactly what was just written to it."""
    if store.read(name) != content:
        raise SlotbookError(f"{store}/{name} does not read back as it was written. Check the disk or the bucket.")


def require_safe_store(store: "Store") -> None:
    """Raises if the store ignores the condition of a conditional write, or is a public bucket on the hub."""
    name = f".probe-{secrets.token_hex(8)}"
    try:
        store.create(name, b"first")
        with suppress(FileExistsError):
            store.create(name, b"second")
        if store.read(name) != b"first":
            raise SlotbookError(
                f"{store} overwrites files when asked not to, so it cannot keep a second writer out of the ledger. "
                "Use a server that honours `If-None-Match: *`."
            )
        if isinstance(store, Bucket) and store.is_public(name):
            raise SlotbookError(
                f"Anyone can read {store}, which would hold tenants' responses and a private key. Make it private."
            )
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):  # A ledger on a full disk can still serve.
            raise
    finally:
        with suppress(OSError):
            store.delete(name)


class Folder:
    """A folder keeps the files on a local or shared filesystem. Its docstrings say what any store must do."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def __str__(self) -> str:
        return str(self._path)

    def create(self, name: str, content: bytes) -> None:
        """Writes a file that is durable once this returns. It raises FileExistsError rather than overwrite one."""
        self._make_folders(name)
        files.create(self._path / name, content)

    def overwrite(self, name: str, content: bytes) -> None:
        """Writes a file cheaply, with no promise that it outlasts a power cut."""
        files.overwrite(self._path / name, content)

    def read(self, name: str) -> bytes | None:
        try:
            return (self._path / name).read_bytes()
        except FileNotFoundError:
            return None

    def read_range(self, name: str, start: int, size: int) -> bytes | None:
        with suppress(FileNotFoundError), (self._path / name).open("rb") as file:
            return os.pread(file.fileno(), size, start)
        return None

    def read_from(self, number: int) -> Iterator[bytes]:
        """Yields the contents of the records from this number on, until one is absent."""
        while (content := self.read(name_of(number))) is not None:
            yield content
            number += 1

    def has_later(self, number: int, *, thorough: bool) -> bool:
        """Says whether a record with a higher number exists. Unless `thorough`, it may look only a little ahead."""
        if not thorough or not self._path.is_dir():  # Listing millions of files takes seconds.
            return any((self._path / name_of(number + ahead)).exists() for ahead in range(1, _PROBED))
        with os.scandir(self._path) as entries:
            return any(_number_of(entry.name) > number for entry in entries)

    def stamps(self) -> Iterator[tuple[int, str]]:
        """Yields each record's number, in any order, with its size and more text that changes with its file."""
        with suppress(FileNotFoundError), os.scandir(self._path) as entries:
            for entry in entries:
                if number := _number_of(entry.name):
                    with suppress(FileNotFoundError):  # Compaction may have deleted it since.
                        found = entry.stat()
                        yield number, f"{found.st_size} {found.st_mtime_ns} {found.st_ctime_ns}"

    def rename(self, name: str, to: str) -> None:
        self._make_folders(to)
        (self._path / name).replace(self._path / to)
        files.sync((self._path / to).parent)

    def delete(self, name: str) -> None:
        (self._path / name).unlink()

    def has(self, name: str) -> bool:
        return (self._path / name).exists()

    def folders(self) -> list[str]:
        """Returns what comes before the slash in the names of files that have one."""
        return [folder.name for folder in self._path.glob("*/")]

    def names(self, folder: str) -> list[str]:
        """Returns the whole names of the files in one folder."""
        with suppress(FileNotFoundError):
            return [f"{folder}/{file.name}" for file in (self._path / folder).iterdir()]
        return []

    def delete_folder(self, name: str) -> None:
        with suppress(FileNotFoundError):
            shutil.rmtree(self._path / name)

    def sizes(self) -> dict[str, int]:
        """Returns the size of every file in the store, by name."""
        found = {}
        for file in self._path.glob("*"):
            with suppress(FileNotFoundError):
                found[file.name] = file.stat().st_size
        return found

    def _make_folders(self, name: str) -> None:
        for folder in (self._path, (self._path / name).parent):
            if not folder.is_dir():
                folder.mkdir(parents=True, exist_ok=True)
                files.sync(folder.parent)


class Bucket:
    """A bucket keeps the files under a prefix in S3. Its server must honour conditional writes."""

    def __init__(self, config: LedgerConfig) -> None:
        assert config.url is not None
        self._url = config.url
        bucket, prefix, settings = locate(config)
        endpoint = settings["endpoint"] or ""

        def client(timeout: timedelta, **options: Any) -> S3Store:
            return S3Store(
                bucket,
                prefix=prefix or None,
                config={name: value for name, value in settings.items() if value},  # type: ignore[arg-type]
                client_options={"allow_http": endpoint.startswith("http:"), "timeout": timeout},
                retry_config={"max_retries": 3, "retry_timeout": timedelta(seconds=10)},
                **options,
            )

        with self._failures():
            self._store, self._patient = client(timedelta(seconds=10)), client(timedelta(minutes=5))
            self._stranger = client(timedelta(seconds=10), skip_signature=True) if config.is_on_hub else None

    def __str__(self) -> str:
        return self._url

    def is_public(self, name: str) -> bool:
        """Says whether the hub gives out this file without credentials, as it may unless a bucket is made private."""
        with suppress(OSError), self._failures():
            return bool(self._stranger and self._stranger.head(name))
        return False

    def create(self, name: str, content: bytes) -> None:
        try:
            with self._failures():
                self._for(name).put(name, content, mode="create", use_multipart=False)
        except FileNotFoundError:
            raise BucketFailed(errno.EIO, "There is no such bucket", self._url) from None

    def overwrite(self, name: str, content: bytes) -> None:
        with self._failures():
            self._store.put(name, content, use_multipart=False)

    def read(self, name: str) -> bytes | None:
        with suppress(FileNotFoundError), self._failures():
            return bytes(self._for(name).get(name).bytes())
        return None

    def read_range(self, name: str, start: int, size: int) -> bytes | None:
        with suppress(FileNotFoundError), self._failures():
            return bytes(self._store.get_range(name, start=start, length=size))
        return None

    def read_from(self, number: int) -> Iterator[bytes]:
        """Reads ahead in parallel. It begins with one read, since most calls find few records or none."""
        with ThreadPoolExecutor(_READS_AT_ONCE) as pool:
            for size in (min(2**doublings, _READS_AT_ONCE) for doublings in count()):
                for content in pool.map(self.read, map(name_of, range(number, number := number + size))):
                    if content is None:
                        return
                    yield content

    def has_later(self, number: int, *, thorough: bool) -> bool:
        return any(_number_of(entry["path"]) > number for entry in self._entries(name_of(number)))

    def stamps(self) -> Iterator[tuple[int, str]]:
        for entry in self._entries(name_of(0)):
            if number := _number_of(entry["path"]):
                yield number, f"{entry['size']} {entry['e_tag']} {entry['last_modified']}"

    def rename(self, name: str, to: str) -> None:
        with self._failures():
            self._for(name).rename(name, to)

    def delete(self, name: str) -> None:
        with self._failures():
            self._store.delete(name)

    def has(self, name: str) -> bool:
        with suppress(FileNotFoundError), self._failures():
            return bool(self._store.head(name))
        return False

    def folders(self) -> list[str]:
        with self._failures():
            return list(self._store.list_with_delimiter()["common_prefixes"])

    def names(self, folder: str) -> list[str]:
        with self._failures():
            return [entry["path"] for page in self._store.list(folder) for entry in page]

    def delete_folder(self, name: str) -> None:
        with self._failures():
            for page in self._store.list(name):
                self._store.delete([entry["path"] for entry in page])

    def sizes(self) -> dict[str, int]:
        return {entry["path"]: entry["size"] for entry in self._entries()}

    def _for(self, name: str) -> S3Store:
        """Returns a client whose timeout suits the file. A change waits for a record, and nobody for a segment."""
        return self._patient if name.startswith(LARGE_FILES) else self._store

    def _entries(self, after: str | None = None) -> Iterator[Any]:
        with self._failures():
            for page in self._store.list(offset=after):
                yield from page

    @contextmanager
    def _failures(self) -> Iterator[None]:
        try:
            yield
        except AlreadyExistsError:
            raise FileExistsError(errno.EEXIST, "It exists", self._url) from None
        except BaseError as error:
            cause = " ".join(str(error).partition("Debug source")[0].split())[:400].rstrip(".")
            raise BucketFailed(errno.EIO, cause, self._url) from None


Store = Folder | Bucket


class BucketFailed(OSError, SlotbookError):
    def __str__(self) -> str:
        return f"{self.filename} cannot be used: {self.strerror}. Check the bucket, its endpoint and the credentials."
