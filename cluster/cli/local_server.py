"""How the client commands find a server on their own machine, with nothing to set."""

import json
import os
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil

from cluster.common import files
from cluster.common.paths import RUN_FOLDERS

_FILE = "server.json"


@dataclass(frozen=True)
class LocalServer:
    url: str
    key: str
    """An operator's key that lasts for this run only, so the operator's own need not be on disk."""
    state: str
    pid: int
    read_only: bool = False

    def announce(self, folder: Path) -> None:
        # An older release's commands overlook a server whose file has a field that they do not know.
        fields = {name: value for name, value in asdict(self).items() if value is not False}
        files.replace(folder / _FILE, json.dumps(fields).encode())


def local_servers() -> list[LocalServer]:
    """This user's only: anyone can write to /tmp."""
    found = []
    for folder in RUN_FOLDERS.parent.glob(f"{RUN_FOLDERS.name}*"):
        with suppress(OSError, ValueError, TypeError):
            if folder.lstat().st_uid == os.getuid():
                found.append(LocalServer(**json.loads((folder / _FILE).read_bytes())))
    return [server for server in found if psutil.pid_exists(server.pid)]


def url_of(host: str, port: int) -> str:
    reachable = {"0.0.0.0": "127.0.0.1", "::": "127.0.0.1"}.get(host, host)
    return f"http://[{reachable}]:{port}" if ":" in reachable else f"http://{reachable}:{port}"
