"""Defines the two states that the reconciler compares, and the status that it reports after comparing them.

The ledger works out the `TargetState` from the configuration and the calendar. The driver collects the `ActualState`
from the runtime owners and model caches, and sends it to the ledger along with a `ReconcileStatus`.
"""

import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, field, fields, replace
from datetime import datetime, timedelta
from functools import cached_property

from cluster.config.models import ModelConfig
from cluster.protocol.allocation import Allocation
from cluster.protocol.booking import Booking, DeviceSet, EngineSize
from cluster.protocol.devices import Device
from cluster.protocol.engine_choice import devices_for, engine_for, speculation
from cluster.protocol.engines import DeviceStatus, EngineStatus
from cluster.protocol.host_models import secret_in
from cluster.protocol.host_offer import HostOffer
from cluster.protocol.hosts import HostTerms
from cluster.protocol.models import CacheStatus, ModelMetadata, Sharing, cache_key
from cluster.protocol.verification import CheckResults, provider_device, provider_replica
from cluster.protocol.workspaces import WorkspaceSpec

SILENT_FOR_S = 30
"""An owner that has not answered for this many seconds is given up. One that restarts is back well before."""
CUT_OFF_FOR_S = 5
"""A host without a tunnel serves nothing, so its spot engines are replaced after only this many seconds."""
AWAITED_FOR_S = 300
"""After a start, nodes and hosts have this long to join before their bookings move or fail."""


@dataclass(frozen=True)
class ReplicaLoad:
    """The load on a replica, as the gateway that schedules it reports it."""

    generation: int
    """The report applies to this generation of the engine, and to no later one."""
    running: int = 0
    """The number of slots that are in use, but for those of batch work, which leaves at once for any reason."""
    closed: bool = False
    """The gateway sends the replica no new requests."""
    down: bool = False
    """The replica does not answer."""
    cleared_for: frozenset[str] = frozenset()
    """The gateway knows of these bookings, and nobody else's request is using their capacity."""
    gateway: str = ""
    idle_s: float = 0
    silent_s: float = 0
    """Requests have waited on the replica for this many seconds since its last token."""
    checks: CheckResults = field(default_factory=CheckResults)
    batch_running: int = 0


