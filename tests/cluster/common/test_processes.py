"""Marked processes are found and ended, however slow the node is and whatever its clock does."""

import secrets
import signal
import subprocess
import time
from types import SimpleNamespace

import psutil
import pytest

from cluster.common import processes

NAME = processes.WORKSPACE_MARK


@pytest.fixture
def stubborn():
    """Gives a marked process that ignores SIGTERM, and its mark."""
    mark, script = secrets.token_hex(16), "trap '' TERM; echo; read line"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["/bin/sh", "-c", script], env=processes.mark(NAME, mark), **pipes) as process:
        process.stdout.readline()
        yield process, mark


def test_a_process_is_killed_even_if_each_search_for_it_takes_a_minute(stubborn, monkeypatch):
    (process, mark), marked, searches = stubborn, processes.marked, []
    clock = SimpleNamespace(sleep=time.sleep, monotonic=lambda: time.monotonic() + 60 * len(searches))
    monkeypatch.setattr(processes, "time", clock)
    monkeypatch.setattr(processes, "marked", lambda *mark: searches.append(mark) or marked(*mark))
    processes.end_marked(NAME, mark, grace_s=0)
    process.stdin.close()
    assert process.wait() == -signal.SIGKILL


def test_a_process_is_known_by_its_mark_after_the_clock_was_set(stubborn, monkeypatch):
    process, mark = stubborn
    monkeypatch.setattr(psutil.Process, "create_time", lambda _: 0)
    assert [processes.is_running(process.pid, NAME, one) for one in (mark, "another")] == [True, False]
