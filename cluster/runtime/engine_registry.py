"""Records one node's engines in its run folder, so that an owner that restarts can find its own."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock
from pydantic import TypeAdapter

from cluster.common import files
from cluster.common.errors import Conflict
from cluster.engines.process import EngineProcess
from cluster.protocol.engines import EngineStatus
from cluster.runtime.memory import MemoryUsage


@dataclass
class EngineRecord:
    """All that an owner needs to adopt an engine. Its fields' names are those in the file."""

    status: EngineStatus
    process: EngineProcess | None
    shares: dict[str, MemoryUsage]
    """The engine takes this memory on each of its GPUs, by the GPU's id."""


_RECORD = TypeAdapter(EngineRecord)


def short_name(engine_id: str) -> str:
    """Returns a name for the engine's files that is short enough for a socket's path."""
    return hashlib.sha256(engine_id.encode()).hexdigest()[:12]


@dataclass(frozen=True)
class EngineRegistry:
    """A folder with one file for each engine, which all the node's owners use under one file lock."""

    folder: Path

    def records(self) -> list[EngineRecord]:
        with self._lock():
            return [_RECORD.validate_json(path.read_bytes()) for path in self.folder.glob("*.json")]

    def register(self, record: EngineRecord) -> None:
        """Records a new engine, or raises Conflict if it and another would overlap and either spans several GPUs.

        It takes all of the engine's devices or none, and never waits for one, so two engines cannot deadlock.
        """
        spec = record.status.spec
        with self._lock():
            for other in (other.status for other in self.records() if other.status.state != "failed"):
                shared = set(spec.device_ids) & set(other.spec.device_ids)
                if shared and max(len(spec.devices), len(other.spec.devices)) > 1:
                    raise Conflict("device_taken", f"{min(shared)} is taken by the engine {other.spec.id}.")
            self.save(record)

    def save(self, record: EngineRecord) -> None:
        files.replace(self._path(record), _RECORD.dump_json(record, exclude_unset=True))

    def remove(self, record: EngineRecord) -> None:
        with self._lock():
            self._path(record).unlink(missing_ok=True)

    def _path(self, record: EngineRecord) -> Path:
        return self.folder / f"{short_name(record.status.spec.id)}.json"

    def _lock(self) -> FileLock:
        return FileLock(self.folder / "lock", is_singleton=True)
