"""Runs a real `slotbook up`, and drives it as its users do. Tests start Ray in no other way."""

import itertools
import json
import os
import secrets
import signal
import subprocess
import sys
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import httpx
import openai
import psutil

from cluster.common import processes
from tests.support.commands import run_forked
from tests.support.local_http import free_port
from tests.support.waiting import PATIENCE_S, until

SLOTBOOK = Path(sys.executable).with_name("slotbook")
HI = [{"role": "user", "content": "Hi there"}]

_MARK = "SLOTBOOK_TEST_MARK"
_PLAIN_HTTP = {"trust_env": False, "verify": False}
"""Every server here speaks plain HTTP on loopback, and loading the certificates would take 30 ms for each client."""
_numbers = itertools.count()


def with_title(processes, title):
    """Returns the processes whose command line holds `title`."""
    found = set()
    for process in processes:
        with suppress(psutil.NoSuchProcess):  # It may be ending just now.
            found |= {process} if title in " ".join(process.cmdline()) else set()
    return found


def run_cli(executable, arguments, env, cwd, check):
    """Runs a command that must succeed, or without `check` must fail, and returns its JSON or else all its output."""
    command = [executable, *arguments]
    if executable == SLOTBOOK:
        done = run_forked(command, env, cwd)
    else:
        done = subprocess.run(command, env=env, cwd=cwd, capture_output=True, text=True)
    assert "Traceback" not in done.stderr, done.stderr
    assert (done.returncode == 0) == check, done.stdout + done.stderr
    return json.loads(done.stdout) if "--json" in arguments and check else done.stdout + done.stderr


class Server:
    """Runs one installation on a port of its own. Leaving the `with` ends every process that it started."""

    def __init__(self, folder, config=None, *flags, command=SLOTBOOK, env=None, host="127.0.0.1", state=None):
        self.folder, self.state, self.command = folder, state or folder / "state", command
        self.port = free_port()
        self.url = f"http://{host}:{self.port}"
        self.flags = ["--state-dir", self.state, "--host", host, "--port", str(self.port), *flags]
        if config is not None:
            (folder / "slotbook.yaml").write_text(json.dumps(config))
            self.flags += ["--config", folder / "slotbook.yaml"]
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("SLOTBOOK_") or k.endswith("CACHE_DIR")}
        self.env = inherited | processes.mark(_MARK, secrets.token_hex(8)) | (env or {})
        self.process = None

    def __enter__(self):
        return self

    def __exit__(self, *error):
        try:
            if self.process and self.process.poll() is None:
                self.stop()
        finally:
            processes.end_marked(_MARK, self.env[_MARK], grace_s=0)
            print(self.output)

    def launch(self, *command):
        with (self.folder / "output").open("w") as output:
            self.process = subprocess.Popen(
                command or [self.command, "up", *self.flags],
                env=self.env,
                cwd=self.folder,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        return self

    def start(self, *command):
        return self.launch(*command).wait_until_ready()

    def wait_until_ready(self):
        while "Slotbook is ready" not in self.output:  # There is no bound, since it may be downloading.
            try:
                self.process.wait(0.1)
                raise AssertionError(f"slotbook up ended:\n{self.output}")
            except subprocess.TimeoutExpired:
                pass
        self.api = self.http(self.env.get("SLOTBOOK_ADMIN_KEY") or (self.state / "operator.key").read_text().strip())
        return self

    def press_ctrl_c(self):
        os.killpg(self.process.pid, signal.SIGINT)

    def stop(self):
        self.press_ctrl_c()
        return self.process.wait(PATIENCE_S)

    @property
    def output(self):
        return (self.folder / "output").read_text() if self.process else ""

    def processes(self, title=""):
        """Returns this installation's processes whose command line holds `title`."""
        return with_title(processes.marked(_MARK, self.env[_MARK]), title)

    def actor(self, name):
        (process,) = self.processes(f"ray::{name}")
        return process

    def http(self, key, **options):
        headers = {"authorization": f"Bearer {key}"}
        return httpx.Client(base_url=self.url, headers=headers, timeout=PATIENCE_S, **_PLAIN_HTTP, **options)

    def cli(self, *arguments, key=None, check=True):
        env = self.env | {"SLOTBOOK_URL": self.url} | ({"SLOTBOOK_KEY": key} if key else {})
        return run_cli(self.command, arguments, env, self.folder, check)

    def tenant(self, **fields):
        name = f"tenant-{next(_numbers)}"
        self.api.post("/api/v1/tenants", json={"name": name, **fields}).raise_for_status()
        return Tenant(self, name, self.api.post(f"/api/v1/tenants/{name}/keys", json={}).json()["key"])

    def devices(self):
        return self.api.get("/api/v1/devices").raise_for_status().json()["data"]

    def model(self, name):
        return next(model for model in self.api.get("/api/v1/models").json()["data"] if model["name"] == name)

    def engines(self, model, state="ready"):
        return [engine for engine in self.model(model)["engines"] if state in (None, engine["state"])]


class Tenant:
    """Holds a tenant's clients, and makes the calls that many tests need."""

    def __init__(self, server, name, key):
        self.name, self.key = name, key
        self.http = server.http(key)

    @cached_property
    def openai(self):
        url = str(self.http.base_url.join("/v1"))
        return openai.OpenAI(base_url=url, api_key=self.key, max_retries=0, timeout=PATIENCE_S)

    def chat(self, model, max_tokens=3, **fields):
        return self.http.post(
            "/v1/chat/completions", json={"model": model, "messages": HI, "max_tokens": max_tokens} | fields
        )

    def stream(self, model, max_tokens=3000, **fields):
        """Opens a chat stream, and returns once it is generating."""
        return self.openai.chat.completions.create(
            model=model, messages=HI, max_tokens=max_tokens, stream=True, **fields
        )

    def usage(self):
        return self.http.get("/api/v1/usage").raise_for_status().json()

    def ask_to_book(self, model, duration="30m", **fields):
        return self.http.post("/api/v1/bookings", json={"kind": "gpu", "model": model, "duration": duration} | fields)

    def book(self, model, duration="30m"):
        return self.booking_in("active", self.ask_to_book(model, duration).raise_for_status().json())

    def booking_in(self, state, booking):
        def current():
            return self.http.get(f"/api/v1/bookings/{booking['id']}").json()

        return until(lambda: (found := current()).get("state") == state and found)

    def cancel(self, booking):
        return self.http.delete(f"/api/v1/bookings/{booking['id']}").raise_for_status().json()
