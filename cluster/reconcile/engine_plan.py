"""For one replica that is wanted: reuse an engine, restart it, start one, or refuse."""

from collections.abc import Sequence
from dataclasses import dataclass

from cluster.config import ModelConfig
from cluster.devices.device import Device
from cluster.models.facts import Facts
from cluster.reconcile.floor import Floor, Placement
from cluster.runtime.status import EngineSpec, EngineStatus


@dataclass(frozen=True)
class Reuse:
    reason: str


@dataclass(frozen=True)
class Replace:
    """Restart it with the new settings."""

    reason: str


@dataclass(frozen=True)
class Place:
    placement: Placement


@dataclass(frozen=True)
class Refuse:
    reason: str
    for_now: bool
    """It will fit once engines that are now in use fall idle."""


def for_running(model: ModelConfig, running: EngineSpec, *, in_use: bool) -> Reuse | Replace:
    """No fit check: a running engine has proved that it fits."""
    changed = [key for key, value in model.engine_settings.items() if value != getattr(running.model, key)]
    if model.context > max(running.context, running.model.context):
        changed.append("context")
    if not changed:
        return Reuse("it has the same weights and enough context")
    if in_use:
        return Reuse(f"it is in use, so its new {' and '.join(changed)} must wait")
    return Replace(f"its {' and '.join(changed)} changed")


def for_new(
    model: ModelConfig,
    facts: Facts | None,
    floor: Floor,
    devices: Sequence[Device],
    *,
    idle: Sequence[EngineStatus] = (),
    spare: Sequence[EngineStatus] = (),
) -> Place | Refuse:
    """`idle` engines give way now, in that order; `spare` ones would if they were idle."""
    if placement := floor.place(model, facts, devices, idle):
        return Place(placement)
    if floor.place(model, facts, devices, spare):
        return Refuse("the engines that it would displace are in use", for_now=True)
    return Refuse(floor.why_not(model, facts, devices, spare), for_now=False)
