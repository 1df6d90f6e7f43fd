"""Downloads files from the hub, resuming where an earlier attempt stopped, and checks files against their hashes."""

import hashlib
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from cluster.common import files
from cluster.common.errors import SlotbookError
from cluster.models import hub
from cluster.models.listing import ModelFile
from cluster.protocol.models import FetchProgress, OnProgress

_PAUSES_S = (0.5, 2, 5)
_BLOCK_BYTES = 8 << 20
_TICK_S = 0.02


@dataclass(frozen=True)
class DigestCache:
    """Remembers each file's hash for as long as the file is untouched, since weights take minutes to read.

    The hashes are small files in one folder, so they last across processes and restarts.
    """

    folder: Path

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
        return self.folder / hashlib.sha256(bytes(path)).hexdigest()


def _stamp(path: Path) -> str:
    """Returns a text that changes whenever the file does."""
    # Any write moves ctime, and nothing can set it back.
    status = path.stat()
    # The ctime moves in ticks, though, so a write within the same tick as the last would go unnoticed.
    if abs(time.time() - status.st_ctime) < _TICK_S:
        time.sleep(_TICK_S)
    return f"{status.st_ino}:{status.st_size}:{status.st_ctime_ns}"


def partial_of(path: Path) -> Path:
    """Returns the name that a file has until it is whole and checked."""
    return path.with_name(f"{path.name}.partial")


def download(
    repo: str, commit: str, file: ModelFile, path: Path, digests: DigestCache, on_progress: OnProgress
) -> None:
    """Downloads a file, which appears at `path` only once its hash matches."""
    partial = partial_of(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    for _ in range(2):  # The part that was resumed may have been damaged, so there is one more try from the start.
        _complete(repo, commit, file, partial, on_progress)
        if digests.matches(partial, file, on_progress):
            digests.publish(partial, path, file.sha256)
            return
        partial.unlink()
        digests.forget(partial)
    raise SlotbookError(
        f"{file.name} of {repo} arrived twice with a size or hash other than the hub lists. Check any "
        "proxy or mirror between here and the hub, then try again."
    )


def _complete(repo: str, commit: str, file: ModelFile, partial: Path, on_progress: OnProgress) -> None:
    """Appends the rest of the file. It gives up only after several failures in a row that brought no bytes."""
    failures = 0
    with partial.open("ab") as output:
        while (start := output.tell()) < file.size:
            try:
                for chunk in hub.read(repo, commit, file, start=start):
                    output.write(chunk)
                    on_progress(FetchProgress("downloading", file.name, output.tell(), file.size))
                    if output.tell() > file.size:
                        break
                return
            except hub.HubBusy:
                raise  # It has been waited for long enough.
            except hub.HubUnreachable:
                failures = 0 if output.tell() > start else failures + 1
                if failures == len(_PAUSES_S):
                    raise
                # This call lets a cancellation end the retries.
                on_progress(FetchProgress("downloading", file.name, output.tell(), file.size))
                time.sleep(_PAUSES_S[failures])
