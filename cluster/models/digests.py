"""Hashes files, and remembers each hash for as long as its file is untouched, since weights take minutes to read."""

import hashlib
import time
from contextlib import suppress
from pathlib import Path

from cluster.common import files
from cluster.models.listing import ModelFile
from cluster.protocol.models import FetchProgress, OnProgress

_BLOCK_BYTES = 8 << 20
_TICK_S = 0.02


class DigestCache:
    """A folder with a small file for each hash, so that hashes are remembered across processes and restarts."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def matches(self, path: Path, expected: ModelFile, on_progress: OnProgress) -> bool:
        """Says whether the file exists with the size and hash that the hub lists."""
        if not path.is_file() or path.stat().st_size != expected.size:
            return False
        if expected.sha256:
            return self.sha256(path, on_progress) == expected.sha256
        blob = b"blob %d\0%b" % (expected.size, path.read_bytes())
        return hashlib.sha1(blob, usedforsecurity=False).hexdigest() == expected.git_sha1

    def sha256(self, path: Path, on_progress: OnProgress) -> str:
        stamp = _stamp(path)
        with suppress(FileNotFoundError):
            cached_stamp, _, digest = self._cache_file(path).read_text().partition(" ")
            if cached_stamp == stamp:
                return digest
        hasher, size = hashlib.sha256(), path.stat().st_size
        with path.open("rb") as file:
            while block := file.read(_BLOCK_BYTES):
                hasher.update(block)
                on_progress(FetchProgress("verifying", path.name.removesuffix(".partial"), file.tell(), size))
        files.replace(self._cache_file(path), f"{stamp} {hasher.hexdigest()}".encode())
        return hasher.hexdigest()

    def publish(self, partial: Path, path: Path, sha256: str | None) -> None:
        """Gives a checked file its real name, and carries its hash over so that it need not be read again."""
        files.sync(partial)
        partial.replace(path)
        self.forget(partial)
        if sha256:
            files.replace(self._cache_file(path), f"{_stamp(path)} {sha256}".encode())

    def forget(self, path: Path) -> None:
        self._cache_file(path).unlink(missing_ok=True)

    def _cache_file(self, path: Path) -> Path:
        return self._folder / hashlib.sha256(bytes(path)).hexdigest()


def _stamp(path: Path) -> str:
    """Returns a text that changes whenever the file does."""
    # Any write moves ctime, and nothing can set it back.
    status = path.stat()
    # The ctime moves in ticks, though, so a write within the same tick as the last would go unnoticed.
    if abs(time.time() - status.st_ctime) < _TICK_S:
        time.sleep(_TICK_S)
    return f"{status.st_ino}:{status.st_size}:{status.st_ctime_ns}"
