"""Where a model's next engine goes, of all the places that have room for it."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from enum import IntEnum
from typing import NamedTuple

from cluster.config.models import ModelConfig
from cluster.devices.placement_map import DeviceCandidate, EnginePlacement, PlacementMap
from cluster.protocol.devices import Device
from cluster.protocol.engine_choice import devices_needed
from cluster.protocol.models import CacheStatus
from cluster.protocol.reconcile import ActualState
from cluster.runtime.restarts import FAILED_FOR


class WeightLocality(IntEnum):
    """Of the weights to one node, the best first."""

    FETCHED = 0
    FETCHING = 1
    ABSENT = 2
    UNKNOWN = 3
    RETRYING = 4
    FAILED_EARLIER = 5
    """Before one that has just failed, so that a node which always fails does not take every attempt."""
    FAILED = 6

    @property
    def is_failing(self) -> bool:
        return self >= WeightLocality.RETRYING


class WeightLocations:
    def __init__(self, model: ModelConfig, actual: ActualState, now: datetime) -> None:
        self._model = model
        self._by_node = actual.cached_by_node(model)
        self._locality = {node: _locality(cached, now) for node, cached in self._by_node.items()}
        self.metadata = actual.metadata(model)
        self.inspected = {node for node, cached in self._by_node.items() if cached.inspected}

    def on(self, node: str) -> CacheStatus:
        return self._by_node.get(node) or CacheStatus(self._model)

    def locality(self, node: str) -> WeightLocality:
        return self._locality.get(node, WeightLocality.UNKNOWN)

    def expect(self, node: str) -> None:
        """A fetch is planned, which the model's other engines should share."""
        if self.locality(node) in (WeightLocality.ABSENT, WeightLocality.UNKNOWN):
            self._locality[node] = WeightLocality.FETCHING


def _locality(cached: CacheStatus, now: datetime) -> WeightLocality:
    if cached.fetched:
        return WeightLocality.FETCHED
    if not cached.error:
        return (
            WeightLocality.FETCHING
            if cached.fetching
            else WeightLocality.ABSENT
            if cached.inspected
            else WeightLocality.UNKNOWN
        )
    if cached.fetching:
        return WeightLocality.RETRYING
    return (
        WeightLocality.FAILED_EARLIER
        if cached.failed_at and now - cached.failed_at >= FAILED_FOR
        else WeightLocality.FAILED
    )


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
