"""Finds and ends the processes that Slotbook started, and no others.

A process is ours if it carries our mark, a random value in its environment that every descendant inherits. That still
holds once its parent has died, and never holds for an unrelated process that reuses its id.
"""

import os
import signal
import time
from contextlib import suppress

import psutil

RUN_MARK = "SLOTBOOK_RUN_MARK"
"""The variable that marks everything that one `slotbook up` starts, or the engines on one node of a cluster."""
ENGINE_MARK = "SLOTBOOK_ENGINE_MARK"
"""The variable that marks the processes of one generation of one engine."""
WORKSPACE_MARK = "SLOTBOOK_WORKSPACE_MARK"
"""The variable that marks the processes of one start of one workspace."""

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, *[signal.SIGHUP] * (signal.getsignal(signal.SIGHUP) != signal.SIG_IGN))
"""These stop a server in the foreground. Closing the terminal does so too, unless it runs under nohup."""

_KILL_WAIT_S = 10


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def mark(name: str, value: str) -> dict[str, str]:
    """Returns the environment variables that mark a process and its descendants."""
    # Without SPT_NOENV, a process that renames itself, as Ray's and vLLM's do, wipes its environment.
    return {name: value, "SPT_NOENV": "1"}


def marked(name: str, value: str) -> set[psutil.Process]:
    """Returns the living processes with this mark and their descendants, but never the calling process."""
    found = set()
    for pid in psutil.pids():
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            if process.environ().get(name) == value:
                found.add(process)
    for process in list(found):
        with suppress(psutil.Error):
            found.update(process.children(recursive=True))
    return {process for process in found if process.pid != os.getpid() and is_alive(process)}


def is_alive(process: psutil.Process) -> bool:
    try:
        # The first thread of a dying process reads as a zombie while the others still hold its memory.
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    except psutil.NoSuchProcess:
        return False


def is_running(pid: int | None, name: str, value: str) -> bool:
    """Says whether a process with this id and this mark lives. A start time is no proof, as it moves with the clock."""
    with suppress(psutil.Error):
        return pid is not None and (process := psutil.Process(pid)).environ().get(name) == value and is_alive(process)
    return False


def end_marked(name: str, value: str, *, grace_s: float) -> set[psutil.Process]:
    """Sends the marked processes SIGTERM, and SIGKILL after `grace_s`.

    It returns those that outlive SIGKILL, as a process that is stuck in a GPU driver can.
    """
    living = marked(name, value)
    for process in living:
        with suppress(psutil.Error):
            process.terminate()
    # Each round searches again, since a process may have forked meanwhile.
    living = _wait(living, grace_s) | marked(name, value)
    deadline = time.monotonic() + _KILL_WAIT_S  # On a starved node a search alone can take this long.
    while living and time.monotonic() < deadline:
        for process in living:
            with suppress(psutil.Error):
                process.kill()
        living = _wait(living, 0.5) | marked(name, value)
    return set(filter(is_alive, living))


def _wait(processes: set[psutil.Process], timeout_s: float) -> set[psutil.Process]:
    """Waits for the processes to end, and returns those that have not."""
    # psutil.wait_procs will not do, because it would reap a child that asyncio is waiting for.
    deadline = time.monotonic() + timeout_s
    while (processes := set(filter(is_alive, processes))) and time.monotonic() < deadline:
        time.sleep(0.01)
    return processes
