"""Writes that are whole or absent, even across a power cut."""

import fcntl
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def replace(path: Path, content: bytes) -> None:
    with _staged(path, content) as staged:
        staged.replace(path)


def create(path: Path, content: bytes) -> None:
    """Raises FileExistsError rather than overwrite."""
    with _staged(path, content) as staged:
        path.hardlink_to(staged)


def overwrite(path: Path, content: bytes) -> None:
    """Writes in place, so it needs no sync and no new space. A power cut may leave it stale or torn."""
    with open(path, "r+b", opener=lambda name, flags: os.open(name, flags | os.O_CREAT, 0o600)) as file:
        file.write(content)
        file.truncate()


def keep_from_cleaners(folder: Path) -> None:
    """While this process lives. systemd-tmpfiles deletes what is old in /tmp, unless its folder is locked."""
    fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_SH)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def _staged(path: Path, content: bytes) -> Iterator[Path]:
    """The content, durable and private to its owner, under a passing name beside `path`."""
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
