"""Spares the reconciler from planning again while the cluster is at rest, and nothing that matters has changed.

At rest there is nothing to do, nobody waits, and nothing has failed. A plan then depends on neither the time nor the
devices' readings, and on the times in replicas' loads only through the limits that `_load_basis` lists.
"""

from collections.abc import Set
from dataclasses import fields, replace
from datetime import datetime
from operator import attrgetter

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
        self._kept: tuple[object, Plan] | None = None

    def plan(self, target: TargetState, actual: ActualState, now: datetime, skipped: Set[str] = frozenset()) -> Plan:
        basis = self._kept and _basis(target, actual)
        if self._kept and self._kept[0] == basis:
            self._kept = basis, self._kept[1]  # The newer objects are the quicker to compare next time.
            return self._kept[1]
        decided = whole_plan(target, actual, now, skipped)
        self._kept = (basis or _basis(target, actual), decided) if _is_at_rest(target, actual, decided) else None
        return decided


def whole_plan(target: TargetState, actual: ActualState, now: datetime, skipped: Set[str] = frozenset()) -> Plan:
    decided = plan(target, actual, now, skipped)
    return replace(decided, steps=(*housekeeping_steps(target, actual), *decided.steps))


def _is_at_rest(target: TargetState, actual: ActualState, decided: Plan) -> bool:
    status = decided.status
    if decided.steps or decided.starting_on or status.models or status.bookings or status.lacking or target.to_profile:
        return False
    return not (
        any((target.waiting_s, target.batch_backlog_s, target.opted_in_waiting_s, target.opted_in_backlog_s))
        or [engine for engine in actual.engines if engine.state != "ready"]
        or [load for load in target.loads.values() if load.checks.rejected]
        or [cached for cache in actual.caches.values() for cached in cache.values() if cached.error]
        or [group for group in target.bookings_at.values() if not group.is_served]
    )


def _basis(target: TargetState, actual: ActualState) -> object:
    """Returns all that a plan at rest depends on."""
    models = target.models.values()
    limits = {one.name: (one.idle_timeout.total_seconds(), one.stall_timeout.total_seconds()) for one in models}
    engines = (engine for engine in actual.engines if engine.spec.model.name in limits)
    silent = (actual.by_id[device].device for device in actual.silent_s if device in actual.by_id)
    return (
        _OF_TARGET(target),
        [model.model_fields_set for model in models],
        _OF_ACTUAL(actual),
        list(map(_OF_DEVICE, actual.devices)),
        [(device.id, actual.is_cut_off(device), actual.is_given_up(device.id)) for device in silent],
        [_load_basis(target.load_of(engine), *limits[engine.spec.model.name]) for engine in engines],
    )


def _load_basis(load: ReplicaLoad | None, idle_timeout_s: float, stall_timeout_s: float) -> object:
    if not load:
        return None
    passed = load.idle_s >= EVICT_AFTER_IDLE_S, load.idle_s >= idle_timeout_s, load.silent_s > stall_timeout_s
    return passed, load.running > 0, load.down, load.checks
