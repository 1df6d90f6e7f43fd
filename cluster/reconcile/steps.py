"""What a plan asks of the actors. Each step is safe to repeat, and has one name while it is retried."""

from dataclasses import dataclass
from datetime import datetime

from cluster.config.models import ModelConfig
from cluster.protocol.devices import Device
from cluster.protocol.engines import EngineSpec


@dataclass(frozen=True)
class Inspect:
    model: ModelConfig
    node: str

    def __str__(self) -> str:
        return f"inspect {self.model.name} on {self.node}"


@dataclass(frozen=True)
class Fetch:
    model: ModelConfig
    node: str

    def __str__(self) -> str:
        return f"fetch {self.model.name} to {self.node}"


@dataclass(frozen=True)
class Retain:
    node: str
    in_use: frozenset[str]
    known: frozenset[str]

    def __str__(self) -> str:
        return f"retain models on {self.node}"


@dataclass(frozen=True)
class NoteBooking:
    device: Device
    booked: bool

    def __str__(self) -> str:
        return f"note the booking of {self.device.id}"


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


EngineStep = Start | Drain | Restart | Stop
Step = Inspect | Fetch | Retain | NoteBooking | EngineStep
