"""Two hosts with a simulated GPU each, which run a real `slotbook join` through a relay that can fail."""

import os
import secrets
import subprocess
from contextlib import suppress
from pathlib import Path

import psutil
from yarl import URL

from cluster.common import processes
from loadtest.chaos.relay import FaultyRelay
from loadtest.ray_cluster import BIN

HOSTS = ("home", "lab")
HOST_GPU = "Simulated GPU"
SHARE_PERCENT = 70
_MARK = "SLOTBOOK_HOST_MARK"


class ChaosHost:
    def __init__(self, name: str, token: str, cluster_url: str, folder: Path) -> None:
        self.name, self._folder, self._mark = name, folder, secrets.token_hex(8)
        self.relay = FaultyRelay(URL(cluster_url).host or "", URL(cluster_url).port or 0)
        own = {"SLOTBOOK_JOIN_TOKEN": token, "SLOTBOOK_CACHE_DIR": str(folder / "cache")}
        self._environment = os.environ | own | processes.mark(_MARK, self._mark)
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.poll() is None

    def start(self) -> None:
        command = [
            str(BIN / "slotbook"),
            "join",
            self.relay.url,
            "--simulate=1",
            f"--state-dir={self._folder / self.name}",
        ]
        with (self._folder / f"{self.name}.log").open("a") as log:
            self._process = subprocess.Popen(
                command, env=self._environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def kill(self) -> None:
        """Kills all of the host's processes at once, as a power cut does."""
        for process in processes.marked(_MARK, self._mark):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        processes.end_marked(_MARK, self._mark, grace_s=0)
        if self._process:
            self._process.wait()

    def count_engines(self) -> int:
        return sum("cluster.engines.simulator" in _command_of(one) for one in processes.marked(_MARK, self._mark))


def _command_of(process: psutil.Process) -> list[str]:
    return process.as_dict(["cmdline"], ad_value=[])["cmdline"] if process.is_running() else []
