"""Runs real Ray nodes on this machine, and deploys Slotbook on them with the real `ray job submit`.

The chaos run and the tests of several nodes use it.
"""

import json
import os
import secrets
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from itertools import count
from pathlib import Path
from typing import Any, Self

import httpx
import psutil

from cluster.common import processes
from cluster.common.paths import Paths
from cluster.common.units import MIB
from cluster.deploy import ray_internals
from cluster.deploy.node_identity import NAME_LABEL
from cluster.deploy.ray_internals import ray_environment
from loadtest.harness import wait_until

BIN = Path(sys.executable).parent

_MARK = "SLOTBOOK_NODE_MARK"
_STARTED = "Ray runtime started"
_OBJECT_STORE_BYTES = 80 * MIB


@dataclass
class Node:
    """One Ray node, whose processes are found by a mark in their environment."""

    name: str
    gpus: int
    port: int
    """The port of Slotbook's endpoint on this node."""
    address: str = "127.0.0.1"
    front: str | None = None
    """The address at which clients reach the node, if it differs from the one that the other nodes use."""
    enter: Sequence[str] = ()
    """The prefix that runs a command in the node's network namespace, which must have no route out."""
    labels: Mapping[str, str] = field(default_factory=dict)
    mark: str = field(default_factory=lambda: secrets.token_hex(8))

    @property
    def url(self) -> str:
        return f"http://{self.front or self.address}:{self.port}"

    def processes(self, title: str = "") -> set[psutil.Process]:
        """Returns the node's processes whose command line contains `title`."""
        found = set()
        for process in processes.marked(_MARK, self.mark):
            with suppress(psutil.NoSuchProcess):
                found |= {process} if title in " ".join(process.cmdline()) else set()
        return found

    def kill(self) -> None:
        """Kills all of the node's processes at once, as a power cut does."""
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        processes.end_marked(_MARK, self.mark, grace_s=0)


