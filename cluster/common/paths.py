"""Where Slotbook keeps things."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

import platformdirs

RUN_FOLDERS = Path("/tmp/slotbook-")


def expanded(path: Path | str) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111  (Path's own raises for ~ before an unknown user)


@dataclass(frozen=True)
class Paths:
    state: Path
    """Everything that one installation must keep."""
    cache: Path
    """Engines and models, which state directories share and which can be fetched again."""
    node: str | None = None
    """In a cluster, whose nodes may all mount the one state directory."""

    @classmethod
    def find(cls, state_dir: Path | None = None) -> "Paths":
        state = state_dir or platformdirs.user_data_path("slotbook")
        cache = Path(os.environ.get("SLOTBOOK_CACHE_DIR") or platformdirs.user_cache_path("slotbook"))
        return cls(expanded(state).resolve(), expanded(cache).resolve())

    @property
    def ledger(self) -> Path:
        return self.state / "ledger"

    @property
    def bucket(self) -> Path:
        """Says where the log is, if it is not in `ledger`."""
        return self.state / "bucket.json"

    @property
    def projection(self) -> Path:
        return self.state / "projection"

    @property
    def journals(self) -> Path:
        return self._own / "journals"

    @property
    def runs(self) -> Path:
        """Background runs' requests and results, unless the log is in a bucket."""
        return self.state / "runs"

    @property
    def devices(self) -> Path:
        return self._own / "devices"

    @property
    def webhooks(self) -> Path:
        return self.state / "webhooks"

    @property
    def logs(self) -> Path:
        return self._own / "logs"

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
        """Sockets and Ray's files. Not under the state directory: a socket's path holds about 100 bytes."""
        name = hashlib.sha256(f"{os.getuid()}:{self._own}".encode()).hexdigest()[:10]
        return Path(f"{RUN_FOLDERS}{name}")

    @property
    def _own(self) -> Path:
        return self.state / "nodes" / self.node if self.node else self.state
