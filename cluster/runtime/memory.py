"""Works out from a GPU's readings how much memory an engine takes, and whether it was freed when the engine ended."""

from collections.abc import Set
from dataclasses import dataclass, replace

from cluster.protocol.devices import TOLERANCE_BYTES, DeviceTelemetry


@dataclass(frozen=True)
class MemoryUsage:
    """One engine's use of one GPU's memory. It is stored in the engine's record, and in a quarantine."""

    before: DeviceTelemetry
    """This reading was taken just before the engine started."""
    latest: DeviceTelemetry
    """The engine last passed a health check after this reading."""
    size_bytes: int = 0
    pids: frozenset[int] = frozenset()
    """The GPU driver knows the engine's processes by these ids."""
    by_process: bool = False
    """The driver says what the engine's own processes use, so its memory can be told from any neighbour's."""

    def loaded(self, reading: DeviceTelemetry, engine_pids: Set[int]) -> "MemoryUsage":
        """Returns the usage once the engine has loaded, going by its processes or else by the total's rise."""
        # In a container the driver's ids match none of ours, so the engine's are those that appeared during the load.
        seen = reading.processes.keys()
        pids = frozenset(seen & engine_pids or seen - self.before.processes.keys())
        attributed = sum(reading.processes[pid] or 0 for pid in pids)
        rise = (reading.used_bytes or 0) - (self.before.used_bytes or 0)
        by_process = bool(attributed and pids <= engine_pids)
        return replace(self, latest=reading, size_bytes=attributed or max(rise, 0), pids=pids, by_process=by_process)

    def resized(self, earlier: DeviceTelemetry, reading: DeviceTelemetry) -> "MemoryUsage":
        """Returns the usage once the engine has gone to sleep or woken, given a reading from just before that."""
        attributed = sum(reading.processes.get(pid) or 0 for pid in self.pids)
        change = self._unexplained(reading) - self._unexplained(earlier)
        return replace(self, latest=reading, size_bytes=attributed or max(self.size_bytes + change, 0))

    def missing_bytes(self, reading: DeviceTelemetry) -> int:
        """Returns the memory that is not freed, allowing for what other processes have taken or freed meanwhile."""
        # Either reading may be the right baseline, since a crash can free the memory before the last one that looked
        # healthy.
        rest = max(self._unexplained(self.before), self._unexplained(self.latest) - self.size_bytes)
        missing = self._unexplained(reading) - rest
        return missing if missing > TOLERANCE_BYTES else 0

    def _unexplained(self, reading: DeviceTelemetry) -> int:
        """Returns the memory in use that the driver does not attribute to any other process."""
        others = sum(size or 0 for pid, size in reading.processes.items() if pid not in self.pids)
        return (reading.used_bytes or 0) - others
