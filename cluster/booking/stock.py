"""The bookable devices, sorted into kinds, so that what a model can run on is asked once for each kind."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from cluster.booking.booking import Site
from cluster.config import ModelConfig
from cluster.devices.device import Device
from cluster.engines.choice import devices_for, devices_needed, serves_everyone
from cluster.errors import Conflict, Invalid, Refusal, Unavailable
from cluster.reconcile.floor import Floor, equal_sets
from cluster.reconcile.state import Observed


class Lot(NamedTuple):
    """Devices of one type that can each serve a model."""

    sample: Device
    nodes: tuple[Site, ...]


class Stock:
    def __init__(self, observed: Observed) -> None:
        self.observed = observed
        self._floor = Floor(observed.devices)
        kinds: dict[tuple[str, str, int], list[Device]] = defaultdict(list)
        for device in (status.device for status in observed.devices if status.state == "ready"):
            kinds[device.kind, device.type, self._floor.capacity(device)].append(device)
        self._kinds = {devices[0]: devices for devices in kinds.values()}
        self._nodes: dict[tuple[Device, ...], list[Site]] = {}
        self._running: dict[str, set[Site]] = defaultdict(set)
        for spec in (engine.spec for engine in observed.engines):
            if not serves_everyone(spec.model, spec.devices[0]):
                self._running[spec.model.name].add(spec.device_ids)

    def warm(self, model: str) -> frozenset[Site]:
        return frozenset(self._running.get(model, ()))

    def occupied(self, besides: str) -> frozenset[str]:
        return frozenset().union(
            *(site for model, sites in self._running.items() if model != besides for site in sites)
        )

    def lots(self, model: ModelConfig) -> list[Lot]:
        """Where it could run if nothing were booked. It raises why, rather than give none."""
        is_inspected = any(cached.inspected for cached in self.observed.cached_by_node(model).values())
        facts = self.observed.facts(model)
        by_type: dict[str, list[Device]] = defaultdict(list)
        for sample in _bookable(model, devices_for(model, self._kinds, facts)):
            if not is_inspected or self._floor.fits_alone(model, facts, sample):
                by_type[sample.type].append(sample)
        lots = [
            Lot(samples[0], nodes)
            for samples in by_type.values()
            if (nodes := tuple(node for node in self._by_node(tuple(samples)) if len(node) >= devices_needed(model)))
        ]
        if not lots:
            raise self._why_not(model)
        return lots

    def _by_node(self, samples: tuple[Device, ...]) -> list[Site]:
        if samples not in self._nodes:
            nodes: dict[str, list[str]] = defaultdict(list)
            for device in (device for sample in samples for device in self._kinds[sample]):
                nodes[device.node].append(device.id)
            self._nodes[samples] = list(map(tuple, nodes.values()))
        return self._nodes[samples]

    def _why_not(self, model: ModelConfig) -> Refusal:
        observed, needed = self.observed, devices_needed(model)
        if not equal_sets(_bookable(model, observed.devices_for(model, in_service=False)), needed):
            providers = "providers serve it, and only one marked `exclusive` has seats"
            why = "no bookable device can run it" if model.runs_engines else providers
            return Invalid("not_bookable", f"Model {model.name} cannot be booked: {why}.", param="model")
        if not equal_sets(usable := _bookable(model, observed.devices_for(model, in_service=True)), needed):
            return Unavailable("no_device_in_service", f"No device that can serve {model.name} is in service now.")
        why = self._floor.why_not(model, observed.facts(model), usable, observed.engines)
        return Conflict("does_not_fit", why, param="model")


def _bookable(model: ModelConfig, devices: Sequence[Device]) -> list[Device]:
    return [device for device in devices if device.bookable and not serves_everyone(model, device)]
