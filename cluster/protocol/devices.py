"""A device, and what it reads at one moment."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, Protocol

from cluster.common.errors import SlotbookError

DeviceKind = Literal["gpu", "cpu", "simulated"]


@dataclass(frozen=True)
class Device:
    id: str
    """A GPU's UUID. It outlives restarts and the order in which GPUs are found."""
    node: str
    kind: DeviceKind
    type: str
    memory_bytes: int
    bookable: bool = True


@dataclass(frozen=True)
class DeviceTelemetry:
    """None wherever the device cannot say."""

    used_bytes: int | None = None
    utilization_percent: int | None = None
    temperature_c: int | None = None
    power_w: float | None = None
    processes: Mapping[int, int | None] = field(default_factory=dict)
    """Memory by process id. In a container the ids may be the host's, so none is ever signalled."""


class DeviceLost(SlotbookError):
    """The device no longer answers."""


class DeviceMonitor(Protocol):
    def read(self) -> DeviceTelemetry: ...
