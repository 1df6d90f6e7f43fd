"""Claiming a state directory, and the few things in it that are not the ledger's."""

import os
import re
import shutil
import socket
from collections.abc import Iterator, Set
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from cluster.common import files, processes
from cluster.common.errors import SlotbookError
from cluster.common.ids import new_secret
from cluster.common.paths import Paths
from cluster.runtime.engine_registry import EngineRegistry


@contextmanager
def claim(paths: Paths) -> Iterator[None]:
    """For one `up` at a time. The system releases the lock however its holder ends."""
    paths.state.mkdir(parents=True, exist_ok=True, mode=0o700)
    holder = paths.state / "up.pid"
    try:
        lock = FileLock(paths.state / "up.lock").acquire(timeout=0)
    except Timeout:
        who = f" (process {holder.read_text()})" if holder.exists() else ""
        raise SlotbookError(
            f"Another `slotbook up`{who} is using {paths.state}. Stop that one, or give this one its own "
            "--state-dir and --port."
        ) from None
    with lock:
        files.replace(holder, b"%d" % os.getpid())
        yield


def is_ours(folder: Path) -> bool:
    """Anyone can write to /tmp."""
    return not folder.is_symlink() and folder.stat().st_uid == os.getuid()


def renew_run_folder(paths: Paths) -> None:
    """Empty and private."""
    if paths.run.exists():
        if not is_ours(paths.run):
            raise SlotbookError(f"{paths.run} belongs to another user. Have it removed, or use another --state-dir.")
        for record in EngineRegistry(paths.run / "engines").records():  # of a run whose janitor was killed with it
            if record.process:
                processes.end_marked(processes.ENGINE_MARK, record.process.mark, grace_s=0)
        shutil.rmtree(paths.run)
    paths.run.mkdir(mode=0o700)


@contextmanager
def run_folder(paths: Paths) -> Iterator[None]:
    """It stays after an unexpected error, since Ray's logs are in it."""
    renew_run_folder(paths)
    files.keep_from_cleaners(paths.run)
    try:
        yield
    except (SlotbookError, KeyboardInterrupt):
        shutil.rmtree(paths.run, ignore_errors=True)
        raise
    shutil.rmtree(paths.run, ignore_errors=True)


def node_name(paths: Paths) -> str:
    """The host's name at the first start. Bookings name devices by it, and a container's name changes."""
    path = paths.state / "node"
    if not path.exists():
        return as_node_name(socket.gethostname().split(".")[0])
    if not re.fullmatch(r"[\w.-]+", name := path.read_text("utf-8-sig", "replace").strip()):
        raise SlotbookError(f"{path} is damaged. Move it elsewhere; the next start takes the name from the ledger.")
    return name


def as_node_name(text: str) -> str:
    return re.sub(r"[^\w-]", "-", text, flags=re.A)


def keep_node_name(paths: Paths, in_ledger: Set[str]) -> None:
    """A ledger that was restored here brings its node's name, and so the names of its devices."""
    if not (path := paths.state / "node").exists():
        files.replace(path, (min(in_ledger) if len(in_ledger) == 1 else node_name(paths)).encode())


def operator_key(paths: Paths, *, make: bool) -> tuple[str | None, str]:
    """The key, and where to find it. It leaves the environment, which Ray and the engines would inherit."""
    key, place = os.environ.pop("SLOTBOOK_ADMIN_KEY", "").strip(), "in SLOTBOOK_ADMIN_KEY"
    if not key:
        if not paths.operator_key.exists():
            if not make:
                return None, "as before; the ledger knows it"
            files.create(paths.operator_key, f"{new_secret()}\n".encode())
        key, place = paths.operator_key.read_text("utf-8-sig", "replace").strip(), f"in {paths.operator_key}"
    if not re.fullmatch(r"[!-~]+", key):
        raise SlotbookError(f"The operator's key {place} must be ASCII with no spaces. Change or remove it.")
    return key, place
