"""A Ray node as Slotbook's home: its name and its folders. This runs on the node, in any of Ray's workers."""

import os
import shutil
import socket
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

import psutil
import ray
from filelock import FileLock
from pydantic import TypeAdapter

from cluster.common import files, processes
from cluster.common.paths import Paths
from cluster.config.schema import ClusterConfig
from cluster.deploy import janitor, state_dir

NAME_LABEL = "slotbook/node"

_FILE = "raylet.json"


@dataclass(frozen=True)
class Home:
    node: str
    """Unlike Ray's id for it, this is the same when it returns."""
    paths: Paths
    ray_id: str = ""
    raylet_pid: int = 0
    raylet_start: float = 0

    @property
    def is_inhabited(self) -> bool:
        try:
            raylet = psutil.Process(self.raylet_pid)
            return raylet.create_time() == self.raylet_start and processes.is_alive(raylet)
        except psutil.Error:
            return False


_HOME = TypeAdapter(Home)


def settle(config: ClusterConfig) -> Home:
    """The same for every caller under one raylet. Another raylet on the same machine gets the next number."""
    context, raylet = ray.get_runtime_context(), psutil.Process(int(os.environ["RAY_RAYLET_PID"]))
    name = state_dir.as_node_name(str(context.get_node_labels().get(NAME_LABEL) or socket.gethostname().split(".")[0]))
    shared = Paths.find(Path(config.state_dir) if config.state_dir else None)
    for node in (name if number == 1 else f"{name}-{number}" for number in count(1)):
        home = Home(node, replace(shared, node=node), context.get_node_id(), raylet.pid, raylet.create_time())
        with FileLock(f"{home.paths.run}.lock"):
            earlier = _occupant(home.paths)
            if earlier and earlier.ray_id == home.ray_id:
                return earlier
            if not (earlier and earlier.is_inhabited):
                _move_in(home)
                return home
    raise AssertionError


def vacate(config: ClusterConfig) -> None:
    home = settle(config)
    processes.end_marked(processes.RUN_MARK, home.ray_id, grace_s=0)
    shutil.rmtree(home.paths.run)
    Path(f"{home.paths.run}.lock").unlink(missing_ok=True)


def _occupant(paths: Paths) -> Home | None:
    with suppress(FileNotFoundError):
        if state_dir.is_ours(paths.run):
            return _HOME.validate_json((paths.run / _FILE).read_bytes())
    return None


def _move_in(home: Home) -> None:
    home.paths.state.mkdir(parents=True, exist_ok=True, mode=0o700)
    state_dir.renew_run_folder(home.paths)
    files.replace(home.paths.run / _FILE, _HOME.dump_json(home))
    janitor.watch(home.raylet_pid, home.ray_id, home.paths.run)
