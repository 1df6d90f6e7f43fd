"""What an owner is asked to run, and what it reports."""

import pickle
from dataclasses import dataclass, field, fields
from datetime import datetime
from functools import cached_property, lru_cache
from typing import Literal

from cluster.config.engines import EngineName
from cluster.config.schema import ModelConfig
from cluster.protocol.devices import Device, DeviceTelemetry

EngineState = Literal["loading", "ready", "restarting", "draining", "stopping", "failed"]
DeviceState = Literal["ready", "restart_required", "lost", "unreachable"]


@dataclass(frozen=True)
class Footprint:
    """The memory that an engine is estimated to take on each of its devices."""

    weights_bytes: int
    overhead_bytes: int
    kv_bytes_per_token: int
    kv_tokens: int

    @property
    def kv_bytes(self) -> int:
        return self.kv_bytes_per_token * self.kv_tokens

    @property
    def total_bytes(self) -> int:
        return self.weights_bytes + self.kv_bytes + self.overhead_bytes

    def tokens_within(self, free_bytes: int) -> int:
        """Returns how many tokens of KV cache would fit in `free_bytes` beside the weights and the overhead."""
        return max(0, free_bytes - self.weights_bytes - self.overhead_bytes) // max(self.kv_bytes_per_token, 1)


@dataclass(frozen=True)
class EngineSpec:
    model: ModelConfig
    engine: EngineName
    context: int
    devices: tuple[Device, ...]
    """The first one's owner runs the process."""
    footprint: Footprint

    @cached_property
    def id(self) -> str:
        return f"{self.model.name}@{self.devices[0].id}"

    @cached_property
    def device_ids(self) -> tuple[str, ...]:
        return tuple(device.id for device in self.devices)


@dataclass(frozen=True)
class EngineStatus:
    spec: EngineSpec
    state: EngineState
    since: datetime
    """When it entered this state."""
    created_at: datetime
    memory_bytes: int
    """On each of its devices: the estimate until it has loaded, then what it really takes."""
    generation: int = 0
    pid: int | None = None
    socket: str | None = None
    weights_digest: str | None = None
    files_intact: bool | None = None
    """As of the last look; None where there is no telling."""
    build: str | None = None
    start_s: float | None = None
    """From starting its process until it answered."""
    drain_by: datetime | None = None
    error: str | None = None
    last_lines: tuple[str, ...] = ()

    def __reduce__(self) -> tuple[object, tuple[bytes]]:
        """Each round reports every engine again. One that has not changed arrives as the object that it was."""
        return _shared_status, (self._packed,)

    @cached_property
    def _packed(self) -> bytes:
        return pickle.dumps([getattr(self, part.name) for part in fields(self)])

    @property
    def leaving(self) -> bool:
        return self.state in ("draining", "stopping")

    @property
    def failure(self) -> str:
        lines = "".join(f"\n    {line}" for line in self.last_lines)
        return f"{self.error}{' Its last lines were:' if lines else ''}{lines}"


@lru_cache(maxsize=8192)
def _shared_status(packed: bytes) -> EngineStatus:
    return EngineStatus(*pickle.loads(packed))


@dataclass(frozen=True)
class DeviceStatus:
    device: Device
    state: DeviceState = "ready"
    cause: str | None = None
    reading: DeviceTelemetry = field(default_factory=DeviceTelemetry)
    foreign_bytes: int = 0
    """Used by anything but Slotbook's engines, and so not there to be placed."""
    engines: tuple[EngineStatus, ...] = ()
    """Those that this device's owner runs."""
    warnings: tuple[str, ...] = ()
    booked: bool = False
    """Its owner knows of a booking, and so keeps the node awake."""
    owner: str = ""
    """The name of its actor."""
