"""Claims a state directory, and manages its run folder, the node's name and the operator's key."""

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
from cluster.common.stop_commands import run_stop_commands
from cluster.runtime.engine_registry import EngineRegistry
from cluster.runtime.workspace import end_recorded_workspaces


@contextmanager
def claim(paths: Paths, command: str = "up") -> Iterator[None]:
    """Locks the state directory for one command at a time. The system releases the lock however its holder ends."""
    paths.state.mkdir(parents=True, exist_ok=True, mode=0o700)
    pid_file = paths.state / "up.pid"
    try:
        lock = FileLock(paths.state / "up.lock").acquire(timeout=0)
    except Timeout:
        who = f" (process {pid_file.read_text()})" if pid_file.exists() else ""
        raise SlotbookError(
            f"Another `slotbook {command}`{who} is using {paths.state}. Stop that one, or give this one its own "
            f"--state-dir{' and --port' * (command == 'up')}."
        ) from None
    with lock:
        files.replace(pid_file, b"%d" % os.getpid())
        yield


def is_ours(folder: Path) -> bool:
    """Says whether this user made the folder. It lies in /tmp, where anyone could have."""
    return not folder.is_symlink() and folder.stat().st_uid == os.getuid()


def renew_run_folder(paths: Paths) -> None:
    """Makes the run folder empty and private, after killing any engines and workspaces that are recorded in it."""
    if paths.run.exists():
        if not is_ours(paths.run):
            raise SlotbookError(f"{paths.run} belongs to another user. Have it removed, or use another --state-dir.")
        # Engines are left only if the last run's reaper was killed with it.
        for record in EngineRegistry(paths.run / "engines").records():
            if record.process:
                processes.end_marked(processes.ENGINE_MARK, record.process.mark, grace_s=0)
        end_recorded_workspaces(paths)
        shutil.rmtree(paths.run)
    run_stop_commands(paths.workspaces)
    paths.run.mkdir(mode=0o700)


@contextmanager
def run_folder(paths: Paths) -> Iterator[None]:
    """Provides a fresh run folder for the block. It is kept after an unexpected error, since Ray's logs are in it."""
    renew_run_folder(paths)
    files.keep_from_cleaners(paths.run)
    try:
        yield
    except (SlotbookError, KeyboardInterrupt):
        shutil.rmtree(paths.run, ignore_errors=True)
        raise
    shutil.rmtree(paths.run, ignore_errors=True)


def node_name(paths: Paths) -> str:
    """Returns the host's name as of the first start. Bookings name devices by it, and a container's name changes."""
    path = paths.state / "node"
    if not path.exists():
        return as_node_name(socket.gethostname().split(".")[0])
    if not re.fullmatch(r"[\w.-]+", name := path.read_text("utf-8-sig", "replace").strip()):
        raise SlotbookError(f"{path} is damaged. Move it elsewhere; the next start takes the name from the ledger.")
    return name


def as_node_name(text: str) -> str:
    return re.sub(r"[^\w-]", "-", text, flags=re.A)


def keep_node_name(paths: Paths, in_ledger: Set[str]) -> None:
    """Saves the node's name, once. A ledger that was restored here brings its own, and so keeps its devices' names."""
    if not (path := paths.state / "node").exists():
        files.replace(path, (min(in_ledger) if len(in_ledger) == 1 else node_name(paths)).encode())


def operator_key(paths: Paths, *, make: bool) -> tuple[str | None, str]:
    """Returns the operator's key, and words that say where to find it. With `make`, a missing key is created.

    The key is taken out of the environment, which Ray and the engines would inherit.
    """
    key, source = os.environ.pop("SLOTBOOK_ADMIN_KEY", "").strip(), "in SLOTBOOK_ADMIN_KEY"
    if not key:
        if not paths.operator_key.exists():
            if not make:
                return None, "as before; the ledger knows it"
            files.create(paths.operator_key, f"{new_secret()}\n".encode())
        key, source = paths.operator_key.read_text("utf-8-sig", "replace").strip(), f"in {paths.operator_key}"
    if not re.fullmatch(r"[!-~]+", key):
        raise SlotbookError(f"The operator's key {source} must be ASCII with no spaces. Change or remove it.")
    return key, source
