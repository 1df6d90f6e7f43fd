"""Ends all that Slotbook started, however `up` or a node's raylet ends: even SIGKILL leaves no engine on a GPU.

It is a process of its own, which waits for the pipe from `up` to close, or for the raylet to go.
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
    """Marks every process that starts within it."""
    mark = secrets.token_hex(16)
    with subprocess.Popen([sys.executable, "-P", "-m", __name__, mark], stdin=subprocess.PIPE, start_new_session=True):
        os.environ.update(processes.mark(processes.RUN_MARK, mark))
        yield


def start_node_reaper(raylet_pid: int, mark: str, run: Path) -> None:
    """It goes with the node's run folder, too."""
    command = [sys.executable, "-P", "-m", __name__, mark, str(raylet_pid), str(run)]
    subprocess.run(command, stdin=subprocess.DEVNULL, start_new_session=True, check=True)


def _wait_for_raylet(raylet_pid: int, run: Path) -> None:
    raylet = psutil.Process(raylet_pid)
    files.keep_from_cleaners(run)
    if os.fork():  # Ray ends a worker's children with it
        sys.exit()
    while processes.is_alive(raylet) and run.exists():
        time.sleep(0.5)


if __name__ == "__main__":
    _wait_for_raylet(int(sys.argv[2]), Path(sys.argv[3])) if sys.argv[2:] else sys.stdin.read()
    processes.end_marked(processes.RUN_MARK, sys.argv[1], grace_s=0)
