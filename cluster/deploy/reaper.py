"""Ends every process that Slotbook started, however `up` or a node's raylet ends, so that no engine keeps a GPU.

The reaper is a process of its own, and so survives even a SIGKILL of what it watches. It waits for its pipe from `up`
to close, or for the raylet to end, and then kills whatever bears its mark.
"""

import os
import secrets
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from cluster.common import files, processes


@contextmanager
def reaping_processes() -> Iterator[None]:
    """Marks every process that starts inside this block, and has them killed when the block or this process ends."""
    mark = secrets.token_hex(16)
    with subprocess.Popen([sys.executable, "-P", "-m", __name__, mark], stdin=subprocess.PIPE, start_new_session=True):
        os.environ.update(processes.mark(processes.RUN_MARK, mark))
        yield


def start_node_reaper(raylet_pid: int, mark: str, run: Path) -> None:
    """Starts a reaper that kills the marked processes once the raylet ends or the node's run folder is removed."""
    command = [sys.executable, "-P", "-m", __name__, mark, str(raylet_pid), str(run)]
    subprocess.run(command, stdin=subprocess.DEVNULL, start_new_session=True, check=True)


def _wait_for_raylet(raylet_pid: int, run: Path) -> None:
    raylet = psutil.Process(raylet_pid)
    files.keep_from_cleaners(run)
    if os.fork():  # Ray ends a worker's children with the worker, so the reaper must stop being one.
        sys.exit()
    while processes.is_alive(raylet) and run.exists():
        time.sleep(0.5)


if __name__ == "__main__":
    _wait_for_raylet(int(sys.argv[2]), Path(sys.argv[3])) if sys.argv[2:] else sys.stdin.read()
    processes.end_marked(processes.RUN_MARK, sys.argv[1], grace_s=0)
