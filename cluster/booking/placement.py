"""Which site a booking gets, and which others move to make room for it."""

from collections.abc import Callable
from dataclasses import replace
from itertools import product, takewhile
from typing import TypeGuard

from cluster.booking.draft import CalendarDraft, PlacementRequest
from cluster.booking.offers import Offer
from cluster.protocol.booking import Booking, Claim, DeviceSet

Alternatives = Callable[[Booking], Offer | None]

_LONGEST_CHAIN = 3
"""Of bookings that each move to make room for the one before."""
_EFFORT = 640
"""Sites that one search for moves may look at, so that a full calendar is refused quickly."""
_QUICK_LOOKS = 2
"""For a free site, that cost as much as one look at what is in the way."""


def best_free_devices(
    draft: CalendarDraft, want: PlacementRequest, offer: Offer, preferred: str | None = None
) -> DeviceSet | None:
    """Of the sites that need nothing moved, one with the `preferred` device, or else the one that disturbs least."""

    def disturbance(site: DeviceSet) -> tuple[bool, ...]:
        occupied, warm = not offer.occupied.isdisjoint(site), site in offer.warm
        failing, to_fetch = site[0] in offer.failing, site[0] not in offer.with_weights
        if want.seat:  # seats keep together, so that whole devices stay free
            return failing, not draft.neighbours(want, site)[1], not warm, occupied, to_fetch
        # An empty device takes nothing from spot work. But a set that is warm is better kept whole.
        return failing, preferred not in site, occupied, warm if offer.needed == 1 else not warm, to_fetch

    return min(draft.free_device_sets(want, offer), key=disturbance, default=None)


def quickest_free_devices(draft: CalendarDraft, want: PlacementRequest, offer: Offer) -> DeviceSet | None:
    """Of those sites, the one that serves soonest, for a booking that is down until then."""

    def delay(site: DeviceSet) -> tuple[bool, ...]:
        waits = site not in offer.warm, site[0] in offer.failing, site[0] not in offer.with_weights
        return *waits, not draft.neighbours(want, site)[1], not offer.occupied.isdisjoint(site)

    return min(draft.free_device_sets(want, offer), key=delay, default=None)


class BookingPlacer:
    """Pencils bookings in, moving others that have not begun to equal devices."""

    def __init__(self, draft: CalendarDraft, alternatives: Alternatives) -> None:
        self._draft = draft
        self._alternatives = alternatives
        self._effort = _EFFORT
        self.placed: dict[str, DeviceSet] = {}
        """By booking, for each that was pencilled in."""

    def place(self, booking: Booking, want: PlacementRequest, offer: Offer, chain: int = _LONGEST_CHAIN) -> bool:
        self._draft.remove_claim(booking)
        devices = sum(map(len, offer.nodes))
        self._effort -= devices // _QUICK_LOOKS
        if site := next(self._draft.free_device_sets(want, offer), None):
            self._put(booking, site)
            return True
        if not chain or self._effort <= 0:
            return False
        self._effort -= devices
        timelines, window = self._draft.calendar.timelines, (want.start - want.lead, want.end)
        # The least to move first.
        sites = sorted(self._draft.sites(want, offer), key=lambda site: sum(timelines[d].count(*window) for d in site))
        attempts = takewhile(lambda _: self._effort > 0, product(sorted({1, chain}), sites))
        return any(self.clear(booking, want, site, length) for length, site in attempts)

    def clear(self, booking: Booking, want: PlacementRequest, site: DeviceSet, chain: int = _LONGEST_CHAIN) -> bool:
        """Puts the booking on this site, or changes nothing."""
        self._effort -= 8
        before, placed = self._draft.copy(), dict(self.placed)
        self._draft.remove_claim(booking)
        movers = [c for c in self._draft.conflicts(want, site) if self._can_move(c)]
        self._draft.hide(movers)
        if not self._draft.conflicts(want, site):
            self._put(booking, site)
            if all(self._move(mover, chain - 1) for mover in movers):
                return True
        self._draft.adopt(before)
        self.placed = placed
        return False

    def _move(self, booking: Booking, chain: int) -> bool:
        offer = self._alternatives(booking)
        return (
            offer is not None and self._effort > 0 and self.place(booking, PlacementRequest.of(booking), offer, chain)
        )

    def _put(self, booking: Booking, site: DeviceSet) -> None:
        self._draft.put(replace(booking, devices=site))
        self.placed[booking.id] = site

    def _can_move(self, claim: Claim) -> TypeGuard[Booking]:
        return isinstance(claim, Booking) and claim.id not in self.placed and claim.can_move(self._draft.now)
