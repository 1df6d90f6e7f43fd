"""A node's reaper ends its owners and engines with the raylet, for which a sleeping process stands in."""

import os
import secrets
import signal
import subprocess
import sys
from contextlib import ExitStack

import pytest

from cluster.common import processes
from cluster.common.logged_command import LoggedCommand
from cluster.deploy.reaper import start_node_reaper
from tests.support.waiting import until

OWNER = """
import subprocess, sys
from pathlib import Path
from cluster.deploy.reaper import register_owner
register_owner(int(sys.argv[1]), sys.argv[2], Path(sys.argv[3]))
while True:
    engine = subprocess.Popen(["sleep", "600"], start_new_session=True)
    print("started", flush=True)
    engine.wait()
"""


@pytest.fixture
def mark():
    yield (mark := secrets.token_hex(16))
    processes.end_marked(processes.RUN_MARK, mark, grace_s=0)


@pytest.fixture
def spawn(mark):
    def spawn(*command):
        child = stack.enter_context(subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True))
        stack.callback(child.kill)
        return child

    with ExitStack() as stack:
        yield spawn


def test_an_owner_that_outlives_its_raylet_cannot_restart_its_engine(spawn, mark, tmp_path):
    raylet, stranger = spawn("sleep", 600), spawn("sleep", 600)
    start_node_reaper(raylet.pid, mark, tmp_path, tmp_path)
    owner = spawn(sys.executable, "-c", OWNER, raylet.pid, mark, tmp_path)
    assert owner.stdout.readline() == "started\n"
    raylet.kill()
    assert owner.stdout.readline() == ""
    assert owner.wait() == -signal.SIGKILL
    until(lambda: not processes.marked(processes.RUN_MARK, mark))
    assert stranger.poll() is None


def test_a_workspace_ends_with_its_raylet_and_its_stop_command_runs(spawn, mark, tmp_path):
    def command(*arguments):
        marks = {processes.RUN_MARK: mark, processes.WORKSPACE_MARK: mark}
        environment = {"HOME": str(tmp_path), "PATH": os.defpath}
        return LoggedCommand(list(arguments), environment, marks, str(tmp_path / "log"), str(tmp_path / "exit"))

    start_node_reaper((raylet := spawn("sleep", 600)).pid, mark, tmp_path, tmp_path)
    (saved := tmp_path / "gpu.stop").write_bytes(command("rm", "container").to_json())
    with command("sh", "-c", "touch container; sleep 600").start() as workspace:
        until((tmp_path / "container").exists)
        raylet.kill()
        until(lambda: workspace.poll() is not None)
    until(lambda: not saved.exists())
    assert (processes.marked(processes.WORKSPACE_MARK, mark), (tmp_path / "container").exists()) == (set(), False)


def test_an_owner_that_comes_after_its_raylet_has_ended_starts_nothing(spawn, mark, tmp_path):
    (raylet := spawn("sleep", 600)).kill()
    owner = spawn(sys.executable, "-c", OWNER, raylet.pid, mark, tmp_path)
    assert owner.stdout.readline() == ""
    assert owner.wait() == 1
