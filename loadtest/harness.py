"""The processes that a benchmark measures."""

import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import psutil

CREDIT = 1000

_READY_WITHIN_S = 600


@dataclass(frozen=True)
class Slotbook:
    url: str
    key: str
    """A prepaid tenant's, so that budgets and metering are part of what is measured."""
    operator: httpx.Client
    process: psutil.Process
    state: Path


@contextmanager
def serving(command: Sequence[str], port: int, ready_path: str, **environment: str) -> Iterator[psutil.Process]:
    socket.create_server(("127.0.0.1", port)).close()  # so that it is no other program that answers
    with subprocess.Popen(command, env=os.environ | environment, stdout=subprocess.DEVNULL) as process:
        try:
            deadline = time.monotonic() + _READY_WITHIN_S
            while not _answers(f"http://127.0.0.1:{port}{ready_path}"):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise SystemExit(f"{command[0]} did not start.")
                time.sleep(0.1)
            yield psutil.Process(process.pid)
        finally:
            process.terminate()


@contextmanager
def slotbook(config: dict[str, Any], *flags: str, port: int = 17_800, state: Path | None = None) -> Iterator[Slotbook]:
    url, operator_key = f"http://127.0.0.1:{port}", secrets.token_hex(16)
    with tempfile.TemporaryDirectory() as folder:
        file, state = Path(folder) / "slotbook.yaml", state or Path(folder) / "state"
        file.write_text(json.dumps(config))
        command = [str(Path(sys.executable).with_name("slotbook")), "up", f"--config={file}", f"--state-dir={state}"]
        with (
            serving([*command, f"--port={port}", *flags], port, "/readyz", SLOTBOOK_ADMIN_KEY=operator_key) as process,
            client(f"{url}/api", operator_key) as operator,
        ):
            if operator.get("/tenants/bench").is_error:
                operator.post("/tenants", json={"name": "bench", "credit": CREDIT}).raise_for_status()
            yield Slotbook(url, operator.post("/tenants/bench/keys", json={}).json()["key"], operator, process, state)


def client(url: str, key: str) -> httpx.Client:
    return httpx.Client(base_url=f"{url}/v1", headers={"authorization": f"Bearer {key}"}, timeout=120, trust_env=False)


def _answers(url: str) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(url, trust_env=False).is_success
    return False
