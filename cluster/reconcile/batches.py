"""Says how many more engines a model's batches want, and which devices they may take for them."""

from collections.abc import Iterable, Mapping
from datetime import datetime, timedelta

from cluster.config.models import ModelConfig
from cluster.protocol.devices import Device
from cluster.protocol.reconcile import TargetState
from cluster.reconcile.inventory import Inventory

GROW_AFTER = timedelta(seconds=30)
"""A backlog must outlast this to get more engines, since a smaller one is done before they have loaded."""
TURN = timedelta(minutes=30)
"""Where models' batches must share a device, each has it for this long, so that little of the time goes to loading."""


def engines_wanted(model: ModelConfig, target: TargetState, inventory: Inventory, now: datetime) -> int:
    """Returns how many engines to add now. Their number doubles for as long as the backlog lasts."""
    if not (engines := inventory.spot_engines[model.name]):
        return 1
    is_settled = all(engine.state == "ready" and now - engine.since >= GROW_AFTER for engine in engines)
    if not is_settled or target.batch_backlog_s[model.name] < GROW_AFTER.total_seconds():
        return 0
    return max(0, min(len(engines), target.most_batch_engines(model) - len(engines)))


def evictable(model: ModelConfig, target: TargetState, inventory: Inventory, now: datetime) -> dict[str, float]:
    """Returns the engines that only other models' batches keep, as far as those have more than their share."""
    found, own = dict[str, float](), len(inventory.working(model))
    for other in (one for name, one in target.models.items() if name in target.batch_backlog_s and one is not model):
        idle = [e for e in inventory.surplus(other) if inventory.idle_s(e) >= other.idle_timeout.total_seconds()]
        unwanted = [engine for engine in idle if engine.state == "ready"]
        if excess := max(0, len(inventory.working(other)) - own) // 2:
            found |= {engine.spec.id: inventory.idle_s(engine) for engine in unwanted[:excess]}
        elif not own:
            found |= {engine.spec.id: inventory.idle_s(engine) for engine in unwanted if now - engine.since >= TURN}
    return found


def idle_among(
    devices: Iterable[Device], model: ModelConfig, target: TargetState, inventory: Inventory, going: Mapping[str, float]
) -> list[Device]:
    """Only a first engine shares a device, runs on a CPU, or wakes where a booking would keep it from being evicted."""
    if not inventory.working(model):
        return list(devices)
    gpus = (one for one in devices if one.kind != "cpu" and (model.name, one.id) not in target.counted_on)
    return [device for device in gpus if inventory.placement_map.engines_on(device) <= going.keys()]