@dataclass(frozen=True)
class TargetState:
    """What should be running, and all else that the reconciler needs to know from the ledger."""

    models: Mapping[str, ModelConfig]
    bookings: tuple[Booking, ...] = ()
    """The bookings that have taken their devices. The earliest comes first."""
    upcoming: frozenset[tuple[str, str]] = frozenset()
    """Bookings will soon take their devices for these pairs of a model and a device."""
    sold: Mapping[tuple[str, DeviceSet], EngineSize] = field(default_factory=dict)
    """Maps a model and its devices to what the bookings there need of its engine, now or later."""
    blocked: frozenset[str] = frozenset()
    """Nothing may run on these devices: they are under maintenance, or drained and without an active booking."""
    drained: frozenset[str] = frozenset()
    """The devices that are being emptied until further notice, by the operator or to give their node back to Ray."""
    to_profile: Mapping[str, str] = field(default_factory=dict)
    """Maps a model to the type of device, or the untrusted host, on which a booking needs a profile."""
    starts_refusal: str | None = None
    """Says why no engine may start on demand now, or is None if engines may."""
    draining: bool = False
    autoscales: bool = False
    has_driver: bool = True
    """Without a driver no engine starts, and the last actual state grows stale."""
    loads: Mapping[str, ReplicaLoad] = field(default_factory=dict)
    """Maps each replica's id to its load."""
    waiting_s: Mapping[str, float] = field(default_factory=dict)
    """Maps each model to how long its oldest spot request has waited for a slot."""
    unloaded_at: Mapping[str, datetime] = field(default_factory=dict)
    """Maps a model to the time at which it was unloaded. Its engines from before then are to stop."""
    changed_at: Mapping[str, datetime] = field(default_factory=dict)
    """Maps a model to the time of the operator's last command about it."""
    faults: tuple[str, ...] = ()
    """Messages that say what is wrong with the ledger or with providers, for the operator to hear of."""
    fatal: str | None = None
    """Says why Slotbook must stop, if it must."""
    drain_timeout: timedelta = timedelta(seconds=30)
    now: datetime | None = None
    """The time by the ledger's clock."""
    sleep_memory: int | None = None
    """Sleeping engines may take this many bytes of each node's memory. With None they may take half."""
    counted_on: frozenset[tuple[str, str]] = frozenset()
    """Bookings were sold with only the time to wake the engines of these pairs of a model and a device."""
    workspaces: tuple[WorkspaceSpec, ...] = ()
    """These workspaces are to be started. Their owners stop them, by asking the ledger."""
    batch_backlog_s: Mapping[str, float] = field(default_factory=dict)
    """Maps each model that has batch work to how long some of that has waited for slots, without a break."""
    hosts: Mapping[str, HostTerms] = field(default_factory=dict)
    """Maps each node that is a host to its terms."""
    opted_in: frozenset[str] = frozenset()
    """These tenants have opted in to untrusted hosts."""
    opted_in_models: frozenset[str] = frozenset()
    """Some of those tenants may use these models. Untrusted hosts are told of no other."""
    opted_in_waiting_s: Mapping[str, float] = field(default_factory=dict)
    opted_in_backlog_s: Mapping[str, float] = field(default_factory=dict)
    """These two are like `waiting_s` and `batch_backlog_s`, but only of work that may go to untrusted hosts."""
    unoffered: frozenset[str] = frozenset()
    """Hosts' owners do not offer these devices now. They are blocked or drained too."""
    may_rent: bool = False
    rented: frozenset[str] = frozenset()
    """These hosts cost money for as long as they are kept."""

    def load_of(self, engine: EngineStatus) -> ReplicaLoad | None:
        """Returns the engine's load, unless the last report was of an earlier generation."""
        load = self.loads.get(engine.spec.id)
        return load if load and load.generation == engine.generation else None

    def most_batch_engines(self, model: ModelConfig) -> int:
        """Returns how many engines the model's batches may have now.

        They pass a `max_replicas` that is only the default. With an autoscaler, more than one would keep nodes rented.
        """
        if model.name not in self.batch_backlog_s:
            return 0
        if self.autoscales:
            return 1
        return model.max_replicas if "max_replicas" in model.model_fields_set else sys.maxsize

    def why_blocked(self, device_ids: Iterable[str]) -> list[str]:
        """Returns each reason for which any of the devices is blocked, in words that can follow "is"."""
        blocked = self.blocked.intersection(device_ids)
        own = blocked - self.unoffered
        causes = {"drained": own & self.drained, "under maintenance": own - self.drained, "not on offer": blocked - own}
        return [cause for cause, devices in causes.items() if devices]

    def why_unwanted(self, engine: EngineStatus, actual: "ActualState") -> str | None:
        """Returns why the engine must stop whoever uses it, which is that its model or its device is taken away."""
        name, device_set = engine.spec.model.name, engine.spec.device_ids
        if name not in self.models:
            return "its model was removed"
        if engine.created_at < self.unloaded_at.get(name, engine.created_at):
            return "its model was unloaded"
        if actual.out_of_service(device_set):
            return "its device is out of service"
        blocked = self.why_blocked(device_set)
        return f"its device is {blocked[0]}" if blocked else None

    def provider_of(self, booking: Booking) -> str | None:
        """Returns the id of the replica that serves the booking, if it is a seat on a provider."""
        providers = self.models[booking.model].providers if booking.model in self.models else ()
        if not providers:
            return None
        numbers = (n for n, p in enumerate(providers) if p.exclusive and (provider_device(p),) == booking.devices)
        return next((provider_replica(booking.model, number) for number in numbers), None)

    def is_too_small(self, engine: EngineStatus) -> bool:
        """Says whether the engine must make way for a larger one before the bookings that are due on it can begin."""
        due = self.bookings_at.get(place := (engine.spec.model.name, engine.spec.device_ids))
        if not due or any(booking.has_its_engine for booking in due):
            return False
        return not engine.holds(self.sold.get(place))

    @cached_property
    def bookings_at(self) -> dict[tuple[str, DeviceSet], list[Booking]]:
        """Groups the bookings by their model and devices."""
        groups = defaultdict(list)
        for booking in self.bookings:
            groups[booking.model, booking.devices].append(booking)
        return dict(groups)

    def failure_of(self, engine: EngineStatus) -> str | None:
        """Says why the engine is out of service, or returns None if it is not."""
        if (load := self.load_of(engine)) and load.checks.rejected and load.checks.model_check:
            return (
                f"Engine {engine.spec.id} keeps failing its model check. {load.checks.detail} It is loaded afresh "
                "each minute, and a changed local file then counts as new weights unless sha256 pins it. If its "
                "answers changed for a good reason, run "
                f"`slotbook model reset {engine.spec.model.name}`."
            )
        return engine.failure if engine.state == "failed" else None


