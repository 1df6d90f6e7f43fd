"""The pure decision of the reconciler: it compares the target state with the actual one, and returns the next steps.

A plan never waits. It takes one step toward each engine (inspect, fetch, evict, start), and the next plan takes the
step after that.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property
from itertools import islice

from cluster.common.units import format_time
from cluster.config.models import ModelConfig
from cluster.devices.placement_map import EnginePlacement, device_groups
from cluster.protocol.actual_state import ActualState
from cluster.protocol.booking import Booking, DeviceSet
from cluster.protocol.devices import Device
from cluster.protocol.engine_choice import devices_for, devices_needed
from cluster.protocol.engines import EngineSpec, EngineStatus
from cluster.protocol.reconcile import ReconcileStatus, ServingProblem, TargetState
from cluster.reconcile import batches
from cluster.reconcile.allocations import allocation_steps
from cluster.reconcile.inventory import EVICT_AFTER_IDLE_S, Inventory
from cluster.reconcile.search import WeightLocations, placements
from cluster.reconcile.steps import Fetch, Inspect, Start, Step, Stop
from cluster.reconcile.untrusted import Coverage, TrustDivision, as_sent

GROW_AFTER_S = 1
"""A queue must last this long to get another replica, since a briefer one is no reason to load a model again."""


@dataclass(frozen=True)
class Plan:
    """The steps to apply now, and what the ledger should know about what cannot be served."""

    steps: tuple[Step, ...]
    status: ReconcileStatus


def plan(target: TargetState, actual: ActualState, now: datetime) -> Plan:
    """Returns the plan for this moment."""
    if not (actual.hosts or target.may_rent):
        return _staged(target, actual, now).finish()
    division = TrustDivision(target, actual)
    planner = _staged(division.trusted_target, division.trusted_actual, now)
    own = planner.finish()
    theirs = _staged(division.untrusted_target(planner.coverages()), division.untrusted_actual, now).finish()
    steps = (*own.steps, *division.preparations(), *filter(division.is_safe, theirs.steps))
    return Plan(tuple(as_sent(step, actual) for step in steps), division.joined(own.status, theirs.status))


def _staged(target: TargetState, actual: ActualState, now: datetime) -> "_Planner":
    """Runs the stages of a plan. What is planned first has the first claim on memory."""
    planner = _Planner(target, actual, now)
    # Bookings rank first, then min_replicas, then waiting requests, then what can wait, and batches last.
    planner.serve_bookings()
    models = sorted((m for m in target.models.values() if m.runs_engines), key=lambda model: -model.gpus)
    for model in models:
        planner.inspect_everywhere(model)
        planner.keep_minimum(model)
    for model in sorted(models, key=lambda model: -target.waiting_s.get(model.name, 0)):
        planner.follow_demand(model)
    for name, device_type in target.to_profile.items():
        planner.load_to_profile(name, device_type)
    planner.fetch_ahead()
    planner.fill_with_batches(models)
    return planner


class _Planner:
    """Builds one plan. Its public methods are the stages, which `_staged` calls in order.

    The private methods that return a ServingProblem return None when the engine runs or is on its way. An engine is
    `required` if a booking or `min_replicas` needs it, and the plan is not settled while such a one is on its way.
    """

    def __init__(self, target: TargetState, actual: ActualState, now: datetime) -> None:
        self._target = target
        self._actual = actual
        self._now = now
        self._inventory = Inventory(target, actual, now)
        self._placement_map = self._inventory.placement_map
        self._locations = {name: WeightLocations(model, actual, now) for name, model in target.models.items()}
        self._ready = {status.device.id: status.device for status in actual.devices if status.state == "ready"}
        self._nodes: dict[str, list[Device]] = defaultdict(list)
        for device in self._ready.values():
            self._nodes[device.node].append(device)
        silent = (status.device for status in actual.devices if status.state == "unreachable")
        self._awaited = [device for device in silent if not actual.is_given_up(device.id)]
        """These devices may be back at any moment, so no request is refused for want of their memory yet."""
        self._coming_for_seats: Counter[str] = Counter()
        """Each model has this many engines on their way for seats, which will serve spot requests too."""
        self._starting: dict[str, tuple[EngineSpec, str]] = {}
        """These engines start for these reasons, at a size that is settled once all have been placed."""
        self._started: set[str] = set()
        self._model_problems: dict[str, ServingProblem] = {}
        self._booking_problems: dict[tuple[str, DeviceSet], ServingProblem] = {}
        self._lacking: dict[str, float] = {}
        # A silent owner may have engines that nobody can see.
        self._settled = all(device.node in actual.hosts for device in self._awaited)
        ending = actual.allocations.keys() - self._inventory.next_bookings.keys()
        self._awaited += [device for device in self._ready.values() if device.id in ending]

    def finish(self) -> Plan:
        for spec in self._placement_map.grow([spec for spec, _ in self._starting.values()]):
            if self._clear_sleepers(spec):
                self._inventory.add(Start(spec, self._starting[spec.id][1]))
        status = ReconcileStatus(self._model_problems, self._booking_problems, self._settled, self._lacking)
        return Plan(tuple(self._inventory.steps.values()), status)

    def coverages(self) -> dict[str, Coverage]:
        fetches = (step.model.name for step in self._inventory.steps.values() if isinstance(step, Fetch))
        coming, found = (self._started | set(fetches)) - self._model_problems.keys(), {}
        for name, model in self._target.models.items():
            working = self._inventory.working(model)
            ready = sum(engine.state == "ready" for engine in working)
            is_short = name in self._lacking or name in self._model_problems
            found[name] = Coverage(ready, len(working) + (name in coming), is_short)
        return found

    def serve_bookings(self) -> None:
        """Gives each booking an engine on its devices, or a problem that says why it has none. A bare one has none."""
        for step in allocation_steps(self._target, self._actual, self._inventory.next_bookings):
            self._inventory.add(step)
        for bookings in self._target.bookings_at.values():  # Seats share an engine, and so do bookings in a row.
            if not bookings[0].bare and (problem := self._serve_devices(bookings[0])):
                self._booking_problems |= {(booking.id, booking.devices): problem for booking in bookings}

    def inspect_everywhere(self, model: ModelConfig) -> None:
        """Has every node inspect the model, to learn which have its weights and to refuse bookings that cannot fit."""
        locations = self._locations[model.name]
        nodes = (node for node in self._nodes if node not in locations.inspected and node not in locations.refusals)
        suited = [node for node in nodes if devices_for(model, self._nodes[node], locations.metadata)]
        for node in self._inspectors(model, suited):
            self._inventory.add(Inspect(model, node))
        if self._target.may_rent and not locations.inspected:  # Nothing is rented for a model of unknown size.
            for node in sorted(self._nodes.keys() & self._actual.nodes)[:1]:
                self._inventory.add(Inspect(model, node))

    def keep_minimum(self, model: ModelConfig) -> None:
        """Starts the engines that `min_replicas` lacks, and notes a problem if none of the model's engines works."""
        engines = self._inventory.spot_engines[model.name]
        problem = self._outcome(engines[: max(model.min_replicas, 1)], required=model.min_replicas > 0)
        if (missing := model.min_replicas - len(engines) - self._coming_for_seats[model.name]) > 0:
            problem = self._start_spot(model, "min_replicas", required=True, count=missing)
        if problem and all(map(self._inventory.has_failed, engines)) and model.name not in self._started:
            self._model_problems[model.name] = problem

    def follow_demand(self, model: ModelConfig) -> None:
        """Adds an engine when the model's requests wait, and retires surplus engines that have been idle."""
        inventory, waited_s = self._inventory, self._target.waiting_s.get(model.name)
        engines, surplus = inventory.spot_engines[model.name], inventory.surplus(model)
        beyond_batches = surplus[: max(0, len(inventory.working(model)) - self._target.most_batch_engines(model))]
        most = model.max_replicas + self._leave_cpu(model)
        for engine in beyond_batches[: max(0, len(inventory.working(model)) - most)]:
            inventory.retire(engine, "max_replicas")  # A booking or a batch that ends leaves its engines behind.
        if waited_s is None:
            for engine in beyond_batches:
                if inventory.idle_s(engine) >= model.idle_timeout.total_seconds():
                    inventory.retire(engine, "it is idle")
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
        """Starts an engine on a type of device, or an untrusted host, where a booking needs a profile."""
        model = self._target.models.get(name)
        device_sets = (engine.spec.devices for engine in self._actual.engines if engine.spec.model.name == name)
        firsts = (device_set[0] for device_set in device_sets if not self._actual.is_given_up(device_set[0].id))
        if model and name not in self._started and not any(device_type in (one.type, one.node) for one in firsts):
            self._start_spot(model, "a booking needs its profile", required=False, device_type=device_type)

    def fetch_ahead(self) -> None:
        """Fetches the weights of the bookings that will start soon."""
        wanted = {(name, self._ready[device].node) for name, device in self._target.upcoming if device in self._ready}
        for name, node in sorted(wanted):
            locations = self._locations.get(name)
            if locations and node in locations.inspected and not locations.on(node).fetched:
                self._inventory.add(Fetch(self._target.models[name], node))

    def fill_with_batches(self, models: Iterable[ModelConfig]) -> None:
        """Starts engines for batches on the devices that are left. A lack of devices is no problem, and no demand."""
        target, inventory = self._target, self._inventory
        waiting = [model for model in models if model.name in target.batch_backlog_s and not target.starts_refusal]
        for model in sorted(waiting, key=lambda one: (len(inventory.working(one)), -target.batch_backlog_s[one.name])):
            is_coming = model.name in self._started or self._coming_for_seats[model.name]
            if is_coming or not (count := batches.engines_wanted(model, target, inventory, self._now)):
                continue
            locations, evictable = self._locations[model.name], batches.evictable(model, target, inventory, self._now)
            free = batches.idle_among(self._free_for(model, None), model, target, inventory, evictable)
            if locations.inspected:
                for placement in islice(placements(self._placement_map, model, locations, free, evictable), count):
                    self._start(placement, "a batch is waiting", required=False)

    def _leave_cpu(self, model: ModelConfig) -> bool:
        """Starts the model on a trusted host's GPU if it runs only on CPUs, which were all that there was.

        Returns whether such an engine is loading, for which `max_replicas` is passed until the CPU's can stop.
        """
        working, actual = self._inventory.working(model), self._actual
        on_gpus = [engine for engine in working if engine.spec.devices[0].kind != "cpu"]
        if not actual.hosts or len(on_gpus) == len(working) or model.gpus == 0 or model.is_pooling:
            return False
        if len(self._inventory.spot_engines[model.name]) == len(working) and not (
            on_gpus or self._target.starts_refusal
        ):
            locations = self._locations[model.name]
            lasting = (d for d in self._free_for(model, None) if d.node not in self._target.rented)
            gpus = (d for d in lasting if d.kind != "cpu" and actual.is_trusted(d.node))
            for placement in islice(placements(self._placement_map, model, locations, gpus, {}), 1):
                self._start(placement, "a GPU has joined", required=False)
        return any(engine.state == "loading" for engine in on_gpus)

    def _serve_devices(self, booking: Booking) -> ServingProblem | None:
        """Takes the next step toward an engine on the booking's devices, if no earlier booking has them."""
        model, device_set = self._target.models.get(booking.model), booking.devices
        if engine := self._inventory.booked_engines.get((booking.model, device_set)):
            return self._outcome([engine])
        if self._target.provider_of(booking) or self._target.blocked.intersection(device_set):
            return None
        if model is None or not model.runs_engines:
            return ServingProblem(f"Model {booking.model} is no longer served here.")
        if self._actual.out_of_service(device_set):
            return ServingProblem("Its device went out of service.")
        firsts = map(self._inventory.next_bookings.get, device_set)
        is_next = all(first and (first.model, first.devices) == (booking.model, device_set) for first in firsts)
        if not is_next or not all(device in self._ready for device in device_set):
            return None
        if not self._actual.allocations.keys().isdisjoint(device_set):
            return None  # A bare booking's processes are still leaving.
        self._coming_for_seats[model.name] += self._inventory.is_shared(booking)
        devices = [self._ready[device] for device in device_set]
        if refusal := (locations := self._locations[model.name]).refusals.get(devices[0].node):
            return ServingProblem(refusal)
        if devices[0].node not in locations.inspected:
            return self._inspect(model, [devices[0].node], required=True)
        found = placements(self._placement_map, model, locations, devices, self._inventory.evictable)
        if placement := next(found, None):
            return self._start(placement, f"booking {booking.id}", required=True)
        return self._why_no_capacity(model, devices)

    def _start_spot(
        self, model: ModelConfig, reason: str, *, required: bool, count: int = 1, device_type: str | None = None
    ) -> ServingProblem | None:
        """Takes the next step toward `count` more spot engines. It returns a problem only if none is on its way."""
        if self._target.starts_refusal and not required:
            return ServingProblem(f"{model.name} is not loaded. {self._target.starts_refusal}")
        locations, free = self._locations[model.name], self._free_for(model, device_type)
        if free and not locations.inspected:
            return self._inspect(model, dict.fromkeys(device.node for device in free), required=required)
        # A default `min_replicas` must not fill a machine that was rented for something else.
        is_wanted = model.written_min_replicas or device_type or model.name in self._target.waiting_s
        usable = [device for device in free if is_wanted or device.node not in self._target.rented]
        found = islice(placements(self._placement_map, model, locations, usable, self._inventory.evictable), count)
        problems = [self._start(placement, reason, required=required) for placement in found]
        if not problems and not self._inventory.working(model) and (placement := self._by_shrinking(model, usable)):
            problems = [self._start(placement, reason, required=required)]
        if len(problems) < count and device_type is None:
            self._lacking[model.name] = self._target.waiting_s.get(model.name, 0.0)
        # There is no problem to report while the model has engines, or while a silent owner may be back with free
        # memory at any moment.
        if not all(problems) or self._inventory.working(model) or devices_for(model, self._awaited, locations.metadata):
            return None
        if problems:  # The files failed on the chosen nodes, but a sound node may have memory once it falls idle.
            sound = [device for device in free if not locations.locality(device.node).is_failing]
            can_wait = self._placement_map.find_placement(model, locations.metadata, sound, self._inventory.spare)
            return None if can_wait else problems[0]
        return self._why_taken(model, free, device_type) or self._why_no_capacity(model, free)

    def _by_shrinking(self, model: ModelConfig, devices: Sequence[Device]) -> EnginePlacement | None:
        """Engines take the memory that is spare when they start, so a model that comes later must ask for some back."""
        idle = {engine for engine, idle_s in self._inventory.shrinkable.items() if idle_s >= EVICT_AFTER_IDLE_S}
        return self._placement_map.by_shrinking(model, self._locations[model.name].metadata, devices, idle)

    def _free_for(self, model: ModelConfig, device_type: str | None) -> list[Device]:
        """Returns the devices that a new spot engine of the model may use, however full they are."""
        inventory = self._inventory
        engines = inventory.spot_engines[model.name]
        failed = {engine.spec.devices[0].id for engine in engines if inventory.has_failed(engine)}
        locations = self._locations[model.name]
        return [
            device
            for device in devices_for(model, self._open_devices, locations.metadata)
            if device.node not in locations.refusals
            and (device_type is None or device_type in (device.type, device.node))
            and device.id not in failed
            and not (device.kind == "cpu" and inventory.booking_of(device, model))
        ]

    @cached_property
    def _open_devices(self) -> list[Device]:
        """Some model's spot engine may use these devices. A CPU takes embedders even while it is booked."""
        unblocked = (device for device in self._ready.values() if device.id not in self._target.blocked)
        taken = self._inventory.next_bookings.keys() | self._actual.allocations.keys()
        # The ledger blocks what a host's owner withholds only once it has been told of this plan.
        offers = self._actual.offers
        unblocked = (d for d in unblocked if d.node not in offers or offers[d.node].takes_work_on(d.id))
        return [device for device in unblocked if device.kind == "cpu" or device.id not in taken]

    def _start(self, placement: EnginePlacement, reason: str, *, required: bool) -> ServingProblem | None:
        """Reserves the placement's memory, and takes the next step toward its engine."""
        model, node = placement.spec.model, placement.spec.devices[0].node
        self._placement_map.reserve(placement)
        if node not in (locations := self._locations[model.name]).inspected:
            return self._inspect(model, [node], required=required)
        if not locations.on(node).fetched:  # Nothing is evicted until the weights are here.
            locations.expect(node)
            self._inventory.add(Fetch(model, node))
            return self._wait_for_cache(model, node, required=required)
        for engine in placement.evicted:
            self._inventory.retire(engine, f"{model.name} needs its memory")
        if not placement.blocked:
            self._starting[placement.spec.id] = placement.spec, reason
            self._started.add(model.name)
        self._unsettle(node, required=required)
        return None

    def _clear_sleepers(self, spec: EngineSpec) -> bool:
        """Stops the sleeping engines that leave this one too little memory, and returns whether none is left to stop.

        Only a booking may stop one that another booking counts on.
        """
        sleepers = self._inventory.sleepers
        in_the_way = sleepers.in_the_way(spec, self._placement_map.spare_bytes(spec.devices[0]))
        if self._inventory.booking_of(spec.devices[0], spec.model) or not any(map(sleepers.is_promised, in_the_way)):
            for engine in in_the_way:
                self._inventory.add(Stop(engine.spec, f"{spec.model.name} needs its memory"))
        return not in_the_way

    def _inspect(self, model: ModelConfig, nodes: Iterable[str], *, required: bool) -> ServingProblem | None:
        """Has the nodes inspect the model. That is a problem only once it has failed on them all."""
        problems = []
        for node in self._inspectors(model, nodes):
            self._inventory.add(Inspect(model, node))
            problems.append(self._wait_for_cache(model, node, required=required))
        return problems[0] if all(problems) else None

    def _inspectors(self, model: ModelConfig, nodes: Iterable[str]) -> list[str]:
        """Returns the nodes, with one of the cluster's own in place of untrusted hosts until the model is read."""
        actual, nodes = self._actual, list(nodes)
        if all(map(actual.is_trusted, nodes)) or actual.is_read(model):
            return nodes
        own = min(actual.nodes, key=lambda node: (node not in self._nodes, node))
        return list(dict.fromkeys(node if actual.is_trusted(node) else own for node in nodes))

    def _unsettle(self, node: str, *, required: bool) -> None:
        """Notes that an engine is on its way to the node. Slotbook's readiness never waits for a host."""
        self._settled &= not required or node in self._actual.hosts

    def _wait_for_cache(self, model: ModelConfig, node: str, *, required: bool) -> ServingProblem | None:
        """Returns the cache's error as a problem, or notes that the plan is waiting for the cache."""
        cached = self._locations[model.name].on(node)
        # Whoever has asked since the failure gets another attempt first: the cause may be gone.
        if cached.error and not (cached.failed_at and self._is_asked_since(model.name, cached.failed_at)):
            return ServingProblem(f"The files of model {model.name} could not be prepared.", cached.error)
        self._unsettle(node, required=required)
        return None

    def _is_asked_since(self, name: str, at: datetime) -> bool:
        """Says whether the model was booked after `at`, or its oldest waiting request came after it."""
        waited_s = self._target.waiting_s.get(name)
        is_waiting = waited_s is not None and self._now - timedelta(seconds=waited_s) > at
        return is_waiting or self._last_booked.get(name, at) > at

    @cached_property
    def _last_booked(self) -> dict[str, datetime]:
        asked = sorted((max(booking.made_at, booking.taken_at), booking.model) for booking in self._target.bookings)
        return {name: at for at, name in asked}

    def _why_taken(self, model: ModelConfig, free: Sequence[Device], device_type: str | None) -> ServingProblem | None:
        """Explains that too few devices are free because they are booked, blocked or lost, if that is the reason."""
        if device_groups(free, devices_needed(model)):
            return None
        usable = [d for d in self._actual.devices_for(model, in_service=True) if device_type in (None, d.type)]
        unblocked = [device for device in usable if device.id not in self._target.blocked]
        ends = [booking.end for device in unblocked if (booking := self._inventory.booking_of(device, model))]
        causes = self._target.why_blocked(device.id for device in usable)
        causes += [f"booked; the first booking ends at {format_time(min(ends))}"] if ends else []
        if not usable and (refusals := self._locations[model.name].refusals):
            return ServingProblem(f"No device can serve {model.name}. {min(refusals.values())}")
        if not usable and device_type is None:  # The devices of a lost node are not even listed.
            causes.append("out of service")
        if not causes:
            return None
        reasons = " or ".join(causes)
        return ServingProblem(f"{model.name} takes no spot requests while every device for it is {reasons}.")

    def _why_no_capacity(self, model: ModelConfig, devices: Sequence[Device]) -> ServingProblem | None:
        """Explains that the model does not fit. It returns None if it will fit once busy engines fall idle."""
        metadata, spare = self._locations[model.name].metadata, self._inventory.spare
        if self._placement_map.find_placement(model, metadata, devices, spare):
            return None
        if self._placement_map.by_shrinking(model, metadata, devices, self._inventory.shrinkable):
            return None
        why = self._placement_map.explain_no_capacity(model, metadata, devices, spare)
        return ServingProblem(" ".join([why, *sorted(self._locations[model.name].refusals.values())[:1]]))

    def _outcome(self, engines: Sequence[EngineStatus], *, required: bool = True) -> ServingProblem | None:
        """Returns the first failure among engines that exist, and unsettles the plan if a required one is loading."""
        problem = None
        for engine in engines:
            self._unsettle(engine.spec.devices[0].node, required=required and engine.state in ("loading", "restarting"))
            if self._inventory.has_failed(engine):
                summary = f"The engine for {engine.spec.model.name} failed."
                problem = problem or ServingProblem(summary, self._target.failure_of(engine))
        return problem
