"""Describes a device, which is one GPU or one node's CPU, and what can be measured on it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from cluster.common.errors import SlotbookError
from cluster.common.units import MIB

DeviceKind = Literal["gpu", "cpu", "simulated"]
SIMULATED_TYPE = "Simulated GPU"

TOLERANCE_BYTES = 128 * MIB
"""Less than this is no leak, since a driver's own use moves by about this much."""


@dataclass(frozen=True)
class Device:
    """A device's identity and size, which do not change while Slotbook runs."""

    id: str
    """For a GPU this is its UUID, which survives restarts and does not depend on the order of discovery."""
    node: str
    kind: DeviceKind
    type: str
    """The product's name, such as NVIDIA H100 80GB HBM3."""
    memory_bytes: int
    bookable: bool = True
    """A CPU is bookable only on a node that has no GPU."""


@dataclass(frozen=True)
class DeviceTelemetry:
    """A device's measurements at one moment. A field is None if the device cannot report it."""

    used_bytes: int | None = None
    utilization_percent: int | None = None
    temperature_c: int | None = None
    power_w: float | None = None
    processes: Mapping[int, int | None] = field(default_factory=dict)
    """Maps process ids to their memory. In a container they may be the host's ids, so none is signalled."""


class DeviceLost(SlotbookError):
    """The device no longer answers."""
