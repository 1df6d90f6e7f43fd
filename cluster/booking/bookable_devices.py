"""Finds the devices on which a model could be booked, in the cluster's actual state.

Identical devices are sorted into kinds, so that whether a model fits is worked out once for each kind.
"""

from collections import defaultdict
from collections.abc import Container, Sequence, Set
from functools import cached_property
from typing import NamedTuple

from cluster.common.errors import Conflict, Invalid, Refusal, Unavailable
from cluster.config.models import ModelConfig
from cluster.devices.fit import engine_spec
from cluster.devices.placement_map import PlacementMap, device_groups
from cluster.protocol.actual_state import ActualState
from cluster.protocol.allocation import EMPTY_BYTES, is_free
from cluster.protocol.booking import DeviceSet
from cluster.protocol.devices import Device
from cluster.protocol.engine_choice import devices_for, devices_needed, is_cpu_embedder
from cluster.protocol.engines import EngineSpec, changed_settings


class EligibleDevices(NamedTuple):
    """The devices of one type that can each serve a model."""

    sample: Device
    """The device with the least memory for engines stands for them all."""
    nodes: tuple[DeviceSet, ...]
    """The ids of the devices, node by node."""


class BookableDevices:
    """Answers questions about the devices in one actual state.

    The ledger makes one at every tick, and most ticks sell nothing, so each index is built when it is first needed.
    """

    def __init__(self, actual: ActualState, untrusted_host: str | None = None) -> None:
        """It sells the devices of that one untrusted host, or else those that every tenant may use."""
        self.actual, self.untrusted_host = actual, untrusted_host
        self._nodes: dict[tuple[Device, ...], list[DeviceSet]] = {}

    @cached_property
    def for_sale(self) -> ActualState:
        if self.untrusted_host:
            return self.actual.only({self.untrusted_host})
        return self.actual.without(self.untrusted_hosts.keys()) if self.actual.hosts else self.actual

    @cached_property
    def untrusted_hosts(self) -> dict[str, "BookableDevices"]:
        """Each is sold apart, since what was measured on one says nothing of another that claims the same devices."""
        actual = self.actual
        return {name: BookableDevices(actual, name) for name in sorted(actual.hosts) if not actual.is_trusted(name)}

    def warm(self, model: str) -> frozenset[DeviceSet]:
        """Returns the sets of devices on which the model is running."""
        return frozenset(self._running.get(model, ()))

    def asleep(self, model: ModelConfig) -> frozenset[str]:
        """Returns the devices on which an engine of the model sleeps that could be woken."""
        specs = (engine.spec for engine in self.for_sale.asleep if engine.spec.model.name == model.name)
        return frozenset(spec.devices[0].id for spec in specs if not changed_settings(model, spec))

    @cached_property
    def replicas(self) -> frozenset[str]:
        """The ids of the engines that exist, awake or asleep."""
        return frozenset(engine.spec.id for engine in (*self.for_sale.engines, *self.for_sale.asleep))

    def spec_alone(self, model: ModelConfig, device: Device) -> EngineSpec:
        """Returns the engine that the model would have with the device to itself."""
        return engine_spec(model, self.for_sale.metadata(model), (device,), self._placement_map.capacity(device))

    def occupied(self, besides: str) -> frozenset[str]:
        """Returns the devices on which any other model is running, or which a bare booking has not yet left."""
        return frozenset(self.for_sale.allocations).union(
            *(ids for model, sets in self._running.items() if model != besides for ids in sets)
        )

    def with_weights(self, model: ModelConfig) -> frozenset[str]:
        """Returns the devices whose node has the model's weights, or is fetching them and has not failed."""
        caches = self.for_sale.cached_by_node(model).items()
        return self._devices_of({node for node, c in caches if c.fetched or (c.fetching and not c.error)})

    def failing(self, model: ModelConfig) -> frozenset[str]:
        """Returns the devices whose node could not prepare the model's files."""
        caches = self.for_sale.cached_by_node(model).items()
        return self._devices_of({node for node, c in caches if c.error and not c.fetched})

    @cached_property
    def gpus_by_type(self) -> dict[str, tuple[DeviceSet, ...]]:
        """Maps each type of GPU that is for sale bare to the ids of its devices, node by node. No host's is."""
        samples: dict[str, list[Device]] = defaultdict(list)
        for sample in (sample for sample in self._kinds if sample.bookable and sample.kind != "cpu"):
            samples[sample.type].append(sample)
        by_type = {gpu_type: self._besides(self.for_sale.hosts, of_type) for gpu_type, of_type in samples.items()}
        return {gpu_type: tuple(nodes) for gpu_type, nodes in by_type.items() if nodes}

    @cached_property
    def used_by_others(self) -> frozenset[str]:
        """The devices that a program uses which is neither an engine nor a bare booking's."""
        ours = {
            device for engine in (*self.for_sale.engines, *self.for_sale.asleep) for device in engine.spec.device_ids
        }
        ours |= {device for device, allocation in self.for_sale.allocations.items() if allocation.state != "occupied"}
        return frozenset(
            status.device.id
            for status in self.for_sale.devices
            if (status.engines and status.foreign_bytes > EMPTY_BYTES)
            or (status.device.id not in ours and not is_free(status.reading))
        )

    def eligible_for(self, model: ModelConfig) -> list[EligibleDevices]:
        """Returns the devices on which the model could run if nothing were booked, or raises why there are none."""
        is_inspected = any(cached.inspected for cached in self.for_sale.cached_by_node(model).values())
        metadata, refusing = self.for_sale.metadata(model), self.for_sale.refusals(model)
        by_type: dict[str, list[Device]] = defaultdict(list)
        for sample in _bookable(model, devices_for(model, self._kinds, metadata)):
            if not is_inspected or self._placement_map.fits_alone(model, metadata, sample):
                by_type[sample.type].append(sample)
        eligible = [
            EligibleDevices(min(samples, key=self._placement_map.capacity), nodes)
            for samples in by_type.values()
            if (nodes := tuple(node for node in self._besides(refusing, samples) if len(node) >= devices_needed(model)))
        ]
        if not eligible:
            raise self._refusal(model)
        return eligible

    @cached_property
    def _placement_map(self) -> PlacementMap:
        return PlacementMap(self.for_sale.devices)

    @cached_property
    def _ready(self) -> list[Device]:
        return [status.device for status in self.for_sale.devices if status.state == "ready"]

    @cached_property
    def _kinds(self) -> dict[Device, list[Device]]:
        """Maps one sample of each kind of device to all the ready devices of that kind."""
        kinds: dict[tuple[str, str, bool, int], list[Device]] = defaultdict(list)
        for device in self._ready:
            kinds[device.kind, device.type, device.bookable, self._placement_map.capacity(device)].append(device)
        return {devices[0]: devices for devices in kinds.values()}

    @cached_property
    def _running(self) -> dict[str, set[DeviceSet]]:
        """Maps each model to the sets of devices on which it runs."""
        running = defaultdict(set)
        for spec in (engine.spec for engine in self.for_sale.engines):
            if not is_cpu_embedder(spec.model, spec.devices[0]):
                running[spec.model.name].add(spec.device_ids)
        return running

    def _devices_of(self, nodes: Set[str]) -> frozenset[str]:
        return frozenset(device.id for device in self._ready if device.node in nodes)

    def _besides(self, nodes: Container[str], samples: Sequence[Device]) -> list[DeviceSet]:
        """Returns the devices like these samples, node by node, but for those of these nodes."""
        return [ids for ids in self._by_node(tuple(samples)) if self.for_sale.by_id[ids[0]].device.node not in nodes]

    def _by_node(self, samples: tuple[Device, ...]) -> list[DeviceSet]:
        if samples not in self._nodes:
            nodes: dict[str, list[str]] = defaultdict(list)
            for device in (device for sample in samples for device in self._kinds[sample]):
                nodes[device.node].append(device.id)
            self._nodes[samples] = list(map(tuple, nodes.values()))
        return self._nodes[samples]

    def _refusal(self, model: ModelConfig) -> Refusal:
        """Explains why no device can serve the model: none suits it, none is in service, or it does not fit."""
        actual, needed = self.for_sale, devices_needed(model)
        if not device_groups(_bookable(model, actual.devices_for(model, in_service=False)), needed):
            refused = min(actual.refusals(model).values(), default="")
            providers = "providers serve it, and only one marked `exclusive` has seats"
            why = "no bookable device can run it" if model.runs_engines else providers
            return Invalid(
                "not_bookable", f"Model {model.name} cannot be booked: {why}. {refused}".strip(), param="model"
            )
        if not device_groups(usable := _bookable(model, actual.devices_for(model, in_service=True)), needed):
            return Unavailable("no_device_in_service", f"No device that can serve {model.name} is in service now.")
        engines = (engine.spec.id for engine in actual.engines)
        why = self._placement_map.explain_no_capacity(model, actual.metadata(model), usable, engines)
        return Conflict("does_not_fit", why, param="model")


def _bookable(model: ModelConfig, devices: Sequence[Device]) -> list[Device]:
    return [device for device in devices if device.bookable and not is_cpu_embedder(model, device)]
