"""Chooses the devices for a booking, and moves other bookings out of its way if none are free."""

from collections.abc import Callable
from dataclasses import replace
from datetime import datetime
from functools import partial
from itertools import product, takewhile
from typing import TypeGuard

from cluster.booking.calendar import Calendar
from cluster.booking.draft import CalendarDraft, PlacementRequest
from cluster.booking.offers import Offer
from cluster.protocol.booking import Booking, Claim, DeviceSet

Alternatives = Callable[[Booking], Offer | None]
"""Returns the offer whose devices are as good as a booking's own, or None if it cannot be moved."""

_LONGEST_CHAIN = 3
"""At most this many bookings move in a row, each to make way for the one before."""
_SEARCH_EFFORT = 640
"""One search for moves may examine this many devices, so that a full calendar is refused quickly."""
_CLEARING_EFFORT = 8
"""An attempt to clear one set of devices costs as much as examining this many."""
_FREE_CHECKS_PER_EFFORT = 2
"""Examining what is in the way on one device costs as much as this many checks of whether one is free."""


def best_free_devices(
    draft: CalendarDraft, request: PlacementRequest, offer: Offer, preferred: str | None = None
) -> DeviceSet | None:
    """Returns the free devices that disturb other work least, or None if none are free with nothing moved.

    A booking of whole devices gets the `preferred` one if it can.
    """

    def disturbance(devices: DeviceSet) -> tuple[bool, ...]:
        occupied, warm = not offer.occupied.isdisjoint(devices), devices in offer.warm
        failing, to_fetch = not offer.failing.isdisjoint(devices), devices[0] not in offer.with_weights
        cold = devices[0] not in offer.asleep
        if request.seat:  # Seats are packed together, so that whole devices stay free.
            return failing, not draft.neighbours(request, devices)[1], not warm, occupied, cold, to_fetch
        # An empty device takes nothing from spot requests, but a set of devices that is warm is better kept whole.
        disturbs = warm if offer.device_count == 1 else not warm
        return failing, preferred not in devices, occupied, disturbs, cold, to_fetch

    return min(draft.free_device_sets(request, offer), key=disturbance, default=None)


def quickest_free_devices(draft: CalendarDraft, request: PlacementRequest, offer: Offer) -> DeviceSet | None:
    """Returns the free devices that can serve soonest, for a booking that is down until then."""

    def delay(devices: DeviceSet) -> tuple[bool, ...]:
        waits = devices not in offer.warm, devices[0] in offer.failing, devices[0] not in offer.with_weights
        return *waits, not draft.neighbours(request, devices)[1], not offer.occupied.isdisjoint(devices)

    return min(draft.free_device_sets(request, offer), key=delay, default=None)


def reach_of_moves(calendar: Calendar, start: datetime, end: datetime, now: datetime) -> tuple[datetime, datetime]:
    """Returns the time within which room in this window can be of use, since each move may carry it further."""
    for _ in range(_LONGEST_CHAIN):
        claims = (claim for timeline in calendar.timelines.values() for claim in timeline.between(start, end))
        movable = [claim for claim in claims if isinstance(claim, Booking) and claim.can_move(now)]
        start, end = min([start, *(b.taken_at for b in movable)]), max([end, *(b.freed_at for b in movable)])
    return start, end


class BookingPlacer:
    """Adds bookings to a draft, moving others that have not begun to equivalent devices where that helps.

    The search is depth-first and bounded, so it may miss an arrangement that exists.
    """

    def __init__(self, draft: CalendarDraft, alternatives: Alternatives) -> None:
        self.draft = draft
        self._alternatives = alternatives
        self._effort = _SEARCH_EFFORT
        self.placed: dict[str, DeviceSet] = {}
        """Maps the id of each booking that was placed or moved to its devices."""

    def place(self, booking: Booking, request: PlacementRequest, offer: Offer, chain: int = _LONGEST_CHAIN) -> bool:
        """Places the booking anywhere in the offer, with at most `chain` moves in a row. Returns whether it did."""
        self.draft.remove_claim(booking)
        offered = sum(map(len, offer.nodes))
        self._effort -= offered // _FREE_CHECKS_PER_EFFORT
        if devices := next(self.draft.free_device_sets(request, offer), None):
            self._assign(booking, devices)
            return True
        if not chain or self._effort <= 0:
            return False
        self._effort -= offered
        # The devices with the fewest claims to move are tried first.
        candidates = sorted(self.draft.device_sets(request, offer), key=partial(self.draft.count_claims, request))
        attempts = takewhile(lambda _: self._effort > 0, product(sorted({1, chain}), candidates))
        return any(self.clear(booking, request, devices, length) for length, devices in attempts)

    def clear(
        self, booking: Booking, request: PlacementRequest, devices: DeviceSet, chain: int = _LONGEST_CHAIN
    ) -> bool:
        """Places the booking on exactly these devices by moving others away, or else changes nothing."""
        self._effort -= _CLEARING_EFFORT
        undo, placed = self.draft.savepoint(), dict(self.placed)
        self.draft.remove_claim(booking)
        displaced = [c for c in self.draft.conflicts(request, devices) if self._can_move(c)]
        self.draft.hide(displaced)
        if not self.draft.conflicts(request, devices):
            self._assign(booking, devices)
            if all(self._move(other, chain - 1) for other in displaced):
                return True
        undo()
        self.placed = placed
        return False

    def _move(self, booking: Booking, chain: int) -> bool:
        if not (offer := self._alternatives(booking)) or self._effort <= 0:
            return False
        return self.place(booking, PlacementRequest.of(booking, offer.capacity), offer, chain)

    def _assign(self, booking: Booking, devices: DeviceSet) -> None:
        self.draft.add_claim(replace(booking, devices=devices))
        self.placed[booking.id] = devices

    def _can_move(self, claim: Claim) -> TypeGuard[Booking]:
        return isinstance(claim, Booking) and claim.id not in self.placed and claim.can_move(self.draft.now)
