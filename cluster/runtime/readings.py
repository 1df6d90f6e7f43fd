"""In a large cluster an owner reads its device far more often than it is polled. This keeps what matters of that."""

import time
from collections import deque
from dataclasses import replace
from statistics import fmean

from cluster.protocol.allocation import is_free
from cluster.protocol.devices import TOLERANCE_BYTES, DeviceTelemetry
from cluster.protocol.engines import DeviceStatus

_MEAN_OF_S = 10
_HOST_TOLERANCE = 0.01
"""A host's memory is never still, so only a change of this share of it counts."""


def matters(status: DeviceStatus, reported: DeviceStatus) -> bool:
    """Says whether a plan, a sale or a bare booking's release could turn on the difference between two reports."""
    device, host, last_host = status.device, status.host_memory, reported.host_memory
    tolerance = device.memory_bytes * _HOST_TOLERANCE if device.kind == "cpu" else TOLERANCE_BYTES
    is_used_again = reported.reading.utilization_percent == 0 != status.reading.utilization_percent
    host_change = abs(host.available_bytes - last_host.available_bytes) / host.total_bytes if host and last_host else 0
    return (
        _without_readings(status) != _without_readings(reported)
        or abs(status.foreign_bytes - reported.foreign_bytes) > tolerance
        or host_change > _HOST_TOLERANCE
        or (is_used_again and status.allocation is not None)
    )


def _without_readings(status: DeviceStatus) -> object:
    rest = replace(status, reading=DeviceTelemetry(), foreign_bytes=0, host_memory=None, warnings=())
    return rest, len(status.warnings), is_free(status.reading), status.reading == DeviceTelemetry()


class RecentUtilization:
    """Remembers the utilization between polls, or a GPU that works in bursts could pass for idle."""

    def __init__(self) -> None:
        self._samples = deque[tuple[float, int]]()

    def add(self, reading: DeviceTelemetry) -> None:
        if reading.utilization_percent is not None:
            self._samples.append((time.monotonic(), reading.utilization_percent))
        self._forget()

    def averaged(self, reading: DeviceTelemetry) -> DeviceTelemetry:
        """Returns the reading with the mean utilization, which is zero only if every sample was."""
        self._forget()
        if reading.utilization_percent is None:
            return reading
        mean = fmean([reading.utilization_percent, *(percent for _, percent in self._samples)])
        return replace(reading, utilization_percent=max(round(mean), int(mean > 0)))

    def _forget(self) -> None:
        while self._samples and self._samples[0][0] < time.monotonic() - _MEAN_OF_S:
            self._samples.popleft()
