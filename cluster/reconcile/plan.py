"""The pure decision of the reconciler: it compares the target state with the actual one, and returns the next steps.

A plan never waits. It takes one step toward each engine (inspect, fetch, evict, start), and the next plan takes the
step after that.
"""

from collections import Counter
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass
from datetime import datetime
from itertools import islice

from cluster.config.models import ModelConfig
from cluster.protocol.actual_state import ActualState
from cluster.protocol.booking import Booking, DeviceSet
from cluster.protocol.engine_choice import devices_for
from cluster.protocol.engines import EngineStatus
from cluster.protocol.reconcile import ReconcileStatus, ServingProblem, TargetState
from cluster.reconcile import batches
from cluster.reconcile.allocations import allocation_steps
from cluster.reconcile.inventory import Inventory
from cluster.reconcile.search import placements
from cluster.reconcile.shortages import why_no_capacity
from cluster.reconcile.starter import Starter
from cluster.reconcile.steps import Fetch, Inspect, Step
from cluster.reconcile.untrusted import Coverage, TrustDivision, as_sent

GROW_AFTER_S = 1
"""A queue must last this long to get another replica, since a briefer one is no reason to load a model again."""


@dataclass(frozen=True)
class Plan:
    """The steps to apply now, and what the ledger should know about what cannot be served."""

    steps: tuple[Step, ...]
    status: ReconcileStatus
    starting_on: frozenset[str]
    """Engines have been placed on these nodes, whether or not they can start yet."""


def plan(target: TargetState, actual: ActualState, now: datetime, skipped: Set[str] = frozenset()) -> Plan:
    """Returns the plan for this moment. On the `skipped` nodes it places engines, but goes no further."""
    if not (actual.hosts or target.may_rent):
        return _staged(target, actual, now, skipped).finish()
    division = TrustDivision(target, actual)
    planner = _staged(division.trusted_target, division.trusted_actual, now, skipped)
    own = planner.finish()
    theirs = _staged(division.untrusted_target(planner.coverages()), division.untrusted_actual, now, skipped).finish()
    steps = (*own.steps, *division.preparations(), *filter(division.is_safe, theirs.steps))
    status = division.joined(own.status, theirs.status)
    return Plan(tuple(as_sent(step, actual) for step in steps), status, own.starting_on | theirs.starting_on)


