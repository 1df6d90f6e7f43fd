"""Lets the client commands find a server on their own machine without any setting.

A server writes its address and a key to `server.json` in its private run folder, and the commands look for such files.
"""

import json
import os
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import psutil

from cluster.common import files
from cluster.common.ids import new_id, new_secret
from cluster.common.paths import RUN_FOLDERS
from cluster.protocol.callers import BootInfo, sha256

_FILE = "server.json"


@dataclass(frozen=True)
class LocalServer:
    """A server that runs on this machine, as its `server.json` describes it."""

    url: str
    state: str
    """The path of the server's state directory."""
    pid: int
    read_only: bool = False
    key: str = field(default_factory=new_secret)
    """An operator's key that lasts only until the server stops, so that the operator's own need not be on disk."""

    def register(self, folder: Path, operator_key: str | None, **more: Any) -> BootInfo:
        """Lets the client commands find the server, and returns what its ledger must know of this start."""
        files.replace(folder / _FILE, json.dumps(asdict(self)).encode())
        return BootInfo(new_id("boot"), operator_key and sha256(operator_key), sha256(self.key), **more)


def local_servers() -> list[LocalServer]:
    """Returns the servers that this user runs. Other users' folders are ignored, since anyone can write to /tmp."""
    found = []
    for folder in RUN_FOLDERS.parent.glob(f"{RUN_FOLDERS.name}*"):
        with suppress(OSError, ValueError, TypeError):
            if folder.lstat().st_uid == os.getuid():
                found.append(LocalServer(**json.loads((folder / _FILE).read_bytes())))
    return [server for server in found if psutil.pid_exists(server.pid)]


def client_url(host: str, port: int) -> str:
    """Returns the URL at which a client on this machine reaches a server that listens on `host` and `port`."""
    reachable = {"0.0.0.0": "127.0.0.1", "::": "127.0.0.1"}.get(host, host)
    return f"http://[{reachable}]:{port}" if ":" in reachable else f"http://{reachable}:{port}"
