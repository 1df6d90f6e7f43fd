"""Spares the reconciler from planning for the whole cluster while there is nothing to do and nobody waits.

A model is steady if its engines are ready and its bookings are served. Its part of a plan then depends on neither the
time nor the devices' readings, and on the times in replicas' loads only through the limits that `_load_basis` lists. So
only the models that have changed, or are not steady, are planned again. If they need anything done, the plan is made
for the whole cluster after all, since any device may then be used.
"""

from collections.abc import Iterator, Set
from dataclasses import fields, replace
from datetime import datetime
from operator import attrgetter

from cluster.common.identity import added
from cluster.config.models import ModelConfig
from cluster.protocol.actual_state import ActualState
from cluster.protocol.agenda import Agenda, Place
from cluster.protocol.engines import DeviceStatus, EngineStatus
from cluster.protocol.reconcile import ReplicaLoad, TargetState
from cluster.reconcile.housekeeping import housekeeping_steps
from cluster.reconcile.inventory import EVICT_AFTER_IDLE_S
from cluster.reconcile.plan import Plan, plan

_OF_TARGET = attrgetter(*(part.name for part in fields(TargetState) if part.name not in ("now", "loads", "bookings")))
_OF_ACTUAL = attrgetter(*(part.name for part in fields(ActualState) if part.name not in ("devices", "silent_s")))
_OF_DEVICE = attrgetter(*(part.name for part in fields(DeviceStatus) if part.name not in ("reading", "engines")))


class StandingPlan:
    """Gives the same as `whole_plan`."""

    def __init__(self) -> None:
        self._last: tuple[TargetState, ActualState, Plan] | None = None
        self._unsteady: set[Place] | None = None
        """These are looked for only once the last plan could otherwise be kept."""

    def plan(self, target: TargetState, actual: ActualState, now: datetime, skipped: Set[str] = frozenset()) -> Plan:
        if not (decided := self._updated(target, actual, now)):
            decided, self._unsteady = whole_plan(target, actual, now, skipped), None
        self._last = (target, actual, decided) if _is_idle(decided) and not _has_demand(target) else None
        return decided

    def _updated(self, target: TargetState, actual: ActualState, now: datetime) -> Plan | None:
        """Returns the plan if it follows from the last one and the models that have changed."""
        if not self._last:
            return None
        last_target, last_actual, last_plan = self._last
        if not _agree_but_for_places(target, actual, last_target, last_actual):
            return None
        if self._unsteady is None:
            self._unsteady = set(_unsteady_places(last_target, last_actual))
        if not (places := self._unsteady.union(_changed_places(target, actual, last_target, last_actual))):
            return last_plan
        # Sleeping engines share a node's memory, and a plan with hosts says something of every model.
        if actual.asleep or actual.hosts or target.may_rent:
            return None
        part = _part_for(places, target, actual)
        if not _is_idle(decided := plan(*part, now)) or any(housekeeping_steps(target, actual)):
            return None
        self._unsteady = set(_unsteady_places(*part))
        return decided


def whole_plan(target: TargetState, actual: ActualState, now: datetime, skipped: Set[str] = frozenset()) -> Plan:
    decided = plan(target, actual, now, skipped)
    return replace(decided, steps=(*housekeeping_steps(target, actual), *decided.steps))


def _is_idle(decided: Plan) -> bool:
    status = decided.status
    return not (decided.steps or decided.starting_on or status.models or status.bookings or status.lacking)


def _has_demand(target: TargetState) -> bool:
    waits = target.waiting_s, target.batch_backlog_s, target.opted_in_waiting_s, target.opted_in_backlog_s
    return bool(target.to_profile) or any(waits)


def _part_for(places: Set[Place], target: TargetState, actual: ActualState) -> tuple[TargetState, ActualState]:
    """Returns the states with only the models of these places, the devices that they use, and those that are not ready.

    Another model's engine or booking on those devices looks unwanted there, and so leads to a whole plan.
    """
    names = {name for name, _ in places}
    engines = (engine for engine in actual.engines if engine.spec.model.name in names)
    used = (*places, *map(_place_of, engines), *(place for place in target.bookings_at if place[0] in names))
    devices = {device for _, device_set in used for device in device_set}
    # An engine on several GPUs is reported only with the first.
    devices |= {one.spec.device_ids[0] for one in actual.engines if not devices.isdisjoint(one.spec.device_ids)}
    groups = {place: group for place, group in target.bookings_at.items() if not devices.isdisjoint(place[1])}
    models = {name: model for name, model in target.models.items() if name in names}
    statuses = tuple(one for one in actual.devices if one.device.id in devices or one.state != "ready")
    return replace(target, models=models, bookings=Agenda.of(groups)), replace(actual, devices=statuses)


def _unsteady_places(target: TargetState, actual: ActualState) -> Iterator[Place]:
    yield from (_place_of(engine) for engine in actual.engines if engine.state != "ready" or target.failure_of(engine))
    yield from (place for place, group in target.bookings_at.items() if not group.is_served)
    if any(cached.error for cache in actual.caches.values() for cached in cache.values()):
        yield from ((name, ()) for name in target.models)


def _changed_places(
    target: TargetState, actual: ActualState, last_target: TargetState, last_actual: ActualState
) -> Iterator[Place]:
    """Yields the places where an engine, the bookings or the load is not as it was."""
    for status, last in zip(actual.devices, last_actual.devices, strict=True):
        if status is not last and status.engines != last.engines:
            yield from map(_place_of, (*status.engines, *last.engines))
    groups, last_groups = (list(one.bookings_at.values()) for one in (target, last_target))
    yield from (group.place for group in (*added(groups, last_groups), *added(last_groups, groups)))
    loads, last_loads = target.loads, last_target.loads
    for engine in actual.engines if loads is not last_loads else ():
        if loads.get(engine.spec.id) is not last_loads.get(engine.spec.id):
            model = target.models.get(engine.spec.model.name, engine.spec.model)
            if _load_basis(target.load_of(engine), model) != _load_basis(last_target.load_of(engine), model):
                yield _place_of(engine)


def _place_of(engine: EngineStatus) -> Place:
    return engine.spec.model.name, engine.spec.device_ids


def _agree_but_for_places(
    target: TargetState, actual: ActualState, last_target: TargetState, last_actual: ActualState
) -> bool:
    """Says whether the states agree in all that an idle plan depends on, other than engines, bookings and loads."""
    if len(actual.devices) != len(last_actual.devices) or _basis(target, actual) != _basis(last_target, last_actual):
        return False
    statuses = zip(actual.devices, last_actual.devices, strict=True)
    return all(one is last or _OF_DEVICE(one) == _OF_DEVICE(last) for one, last in statuses)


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
