"""What a plan asks of the actors. Each step is safe to repeat, and has one name while it is retried."""

from dataclasses import dataclass
from datetime import datetime

from cluster.config import ModelConfig
from cluster.devices.device import Device
from cluster.runtime.status import EngineSpec


@dataclass(frozen=True)
class Inspect:
    model: ModelConfig
    device: Device

    def __str__(self) -> str:
        return f"inspect {self.model.name} on {self.device.node}"


@dataclass(frozen=True)
class Fetch:
    model: ModelConfig
    device: Device

    def __str__(self) -> str:
        return f"fetch {self.model.name} to {self.device.node}"


@dataclass(frozen=True)
class Start:
    spec: EngineSpec
    reason: str

    def __str__(self) -> str:
        return f"start {self.spec.id}"


@dataclass(frozen=True)
class Drain:
    spec: EngineSpec
    reason: str
    by: datetime | None
    """None lets its running requests finish, however long they take."""

    def __str__(self) -> str:
        return f"drain {self.spec.id}"


@dataclass(frozen=True)
class Restart:
    spec: EngineSpec
    reason: str
    generation: int

    def __str__(self) -> str:
        return f"restart {self.spec.id}"


@dataclass(frozen=True)
class Stop:
    spec: EngineSpec
    reason: str

    def __str__(self) -> str:
        return f"stop {self.spec.id}"


Step = Inspect | Fetch | Start | Drain | Restart | Stop
