"""Chooses where a model's next engines go, among all the devices that have the memory for them."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from enum import IntEnum
from functools import cached_property
from operator import attrgetter
from typing import Any

from cluster.config.models import ModelConfig
from cluster.devices.placement_map import DeviceCandidate, EnginePlacement, PlacementMap
from cluster.protocol.actual_state import ActualState
from cluster.protocol.devices import Device
from cluster.protocol.engine_choice import devices_needed
from cluster.protocol.models import CacheStatus, metadata_in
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
        self.model, self._now = model, now
        self._by_node = actual.cached_by_node(model)
        self.metadata = metadata_in(self._by_node.values())
        self.hosts = actual.hosts
        self.refusals = actual.refusals(model)
        self.inspected = {node for node, cached in self._by_node.items() if cached.inspected}

    def on(self, node: str) -> CacheStatus:
        return self._by_node.get(node) or CacheStatus(self.model)

    def locality(self, node: str) -> WeightLocality:
        return self._localities.get(node, WeightLocality.UNKNOWN)

    def expect(self, node: str) -> None:
        """Notes that this plan has a fetch to the node, so that the model's other engines share that download."""
        if self.locality(node) in (WeightLocality.ABSENT, WeightLocality.UNKNOWN):
            self._localities[node] = WeightLocality.FETCHING

    @cached_property
    def _localities(self) -> dict[str, WeightLocality]:
        return {node: _locality(cached, self._now) for node, cached in self._by_node.items()}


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
    needed, candidates = devices_needed(model), placement_map.candidates(model, locations.metadata, devices, evictable)
    if len(candidates) == needed == 1:  # This is the case of each booking, and there is nothing to rank.
        yield placement_map.placement_on(model, locations.metadata, candidates)
        return
    nodes = defaultdict[tuple[str, str], list[DeviceCandidate]](list)
    for candidate in candidates:
        nodes[candidate.device.node, candidate.device.type].append(candidate)

    def rank(number: int, group: list[DeviceCandidate]) -> tuple[Any, ...]:
        """Ranks the devices of one node and type by the worst that the engine would get. Lower is better."""
        worst = group[needed - 1]
        evicts, is_cold, disturbance, waits, crowding = worst.cost
        locality = locations.locality(node := worst.device.node)
        return (
            locality.is_failing,
            worst.device.kind == "cpu",
            locality is WeightLocality.UNKNOWN,  # Such a node's cache may never answer.
            evicts,  # This ranks before locality, or two models would take turns on one node while others stood empty.
            node in locations.hosts,  # A host shares the earnings, and what it says of its cache is unproven.
            is_cold,
            locality,  # So replicas share one download for as long as that node has the memory.
            disturbance,
            waits,
            placement_map.replicas_on(model, node),  # They would all be lost with the node.
            crowding,  # Spreading engines out divides the compute too.
            number,
            group,
        )

    groups = (sorted(group, key=attrgetter("cost")) for group in nodes.values())
    ranked = [rank(number, group) for number, group in enumerate(groups) if len(group) >= needed]
    heapq.heapify(ranked)
    while ranked:
        number, group = heapq.heappop(ranked)[-2:]
        yield placement_map.placement_on(model, locations.metadata, group[:needed])
        if len(rest := group[needed:]) >= needed:
            heapq.heappush(ranked, rank(number, rest))
