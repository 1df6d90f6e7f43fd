"""Gives a Ray node a lasting name and its own folders. This code runs on the node, in any of Ray's workers."""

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
from cluster.deploy import ray_internals, reaper, state_dir

NAME_LABEL = "slotbook/node"
"""An operator names a node with this label of Ray's. Without it the node has its host's name."""

_FILE = "raylet.json"


@dataclass(frozen=True)
class NodeIdentity:
    """A node's name and folders, and the raylet that has them. It is saved in the node's run folder."""

    node: str
    """Unlike Ray's id, this name stays the same when the node is started again."""
    paths: Paths
    ray_id: str = ""
    raylet_pid: int = 0
    raylet_start: float = 0

    @property
    def raylet_is_alive(self) -> bool:
        with suppress(psutil.Error):
            raylet = psutil.Process(self.raylet_pid)
            return raylet.create_time() == self.raylet_start and processes.is_alive(raylet)
        return False


_IDENTITY = TypeAdapter(NodeIdentity)


def register_node(config: ClusterConfig) -> NodeIdentity:
    """Returns the identity of the caller's node, which the first caller under each raylet creates.

    A second raylet on the same machine gets the same name with the next number after it.
    """
    context, raylet = ray.get_runtime_context(), psutil.Process(ray_internals.raylet_pid())
    name = state_dir.as_node_name(str(context.get_node_labels().get(NAME_LABEL) or socket.gethostname().split(".")[0]))
    shared = Paths.find(Path(config.state_dir) if config.state_dir else None)
    for node in (name if number == 1 else f"{name}-{number}" for number in count(1)):
        paths = replace(shared, node=node)
        identity = NodeIdentity(node, paths, context.get_node_id(), raylet.pid, raylet.create_time())
        with FileLock(f"{paths.run}.lock"):
            earlier = _registered(paths)
            if earlier and earlier.ray_id == identity.ray_id:
                return earlier
            if not (earlier and earlier.raylet_is_alive):
                _register(identity)
                return identity
    raise AssertionError


def unregister_node(config: ClusterConfig) -> None:
    """Kills what Slotbook started on the caller's node, and removes the node's run folder."""
    identity = register_node(config)
    processes.end_marked(processes.RUN_MARK, identity.ray_id, grace_s=0)
    shutil.rmtree(identity.paths.run)
    Path(f"{identity.paths.run}.lock").unlink(missing_ok=True)


def _registered(paths: Paths) -> NodeIdentity | None:
    """Returns the identity that is saved in this run folder, if there is one and the folder is this user's."""
    with suppress(FileNotFoundError):
        if state_dir.is_ours(paths.run):
            return _IDENTITY.validate_json((paths.run / _FILE).read_bytes())
    return None


def _register(identity: NodeIdentity) -> None:
    """Clears the run folder, saves the identity in it, and starts the node's reaper."""
    identity.paths.state.mkdir(parents=True, exist_ok=True, mode=0o700)
    state_dir.renew_run_folder(identity.paths)
    files.replace(identity.paths.run / _FILE, _IDENTITY.dump_json(identity))
    reaper.start_node_reaper(identity.raylet_pid, identity.ray_id, identity.paths.run, identity.paths.workspaces)
