"""Starts and stops the processes that a benchmark measures: Slotbook, simulated engines and other servers."""

import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import httpx
import psutil

from cluster.common.ports import PortClaims

CREDIT = 1000
"""Each benchmark tenant starts with this much prepaid credit."""
PRICES = {"input_mtok": "0.10", "output_mtok": "0.20", "seat_tok_s_hour": "0.01"}
USAGE_RECORDED_WITHIN_S = 6
"""This long after an answer, its usage has been shipped and recorded."""

_READY_WITHIN_S = 600
_CLAIMS = PortClaims()
_Found = TypeVar("_Found")


@dataclass(frozen=True)
class Target:
    """A server, model and key to which one tenant sends its requests."""

    url: str
    model: str
    key: str = "none"
    process: psutil.Process | None = None
    """The root of the processes that stand between the client and the engine, or None if there are none."""
    keeps_connections: bool = True
    headers: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Slotbook:
    """A running `slotbook up`, with an operator's client for its control API."""

    url: str
    key: str
    """The key of a prepaid tenant, so that budgets and metering are part of what is measured."""
    operator: httpx.Client
    process: psutil.Process
    state: Path

    def tenant(self, name: str, credit: int = CREDIT) -> str:
        """Creates a prepaid tenant, and returns its key."""
        self.operator.post("/tenants", json={"name": name, "credit": credit}).raise_for_status()
        return str(self.operator.post(f"/tenants/{name}/keys", json={}).raise_for_status().json()["key"])

    def target(self, model: str, key: str | None = None) -> Target:
        return Target(self.url, model, key or self.key, self.process)

    def engines(self, model: str | None = None) -> list[Any]:
        models = self.operator.get("/models").raise_for_status().json()["data"]
        return [engine for one in models if model in (None, one["name"]) for engine in one["engines"]]

    def wait_for_profiles(self, exclusive: Collection[str] = ()) -> dict[str, float]:
        """Waits until every engine is profiled, and the providers of these models. Returns each model's seconds.

        Before that a seat is refused, and the profiler's requests add load.
        """
        began_s, took_s = time.monotonic(), dict[str, float]()

        def are_all_profiled() -> bool:
            models = self.operator.get("/models").raise_for_status().json()["data"]
            models = [one for one in models if one["task"] == "generate"]  # No other is profiled.
            replicas = {one["name"]: one["providers" if one["name"] in exclusive else "engines"] for one in models}
            for name, found in replicas.items():
                if all(replica["profile"] for replica in found):
                    took_s.setdefault(name, time.monotonic() - began_s)
            return len(took_s) == len(models)

        wait_until(are_all_profiled, every_s=0.5, within_s=_READY_WITHIN_S)
        return took_s

    def book_seat(self, key: str, model: str, **terms: float) -> httpx.Response:
        """Returns the answer to a tenant's booking for now. Unless that is a refusal, the seat is active by then."""
        with client(f"{self.url}/api", key) as tenant:
            answer = tenant.post("/bookings", json={"kind": "seat", "model": model, "duration": "2h", **terms})
            if answer.is_success:
                path = f"/bookings/{answer.json()['id']}"
                wait_until(lambda: tenant.get(path).json()["state"] == "active", every_s=0.2)
        return answer


@contextmanager
def serving(command: Sequence[str], port: int, ready_path: str, **environment: str) -> Iterator[psutil.Process]:
    """Starts a server, waits until `ready_path` answers, and stops the server when the block ends."""
    # This fails if the port is taken, so that no other program is measured by mistake.
    socket.create_server(("127.0.0.1", port)).close()
    with subprocess.Popen(command, env=os.environ | environment, stdout=subprocess.DEVNULL) as process:
        try:
            deadline = time.monotonic() + _READY_WITHIN_S
            while not _is_ready(f"http://127.0.0.1:{port}{ready_path}"):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise SystemExit(f"{command[0]} did not start.")
                time.sleep(0.1)
            yield psutil.Process(process.pid)
        finally:
            process.terminate()


@contextmanager
def slotbook(config: dict[str, Any], *flags: str, port: int = 17_800, state: Path | None = None) -> Iterator[Slotbook]:
    """Runs `slotbook up` with this configuration, in a temporary state directory unless `state` is given."""
    url, operator_key = f"http://127.0.0.1:{port}", secrets.token_hex(16)
    with tempfile.TemporaryDirectory() as folder:
        file, state = Path(folder) / "slotbook.yaml", state or Path(folder) / "state"
        file.write_text(json.dumps({"capacity": {"gpus_at_once": 1000}} | config))
        command = [str(Path(sys.executable).with_name("slotbook")), "up", f"--config={file}", f"--state-dir={state}"]
        with (
            serving([*command, f"--port={port}", *flags], port, "/readyz", SLOTBOOK_ADMIN_KEY=operator_key) as process,
            client(f"{url}/api", operator_key) as operator,
        ):
            if operator.get("/tenants/bench").is_error:
                operator.post("/tenants", json={"name": "bench", "credit": CREDIT}).raise_for_status()
            yield Slotbook(url, operator.post("/tenants/bench/keys", json={}).json()["key"], operator, process, state)


@dataclass(frozen=True)
class Simulated:
    """A simulated model, which behaves the same inside Slotbook as when it runs alone."""

    name: str
    slots: int
    costs: str
    """The simulator's flags that set how long a step takes."""
    context: int = 8192
    task: str = "generate"

    def config(self) -> dict[str, Any]:
        shape = {"slots": self.slots, "context": self.context, "task": self.task}
        return {"name": self.name, "engine": "simulated", "engine_args": self.costs, "prices": PRICES, **shape}

    def flags(self, port: int) -> list[str]:
        shape = [f"--served-model-name={self.name}", f"--max-num-seqs={self.slots}", f"--max-model-len={self.context}"]
        return [f"--port={port}", *self.costs.split(), *shape]

    @contextmanager
    def alone(self) -> Iterator[Target]:
        """Runs the simulator with nothing in front of it."""
        port = free_port()
        with serving([sys.executable, "-m", "cluster.engines.simulator", *self.flags(port)], port, "/health"):
            yield Target(f"http://127.0.0.1:{port}", self.name)


def free_port() -> int:
    return _CLAIMS.for_child(range(17_000, 17_400))


def wait_until(condition: Callable[[], _Found], every_s: float = 0.05, within_s: float = 120) -> _Found:
    deadline = time.monotonic() + within_s
    while not (found := condition()):
        if time.monotonic() > deadline:
            raise SystemExit(f"Slotbook did not get there in {within_s:g} s.")
        time.sleep(every_s)
    return found


def client(url: str, key: str) -> httpx.Client:
    return httpx.Client(base_url=f"{url}/v1", headers={"authorization": f"Bearer {key}"}, timeout=120, trust_env=False)


def _is_ready(url: str) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(url, trust_env=False).is_success
    return False
