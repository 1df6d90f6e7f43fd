"""Where a model's next engine goes, of all the places that have room for it."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from cluster.config.schema import ModelConfig
from cluster.devices.placement_map import DeviceCandidate, EnginePlacement, PlacementMap
from cluster.protocol.devices import Device
from cluster.protocol.engine_choice import devices_needed
from cluster.reconcile.copies import Copies, Nearness


class _Cost(NamedTuple):
    """What matters most comes first."""

    is_failing: bool
    on_cpu: bool
    is_unknown: bool
    """Its node's cache has not answered, and may never."""
    evicts: bool
    """Before the weights, or two models would take turns on one node while others stood empty."""
    nearness: Nearness
    disturbance: tuple[float, bool]
    siblings: int
    """Engines of the same model, which would be lost with the node."""
    crowding: int
    """Spreading out shares the compute too."""


def placements(
    floor: PlacementMap, model: ModelConfig, copies: Copies, devices: Iterable[Device], idle: Mapping[str, float]
) -> Iterator[EnginePlacement]:
    """The best first. The caller takes each before it asks for the next, which changes only that node's offer."""
    needed, nodes = devices_needed(model), defaultdict[tuple[str, str], list[DeviceCandidate]](list)
    for spot in floor.candidates(model, copies.facts, devices, idle):
        nodes[spot.device.node, spot.device.type].append(spot)

    def offer(number: int, spots: list[DeviceCandidate]) -> tuple[_Cost, int, list[DeviceCandidate]]:
        spots = sorted(spots, key=DeviceCandidate.cost)
        return _cost(spots[needed - 1], floor, model, copies), number, spots

    offers = [offer(number, spots) for number, spots in enumerate(nodes.values()) if len(spots) >= needed]
    heapq.heapify(offers)
    while offers:
        _, number, spots = heapq.heappop(offers)
        yield floor.placement_on(model, copies.facts, spots[:needed])
        if len(rest := spots[needed:]) >= needed:
            heapq.heappush(offers, offer(number, rest))


def _cost(worst: DeviceCandidate, floor: PlacementMap, model: ModelConfig, copies: Copies) -> _Cost:
    nearness = copies.nearness(worst.device.node)
    return _Cost(
        is_failing=nearness.is_failing,
        on_cpu=worst.device.kind == "cpu",
        is_unknown=nearness is Nearness.UNKNOWN,
        evicts=bool(worst.evicted),
        nearness=nearness,
        disturbance=(-worst.idle_s, worst.blocked),
        siblings=floor.replicas_on(model, worst.device.node),
        crowding=-worst.free_bytes,
    )
