"""Keeps the model cache within its quota and its disk, by evicting the least recently used folders.

The cache has one folder for each source. Other state directories use it from other processes, so the holds that prevent
eviction and the reservations of space are in files.
"""

import fcntl
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path

from filelock import FileLock

from cluster.common.errors import SlotbookError
from cluster.common.units import format_size
from cluster.config.schema import CacheConfig


class CacheDisk:
    """Holds, reserves and evicts the folders of the cache."""

    def __init__(self, root: Path, limits: CacheConfig) -> None:
        self._root = root
        self.limits = limits
        self._locks = root / ".locks"

    def hold(self, folder: Path) -> FileIO:
        """Keeps the folder from eviction until the result is closed, or its process ends."""
        hold = self._open_hold(folder)
        fcntl.flock(hold, fcntl.LOCK_SH)
        return hold

    def note_use(self, folder: Path) -> None:
        """Marks the folder as just used, so that it is evicted last."""
        self._hold_file(folder).touch()

    @contextmanager
    def reserved(self, folder: Path, need_bytes: int, purpose: str) -> Iterator[None]:
        """Reserves space for a held folder to grow by `need_bytes`, on which no other download can then count."""
        reservation = self._locks / f"{folder.name}.promised"
        with FileLock(self._locks / "space"):
            self._free_space(folder, need_bytes, purpose)
            folder.mkdir(exist_ok=True)
            reservation.write_text(str(_size(folder) + need_bytes))
        try:
            yield
        finally:
            reservation.unlink(missing_ok=True)

    def _free_space(self, growing: Path, need_bytes: int, purpose: str) -> None:
        """Evicts until `need_bytes` fit beside all other reservations, or raises an error that names the limit."""
        folders = [path for path in self._root.glob("[!.]*") if path != growing]
        unused = sorted(filter(self._is_unused, folders), key=lambda folder: self._hold_file(folder).stat().st_mtime_ns)
        reserved_sizes = {folder: self._reserved_size(folder) for folder in folders if folder not in unused}
        # Each is measured only once, since some are growing.
        sizes = {folder: _size(folder) for folder in [*folders, growing]}
        to_come = need_bytes + sum(max(0, size - sizes[folder]) for folder, size in reserved_sizes.items())
        stored, free = sum(sizes.values()), shutil.disk_usage(self._root).free
        over_quota = 0 if self.limits.quota is None else stored + to_come - self.limits.quota
        under_min_free = self.limits.min_free + to_come - free

        short, evictable = max(over_quota, under_min_free), sum(sizes[folder] for folder in unused)
        if short <= evictable:  # Otherwise evicting would be in vain.
            while short > 0 and unused:
                short -= self._evict(unused.pop(0))
        if short <= 0:
            return
        if over_quota > under_min_free:
            raise SlotbookError(
                f"The cache's quota of {format_size(self.limits.quota or 0)} has no room for {purpose}: it needs "
                f"{format_size(need_bytes)} more, and {format_size(stored - evictable)} is in use. Raise "
                "cache.quota, or a host's --disk, or unload a model."
            )
        raise SlotbookError(
            f"The disk is too full for {purpose}: it needs {format_size(need_bytes)} and "
            f"{format_size(self.limits.min_free)} to spare, and {self._root} has {format_size(free)} free. "
            "Free some space, or set SLOTBOOK_CACHE_DIR to a larger disk."
        )

    def _reserved_size(self, folder: Path) -> int:
        with suppress(FileNotFoundError, ValueError):
            return int((self._locks / f"{folder.name}.promised").read_text())
        return 0

    def _is_unused(self, folder: Path) -> bool:
        with self._open_hold(folder) as hold:
            return _try_exclusive_lock(hold)

    def _evict(self, folder: Path) -> int:
        """Removes the folder unless it has just been held, and returns the bytes freed."""
        with self._open_hold(folder) as hold:
            if not _try_exclusive_lock(hold):
                return 0
            size = _size(folder)
            shutil.rmtree(folder)
            return size

    def _open_hold(self, folder: Path) -> FileIO:
        self._locks.mkdir(parents=True, exist_ok=True)
        return FileIO(self._hold_file(folder), "a")

    def _hold_file(self, folder: Path) -> Path:
        return self._locks / f"{folder.name}.hold"


def _try_exclusive_lock(hold: FileIO) -> bool:
    with suppress(BlockingIOError):
        fcntl.flock(hold, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def _size(folder: Path) -> int:
    size = 0
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError):  # A download that is running renames its files.
            size += path.stat().st_size if path.is_file() else 0
    return size
