"""Ends every process that Slotbook started, however `up` or a node's raylet ends, so that no engine keeps a GPU.

The reaper is a process of its own, and so survives even a SIGKILL of what it watches. It waits for its pipe from `up`
to close, or for the raylet to end, and then kills whatever bears its mark.

Under `up` the owners bear the mark too. On an existing cluster Ray starts them without it, and they can outlive their
raylet by many seconds, which is long enough to restart an engine that the reaper has killed. So each owner leaves a
file in the run folder, and the reaper kills the owners before their engines.

Last, it runs the stop commands of workspaces, since a container bears no mark.
"""

import os
import secrets
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from cluster.common import files, processes
from cluster.common.errors import SlotbookError
from cluster.common.stop_commands import run_stop_commands


@contextmanager
def reaping_processes(workspaces: Path) -> Iterator[None]:
    """Marks every process that starts inside this block, and has them killed when the block or this process ends."""
    mark = secrets.token_hex(16)
    command = [sys.executable, "-P", "-m", __name__, mark, str(workspaces)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True):
        os.environ.update(processes.mark(processes.RUN_MARK, mark))
        yield


def start_node_reaper(raylet_pid: int, mark: str, run: Path, workspaces: Path) -> None:
    """Starts a reaper that kills the marked processes once the raylet ends or the node's run folder is removed."""
    command = [sys.executable, "-P", "-m", __name__, mark, str(workspaces), str(raylet_pid), str(run)]
    subprocess.run(command, stdin=subprocess.DEVNULL, start_new_session=True, check=True)


def register_owner(raylet_pid: int, mark: str, run: Path) -> None:
    """Has the node's reaper kill the calling process, and all that it starts from now on, once the raylet ends."""
    # The reaper sees the environment with which a process began, so this marks only the children.
    os.environ.update(processes.mark(processes.RUN_MARK, mark))
    files.replace(_owner_file(psutil.Process(), mark, run), b"")
    # The reaper looks for the file only after the raylet has ended, so it cannot miss an owner that passes this check.
    if not processes.is_alive(psutil.Process(raylet_pid)):
        raise SlotbookError("The node's raylet has ended.")


def _owner_file(process: psutil.Process, mark: str, run: Path) -> Path:
    return run / "owners" / f"{mark}-{process.pid}-{process.create_time()}"


def _reap_owners(raylet_pid: int, mark: str, run: Path) -> None:
    """Waits for the raylet to end or the run folder to be removed, and then kills the registered owners."""
    raylet = psutil.Process(raylet_pid)
    files.keep_from_cleaners(run)
    if os.fork():  # Ray ends a worker's children with the worker, so the reaper must stop being one.
        sys.exit()
    while processes.is_alive(raylet) and run.exists():
        time.sleep(0.5)
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if _owner_file(process, mark, run).exists():
                process.kill()


if __name__ == "__main__":
    _reap_owners(int(sys.argv[3]), sys.argv[1], Path(sys.argv[4])) if sys.argv[3:] else sys.stdin.read()
    processes.end_marked(processes.RUN_MARK, sys.argv[1], grace_s=0)
    run_stop_commands(Path(sys.argv[2]))
