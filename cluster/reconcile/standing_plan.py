"""Spares the reconciler from planning again while the cluster is at rest, and nothing that matters has changed.

At rest there is nothing to do, nobody waits, and nothing has failed. A plan then depends on neither the time nor the
devices' readings, and on the times in replicas' loads only through the limits that `_load_basis` lists.
"""

from collections.abc import Set
from dataclasses import fields, replace
from datetime import datetime
from operator import attrgetter

from cluster.config.models import ModelConfig
from cluster.protocol.actual_state import ActualState
from cluster.protocol.engines import DeviceStatus
from cluster.protocol.reconcile import ReplicaLoad, TargetState
from cluster.reconcile.housekeeping import housekeeping_steps
from cluster.reconcile.inventory import EVICT_AFTER_IDLE_S
from cluster.reconcile.plan import Plan, plan

_OF_TARGET = attrgetter(*(part.name for part in fields(TargetState) if part.name not in ("now", "loads")))
_OF_ACTUAL = attrgetter(*(part.name for part in fields(ActualState) if part.name not in ("devices", "silent_s")))
_OF_DEVICE = attrgetter(*(part.name for part in fields(DeviceStatus) if part.name != "reading"))


class StandingPlan:
    """Gives the same as `whole_plan`."""

    def __init__(self) -> None:
        self._last: tuple[TargetState, ActualState, Plan] | None = None
        self._is_at_rest: bool | None = None
        """This is worked out only once the last plan could otherwise be kept."""

    def plan(self, target: TargetState, actual: ActualState, now: datetime, skipped: Set[str] = frozenset()) -> Plan:
        last = self._last
        if last and self._is_at_rest is not False and _are_alike(target, actual, last[0], last[1]):
            self._is_at_rest = self._is_at_rest or _is_at_rest(*last)
            if self._is_at_rest:
                self._last = target, actual, last[2]  # The newer objects are the quicker to compare next time.
                return last[2]
        self._last, self._is_at_rest = (target, actual, whole_plan(target, actual, now, skipped)), None
        return self._last[2]


def whole_plan(target: TargetState, actual: ActualState, now: datetime, skipped: Set[str] = frozenset()) -> Plan:
    decided = plan(target, actual, now, skipped)
    return replace(decided, steps=(*housekeeping_steps(target, actual), *decided.steps))


def _is_at_rest(target: TargetState, actual: ActualState, decided: Plan) -> bool:
    status = decided.status
    if decided.steps or decided.starting_on or status.models or status.bookings or status.lacking or target.to_profile:
        return False
    return not (
        any((target.waiting_s, target.batch_backlog_s, target.opted_in_waiting_s, target.opted_in_backlog_s))
        or any(engine.state != "ready" or target.failure_of(engine) for engine in actual.engines)
        or any(cached.error for cache in actual.caches.values() for cached in cache.values())
        or not all(group.is_served for group in target.bookings_at.values())
    )


def _are_alike(target: TargetState, actual: ActualState, last_target: TargetState, last_actual: ActualState) -> bool:
    """Says whether the states agree in all that a plan at rest depends on."""
    if len(actual.devices) != len(last_actual.devices) or _basis(target, actual) != _basis(last_target, last_actual):
        return False
    statuses = zip(actual.devices, last_actual.devices, strict=True)
    if any(one is not last and _OF_DEVICE(one) != _OF_DEVICE(last) for one, last in statuses):
        return False
    loads, last_loads = target.loads, last_target.loads
    for engine in actual.engines if loads is not last_loads else ():
        if loads.get(engine.spec.id) is not last_loads.get(engine.spec.id):
            model = target.models.get(engine.spec.model.name, engine.spec.model)
            if _load_basis(target.load_of(engine), model) != _load_basis(last_target.load_of(engine), model):
                return False
    return True


def _basis(target: TargetState, actual: ActualState) -> object:
    silent = (actual.by_id[device].device for device in actual.silent_s if device in actual.by_id)
    return (
        _OF_TARGET(target),
        [model.model_fields_set for model in target.models.values()],
        _OF_ACTUAL(actual),
        [(device.id, actual.is_cut_off(device), actual.is_given_up(device.id)) for device in silent],
    )


def _load_basis(load: ReplicaLoad | None, model: ModelConfig) -> object:
    if not load:
        return None
    idle_timeout_s, stall_timeout_s = model.idle_timeout.total_seconds(), model.stall_timeout.total_seconds()
    passed = load.idle_s >= EVICT_AFTER_IDLE_S, load.idle_s >= idle_timeout_s, load.silent_s > stall_timeout_s
    return passed, load.running > 0, load.down, load.checks
