"""Says what is free in a window, and when a window that was refused would fit. It never moves a booking.

To find an opening, arrays of gaps propose a time for each node that is never later than the true one, which stays quick
even if the calendar is full for months. The draft then confirms or rejects each proposal.
"""

import heapq
from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import chain, islice

import numpy as np

from cluster.booking import seats
from cluster.booking.calendar import EPOCH, microseconds
from cluster.booking.draft import CalendarDraft, PlacementRequest
from cluster.booking.offers import Offer
from cluster.common.units import MICROSECOND
from cluster.protocol.booking import Claim, DeviceSet, Seat

_MAX_SHARED_PROPOSALS = 30
"""After this many proposals among other seats have failed, a seat settles for empty devices."""


def free_devices(draft: CalendarDraft, offers: Sequence[Offer], start: datetime, end: datetime) -> int:
    """Counts the devices that are free for the whole window. For a model on several, only whole sets count."""
    count = 0
    for offer in (offer for offer in offers if offer.starts_engines):
        request = PlacementRequest(offer.model, start, end, offer.lead, tail=offer.tail)
        kept: set[str] = set()
        for devices in draft.known_device_sets(offer) if offer.device_count > 1 else ():
            kept.update(devices if kept.isdisjoint(devices) and not draft.conflicts(request, devices) else ())
        free = (sum(d not in kept and not draft.conflicts(request, (d,)) for d in node) for node in offer.nodes)
        count += len(kept) + sum(on_node - on_node % offer.device_count for on_node in free)
    return count


def fastest_seat(draft: CalendarDraft, offers: Sequence[Offer], start: datetime, end: datetime) -> float:
    """Returns the highest rate at which a default seat of one stream could be sold for the whole window."""
    fastest = 0.0
    for offer in offers:
        if not (capacity := offer.capacity):
            continue
        request, alone = PlacementRequest(offer.model, start, end, offer.lead, Seat(0)), capacity.fastest([])
        for devices in draft.device_sets(request, offer):
            if fastest >= alone:
                break
            blocking, sharing = draft.neighbours(request, devices)
            fastest = max(fastest, 0 if blocking else min(map(capacity.fastest, seats.moments(sharing, start))))
    return fastest


def next_opening(draft: CalendarDraft, request: PlacementRequest, offer: Offer) -> datetime:
    """Returns the earliest start, from the request's own onward, at which it would fit on the offer's devices."""
    shared = islice(_proposals(draft, request, offer, among_seats=True), _MAX_SHARED_PROPOSALS if request.seat else 0)
    alone = _proposals(draft, request, offer, among_seats=False)
    return next(start for start, fits in chain(shared, alone) if fits)


def _proposals(
    draft: CalendarDraft, request: PlacementRequest, offer: Offer, *, among_seats: bool
) -> Iterator[tuple[datetime, bool]]:
    """Yields possible starts without end, earliest first, each with whether the request really fits then."""
    groups = offer.nodes if offer.max_nodes == 1 else [tuple(chain.from_iterable(offer.nodes))]
    nodes = [_NodeGaps(draft, request, devices, offer, among_seats) for devices in groups]
    heap = sorted((node.propose(request.start), number) for number, node in enumerate(nodes))
    known = draft.known_device_sets(offer) if offer.device_count > 1 else []
    while True:
        start, number = heap[0]
        conflicts = nodes[number].conflicts(request.at(start), known)
        yield start, not conflicts
        ends = (end for claim in conflicts for end in (claim.freed_at, claim.freed_at + request.lead) if end > start)
        heapq.heapreplace(heap, (nodes[number].propose(min(ends)), number))


class _NodeGaps:
    """The gaps that are long enough for a request, on one node's devices or on all that a bare booking may span."""

    def __init__(
        self, draft: CalendarDraft, request: PlacementRequest, devices: DeviceSet, offer: Offer, among_seats: bool
    ) -> None:
        self.devices = devices
        self._draft = draft
        self._offer = offer
        timelines, length = draft.calendar.timelines, (request.end - request.start) // MICROSECOND
        gaps = np.hstack([timelines[device].gaps(request.model if among_seats else None) for device in devices])
        opens, _, _, starts, _ = gaps
        wide_enough = starts - np.maximum(opens, microseconds(request.start)) >= length
        opens, after, taken, starts, before = gaps.compress(wide_enough, axis=1)
        firsts = np.where(after == hash(request.model), opens, opens + request.lead // MICROSECOND)
        lasts = np.where(before == hash(request.model), starts, taken) - length
        # These are the first and the last instant at which the window could start in each gap.
        self._firsts, self._lasts = np.sort(firsts[firsts <= lasts]), np.sort(lasts[firsts <= lasts])

    def propose(self, earliest: datetime) -> datetime:
        """Returns the first time from `earliest` on at which enough of the node's devices have such a gap."""
        at = microseconds(earliest)
        times = np.append(at, self._firsts[self._firsts.searchsorted(at) :])
        free_devices = self._firsts.searchsorted(times, "right") - self._lasts.searchsorted(times, "left")
        return EPOCH + int(times[(free_devices >= self._offer.device_count).argmax()]) * MICROSECOND

    def conflicts(self, request: PlacementRequest, known: list[DeviceSet]) -> list[Claim]:
        """Returns the claims that keep the request off this node, or none if it fits."""
        per_device = {device: self._draft.conflicts(request, (device,)) for device in self.devices}
        nodes = [self.devices] if self._offer.max_nodes == 1 else self._offer.nodes
        free = ([device for device in node if not per_device[device]] for node in nodes)
        is_free = any(self._offer.device_sets_among(free)) or any(
            set(devices) <= set(self.devices) and not self._draft.conflicts(request, devices) for devices in known
        )
        return [] if is_free else [claim for claims in per_device.values() for claim in claims]
