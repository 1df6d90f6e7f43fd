"""Takes the next step toward each new engine that a plan wants: inspect, fetch, evict or start."""

from collections import defaultdict
from collections.abc import Iterable, Sequence, Set
from datetime import datetime, timedelta
from functools import cached_property
from itertools import islice

from cluster.config.models import ModelConfig
from cluster.devices.placement_map import EnginePlacement
from cluster.protocol.actual_state import ActualState
from cluster.protocol.devices import Device
from cluster.protocol.engine_choice import devices_for
from cluster.protocol.engines import EngineSpec
from cluster.protocol.reconcile import ServingProblem, TargetState
from cluster.reconcile.inventory import EVICT_AFTER_IDLE_S, Inventory
from cluster.reconcile.search import WeightLocations, placements
from cluster.reconcile.shortages import why_no_capacity, why_taken
from cluster.reconcile.steps import Fetch, Inspect, Start, Stop


class Starter:
    """Gives out the memory of one plan, in the order in which it is asked.

    The methods that return a ServingProblem return None when the engine is on its way. An engine is `required` if a
    booking or `min_replicas` needs it, and the plan is not settled while such a one is on its way.
    """

    def __init__(
        self, target: TargetState, actual: ActualState, now: datetime, inventory: Inventory, skipped: Set[str]
    ) -> None:
        self._target, self._actual, self._now, self._skipped = target, actual, now, skipped
        self._inventory, self._placement_map = inventory, inventory.placement_map
        self.locations = {name: WeightLocations(model, actual, now) for name, model in target.models.items()}
        self.ready = {status.device.id: status.device for status in actual.devices if status.state == "ready"}
        self.nodes: dict[str, list[Device]] = defaultdict(list)
        for device in self.ready.values():
            self.nodes[device.node].append(device)
        silent = (status.device for status in actual.devices if status.state == "unreachable")
        self._awaited = [device for device in silent if not actual.is_given_up(device.id)]
        """These devices may be back at any moment, so no request is refused for want of their memory yet."""
        self._starting: dict[str, tuple[EngineSpec, str]] = {}
        """These engines start for these reasons, at a size that is settled once all have been placed."""
        self._suited: dict[object, list[Device]] = {}
        """Most models suit the same kinds of device, and share one list of them."""
        self.started: set[str] = set()
        self.starting_on: set[str] = set()
        self.lacking: dict[str, float] = {}
        # A silent owner may have engines that nobody can see.
        self.settled = all(device.node in actual.hosts for device in self._awaited)
        ending = actual.allocations.keys() - inventory.next_bookings.keys()
        self._awaited += [device for device in self.ready.values() if device.id in ending]

    def finish(self) -> None:
        """Shares out the memory that is spare, and adds the starts to the plan."""
        for spec in self._placement_map.grow([spec for spec, _ in self._starting.values()]):
            if self._clear_sleepers(spec):
                self._inventory.add(Start(spec, self._starting[spec.id][1]))

    def start_spot(
        self, model: ModelConfig, reason: str, *, required: bool, count: int = 1, device_type: str | None = None
    ) -> ServingProblem | None:
        """Takes the next step toward `count` more spot engines. It returns a problem only if none is on its way."""
        if self._target.starts_refusal and not required:
            return ServingProblem(f"{model.name} is not loaded. {self._target.starts_refusal}")
        locations, free = self.locations[model.name], self.free_for(model, device_type)
        if free and not locations.inspected:
            return self.inspect(model, dict.fromkeys(device.node for device in free), required=required)
        # A default `min_replicas` must not fill a machine that was rented for something else.
        is_wanted = model.written_min_replicas or device_type or model.name in self._target.waiting_s
        usable = [device for device in free if is_wanted or device.node not in self._target.rented]
        found = islice(placements(self._placement_map, model, locations, usable, self._inventory.evictable), count)
        problems = [self.start(placement, reason, required=required) for placement in found]
        if not problems and not self._inventory.working(model) and (placement := self._by_shrinking(model, usable)):
            problems = [self.start(placement, reason, required=required)]
        if len(problems) < count and device_type is None:
            self.lacking[model.name] = self._target.waiting_s.get(model.name, 0.0)
        # There is no problem to report while the model has engines, or while a silent owner may be back with free
        # memory at any moment.
        if not all(problems) or self._inventory.working(model) or devices_for(model, self._awaited, locations.metadata):
            return None
        if problems:  # The files failed on the chosen nodes, but a sound node may have memory once it falls idle.
            sound = [device for device in free if not locations.locality(device.node).is_failing]
            can_wait = self._placement_map.find_placement(model, locations.metadata, sound, self._inventory.spare)
            return None if can_wait else problems[0]
        return why_taken(self._target, self._actual, self._inventory, locations, free, device_type) or why_no_capacity(
            self._inventory, locations, free
        )

    def _by_shrinking(self, model: ModelConfig, devices: Sequence[Device]) -> EnginePlacement | None:
        """Engines take the memory that is spare when they start, so a model that comes later must ask for some back."""
        idle = {engine for engine, idle_s in self._inventory.shrinkable.items() if idle_s >= EVICT_AFTER_IDLE_S}
        return self._placement_map.by_shrinking(model, self.locations[model.name].metadata, devices, idle)

    def free_for(self, model: ModelConfig, device_type: str | None) -> list[Device]:
        """Returns the devices that a new spot engine of the model may use, however full they are."""
        inventory = self._inventory
        engines = inventory.spot_engines[model.name]
        failed = {engine.spec.devices[0].id for engine in engines if inventory.has_failed(engine)}
        locations = self.locations[model.name]
        kinds = frozenset((one.kind, one.bookable) for one in devices_for(model, self._kinds, locations.metadata))
        if (suited := self._suited.get(kinds)) is None:
            suited = self._suited[kinds] = devices_for(model, self._open_devices, locations.metadata)
        if not (locations.refusals or device_type or failed or self._has_booked_cpu):
            return suited
        return [
            device
            for device in suited
            if device.node not in locations.refusals
            and (device_type is None or device_type in (device.type, device.node))
            and device.id not in failed
            and not (device.kind == "cpu" and inventory.booking_of(device, model))
        ]

    @cached_property
    def _open_devices(self) -> list[Device]:
        """Some model's spot engine may use these devices. A CPU takes embedders even while it is booked."""
        unblocked = (device for device in self.ready.values() if device.id not in self._target.blocked)
        taken = self._inventory.next_bookings.keys() | self._actual.allocations.keys()
        # The ledger blocks what a host's owner withholds only once it has been told of this plan.
        offers = self._actual.offers
        unblocked = (d for d in unblocked if d.node not in offers or offers[d.node].takes_work_on(d.id))
        return [device for device in unblocked if device.kind == "cpu" or device.id not in taken]

    @cached_property
    def _kinds(self) -> list[Device]:
        return list({(device.kind, device.bookable): device for device in self._open_devices}.values())

    @cached_property
    def _has_booked_cpu(self) -> bool:
        return not self._inventory.next_bookings.keys().isdisjoint(device.id for device in self._open_devices)

    def defer_booked(self, model: ModelConfig, device: Device) -> bool:
        """Returns True if a booking's engine waits only for its node's turn. It then needs no size yet."""
        locations = self.locations[model.name]
        if device.node not in self._skipped or device.kind == "cpu" or not locations.on(device.node).fetched:
            return False
        found = self._placement_map.candidates(model, locations.metadata, [device], {})
        if not found or found[0].blocked or model.gpus > 1:
            return False
        self._placement_map.count_replica(model, device.node)
        self.starting_on.add(device.node)
        self.started.add(model.name)
        self.unsettle(device.node, required=True)
        return True

    def start(self, placement: EnginePlacement, reason: str, *, required: bool) -> ServingProblem | None:
        """Reserves the placement's memory, and takes the next step toward its engine."""
        model, node = placement.spec.model, placement.spec.devices[0].node
        self._placement_map.reserve(placement)
        self.starting_on.add(node)
        if node not in (locations := self.locations[model.name]).inspected:
            return self.inspect(model, [node], required=required)
        if not locations.on(node).fetched:  # Nothing is evicted until the weights are here.
            locations.expect(node)
            self._inventory.add(Fetch(model, node))
            return self._wait_for_cache(model, node, required=required)
        for engine in placement.evicted:
            self._inventory.retire(engine, f"{model.name} needs its memory")
        if not placement.blocked:
            if node not in self._skipped:
                self._starting[placement.spec.id] = placement.spec, reason
            self.started.add(model.name)
        self.unsettle(node, required=required)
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

    def inspect(self, model: ModelConfig, nodes: Iterable[str], *, required: bool) -> ServingProblem | None:
        """Has the nodes inspect the model. That is a problem only once it has failed on them all."""
        problems = []
        for node in self.inspectors(model, nodes):
            self._inventory.add(Inspect(model, node))
            problems.append(self._wait_for_cache(model, node, required=required))
        return problems[0] if all(problems) else None

    def inspectors(self, model: ModelConfig, nodes: Iterable[str]) -> list[str]:
        """Returns the nodes, with one of the cluster's own in place of untrusted hosts until the model is read."""
        actual, nodes = self._actual, list(nodes)
        if all(map(actual.is_trusted, nodes)) or actual.is_read(model):
            return nodes
        own = min(actual.nodes, key=lambda node: (node not in self.nodes, node))
        return list(dict.fromkeys(node if actual.is_trusted(node) else own for node in nodes))

    def unsettle(self, node: str, *, required: bool) -> None:
        """Notes that an engine is on its way to the node. Slotbook's readiness never waits for a host."""
        self.settled &= not required or node in self._actual.hosts

    def _wait_for_cache(self, model: ModelConfig, node: str, *, required: bool) -> ServingProblem | None:
        """Returns the cache's error as a problem, or notes that the plan is waiting for the cache."""
        cached = self.locations[model.name].on(node)
        # Whoever has asked since the failure gets another attempt first: the cause may be gone.
        if cached.error and not (cached.failed_at and self._is_asked_since(model.name, cached.failed_at)):
            return ServingProblem(f"The files of model {model.name} could not be prepared.", cached.error)
        self.unsettle(node, required=required)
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
