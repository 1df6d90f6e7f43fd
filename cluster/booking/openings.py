"""The earliest time at which a window that was refused would fit, with nothing moved.

Arrays of gaps propose a time for each node, never later than the true one. That keeps a calendar which is full for
months quick. The draft's rule then has the last word.
"""

import heapq
from collections.abc import Iterator
from datetime import datetime
from itertools import chain, islice

import numpy as np

from cluster.booking.draft import CalendarDraft, PlacementRequest
from cluster.booking.offers import Offer
from cluster.booking.periods import MICROSECOND
from cluster.booking.timeline import EPOCH, microseconds
from cluster.protocol.booking import Claim, DeviceSet

_EFFORT = 30
"""Proposals that may fail before a seat stops seeking room among other seats, and settles for an empty site."""


def next_opening(draft: CalendarDraft, want: PlacementRequest, offer: Offer) -> datetime:
    among_seats = islice(_proposals(draft, want, offer, among_seats=True), _EFFORT if want.seat else 0)
    return next(start for start, fits in chain(among_seats, _proposals(draft, want, offer, among_seats=False)) if fits)


def _proposals(
    draft: CalendarDraft, want: PlacementRequest, offer: Offer, *, among_seats: bool
) -> Iterator[tuple[datetime, bool]]:
    """Earliest first, each with whether it holds."""
    nodes = [_Node(draft, want, devices, offer.needed, among_seats) for devices in offer.nodes]
    heap = sorted((node.propose(want.start), number) for number, node in enumerate(nodes))
    known = draft.known_device_sets(offer) if offer.needed > 1 else []
    while True:
        start, number = heap[0]
        conflicts = nodes[number].conflicts(want.at(start), known)
        yield start, not conflicts
        ends = (end for claim in conflicts for end in (claim.end, claim.end + want.lead) if end > start)
        heapq.heapreplace(heap, (nodes[number].propose(min(ends)), number))


class _Node:
    def __init__(
        self, draft: CalendarDraft, want: PlacementRequest, devices: DeviceSet, needed: int, among_seats: bool
    ) -> None:
        self.devices = devices
        self._draft = draft
        self._needed = needed
        timelines, length = draft.calendar.timelines, (want.end - want.start) // MICROSECOND
        gaps = np.hstack([timelines[device].gaps(want.model if among_seats else None) for device in devices])
        opens, _, _, starts, _ = gaps
        wide_enough = starts - np.maximum(opens, microseconds(want.start)) >= length
        opens, after, taken, starts, before = gaps.compress(wide_enough, axis=1)
        firsts = np.where(after == hash(want.model), opens, opens + want.lead // MICROSECOND)
        lasts = np.where(before == hash(want.model), starts, taken) - length
        # The first and last instants at which the window could start in each gap.
        self._firsts, self._lasts = np.sort(firsts[firsts <= lasts]), np.sort(lasts[firsts <= lasts])

    def propose(self, earliest: datetime) -> datetime:
        at = microseconds(earliest)
        times = np.append(at, self._firsts[self._firsts.searchsorted(at) :])
        free_devices = self._firsts.searchsorted(times, "right") - self._lasts.searchsorted(times, "left")
        return EPOCH + int(times[(free_devices >= self._needed).argmax()]) * MICROSECOND

    def conflicts(self, want: PlacementRequest, known: list[DeviceSet]) -> list[Claim]:
        """None if it has a free site."""
        each = [self._draft.conflicts(want, (device,)) for device in self.devices]
        is_free = each.count([]) >= self._needed or any(
            set(site) <= set(self.devices) and not self._draft.conflicts(want, site) for site in known
        )
        return [] if is_free else [claim for claims in each for claim in claims]
