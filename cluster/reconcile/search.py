"""Where a model's next engine goes, of all the places that have room for it."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from cluster.config.models import ModelConfig
from cluster.devices.placement_map import DeviceCandidate, EnginePlacement, PlacementMap
from cluster.protocol.devices import Device
from cluster.protocol.engine_choice import devices_needed
from cluster.reconcile.copies import WeightLocality, WeightLocations


class _Cost(NamedTuple):
    """What matters most comes first."""

    is_failing: bool
    on_cpu: bool
    is_unknown: bool
    """Its node's cache has not answered, and may never."""
    evicts: bool
    """Before the weights, or two models would take turns on one node while others stood empty."""
    locality: WeightLocality
    disturbance: tuple[float, bool]
    siblings: int
    """Engines of the same model, which would be lost with the node."""
    crowding: int
    """Spreading out shares the compute too."""


def placements(
    placement_map: PlacementMap,
    model: ModelConfig,
    locations: WeightLocations,
    devices: Iterable[Device],
    evictable: Mapping[str, float],
) -> Iterator[EnginePlacement]:
    """The best first. The caller takes each before it asks for the next, which changes only that node's offer."""
    needed, nodes = devices_needed(model), defaultdict[tuple[str, str], list[DeviceCandidate]](list)
    for candidate in placement_map.candidates(model, locations.metadata, devices, evictable):
        nodes[candidate.device.node, candidate.device.type].append(candidate)

    def offer(number: int, candidates: list[DeviceCandidate]) -> tuple[_Cost, int, list[DeviceCandidate]]:
        candidates = sorted(candidates, key=DeviceCandidate.cost)
        return _cost(candidates[needed - 1], placement_map, model, locations), number, candidates

    offers = [
        offer(number, candidates) for number, candidates in enumerate(nodes.values()) if len(candidates) >= needed
    ]
    heapq.heapify(offers)
    while offers:
        _, number, candidates = heapq.heappop(offers)
        yield placement_map.placement_on(model, locations.metadata, candidates[:needed])
        if len(rest := candidates[needed:]) >= needed:
            heapq.heappush(offers, offer(number, rest))


def _cost(worst: DeviceCandidate, placement_map: PlacementMap, model: ModelConfig, locations: WeightLocations) -> _Cost:
    locality = locations.locality(worst.device.node)
    return _Cost(
        is_failing=locality.is_failing,
        on_cpu=worst.device.kind == "cpu",
        is_unknown=locality is WeightLocality.UNKNOWN,
        evicts=bool(worst.evicted),
        locality=locality,
        disturbance=(-worst.idle_s, worst.blocked),
        siblings=placement_map.replicas_on(model, worst.device.node),
        crowding=-worst.free_bytes,
    )
