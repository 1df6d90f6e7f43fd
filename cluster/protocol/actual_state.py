"""Defines the actual state, which the driver collects from the runtime owners, the model caches and the hosts."""

from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, field, fields, replace
from functools import cached_property

from cluster.common.identity import added
from cluster.config.models import ModelConfig
from cluster.protocol.allocation import Allocation
from cluster.protocol.devices import Device
from cluster.protocol.engine_choice import devices_for, engine_for, speculation
from cluster.protocol.engines import DeviceStatus, EngineStatus
from cluster.protocol.host_models import secret_in
from cluster.protocol.host_offer import HostOffer
from cluster.protocol.hosts import HostTerms
from cluster.protocol.models import CacheStatus, ModelMetadata, Sharing, cache_key, metadata_in

SILENT_FOR_S = 30
"""An owner that has not answered for this many seconds is given up. One that restarts is back well before."""
CUT_OFF_FOR_S = 5
"""A host without a tunnel serves nothing, so its spot engines are replaced after only this many seconds."""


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
    def loading(self) -> list[EngineStatus]:
        return [engine for engine in self.engines if engine.state == "loading"]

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
        return frozenset(device_ids) - self.in_service

    def is_cut_off(self, device: Device) -> bool:
        """Says whether the device's host has been without a tunnel for longer than it takes to dial again."""
        has_none = device.node in self.hosts and device.node not in self.tunnels
        return has_none and self.silent_s.get(device.id, 0) >= CUT_OFF_FOR_S

    def is_given_up(self, device_id: str) -> bool:
        """Says whether the device's owner has been silent for so long that other devices no longer wait for it."""
        return self.silent_s.get(device_id, 0) >= SILENT_FOR_S

    @cached_property
    def in_service(self) -> set[str]:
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

    def changed_since(self, earlier: "ActualState") -> "ActualState":
        """Returns the state with only those devices whose reports are not the very ones of the earlier state."""
        return replace(self, devices=tuple(added(self.devices, earlier.devices)))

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
        return metadata_in(self.cached_by_node(model).values())

    def devices_for(self, model: ModelConfig, *, in_service: bool) -> list[Device]:
        """Returns the devices that may run the model, and are of a kind that suits it.

        With `in_service`, only ready ones count.
        """
        refusing = self.refusals(model)
        devices = (status.device for status in self.devices if status.state == "ready" or not in_service)
        return devices_for(model, (device for device in devices if device.node not in refusing), self.metadata(model))


# Another build finds a class by this name, and 0.4 knows no other. That module imports the class, so the name holds.
ActualState.__module__ = "cluster.protocol.reconcile"
