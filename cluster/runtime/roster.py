"""The engines of one node, on disk, so that an owner that restarts can find its own."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock
from pydantic import TypeAdapter

from cluster.common import files
from cluster.common.errors import Conflict
from cluster.engines.process import EngineProcess
from cluster.protocol.engines import EngineStatus
from cluster.runtime.memory import Share


@dataclass
class Entry:
    status: EngineStatus
    process: EngineProcess | None
    shares: dict[str, Share]
    """By device."""


_ENTRY = TypeAdapter(Entry)


def short_name(engine_id: str) -> str:
    return hashlib.sha256(engine_id.encode()).hexdigest()[:12]


class Roster:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def entries(self) -> list[Entry]:
        with self._lock():
            return [_ENTRY.validate_json(path.read_bytes()) for path in self._folder.glob("*.json")]

    def enrol(self, entry: Entry) -> None:
        """Takes all of the engine's devices or none. It never waits, so two sets cannot deadlock."""
        spec = entry.status.spec
        with self._lock():
            for other in (other.status for other in self.entries() if other.status.state != "failed"):
                shared = set(spec.device_ids) & set(other.spec.device_ids)
                if shared and max(len(spec.devices), len(other.spec.devices)) > 1:
                    raise Conflict("device_taken", f"{min(shared)} is taken by the engine {other.spec.id}.")
            self.save(entry)

    def save(self, entry: Entry) -> None:
        files.replace(self._path(entry), _ENTRY.dump_json(entry, exclude_unset=True))

    def remove(self, entry: Entry) -> None:
        with self._lock():
            self._path(entry).unlink(missing_ok=True)

    def _path(self, entry: Entry) -> Path:
        return self._folder / f"{short_name(entry.status.spec.id)}.json"

    def _lock(self) -> FileLock:
        return FileLock(self._folder / "lock", is_singleton=True)
