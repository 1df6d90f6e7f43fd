"""An engine's share of a GPU's memory, and whether it came back, from readings alone."""

from collections.abc import Set
from dataclasses import dataclass, replace

from cluster.common.units import MIB
from cluster.protocol.devices import DeviceTelemetry

TOLERANCE_BYTES = 128 * MIB
"""A driver's own use moves by about this much."""


@dataclass(frozen=True)
class MemoryUsage:
    before: DeviceTelemetry
    """Just before the engine started."""
    latest: DeviceTelemetry
    """The last one at which the engine was well."""
    size_bytes: int = 0
    pids: frozenset[int] = frozenset()
    """The engine's processes, as the driver numbers them."""
    by_process: bool = False
    """The driver says what our own processes use, so the share can be told from any neighbour's."""

    def loaded(self, reading: DeviceTelemetry, engine_pids: Set[int]) -> "MemoryUsage":
        # In a container the driver's ids match none of ours; then they are those that came with the load.
        seen = reading.processes.keys()
        pids = frozenset(seen & engine_pids or seen - self.before.processes.keys())
        attributed = sum(reading.processes[pid] or 0 for pid in pids)
        rise = (reading.used_bytes or 0) - (self.before.used_bytes or 0)
        by_process = bool(attributed and pids <= engine_pids)
        return replace(self, latest=reading, size_bytes=attributed or max(rise, 0), pids=pids, by_process=by_process)

    def missing_bytes(self, reading: DeviceTelemetry) -> int:
        """How much has not come back, allowing for what other processes have taken or freed meanwhile."""
        # Either may have to serve: a crash can free the memory before the last reading that looked well.
        rest = max(self._unexplained(self.before), self._unexplained(self.latest) - self.size_bytes)
        missing = self._unexplained(reading) - rest
        return missing if missing > TOLERANCE_BYTES else 0

    def _unexplained(self, reading: DeviceTelemetry) -> int:
        others = sum(size or 0 for pid, size in reading.processes.items() if pid not in self.pids)
        return (reading.used_bytes or 0) - others