@dataclass(frozen=True)
class ActualState:
    """What the runtime owners and the model caches last reported."""

    devices: tuple[DeviceStatus, ...] = ()
    caches: Mapping[str, Mapping[str, CacheStatus]] = field(default_factory=dict)
    """Maps a node, and then a cache key, to the state of that model on that node."""
    silent_s: Mapping[str, float] = field(default_factory=dict)
    """Maps each `unreachable` device to the seconds for which its owner has not answered."""
    hosts: Mapping[str, HostTerms] = field(default_factory=dict)
    """Maps each node that is a host to its terms, whether or not it is connected."""
    tunnels: Mapping[str, str] = field(default_factory=dict)
    """Maps each host that is connected to the node whose gateway holds its tunnel."""
    offers: Mapping[str, HostOffer] = field(default_factory=dict)
    """Maps each host whose devices are listed to what its owner offers."""
    lost_hosts: frozenset[str] = frozenset()
    """These hosts have been away for so long that nothing waits for them."""
    hides_simulated_gpus: bool = False
    """The nodes have simulated GPUs, which `only` has left out of `devices`."""

    def __getstate__(self) -> dict[str, object]:
        """Leaves the cached properties out of the pickle, since the receiver can work them out."""
        return {part.name: getattr(self, part.name) for part in fields(self)}

    @cached_property
    def nodes(self) -> frozenset[str]:
        """Returns the cluster's own nodes, each of which has a gateway."""
        return frozenset(self.caches.keys() - self.hosts.keys())

    @cached_property
    def engines(self) -> list[EngineStatus]:
        return [engine for status in self.devices for engine in status.engines]

    @cached_property
    def asleep(self) -> list[EngineStatus]:
        return [engine for status in self.devices for engine in status.asleep]

    @cached_property
    def allocations(self) -> dict[str, Allocation]:
        return {status.device.id: status.allocation for status in self.devices if status.allocation}

    @cached_property
    def occupied(self) -> frozenset[str]:
        """Returns the devices that some other program keeps from the bare booking that is due on them."""
        return frozenset(device for device, allocation in self.allocations.items() if allocation.state == "occupied")

    @cached_property
    def workspace_devices(self) -> frozenset[str]:
        """Returns the devices that have a workspace which has not been stopped yet."""
        return frozenset(d for status in self.devices if status.workspace for d in status.workspace.device_ids)

    @cached_property
    def by_id(self) -> dict[str, DeviceStatus]:
        return {status.device.id: status for status in self.devices}

    @cached_property
    def device_ids(self) -> list[str]:
        return list(self.by_id)

    def out_of_service(self, device_ids: Iterable[str]) -> frozenset[str]:
        """Returns those of the devices that are gone or quarantined.

        A device whose owner is merely silent is not among them, because its engines may well be serving.
        """
        return frozenset(device_ids) - self._not_lost

    def is_cut_off(self, device: Device) -> bool:
        """Says whether the device's host has been without a tunnel for longer than it takes to dial again."""
        has_none = device.node in self.hosts and device.node not in self.tunnels
        return has_none and self.silent_s.get(device.id, 0) >= CUT_OFF_FOR_S

    def is_given_up(self, device_id: str) -> bool:
        """Says whether the device's owner has been silent for so long that other devices no longer wait for it."""
        return self.silent_s.get(device_id, 0) >= SILENT_FOR_S

    @cached_property
    def _not_lost(self) -> set[str]:
        return {status.device.id for status in self.devices if status.state in ("ready", "unreachable")}

    def refusal(self, model: ModelConfig, node: str) -> str | None:
        """Says why the node may not read, fetch or run the model. Only a host has such reasons."""
        if node not in self.hosts:
            return None
        sources = (model.source or "", *(adapter.source for adapter in model.adapters.values()))
        if any(source.startswith("/") for source in sources):
            return f"{model.name} is read from a local path, which hosts do not have. Give it a source on the hub."
        if not self.is_trusted(node) and (refusal := self.refusal_of_untrusted(model)):
            return refusal
        if node not in self.offers:
            return None
        if self._would_simulate(model, node):
            return f"The host does not run {model.name}, because its GPUs are simulated and would make up the answers."
        if not self.offers[node].has_vllm and self._needs_vllm(model, node):
            return f"The host does not run {model.name}, because its owner has not installed vLLM."
        return self.offers[node].refusal(model)

    def _would_simulate(self, model: ModelConfig, host: str) -> bool:
        """Only the operator may decide that a real model is simulated, which it does by simulating its own GPUs."""
        simulated = [device for device in self._offered.get(host, ()) if device.kind == "simulated"]
        if not simulated or model.engine == "simulated" or self._simulates:
            return False
        return bool(devices_for(model, simulated, self.metadata(model)))

    @cached_property
    def _simulates(self) -> bool:
        own = (status.device for status in self.devices if status.device.node not in self.hosts)
        return self.hides_simulated_gpus or any(device.kind == "simulated" for device in own)

    def _needs_vllm(self, model: ModelConfig, host: str) -> bool:
        """Until the model has been read, it may turn out to be one for llama.cpp."""
        metadata = self.metadata(model)
        suited = devices_for(model, self._offered.get(host, ()), metadata)
        is_known = metadata is not None or model.engine != "auto"
        return is_known and {engine_for(model, device, metadata) for device in suited} == {"vllm"}

    @cached_property
    def _offered(self) -> dict[str, list[Device]]:
        offered: dict[str, list[Device]] = {}
        for device in (status.device for status in self.devices):
            if device.node in self.offers and self.offers[device.node].offers(device.id):
                offered.setdefault(device.node, []).append(device)
        return offered

    def refusal_of_untrusted(self, model: ModelConfig) -> str | None:
        """Says why no untrusted host may have the model, if that is known."""
        if setting := secret_in(model):
            return f"Untrusted hosts do not get {model.name}, since its {setting} may hold a secret."
        if (sharing := self.sharing(model)) and not (sharing.is_public or sharing.error):
            return f"Untrusted hosts do not get {model.name}, since its weights are gated, private or local."
        return None

    def is_cleared(self, model: ModelConfig) -> bool:
        """Says whether the model is known to be one that untrusted hosts may have."""
        if model.source is None and not speculation(model).source:
            return not secret_in(model)
        return bool((sharing := self.sharing(model)) and sharing.is_public) and not secret_in(model)

    def sharing(self, model: ModelConfig) -> Sharing | None:
        return self.cached(min(self.nodes), model).sharing if self.nodes else None

    def without(self, hosts: Set[str]) -> "ActualState":
        """Returns the state as it would be if these hosts had never joined."""
        return replace(
            self,
            devices=tuple(status for status in self.devices if status.device.node not in hosts),
            caches={node: cache for node, cache in self.caches.items() if node not in hosts},
            hosts={name: terms for name, terms in self.hosts.items() if name not in hosts},
            offers={name: offer for name, offer in self.offers.items() if name not in hosts},
        )

    def only(self, hosts: Set[str]) -> "ActualState":
        """Returns the state with only these hosts' devices. What trusted caches know of the models stays."""
        return replace(
            self,
            devices=tuple(status for status in self.devices if status.device.node in hosts),
            caches={node: cache for node, cache in self.caches.items() if node in hosts or self.is_trusted(node)},
            hides_simulated_gpus=self._simulates,
            offers={name: self.offers[name] for name in hosts if name in self.offers},
        )

    def refusals(self, model: ModelConfig) -> dict[str, str]:
        """Maps each host that may not run the model to the reason."""
        found: dict[str, str] = {}
        for alike in self._alike_hosts:
            if reason := self.refusal(model, alike[0]):
                found |= dict.fromkeys(alike, reason)
        return found

    @cached_property
    def _alike_hosts(self) -> list[list[str]]:
        """Groups the hosts by all that a refusal depends on."""
        groups: dict[object, list[str]] = {}
        for name, offer in self.offers.items():
            kinds = frozenset((one.kind, one.bookable) for one in self._offered.get(name, ()))
            groups.setdefault((self.is_trusted(name), offer.allows, offer.has_vllm, kinds), []).append(name)
        return list(groups.values())

    def is_trusted(self, node: str) -> bool:
        return node not in self.hosts or self.hosts[node].trusted

    def is_read(self, model: ModelConfig) -> bool:
        """Says whether a trusted node has read the model's metadata, or has found that it has none."""
        key = cache_key(model)
        found = (cache[key] for node, cache in self.caches.items() if key in cache and self.is_trusted(node))
        return any(cached.inspected or cached.metadata for cached in found)

    def cached(self, node: str, model: ModelConfig) -> CacheStatus:
        """Returns the model's state in that node's cache, which is an empty one if the cache does not know it."""
        return self.caches.get(node, {}).get(cache_key(model)) or CacheStatus(model)

    def cached_by_node(self, model: ModelConfig) -> dict[str, CacheStatus]:
        """An untrusted host counts only once the model is read, since its engine is sized by that metadata."""
        key, is_read = cache_key(model), not self.hosts or self.is_read(model)
        return {n: cache[key] for n, cache in self.caches.items() if key in cache and (is_read or self.is_trusted(n))}

    def metadata(self, model: ModelConfig) -> ModelMetadata | None:
        """Returns the model's metadata from any node that has read it, once some node has found that it can run it."""
        found = self.cached_by_node(model).values()
        if not any(cached.inspected for cached in found):
            return None
        return next(filter(None, (cached.metadata for cached in found)), None)

    def devices_for(self, model: ModelConfig, *, in_service: bool) -> list[Device]:
        """Returns the devices that may run the model, and are of a kind that suits it.

        With `in_service`, only ready ones count.
        """
        refusing = self.refusals(model)
        devices = (status.device for status in self.devices if status.state == "ready" or not in_service)
        return devices_for(model, (device for device in devices if device.node not in refusing), self.metadata(model))


