"""The earliest time at which a window that was refused would fit, with nothing moved.

Arrays propose a time for each site, which keeps a calendar that is full for months quick. The draft has the last word.
"""

import heapq
from datetime import datetime
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cluster.booking.booking import Claim, Site
from cluster.booking.calendar import EPOCH, microseconds
from cluster.booking.draft import Draft, Want
from cluster.booking.offers import Offer
from cluster.booking.periods import MICROSECOND

_EFFORT = 300
"""Proposals that may fail before a seat stops looking for room among other seats, and looks for an empty site."""
_NEVER = np.iinfo(np.int64).max


class _Group(NamedTuple):
    devices: Site
    needed: int
    """Fewer than all of them means any such set, with an engine of its own."""


def next_opening(draft: Draft, want: Want, offer: Offer) -> datetime:
    if offer.needed == 1:
        groups = [_Group((device,), 1) for node in offer.nodes for device in node]
    else:
        groups = [_Group(devices, offer.needed) for devices in (*draft.known_sites(offer), *offer.nodes)]
    proposals = [(_propose(draft, want, group, among_seats=True), group) for group in groups]
    heapq.heapify(proposals)
    effort = _EFFORT
    while True:
        start, group = proposals[0]
        if not (clashes := _clashes(draft, want.at(start), group)):
            return start
        ends = (c.end if want.shares_engine(c, group.devices) else c.end + want.lead for c in clashes)
        effort -= 1
        heapq.heapreplace(proposals, (_propose(draft, want.at(min(ends)), group, among_seats=effort > 0), group))


def _clashes(draft: Draft, want: Want, group: _Group) -> list[Claim]:
    if group.needed == len(group.devices):
        return draft.clashes(want, group.devices)
    each = [draft.clashes(want, (device,)) for device in group.devices]
    return [] if each.count([]) >= group.needed else [claim for claims in each for claim in claims]


def _propose(draft: Draft, want: Want, group: _Group, *, among_seats: bool) -> datetime:
    ranges = [_free_starts(draft, want, device, group.devices, among_seats) for device in group.devices]
    firsts = ranges[0][0]
    if len(ranges) > 1:
        firsts, lasts = (np.sort(np.concatenate(side)) for side in zip(*ranges, strict=True))
        free_devices = firsts.searchsorted(firsts, "right") - lasts.searchsorted(firsts, "left")
        firsts = firsts[free_devices >= group.needed]
    return EPOCH + int(firsts[0]) * MICROSECOND


def _free_starts(
    draft: Draft, want: Want, device: str, site: Site, among_seats: bool
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The first and last instants of each range in which the window could start, from its own start on."""
    claims = draft.calendar.timelines[device].columns()
    shared = claims.replica == hash((want.model, site))
    closes = np.where(shared, claims.start, claims.taken) - (want.end - want.start) // MICROSECOND
    opens = np.where(shared, claims.end, claims.end + want.lead // MICROSECOND)
    order = closes.argsort(kind="stable")
    if want.seat and among_seats:
        order = order[(shared & claims.is_seat)[order] == 0]
    firsts = np.maximum.accumulate(np.concatenate(([microseconds(want.start)], opens[order])))
    lasts = np.concatenate((closes[order], [_NEVER]))
    free = firsts <= lasts
    return firsts[free], lasts[free]
