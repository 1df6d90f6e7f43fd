"""Chooses where a model's next engines go, among all the devices that have the memory for them."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from enum import IntEnum
from typing import NamedTuple

from cluster.config.models import ModelConfig
from cluster.devices.placement_map import DeviceCandidate, EnginePlacement, PlacementMap
from cluster.protocol.actual_state import ActualState
from cluster.protocol.devices import Device
from cluster.protocol.engine_choice import devices_needed
from cluster.protocol.models import CacheStatus
from cluster.runtime.restarts import FAILED_FOR


class WeightLocality(IntEnum):
    """How close one node is to having a model's weights. A lower value is better."""

    FETCHED = 0
    FETCHING = 1
    ABSENT = 2
    UNKNOWN = 3
    """The node has not inspected the model, or is a host that has been asked for longer than a start may take."""
    RETRYING = 4
    FAILED_EARLIER = 5
    """This ranks before a fresh failure, so that a node which always fails does not take every attempt."""
    FAILED = 6

    @property
    def is_failing(self) -> bool:
        return self >= WeightLocality.RETRYING


class WeightLocations:
    """Says what each node's cache has of one model.

    Spot requests are refused for a model's files only once every node with the memory has failed, and those nodes are
    then retried one at a time. A booking needs the files on its own node.
    """

    def __init__(self, model: ModelConfig, actual: ActualState, now: datetime) -> None:
        self._model = model
        self._by_node = actual.cached_by_node(model)
        self._locality = {node: _locality(cached, now) for node, cached in self._by_node.items()}
        self.metadata = actual.metadata(model)
        self.hosts = actual.hosts
        self.refusals = actual.refusals(model)
        self.inspected = {node for node, cached in self._by_node.items() if cached.inspected}

    def on(self, node: str) -> CacheStatus:
        return self._by_node.get(node) or CacheStatus(self._model)

    def locality(self, node: str) -> WeightLocality:
        return self._locality.get(node, WeightLocality.UNKNOWN)

    def expect(self, node: str) -> None:
        """Notes that this plan has a fetch to the node, so that the model's other engines share that download."""
        if self.locality(node) in (WeightLocality.ABSENT, WeightLocality.UNKNOWN):
            self._locality[node] = WeightLocality.FETCHING


def _locality(cached: CacheStatus, now: datetime) -> WeightLocality:
    if cached.fetched:
        return WeightLocality.FETCHED
    if cached.asked_at and now - cached.asked_at > cached.model.start_timeout and not cached.error:
        return WeightLocality.UNKNOWN
    if cached.fetching:
        return WeightLocality.RETRYING if cached.error else WeightLocality.FETCHING
    if not cached.error:
        return WeightLocality.ABSENT if cached.inspected else WeightLocality.UNKNOWN
    if cached.failed_at and now - cached.failed_at >= FAILED_FOR:
        return WeightLocality.FAILED_EARLIER
    return WeightLocality.FAILED


class _Cost(NamedTuple):
    """Ranks the devices of one node and type. The fields are compared in order, and lower is better.

    Locality ranks before `siblings`, so replicas share one download for as long as that node has the memory.
    """

    is_failing: bool
    """The node has failed to inspect or fetch the model."""
    on_cpu: bool
    is_unknown: bool
    """The node's cache has not inspected the model, or is slow to fetch it, and may never answer."""
    evicts: bool
    """This ranks before locality, or two models would take turns on one node while others stood empty."""
    on_host: bool
    """The cluster's own devices share their earnings with nobody, and what a host says of its cache is unproven."""
    is_cold: bool
    """No engine of the model sleeps there."""
    locality: WeightLocality
    disturbance: tuple[float, bool]
    """It is best to evict the engine that has been idle longest, and to wait for none that is draining."""
    siblings: int
    """The node has this many engines of the same model, which would all be lost with it."""
    crowding: int
    """More free memory makes this lower. Spreading engines out divides the compute too."""


def placements(
    placement_map: PlacementMap,
    model: ModelConfig,
    locations: WeightLocations,
    devices: Iterable[Device],
    evictable: Mapping[str, float],
) -> Iterator[EnginePlacement]:
    """Yields placements for the model's new engines, the best first.

    The caller must reserve each before it asks for the next. That changes only the cost of that one node, so the others
    are not ranked again.
    """
    needed, nodes = devices_needed(model), defaultdict[tuple[str, str], list[DeviceCandidate]](list)
    for candidate in placement_map.candidates(model, locations.metadata, devices, evictable):
        nodes[candidate.device.node, candidate.device.type].append(candidate)

    def rank(number: int, candidates: list[DeviceCandidate]) -> tuple[_Cost, int, list[DeviceCandidate]]:
        candidates = sorted(candidates, key=DeviceCandidate.cost)
        return _cost(candidates[needed - 1], placement_map, model, locations), number, candidates

    ranked = [rank(number, candidates) for number, candidates in enumerate(nodes.values()) if len(candidates) >= needed]
    heapq.heapify(ranked)
    while ranked:
        _, number, candidates = heapq.heappop(ranked)
        yield placement_map.placement_on(model, locations.metadata, candidates[:needed])
        if len(rest := candidates[needed:]) >= needed:
            heapq.heappush(ranked, rank(number, rest))


def _cost(worst: DeviceCandidate, placement_map: PlacementMap, model: ModelConfig, locations: WeightLocations) -> _Cost:
    """Returns the cost of a group of devices, which is that of its `worst`."""
    locality = locations.locality(worst.device.node)
    return _Cost(
        is_failing=locality.is_failing,
        on_cpu=worst.device.kind == "cpu",
        is_unknown=locality is WeightLocality.UNKNOWN,
        evicts=bool(worst.evicted),
        on_host=worst.device.node in locations.hosts,
        is_cold=not worst.sleeper,
        locality=locality,
        disturbance=(-worst.idle_s, worst.blocked),
        siblings=placement_map.replicas_on(model, worst.device.node),
        crowding=-worst.free_bytes,
    )
