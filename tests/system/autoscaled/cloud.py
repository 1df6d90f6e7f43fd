"""Runs Ray's real autoscaler over a cloud whose machines are Ray nodes on this one."""

import json
import subprocess
from pathlib import Path

from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID, FakeMultiNodeProvider

from loadtest.ray_cluster import Node, RayCluster

IDLE_TIMEOUT_S = 6

_STEPS = ("initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray")


class AutoscaledCluster(RayCluster):
    """Starts only the head. The other nodes are the machines that the cloud can launch, each once."""

    def _start_command(self, node):
        command = super()._start_command(node)
        return [*command, f"--autoscaling-config={self._write_config()}"] if node is self.head else command

    def _environment(self, node):
        instance = FAKE_HEAD_NODE_ID if node is self.head else node.name
        settings = {"RAY_enable_autoscaler_v2": "1", "RAY_FAKE_CLUSTER": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
        settings |= {"RAY_CLOUD_INSTANCE_ID": instance, "PYTHONPATH": str(Path(__file__).parents[3])}
        kind = "ray.head.default" if node is self.head else "gpu"
        return super()._environment(node) | settings | {"RAY_NODE_TYPE_NAME": kind}

    def _write_config(self):
        machines = [
            {"name": n.name, "mark": n.mark, "command": self._start_command(n), "env": self._environment(n)}
            for n in self.nodes[1:]
        ]
        provider = {"type": "external", "module": f"{__name__}.Cloud", "machines": machines}
        provider |= {"use_node_id_as_ip": True, "disable_node_updaters": True, "disable_launch_config_check": True}
        kinds = {
            "ray.head.default": {"resources": {}, "node_config": {}, "max_workers": 0},
            "gpu": {"resources": {"GPU": 1}, "node_config": {}, "max_workers": 2},
        }
        config = {"cluster_name": "test", "provider": provider, "auth": {}, "idle_timeout_minutes": IDLE_TIMEOUT_S / 60}
        config |= {"available_node_types": kinds, "head_node_type": "ray.head.default", "max_workers": 2}
        config |= {f"{step}_commands": [] for step in _STEPS} | {"file_mounts": {}, "cluster_synced_files": []}
        (file := self.folder / "autoscaler.yaml").write_text(json.dumps(config))
        return file


class Cloud(FakeMultiNodeProvider):
    """Launches and ends those machines, from inside the autoscaler's process."""

    def __init__(self, provider_config, cluster_name):
        super().__init__(provider_config, cluster_name)
        self._machines = iter(provider_config["machines"])

    def _create_node_with_resources_and_labels(self, node_config, tags, count, resources, labels):
        machine = next(self._machines)
        subprocess.Popen(machine["command"], env=machine["env"])
        tags = {"ray-node-type": "worker", "ray-node-status": "up-to-date"} | tags
        with self.lock:
            self._nodes[machine["name"]] = {"tags": tags, "node": Node(machine["name"], 1, 0, mark=machine["mark"])}

    def _terminate_node(self, node):
        node["node"].kill()
