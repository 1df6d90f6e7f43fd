"""Ends all that `slotbook up` started, however `up` itself ends: even SIGKILL leaves no engine on a GPU.

It is a process of its own, which waits for the pipe from `up` to close.
"""

import os
import secrets
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from cluster import processes


@contextmanager
def janitor() -> Iterator[None]:
    """Marks every process that starts within it."""
    mark = secrets.token_hex(16)
    with subprocess.Popen([sys.executable, "-P", "-m", __name__, mark], stdin=subprocess.PIPE, start_new_session=True):
        os.environ.update(processes.mark(processes.RUN_MARK, mark))
        yield


if __name__ == "__main__":
    sys.stdin.read()
    processes.end_marked(processes.RUN_MARK, sys.argv[1], grace_s=0)
