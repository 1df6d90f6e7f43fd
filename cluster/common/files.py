"""Writes files so that they are either whole or absent, even after a power cut."""

import fcntl
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def replace(path: Path, content: bytes) -> None:
    """Writes the file atomically and durably, replacing any that exists."""
    with _staged(path, content) as staged:
        staged.replace(path)


def create(path: Path, content: bytes) -> None:
    """Writes a new file atomically and durably. It raises FileExistsError rather than overwrite one."""
    with _staged(path, content) as staged:
        path.hardlink_to(staged)


def overwrite(path: Path, content: bytes) -> None:
    """Writes in place, which needs no sync and no new space. A power cut may leave the file stale or torn."""
    with open(path, "r+b", opener=lambda name, flags: os.open(name, flags | os.O_CREAT, 0o600)) as file:
        file.write(content)
        file.truncate()


def keep_from_cleaners(folder: Path) -> None:
    """Locks the folder until this process ends. systemd-tmpfiles deletes old files in /tmp unless it is locked."""
    fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_SH)


def sync(path: Path) -> None:
    """Flushes a file or a directory to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def _staged(path: Path, content: bytes) -> Iterator[Path]:
    """Yields a temporary file beside `path` that holds the content durably, and that only its owner can read."""
    path.parent.mkdir(parents=True, exist_ok=True)
    staged = path.with_name(f".{secrets.token_hex(8)}.tmp")
    try:
        staged.touch(mode=0o600)
        staged.write_bytes(content)
        sync(staged)
        yield staged
        sync(path.parent)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        staged.unlink(missing_ok=True)
