"""One reconcile step: desired and observed state in, steps and an outlook out."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from cluster.booking.booking import Booking, Site
from cluster.config import ModelConfig
from cluster.devices.device import Device
from cluster.engines.choice import devices_needed, serves_everyone
from cluster.models.weights import CacheStatus
from cluster.reconcile import engine_plan
from cluster.reconcile.floor import Floor, equal_sets
from cluster.reconcile.state import Desired, Observed, Outlook, Problem
from cluster.reconcile.steps import Drain, Fetch, Inspect, Restart, Start, Step, Stop
from cluster.runtime.restarts import FAILED_FOR
from cluster.runtime.status import EngineStatus
from cluster.units import format_time

GROW_AFTER_S = 1
"""A queue that clears sooner is no reason to load a model again."""
YIELD_AFTER_S = 5
"""Two models whose requests alternate would otherwise do nothing but load."""


@dataclass(frozen=True)
class Plan:
    steps: tuple[Step, ...]
    outlook: Outlook


def plan(desired: Desired, observed: Observed, now: datetime) -> Plan:
    planner = _Planner(desired, observed, now)
    for engine in observed.engines:
        planner.review(engine)
    # In order of rank: bookings, then min_replicas, then waiting requests, then what can wait.
    for booking in desired.bookings:
        planner.serve_booking(booking)
    models = sorted((m for m in desired.models.values() if m.runs_engines), key=lambda model: -model.gpus)
    for model in models:
        planner.keep_minimum(model)
    for model in sorted(models, key=lambda model: -desired.waiting_s.get(model.name, 0)):
        planner.follow_demand(model)
    for name, device_type in desired.to_profile.items():
        planner.load_to_profile(name, device_type)
    for name, device in sorted(desired.upcoming):
        planner.fetch_ahead(name, device)
    return planner.finish()


class _Planner:
    def __init__(self, desired: Desired, observed: Observed, now: datetime) -> None:
        self._desired = desired
        self._observed = observed
        self._now = now
        self._floor = Floor(observed.devices)
        self._devices = {status.device.id: status for status in observed.devices}
        self._bookings: dict[str, list[Booking]] = defaultdict(list)
        for booking in sorted(desired.bookings, key=lambda booking: not booking.is_active):
            for device in booking.devices:
                self._bookings[device].append(booking)
        self._booked_engines: dict[tuple[str, Site], EngineStatus] = {}
        self._site_problems: dict[tuple[str, Site], Problem | None] = {}
        self._coming_for_seats: Counter[str] = Counter()
        self._spot_engines: dict[str, list[EngineStatus]] = defaultdict(list)
        self._steps: dict[str, Step] = {}
        self._model_problems: dict[str, Problem] = {}
        self._booking_problems: dict[tuple[str, Site], Problem] = {}
        self._lacking: dict[str, float] = {}
        # A silent owner may have engines that nobody can see.
        self._settled = all(status.state != "unreachable" for status in observed.devices)

    def finish(self) -> Plan:
        outlook = Outlook(self._model_problems, self._booking_problems, self._settled, self._lacking)
        return Plan(tuple(self._steps.values()), outlook)

    def review(self, engine: EngineStatus) -> None:
        """Retires the engine, or counts it as a booking's, as a spot replica, or, where there are seats, as both."""
        spec, load = engine.spec, self._desired.load_of(engine)
        model = self._desired.models.get(spec.model.name)
        booking = next(filter(None, (self._booking_of(device, spec.model) for device in spec.devices)), None)
        unloaded_at = self._desired.unloaded_at.get(spec.model.name)
        if model is None:
            self._retire(engine, "its model was removed", urgently=True)
        elif unloaded_at and engine.created_at < unloaded_at:
            self._retire(engine, "its model was unloaded", urgently=True)
        elif self._observed.out_of_service(spec.device_ids):
            self._retire(engine, "its device is out of service", urgently=True)
        elif self._desired.blocked.intersection(spec.device_ids):
            self._retire(engine, "its device is under maintenance", urgently=True)
        elif booking and (booking.model, set(booking.devices)) != (model.name, set(spec.device_ids)):
            self._retire(engine, f"booking {booking.id} has its device", urgently=True)
        elif engine.leaving:
            self._retire(engine, "it has drained")
        elif self._has_failed(engine) and self._deserves_another_try(engine, booking):
            self._retire(engine, "it is to be tried again")
        elif isinstance(verdict := self._verdict(model, engine, booking), engine_plan.Replace):
            self._retire(engine, verdict.reason)
        else:
            if booking:
                self._booked_engines[model.name, spec.device_ids] = engine
            if not booking or self._is_shared(booking):
                self._spot_engines[model.name].append(engine)
            if load and engine.state == "ready" and load.silent_s > model.stall_timeout.total_seconds():
                self._add(Restart(spec, "it stopped making progress", engine.generation))

    def serve_booking(self, booking: Booking) -> None:
        place = (booking.model, booking.devices)
        if place not in self._site_problems:  # seats, and bookings that follow one another, share an engine
            self._site_problems[place] = self._serve_site(booking)
        if problem := self._site_problems[place]:
            self._booking_problems[booking.id, booking.devices] = problem

    def keep_minimum(self, model: ModelConfig) -> None:
        engines = self._spot_engines[model.name]
        if devices := self._observed.devices_for(model, in_service=False):
            self._inspected(model, devices[0])  # so that a booking can be refused for what would not fit
        problem = self._outcome(engines[: max(model.min_replicas, 1)], required=model.min_replicas > 0)
        for _ in range(model.min_replicas - len(engines) - self._coming_for_seats[model.name]):
            if problem := self._start_spot(model, "min_replicas", required=True):
                break
        if problem and all(map(self._has_failed, engines)) and not self._starts(model):
            self._model_problems[model.name] = problem

    def follow_demand(self, model: ModelConfig) -> None:
        engines = self._spot_engines[model.name]
        waited_s = self._desired.waiting_s.get(model.name)
        surplus = self._surplus(model)
        for engine in surplus[: max(0, len(self._working(model)) - model.max_replicas)]:
            self._retire(engine, "max_replicas")  # a booking that ends leaves its engine behind
        if waited_s is None:
            for engine in surplus:
                if self._idle_s(engine) >= model.idle_timeout.total_seconds():
                    self._retire(engine, "it is idle")
        elif self._coming_for_seats[model.name]:
            return
        elif not engines and not model.min_replicas:
            if problem := self._start_spot(model, "a request is waiting", required=False):
                self._model_problems[model.name] = problem
        elif (
            model.min_replicas <= len(engines) < model.max_replicas
            and waited_s >= GROW_AFTER_S
            # The wait for a load is no sign that one engine is too few.
            and all(e.state == "ready" and (self._now - e.since).total_seconds() >= GROW_AFTER_S for e in engines)
        ):
            self._start_spot(model, "its queue is growing", required=False)

    def load_to_profile(self, name: str, device_type: str) -> None:
        model = self._desired.models.get(name)
        engines = (engine for engine in self._observed.engines if engine.spec.model.name == name)
        if model and not self._starts(model) and all(e.spec.devices[0].type != device_type for e in engines):
            self._start_spot(model, "a seat needs its profile", required=False, device_type=device_type)

    def fetch_ahead(self, name: str, device_id: str) -> None:
        model, status = self._desired.models.get(name), self._devices.get(device_id)
        if not model or not status or not self._inspected(model, status.device):
            return
        if not self._observed.cached(status.device.node, model).fetched:
            self._add(Fetch(model, status.device.node))

    def _serve_site(self, booking: Booking) -> Problem | None:
        model = self._desired.models.get(booking.model)
        if self._desired.provider_of(booking) or self._desired.blocked.intersection(booking.devices):
            return None
        if model is None or not model.runs_engines:
            return Problem(f"Model {booking.model} is no longer served here.")
        if self._observed.out_of_service(booking.devices):
            return Problem("Its device went out of service.")
        if engine := self._booked_engines.get((booking.model, booking.devices)):
            return self._outcome([engine])
        statuses = [self._devices[device] for device in booking.devices]
        firsts = (self._bookings[device][0] for device in booking.devices)
        is_next = all((first.model, first.devices) == (booking.model, booking.devices) for first in firsts)
        if not is_next or any(status.state != "ready" for status in statuses):
            return None
        self._coming_for_seats[model.name] += self._is_shared(booking)
        return self._start(model, [status.device for status in statuses], f"booking {booking.id}", required=True)

    def _start_spot(
        self, model: ModelConfig, reason: str, *, required: bool, device_type: str | None = None
    ) -> Problem | None:
        if self._desired.starts_refusal and not required:
            return Problem(f"{model.name} is not loaded. {self._desired.starts_refusal}")
        usable = [d for d in self._observed.devices_for(model, in_service=True) if device_type in (None, d.type)]
        bookings = {device: booking for device in usable if (booking := self._booking_of(device, model))}
        failed = {engine.spec.devices[0] for engine in self._spot_engines[model.name] if self._has_failed(engine)}
        blocked = {device for device in usable if device.id in self._desired.blocked}
        free = [device for device in usable if not (device in bookings or device in failed or device in blocked)]
        problem = self._start(model, free, reason, required=required, for_spot=device_type is None)
        if problem and (bookings or blocked) and not equal_sets(free, devices_needed(model)):
            ends = [booking.end for booking in bookings.values()]
            why = f"is booked; the first booking ends at {format_time(min(ends))}" if ends else "is under maintenance"
            return Problem(f"{model.name} takes no spot requests while every device for it {why}.")
        return problem if self._all_reachable() else None

    def _start(
        self, model: ModelConfig, devices: Sequence[Device], reason: str, *, required: bool, for_spot: bool = False
    ) -> Problem | None:
        """Takes the next step toward one more engine on some of `devices`."""
        cached = self._observed.cached(devices[0].node, model) if devices else None
        if cached and not self._inspected(model, devices[0]):
            return self._wait_for_cache(cached, required)
        others = [m for m in self._desired.models.values() if m.name != model.name]
        spare = sorted((e for other in others for e in self._surplus(other)), key=lambda e: -self._idle_s(e))
        idle = [engine for engine in spare if self._idle_s(engine) >= YIELD_AFTER_S]
        facts = cached.facts if cached else None
        verdict = engine_plan.for_new(model, facts, self._floor, devices, idle=idle, spare=spare)
        if isinstance(verdict, engine_plan.Refuse):
            if for_spot:
                self._lacking[model.name] = self._desired.waiting_s.get(model.name, 0.0)
            return None if verdict.for_now else Problem(verdict.reason)

        placement, device = verdict.placement, verdict.placement.spec.devices[0]
        self._floor.take(placement)
        cached = self._observed.cached(device.node, model)
        if not cached.fetched:  # nobody gives way until the weights are here
            self._add(Fetch(model, device.node))
            return self._wait_for_cache(cached, required)
        for engine in placement.evicted:
            self._retire(engine, f"{model.name} needs its memory")
        if not placement.blocked:
            self._add(Start(placement.spec, reason))
        self._settled &= not required
        return None

    def _inspected(self, model: ModelConfig, device: Device) -> bool:
        if not (inspected := self._observed.cached(device.node, model).inspected):
            self._add(Inspect(model, device.node))
        return inspected

    def _wait_for_cache(self, cached: CacheStatus, required: bool) -> Problem | None:
        name = cached.model.name
        # Whoever has asked since the failure gets another attempt first: the cause may be gone.
        asked = [max(booking.made_at, booking.taken_at) for booking in self._desired.bookings if booking.model == name]
        if name in self._desired.waiting_s:
            asked.append(self._now - timedelta(seconds=self._desired.waiting_s[name]))
        if cached.error and not (cached.failed_at and any(at > cached.failed_at for at in asked)):
            return Problem(f"The files of model {name} could not be prepared.", cached.error)
        self._settled &= not required
        return None

    def _outcome(self, engines: Sequence[EngineStatus], *, required: bool = True) -> Problem | None:
        if required and any(engine.state in ("loading", "restarting") for engine in engines):
            self._settled = False
        failure = next(filter(None, map(self._desired.failure_of, engines)), None)
        return Problem(f"The engine for {engines[0].spec.model.name} failed.", failure) if failure else None

    def _retire(self, engine: EngineStatus, reason: str, *, urgently: bool = False) -> None:
        """Work on it may finish; `urgently`, only for the drain timeout."""
        self._floor.vacate(engine)
        load = self._desired.load_of(engine)
        drained = load is not None and load.closed and not load.running
        overdue = engine.drain_by is not None and self._now >= engine.drain_by
        if engine.state not in ("ready", "draining") or (engine.state == "draining" and (drained or overdue)):
            self._add(Stop(engine.spec, reason))
        elif engine.state == "ready" or (urgently and engine.drain_by is None):
            self._add(Drain(engine.spec, reason, self._now + self._desired.drain_timeout if urgently else None))

    def _verdict(
        self, model: ModelConfig, engine: EngineStatus, booking: Booking | None
    ) -> engine_plan.Reuse | engine_plan.Replace:
        load = self._desired.load_of(engine)
        in_use = bool(booking and booking.is_active) or bool(load and load.running)
        verdict = engine_plan.for_running(model, engine.spec, in_use=in_use)
        node = engine.spec.devices[0].node
        if (
            isinstance(verdict, engine_plan.Replace)
            and engine.state == "ready"
            and not self._observed.cached(node, model).fetched
        ):
            self._add(Fetch(model, node))
            return engine_plan.Reuse("its successor's weights are not here yet")
        return verdict

    def _deserves_another_try(self, engine: EngineStatus, booking: Booking | None) -> bool:
        newly_booked = (
            booking is not None and max(booking.made_at, booking.taken_at) > engine.since and engine.state == "failed"
        )
        changed = self._desired.changed_at.get(engine.spec.model.name, engine.since) > engine.since
        return newly_booked or changed or self._now - engine.since >= FAILED_FOR

    def _working(self, model: ModelConfig) -> list[EngineStatus]:
        return [e for e in self._spot_engines[model.name] if not self._has_failed(e) and not self._floor.is_leaving(e)]

    def _surplus(self, model: ModelConfig) -> list[EngineStatus]:
        """Its spot engines beyond min_replicas: first those not serving yet, then the longest idle."""
        working, to_profile = self._working(model), self._desired.to_profile.get(model.name)
        free = [
            engine
            for engine in working
            if (model.name, engine.spec.device_ids) not in self._booked_engines
            and engine.spec.devices[0].type != to_profile
        ]
        free.sort(key=lambda engine: (engine.state == "ready", -self._idle_s(engine)))
        return free[: max(0, len(working) - model.min_replicas)]

    def _idle_s(self, engine: EngineStatus) -> float:
        load = self._desired.load_of(engine)
        wanted = engine.spec.model.name in self._desired.waiting_s
        return load.idle_s if load and engine.state == "ready" and not wanted else 0

    def _has_failed(self, engine: EngineStatus) -> bool:
        return self._desired.failure_of(engine) is not None

    def _booking_of(self, device: Device, model: ModelConfig) -> Booking | None:
        return None if serves_everyone(model, device) else next(iter(self._bookings[device.id]), None)

    def _is_shared(self, booking: Booking) -> bool:
        """Its site has only seats, which leave room for spot work."""
        return all(other.seat for other in self._bookings[booking.devices[0]])

    def _starts(self, model: ModelConfig) -> bool:
        return any(isinstance(step, Start) and step.spec.model == model for step in self._steps.values())

    def _all_reachable(self) -> bool:
        return all(status.state != "unreachable" for status in self._observed.devices)

    def _add(self, step: Step) -> None:
        self._steps.setdefault(str(step), step)
