"""Sorts the engines that already run into those that must go, those of bookings, and those that serve spot requests."""

import math
from collections import defaultdict
from datetime import datetime
from functools import cached_property
from operator import attrgetter

from cluster.config.models import ModelConfig
from cluster.devices.placement_map import PlacementMap
from cluster.protocol.actual_state import ActualState
from cluster.protocol.booking import Booking, DeviceSet
from cluster.protocol.devices import Device
from cluster.protocol.engine_choice import is_cpu_embedder
from cluster.protocol.engines import EngineStatus, changed_settings
from cluster.protocol.reconcile import TargetState
from cluster.reconcile.sleepers import Sleepers
from cluster.reconcile.steps import Drain, Fetch, Restart, SetLoras, Step, Stop
from cluster.runtime.restarts import FAILED_FOR

EVICT_AFTER_IDLE_S = 5
"""An engine must be idle this long to be evicted. Two models whose requests alternate would otherwise only load."""


class Inventory:
    """The first half of a plan. Its constructor classifies every engine, and it collects the plan's steps."""

    def __init__(self, target: TargetState, actual: ActualState, now: datetime) -> None:
        self._target = target
        self._actual = actual
        self._now = now
        self.next_bookings: dict[str, Booking] = {}
        """Each device has the booking that holds it now, or else the first that is about to."""
        groups = target.bookings_at.values()
        active = filter(None, map(attrgetter("first_active"), groups))
        for booking in (*active, *(group[0] for group in groups if not group.first_active)):
            for device in booking.devices:
                self.next_bookings.setdefault(device, booking)
        self._booked_whole = {device for group in groups if not group.has_only_seats for device in group[0].devices}
        self.placement_map = PlacementMap(actual.devices, target.sold, self.next_bookings)
        self.steps: dict[str, Step] = {}
        self.booked_engines: dict[tuple[str, DeviceSet], EngineStatus] = {}
        """These engines serve bookings, and are listed by their model and devices."""
        self.spot_engines: dict[str, list[EngineStatus]] = defaultdict(list)
        """Each model has these engines for spot requests, failed ones included."""
        self._failed = {engine.spec.id for engine in actual.engines if target.failure_of(engine)}
        self._pausing = {e.spec.model.name for e in actual.engines if e.state not in ("ready", "failed")}
        """Each of these models has an engine that is coming or going."""
        self.sleepers = Sleepers(target, actual)
        for stop in self.sleepers.unwanted():
            self.add(stop)
        for engine in actual.engines:
            self._classify(engine)

    def add(self, step: Step) -> None:
        """Adds a step to the plan, unless one of the same name is in it."""
        self.steps.setdefault(str(step), step)

    def retire(self, engine: EngineStatus, reason: str, *, urgently: bool = False) -> None:
        """Takes the next step toward freeing an engine's memory, which is to drain it and then to sleep or stop.

        Its running requests may finish. If it is retired `urgently`, they have only the drain timeout. That bounds its
        going to sleep too, which therefore never lengthens a changeover.
        """
        self.placement_map.mark_leaving(engine)
        load = self._target.load_of(engine)
        drained = load is not None and load.closed and not load.running
        overdue = engine.drain_by is not None and self._now >= engine.drain_by
        if engine.state not in ("ready", "draining") or (engine.state == "draining" and overdue):
            self.add(Stop(engine.spec, reason))
        elif engine.state == "ready" or (urgently and engine.drain_by is None):
            self.add(Drain(engine.spec, reason, self._now + self._target.drain_timeout if urgently else None))
        if engine.state == "draining" and drained and not overdue:
            for step in self.sleepers.put_away(engine, reason):
                self.add(step)

    def booking_of(self, device: Device, model: ModelConfig) -> Booking | None:
        """Returns the booking that decides whether this model may use the device. A CPU's embedder is exempt."""
        booking = self.next_bookings.get(device.id)
        return None if booking and is_cpu_embedder(model, device) else booking

    def is_shared(self, booking: Booking) -> bool:
        """Says whether the booking's devices have only seats, which leave capacity for spot requests."""
        return booking.devices[0] not in self._booked_whole

    def has_failed(self, engine: EngineStatus) -> bool:
        return engine.spec.id in self._failed

    def idle_s(self, engine: EngineStatus) -> float:
        """Returns how long the engine has had no work but batches, which is zero while requests wait for it."""
        load, model = self._target.load_of(engine), self._target.models[engine.spec.model.name]
        if model.name in self._target.waiting_s and not self._exceeds_max_replicas(model):
            return 0
        if engine.state == "ready":
            return load.idle_s if load else 0
        is_for_batches = model.name in self._target.batch_backlog_s and model.name not in self._target.waiting_s
        return math.inf if is_for_batches and engine.state == "loading" else 0

    def working(self, model: ModelConfig) -> list[EngineStatus]:
        """Returns the model's spot engines that have not failed and are not leaving."""
        failed, leaving = self._failed, self.placement_map.leaving
        return [
            one for one in self.spot_engines[model.name] if one.spec.id not in failed and one.spec.id not in leaving
        ]

    def surplus(self, model: ModelConfig) -> list[EngineStatus]:
        """Returns the model's spot engines beyond `min_replicas`, in the order in which they should go.

        Those that do not serve yet come first, then those on a CPU, and then the longest idle. With an autoscaler the
        newest come first. Those on rented hosts come before all others.
        """
        working, to_profile = self.working(model), self._target.to_profile.get(model.name)
        if len(working) <= model.min_replicas:
            return []
        free = [
            engine
            for engine in working
            if (model.name, engine.spec.device_ids) not in self.booked_engines
            and to_profile not in (engine.spec.devices[0].type, engine.spec.devices[0].node)
            and engine.spec.place not in self._target.counted_on
        ]
        if self._target.autoscales:  # Otherwise the engine that stays may keep a node that was added only for a queue.
            free.sort(key=lambda engine: (engine.state != "ready", engine.created_at), reverse=True)
        else:
            free.sort(key=lambda e: (e.state == "ready", e.spec.devices[0].kind != "cpu", -self.idle_s(e)))
        if self._target.rented:
            free.sort(key=lambda engine: engine.spec.devices[0].node not in self._target.rented)
        return free[: len(working) - model.min_replicas]

    @cached_property
    def spare(self) -> dict[str, float]:
        """Maps the engines that may be evicted once they are idle to how long they have been."""
        return {e.spec.id: self.idle_s(e) for model in self._target.models.values() for e in self.surplus(model)}

    @cached_property
    def evictable(self) -> dict[str, float]:
        """Returns the spare engines that have been idle long enough to be evicted now."""
        return {engine: idle_s for engine, idle_s in self.spare.items() if idle_s >= EVICT_AFTER_IDLE_S}

    @cached_property
    def shrinkable(self) -> dict[str, float]:
        """Maps the engines that may restart with less memory once they are idle to how long they have been."""
        engines = (engine for model in self._target.models.values() for engine in self.working(model))
        unbooked = (e for e in engines if (e.spec.model.name, e.spec.device_ids) not in self.booked_engines)
        return {e.spec.id: self.idle_s(e) for e in unbooked if e.spec.place not in self._target.counted_on}

    def _exceeds_max_replicas(self, model: ModelConfig) -> bool:
        most = model.max_replicas
        return len(self.spot_engines[model.name]) > most and len(self.working(model)) > most

    def _classify(self, engine: EngineStatus) -> None:
        """Retires the engine, or counts it as a booking's, as a spot replica or, where there are seats, as both.

        The engines of an owner that falls silent still count for 30 s. After that they count only while a gateway finds
        them serving.
        """
        if reason := self._target.why_unwanted(engine, self._actual):
            self.retire(engine, reason, urgently=True)
            return
        spec, device_set, load = engine.spec, engine.spec.device_ids, self._target.load_of(engine)
        model = self._target.models[spec.model.name]
        booking = None
        for device in spec.devices:
            booking = booking or self.booking_of(device, spec.model)
        if booking and (booking.model != model.name or sorted(booking.devices) != sorted(device_set)):
            self.retire(engine, f"booking {booking.id} has its device", urgently=True)
        elif engine.leaving:
            self.retire(engine, "it has drained")
        elif booking and self._target.is_too_small(engine):
            self.retire(engine, f"booking {booking.id} was sold a larger engine", urgently=True)
        elif self.has_failed(engine) and self._should_retry(engine, booking):
            self.retire(engine, "it is to be tried again")
        elif model is not spec.model and (reason := self._why_replace(model, engine, booking)):
            self.retire(engine, reason)
        elif engine.needs_restart and not booking and model.name not in self._pausing:
            self._pausing.add(model.name)
            self.retire(engine, "it cannot load a new adapter while it runs")
        elif device_set[0] not in self._actual.silent_s or self._is_vouched_for(engine):
            if (model.adapters or engine.loras) and model.loras.keys() != engine.loras.keys():
                self.add(SetLoras(spec, "its model's adapters changed", model))
            if booking:
                self.booked_engines[model.name, device_set] = engine
            if not booking or self.is_shared(booking):
                self.spot_engines[model.name].append(engine)
            if load and engine.state == "ready" and load.silent_s > model.stall_timeout.total_seconds():
                self.add(Restart(spec, "it stopped making progress", engine.generation))

    def _is_vouched_for(self, engine: EngineStatus) -> bool:
        """Says whether an engine whose owner is silent still counts. If not, another takes its place."""
        device, load = engine.spec.devices[0], self._target.load_of(engine)
        is_serving = engine.state == "ready" and load is not None and not load.down
        return (is_serving or not self._actual.is_given_up(device.id)) and not self._actual.is_cut_off(device)

    def _why_replace(self, model: ModelConfig, engine: EngineStatus, booking: Booking | None) -> str | None:
        """Returns why the engine must restart with its model's new settings, or None if it stays for now.

        An engine that is in use is never replaced, so its new settings wait.
        """
        load, node = self._target.load_of(engine), engine.spec.devices[0].node
        in_use = bool(booking and booking.is_active) or bool(load and load.running)
        if in_use or not (changed := changed_settings(model, engine.spec)):
            return None
        if engine.state == "ready" and not self._actual.cached(node, model).fetched:
            self.add(Fetch(model, node))  # The engine serves until its successor's weights are here.
            return None
        return f"its {' and '.join(changed)} changed"

    def _should_retry(self, engine: EngineStatus, booking: Booking | None) -> bool:
        """Says whether a failed engine is due another try, because of a new booking, a command, or the time passed."""
        booked_at = max(booking.made_at, booking.taken_at) if booking else engine.since
        newly_booked = booked_at > engine.since and engine.state == "failed"
        changed = self._target.changed_at.get(engine.spec.model.name, engine.since) > engine.since
        return newly_booked or changed or self._now - engine.since >= FAILED_FOR
