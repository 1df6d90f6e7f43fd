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


@dataclass(frozen=True)
class Paths:
    """The layout of one installation's state directory and cache."""

    state: Path
    """The state directory holds everything that one installation must keep."""
    cache: Path
    """The cache holds engines and models, which installations share and which can be fetched again."""
    node: str | None = None
    """In a cluster this names the node, which gets a folder of its own since all may mount one state directory."""

    @classmethod
    def find(cls, state_dir: Path | None = None) -> "Paths":
        """Uses the user's standard directories, unless `state_dir` or SLOTBOOK_CACHE_DIR names others."""
        state = state_dir or platformdirs.user_data_path("slotbook")
        cache = Path(os.environ.get("SLOTBOOK_CACHE_DIR") or platformdirs.user_cache_path("slotbook"))
        return cls(expand_user(state).resolve(), expand_user(cache).resolve())

    @property
    def ledger(self) -> Path:
        return self.state / "ledger"

    @property
    def bucket(self) -> Path:
        """This file says which bucket holds the log, if the log is not in the `ledger` folder."""
        return self.state / "bucket.json"

    @property
    def projection(self) -> Path:
        return self.state / "projection"

    @property
    def journals(self) -> Path:
        return self._node_state / "journals"

    @property
    def runs(self) -> Path:
        """This folder holds the requests and results of background runs, unless the log is in a bucket."""
        return self.state / "runs"

    @property
    def devices(self) -> Path:
        return self._node_state / "devices"

    @property
    def webhooks(self) -> Path:
        return self.state / "webhooks"

    @property
    def logs(self) -> Path:
        return self._node_state / "logs"

    @property
    def operator_key(self) -> Path:
        return self.state / "operator.key"

    @property
    def ray_token(self) -> Path:
        return self.state / "ray.token"

    @property
    def models(self) -> Path:
        return self.cache / "models"

    @property
    def engines(self) -> Path:
        return self.cache / "engines"

    @property
    def run(self) -> Path:
        """This folder holds sockets and Ray's files.

        It is not under the state directory, because a socket's path may be only about 100 bytes long.
        """
        name = hashlib.sha256(os.fsencode(f"{os.getuid()}:{self._node_state}")).hexdigest()[:10]
        return Path(f"{RUN_FOLDERS}{name}")

    @property
    def _node_state(self) -> Path:
        return self.state / "nodes" / self.node if self.node else self.state