class RayCluster:
    """A cluster whose first node is the head. `ports` are two free ports, for Ray's GCS and its dashboard."""

    def __init__(
        self,
        folder: Path,
        nodes: Sequence[Node],
        ports: Sequence[int],
        env: Mapping[str, str],
        longest_run: timedelta = timedelta(minutes=30),
    ) -> None:
        self.folder, self.nodes, self.head = folder, nodes, nodes[0]
        self.state = folder / "state"
        self._ports, self._longest_run = ports, longest_run
        self._env = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "SLOTBOOK_"))}
        self._env |= {"PATH": f"{BIN}:{os.environ['PATH']}", "SLOTBOOK_CACHE_DIR": str(Paths.find().cache), **env}
        self._children: list[subprocess.Popen[bytes]] = []
        self._starts: dict[str, subprocess.Popen[bytes]] = {}
        self._jobs = (f"job-{number}" for number in count(1))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.kill()
        for node in self.nodes:
            for paths in (self._ray_paths(node), self.paths(node)):
                shutil.rmtree(paths.run, ignore_errors=True)
                Path(f"{paths.run}.lock").unlink(missing_ok=True)

    def kill(self) -> None:
        for node in self.nodes:
            node.kill()
        for child in self._children:
            child.wait()

    def paths(self, node: Node) -> Paths:
        return Paths(self.state.resolve(), Paths.find().cache, node.name)

    def start(self, node: Node) -> None:
        """Starts a node and waits for it, since nodes that start together on one machine choose the same sockets."""
        (log := self._log(node.name)).touch()
        earlier = log.read_text().count(_STARTED)
        self._starts[node.name] = self._spawn(
            node.name, [*node.enter, *self._start_command(node)], self._environment(node)
        )
        wait_until(lambda: log.read_text().count(_STARTED) > earlier or not self.is_running(node))
        if not self.is_running(node):
            raise RuntimeError(f"Ray did not start on {node.name}:\n{log.read_text()}")

    def is_running(self, node: Node) -> bool:
        return node.name in self._starts and self._starts[node.name].poll() is None

    def config_file(self, name: str, config: Mapping[str, Any]) -> Path:
        where = {"host": "0.0.0.0" if self.head.enter else "127.0.0.1", "port": self.head.port}
        cluster = {**where, "state_dir": str(self.state), "simulate": True, **config.get("cluster", {})}
        (file := self.folder / f"{name}.yaml").write_text(json.dumps({**config, "cluster": cluster}))
        return file

    def submit(self, command: str, config: Mapping[str, Any]) -> str:
        """Submits a `slotbook` command as a Ray job, and returns the job's id."""
        file = self.config_file(job := next(self._jobs), config)
        self.run(
            "ray", "job", "submit", "--no-wait", "--submission-id", job, "--", "slotbook", command, "--config", file
        )
        return job

    def output(self, job: str) -> str:
        # This avoids session_latest, which Ray removes for a moment whenever a driver connects.
        logs = self._ray_paths(self.head).run.glob(f"ray/session_2*/logs/job-driver-{job}.log")
        return "".join(log.read_text() for log in logs)

    def run(self, program: str, *arguments: str | Path) -> str:
        """Runs a program on the head, and returns its output."""
        command, environment = [*self.head.enter, BIN / program, *arguments], self._client_environment()
        done = subprocess.run(command, env=environment, cwd=self.folder, capture_output=True, text=True, timeout=300)
        if done.returncode:
            raise RuntimeError(f"{program} {arguments[0]} failed:\n{done.stdout}{done.stderr}")
        return done.stdout

    def spawn(self, name: str, *command: str | Path) -> None:
        """Starts a command on the head, where it runs until the head is killed."""
        self._spawn(name, [*self.head.enter, *command], self._client_environment())

    def get_dashboard(self, path: str) -> Any:
        """Returns the JSON that Ray's dashboard serves at this path."""
        url = f"http://{self.head.front or '127.0.0.1'}:{self._ports[1]}{path}"
        headers = {"authorization": f"Bearer {self._ray_paths(self.head).ray_token.read_text()}"}
        return httpx.get(url, headers=headers, timeout=60, trust_env=False).raise_for_status().json()

    def logs(self) -> list[Path]:
        """Returns Ray's log folders, of which there is one for each start of the head."""
        return sorted((self._ray_paths(self.head).run / "ray").glob("session_2*/logs"))

    @property
    def _gcs(self) -> str:
        return f"{self.head.address}:{self._ports[0]}"

    def _spawn(
        self, name: str, command: Sequence[str | Path], environment: Mapping[str, str]
    ) -> subprocess.Popen[bytes]:
        with self._log(name).open("a") as log:
            self._children.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log, cwd=self.folder))
        return self._children[-1]

    def _client_environment(self) -> dict[str, str]:
        addresses = {"RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{self._ports[1]}", "RAY_ADDRESS": self._gcs}
        return self._environment(self.head) | addresses

    def _start_command(self, node: Node) -> list[str]:
        labels, temp = {NAME_LABEL: node.name, **node.labels}, str(self._ray_paths(self.head).run / "ray")
        if node is not self.head and not node.enter:
            sizes = {"num_cpus": 0, "num_gpus": node.gpus, "object_store_memory": _OBJECT_STORE_BYTES}
            place = {"gcs_address": self._gcs, "node_ip_address": node.address, "dashboard_agent_listen_port": 0}
            return [
                sys.executable,
                "-c",
                ray_internals.LOOPBACK_WORKER,
                json.dumps({**sizes, **place, "labels": labels}),
            ]
        role = [f"--address={self._gcs}"]
        if node is self.head:
            role = ["--head", f"--port={self._ports[0]}", f"--dashboard-port={self._ports[1]}", f"--temp-dir={temp}"]
            role += ["--dashboard-host=0.0.0.0"] if node.enter else []
        return [
            *(str(BIN / "ray"), "start", "--block", *role, f"--node-ip-address={node.address}"),
            *("--num-cpus=0", f"--num-gpus={node.gpus}", f"--object-store-memory={_OBJECT_STORE_BYTES}"),
            *("--dashboard-agent-listen-port=0", "--min-worker-port=0", "--max-worker-port=0"),
            f"--labels={','.join(f'{name}={value}' for name, value in labels.items())}",
        ]

    def _environment(self, node: Node) -> dict[str, str]:
        (paths := self._ray_paths(node)).run.mkdir(mode=0o700, exist_ok=True)
        settings = ray_environment(paths) | ray_internals.haproxy_environment(paths, self._longest_run)
        if node.enter:  # The namespace has no route out, so the node need not be kept on loopback.
            del settings[ray_internals.LOOPBACK_ONLY]
        elif node is not self.head:
            settings[ray_internals.WORKER_PROXY_PORT] = str(node.port)
        settings[ray_internals.METRICS_PORT] = str(node.port + 1000)
        settings[ray_internals.FALLBACK_PROXY_PORT] = str(self.head.port + 3000)
        return self._env | settings | processes.mark(_MARK, node.mark) | {"PYTHONUNBUFFERED": "1"}

    def _ray_paths(self, node: Node) -> Paths:
        """Returns paths in which all nodes share one token, and each has its own sockets."""
        return Paths(self.folder.resolve() / "ray", Paths.find().cache, node.name)

    def _log(self, name: str) -> Path:
        return self.folder / f"{name}.log"
