"""Names every folder and file in which Slotbook keeps something."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

import platformdirs

RUN_FOLDERS = Path("/tmp/slotbook-")
"""The path of every run folder begins with this."""


def expand_user(path: Path | str) -> Path:
    """Expands `~`. Unlike `Path.expanduser`, it does not raise if an unknown user's name follows."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


@dataclass
class Paths:
    """The layout of one installation's state directory and cache."""

    state: Path
    """The state directory holds everything that one installation must keep."""
    cache: Path
    """The cache holds engines and models, which installations share and which can be fetched again."""
    node: str | None = None
    """In a cluster each node has a folder under its own name, since all of them may mount one state directory."""

    def __post_init__(self) -> None:
        self.ledger = self.state / "ledger"
        self.bucket = self.state / "bucket.json"
        """The file that says which bucket holds the log, if the log is not in the `ledger` folder."""
        self.projection = self.state / "projection"
        self.background_runs = self.state / "runs"
        """The folder of stored responses, background runs among them, unless the log is in a bucket."""
        self.files = self.state / "files"
        """The folder of uploaded files and batches' results, unless the log is in a bucket."""
        self.webhooks = self.state / "webhooks"
        self.host_engines = self.state / "host-engines"
        """The folder in which the ledger notes the engines that it asked each host to start."""
        self.operator_key = self.state / "operator.key"
        self.sealing_key = self.state / "sealing.key"
        self.tls = self.state / "tls"
        """The folder of the certificate that Slotbook makes, unless the log is in a bucket."""
        self.ray_token = self.state / "ray.token"

        self._node_state = self.state / "nodes" / self.node if self.node else self.state
        self.journals = self._node_state / "journals"
        self.devices = self._node_state / "devices"
        self.logs = self._node_state / "logs"
        self.workspaces = self._node_state / "workspaces"
        """The folder of workspaces' logs, and of the stop commands that have yet to run."""
        self.requests = self._node_state / "requests.sqlite"

        self.models = self.cache / "models"
        self.engines = self.cache / "engines"

    @classmethod
    def find(cls, state_dir: Path | None = None) -> "Paths":
        """Uses the user's standard directories, unless `state_dir` or SLOTBOOK_CACHE_DIR names others."""
        state = state_dir or platformdirs.user_data_path("slotbook")
        cache = Path(os.environ.get("SLOTBOOK_CACHE_DIR") or platformdirs.user_cache_path("slotbook"))
        return cls(expand_user(state).resolve(), expand_user(cache).resolve())

    @property
    def run(self) -> Path:
        """Returns the folder of sockets and Ray's files, whose name depends on the user that this process runs as.

        It is not under the state directory, because a socket's path may be only about 100 bytes long.
        """
        name = hashlib.sha256(os.fsencode(f"{os.getuid()}:{self._node_state}")).hexdigest()[:10]
        return Path(f"{RUN_FOLDERS}{name}")
