"""The steps that a plan asks of the actors.

Each is safe to repeat. Its `str` names it, so that the loop can tell that it is already running or has just failed.
"""

from dataclasses import dataclass
from datetime import datetime

from cluster.config.models import ModelConfig
from cluster.protocol.booking import Booking
from cluster.protocol.devices import Device
from cluster.protocol.engines import EngineSpec
from cluster.protocol.workspaces import WorkspaceSpec


@dataclass(frozen=True)
class Inspect:
    """Has a node's cache read a model's metadata, and look whether it has the weights."""

    model: ModelConfig
    node: str
    commit: str | None = None
    """A host is to take this commit of the model, which the cluster has read."""

    def __str__(self) -> str:
        return f"inspect {self.model.name} on {self.node}"


@dataclass(frozen=True)
class Fetch:
    """Has a node's cache download, verify and if need be convert a model's weights."""

    model: ModelConfig
    node: str

    def __str__(self) -> str:
        return f"fetch {self.model.name} to {self.node}"


@dataclass(frozen=True)
class PrepareForHosts:
    """Has one of the cluster's own caches ask whether a model is public, and fetch its tokenizer."""

    model: ModelConfig
    node: str

    def __str__(self) -> str:
        return f"prepare {self.model.name} for untrusted hosts"


@dataclass(frozen=True)
class Retain:
    """Tells a node's cache, by cache key, which models to keep from eviction and which still exist."""

    node: str
    in_use: frozenset[str]
    known: frozenset[str]

    def __str__(self) -> str:
        return f"retain models on {self.node}"


@dataclass(frozen=True)
class NoteBooking:
    """Tells an owner whether its device is booked, so that it keeps the node awake."""

    device: Device
    booked: bool

    def __str__(self) -> str:
        return f"note the booking of {self.device.id}"


@dataclass(frozen=True)
class Allocate:
    """Has an owner give its device to a bare booking, once the memory is seen to be free."""

    device: Device
    booking: Booking

    def __str__(self) -> str:
        return f"allocate {self.device.id} to {self.booking.id}"


@dataclass(frozen=True)
class Deallocate:
    """Tells an owner that a bare booking has ended or moved away, which begins its grace period."""

    device: Device
    booking_id: str
    has_workspace: bool
    """Its workspace has yet to stop, and the step is repeated once it has."""

    def __str__(self) -> str:
        return f"take {self.device.id} back from {self.booking_id}"


@dataclass(frozen=True)
class StartWorkspace:
    """Has an owner run its node's part of a bare booking's workspace."""

    spec: WorkspaceSpec

    def __str__(self) -> str:
        return f"start the workspace of {self.spec.booking} on {self.spec.devices[0].node}"


@dataclass(frozen=True)
class EngineStep:
    """A step that asks an owner to change one engine. Its `reason` is for the operator's log."""

    spec: EngineSpec
    reason: str

    def __str__(self) -> str:
        return f"{type(self).__name__.lower()} {self.spec.id}"


class Start(EngineStep):
    """Starts an engine whose weights are fetched and whose memory is free, or wakes it if it sleeps."""


@dataclass(frozen=True)
class Drain(EngineStep):
    """Closes an engine to new requests, so that it can be stopped without cutting any short."""

    by: datetime | None
    """Requests that still run at this time are cancelled. With None they may finish, however long they take."""


@dataclass(frozen=True)
class Restart(EngineStep):
    """Restarts a stalled engine, unless its `generation` shows that it has been restarted since."""

    generation: int


@dataclass(frozen=True)
class SetLoras(EngineStep):
    """Tells an engine which LoRA adapters its model now has."""

    model: ModelConfig


class Sleep(EngineStep):
    """Has an engine that has drained move its weights to host memory."""


class Stop(EngineStep):
    """Ends an engine's processes and frees its memory."""


Step = Inspect | Fetch | PrepareForHosts | Retain | NoteBooking | Allocate | Deallocate | StartWorkspace | EngineStep


def actor_of(step: Step) -> Device | str:
    """Returns the device whose owner takes the step, or else the node or host whose cache does."""
    if isinstance(step, EngineStep | StartWorkspace):
        return step.spec.devices[0]
    return step.device if isinstance(step, NoteBooking | Allocate | Deallocate) else step.node


def node_of(step: Step) -> str:
    return actor if isinstance(actor := actor_of(step), str) else actor.node