def _staged(target: TargetState, actual: ActualState, now: datetime, skipped: Set[str]) -> "_Planner":
    """Runs the stages of a plan. What is planned first has the first claim on memory."""
    planner = _Planner(target, actual, now, skipped)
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
    """Builds one plan. Its public methods are the stages, which `_staged` calls in order."""

    def __init__(self, target: TargetState, actual: ActualState, now: datetime, skipped: Set[str]) -> None:
        self._target = target
        self._actual = actual
        self._now = now
        self._inventory = Inventory(target, actual, now)
        self._placement_map = self._inventory.placement_map
        self._starter = Starter(target, actual, now, self._inventory, skipped)
        self._locations, self._ready, self._nodes = self._starter.locations, self._starter.ready, self._starter.nodes
        self._coming_for_seats: Counter[str] = Counter()
        """Each model has this many engines on their way for seats, which will serve spot requests too."""
        self._model_problems: dict[str, ServingProblem] = {}
        self._booking_problems: dict[tuple[str, DeviceSet], ServingProblem] = {}

    def finish(self) -> Plan:
        (starter := self._starter).finish()
        status = ReconcileStatus(self._model_problems, self._booking_problems, starter.settled, starter.lacking)
        return Plan(tuple(self._inventory.steps.values()), status, frozenset(starter.starting_on))

    def coverages(self) -> dict[str, Coverage]:
        fetches = (step.model.name for step in self._inventory.steps.values() if isinstance(step, Fetch))
        coming, found = (self._starter.started | set(fetches)) - self._model_problems.keys(), {}
        for name, model in self._target.models.items():
            working = self._inventory.working(model)
            ready = sum(engine.state == "ready" for engine in working)
            is_short = name in self._starter.lacking or name in self._model_problems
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
        nodes = [node for node in self._nodes if node not in locations.inspected and node not in locations.refusals]
        suited = [node for node in nodes if devices_for(model, self._nodes[node], locations.metadata)]
        for node in self._starter.inspectors(model, suited):
            self._inventory.add(Inspect(model, node))
        if self._target.may_rent and not locations.inspected:  # Nothing is rented for a model of unknown size.
            for node in sorted(self._nodes.keys() & self._actual.nodes)[:1]:
                self._inventory.add(Inspect(model, node))

    def keep_minimum(self, model: ModelConfig) -> None:
        """Starts the engines that `min_replicas` lacks, and notes a problem if none of the model's engines works."""
        engines = self._inventory.spot_engines[model.name]
        problem = self._outcome(engines[: max(model.min_replicas, 1)], required=model.min_replicas > 0)
        if (missing := model.min_replicas - len(engines) - self._coming_for_seats[model.name]) > 0:
            problem = self._starter.start_spot(model, "min_replicas", required=True, count=missing)
        if problem and all(map(self._inventory.has_failed, engines)) and model.name not in self._starter.started:
            self._model_problems[model.name] = problem

    def follow_demand(self, model: ModelConfig) -> None:
        """Adds an engine when the model's requests wait, and retires surplus engines that have been idle."""
        inventory, waited_s = self._inventory, self._target.waiting_s.get(model.name)
        engines, surplus = inventory.spot_engines[model.name], inventory.surplus(model)
        working = len(inventory.working(model))
        beyond_batches = surplus[: max(0, working - self._target.most_batch_engines(model))]
        most = model.max_replicas + self._leave_cpu(model)
        for engine in beyond_batches[: max(0, working - most)]:
            inventory.retire(engine, "max_replicas")  # A booking or a batch that ends leaves its engines behind.
        if waited_s is None:
            for engine in beyond_batches:
                if inventory.idle_s(engine) >= model.idle_timeout.total_seconds():
                    inventory.retire(engine, "it is idle")
        elif self._coming_for_seats[model.name]:
            return
        elif not engines and not model.min_replicas:
            if problem := self._starter.start_spot(model, "a request is waiting", required=False):
                self._model_problems[model.name] = problem
        elif (
            model.min_replicas <= len(engines) < model.max_replicas
            and waited_s >= GROW_AFTER_S
            # The wait for a load is no sign that one engine is too few.
            and all(e.state == "ready" and (self._now - e.since).total_seconds() >= GROW_AFTER_S for e in engines)
        ):
            self._starter.start_spot(model, "its queue is growing", required=False)

    def load_to_profile(self, name: str, device_type: str) -> None:
        """Starts an engine on a type of device, or an untrusted host, where a booking needs a profile."""
        model = self._target.models.get(name)
        device_sets = (engine.spec.devices for engine in self._actual.engines if engine.spec.model.name == name)
        firsts = (device_set[0] for device_set in device_sets if not self._actual.is_given_up(device_set[0].id))
        if (
            model
            and name not in self._starter.started
            and not any(device_type in (one.type, one.node) for one in firsts)
        ):
            self._starter.start_spot(model, "a booking needs its profile", required=False, device_type=device_type)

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
            is_coming = model.name in self._starter.started or self._coming_for_seats[model.name]
            if is_coming or not (count := batches.engines_wanted(model, target, inventory, self._now)):
                continue
            locations, evictable = self._locations[model.name], batches.evictable(model, target, inventory, self._now)
            free = batches.idle_among(self._starter.free_for(model, None), model, target, inventory, evictable)
            if locations.inspected:
                for placement in islice(placements(self._placement_map, model, locations, free, evictable), count):
                    self._starter.start(placement, "a batch is waiting", required=False)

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
            lasting = (d for d in self._starter.free_for(model, None) if d.node not in self._target.rented)
            gpus = (d for d in lasting if d.kind != "cpu" and actual.is_trusted(d.node))
            for placement in islice(placements(self._placement_map, model, locations, gpus, {}), 1):
                self._starter.start(placement, "a GPU has joined", required=False)
        return any(engine.state == "loading" for engine in on_gpus)

    def _serve_devices(self, booking: Booking) -> ServingProblem | None:
        """Takes the next step toward an engine on the booking's devices, if no earlier booking has them."""
        model, device_set = self._target.models.get(booking.model), booking.devices
        if engine := self._inventory.booked_engines.get((booking.model, device_set)):
            return self._outcome([engine])
        if self._target.provider_of(booking) or not self._target.blocked.isdisjoint(device_set):
            return None
        if model is None or not model.runs_engines:
            return ServingProblem(f"Model {booking.model} is no longer served here.")
        if self._actual.out_of_service(device_set):
            return ServingProblem("Its device went out of service.")
        for device in device_set:
            first = self._inventory.next_bookings[device]
            if (first.model, first.devices) != (booking.model, device_set) or device not in self._ready:
                return None
        if not self._actual.allocations.keys().isdisjoint(device_set):
            return None  # A bare booking's processes are still leaving.
        self._coming_for_seats[model.name] += self._inventory.is_shared(booking)
        devices = [self._ready[device] for device in device_set]
        if refusal := (locations := self._locations[model.name]).refusals.get(devices[0].node):
            return ServingProblem(refusal)
        if devices[0].node not in locations.inspected:
            return self._starter.inspect(model, [devices[0].node], required=True)
        if len(devices) == 1 and self._starter.defer_booked(model, devices[0]):
            return None
        found = placements(self._placement_map, model, locations, devices, self._inventory.evictable)
        if placement := next(found, None):
            return self._starter.start(placement, f"booking {booking.id}", required=True)
        return why_no_capacity(self._inventory, locations, devices)

    def _outcome(self, engines: Sequence[EngineStatus], *, required: bool = True) -> ServingProblem | None:
        """Returns the first failure among engines that exist, and unsettles the plan if a required one is loading."""
        problem = None
        for engine in engines:
            if engine.state in ("loading", "restarting"):
                self._starter.unsettle(engine.spec.devices[0].node, required=required)
            if self._inventory.has_failed(engine):
                summary = f"The engine for {engine.spec.model.name} failed."
                problem = problem or ServingProblem(summary, self._target.failure_of(engine))
        return problem
