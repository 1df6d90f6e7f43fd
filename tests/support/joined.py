"""Runs a real `slotbook join`, and drives it as a machine's owner does."""

import os
import signal
import subprocess
from contextlib import suppress

from cluster.common import processes
from tests.support.server import SLOTBOOK, Server, run_cli
from tests.support.waiting import PATIENCE_S, until

_MARK = "SLOTBOOK_TEST_MARK"


def add_host(server, name="home", **fields):
    """Returns the token of a new host, which is trusted unless the test says otherwise."""
    body = {"name": name, "trusted": True, **fields}
    return server.api.post("/api/v1/hosts", json=body).raise_for_status().json()["token"]


class Joined:
    """Leaving the `with` ends every process that it started."""

    launch, output, processes = Server.launch, Server.output, Server.processes

    def __init__(self, folder, **env):
        self.folder, self.state, self.process = folder, folder / "state", None
        folder.mkdir(exist_ok=True)
        kept = {k: v for k, v in os.environ.items() if not k.startswith("SLOTBOOK_") and "proxy" not in k.lower()}
        own = {"SLOTBOOK_CACHE_DIR": str(folder / "cache"), **processes.mark(_MARK, os.urandom(8).hex())}
        self.env = kept | own | env

    def __enter__(self):
        return self

    def __exit__(self, *error):
        if self.process:
            self.process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(5)
        processes.end_marked(_MARK, self.env[_MARK], grace_s=0)
        print(self.output)

    def join(self, *arguments, token="", enter=()):
        self.env["SLOTBOOK_JOIN_TOKEN"] = token
        return self.launch(*enter, SLOTBOOK, "join", *arguments, "--state-dir", self.state)

    def until_said(self, text, patience_s=PATIENCE_S):
        until(lambda: self.process.poll() is not None or text in self.output, patience_s)
        assert text in self.output, self.output

    def hosting(self, *arguments, check=True):
        return run_cli(SLOTBOOK, ["hosting", *arguments, "--state-dir", self.state], self.env, self.folder, check)

    def engines(self):
        return self.processes("cluster.engines.simulator") | self.processes("llama-server")

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        return self.process.wait(PATIENCE_S)