@dataclass(frozen=True)
class ServingProblem:
    """Says why a model or a booking cannot be served, in one form for tenants and one for the operator."""

    summary: str
    """The form that tenants may read."""
    detail: str | None = None
    """The form that only the operator may read, since it can hold paths and an engine's output."""

    def __str__(self) -> str:
        return self.detail or self.summary


@dataclass(frozen=True)
class ReconcileStatus:
    """What the reconciler has concluded that it cannot do, for the ledger to act on and to show."""

    models: Mapping[str, ServingProblem] = field(default_factory=dict)
    """Says, for each model that no engine will serve spot requests for, why not."""
    bookings: Mapping[tuple[str, DeviceSet], ServingProblem] = field(default_factory=dict)
    """Says, for a booking's id and its devices, why it cannot be served there."""
    settled: bool = False
    """Every engine that is required has loaded, has failed or does not fit."""
    lacking: Mapping[str, float] = field(default_factory=dict)
    """Maps each model that wants one more spot engine and finds no capacity to how long its requests waited."""
    on_untrusted_hosts: frozenset[str] = frozenset()
    """Despite their problems, these models can be served for tenants that have opted in."""
    enough_on_untrusted_hosts: frozenset[str] = frozenset()
    """These models run there, and want no more engines there than there is capacity for."""
