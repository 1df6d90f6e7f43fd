"""Getting bookings off devices that are lost, quarantined, drained or due for maintenance."""

from collections.abc import Iterator
from datetime import datetime, timedelta

from cluster.booking.draft import CalendarDraft, PlacementRequest
from cluster.booking.offers import OfferCatalog
from cluster.booking.placement import BookingPlacer, quickest_free_devices
from cluster.control.bookings import lifecycle, uptime
from cluster.control.bookings.standing import Standing
from cluster.control.bookings.uptime import Uptime
from cluster.ledger.decisions.bookings import moves
from cluster.ledger.decisions.maintenance import blocked, relocate, stranded
from cluster.ledger.records import ActiveBookingMoved, Event
from cluster.ledger.state import LedgerState
from cluster.protocol.booking import Booking

_AGAIN_EVERY = timedelta(seconds=5)
_SOONEST = 50
_NO_ROOM = (
    "Its device went out of service, and no equal one was free for the rest of its time. "
    "Only the time served is charged."
)


class Rescue:
    """Everyone when a device leaves service; after that the soonest, now and then, as room may come free."""

    def __init__(self, watch: Uptime) -> None:
        self._watch = watch
        self._known: frozenset[str] = frozenset()
        self._again_at: datetime | None = None

    def step(self, books: LedgerState, market: OfferCatalog, now: datetime) -> Iterator[Event]:
        lost, drained = market.bookable.actual.out_of_service(books.devices), books.drained
        is_news, self._known = not (lost | drained) <= self._known, lost | drained
        resting = blocked(books, now)
        for booking in _active_on(books, lost, now):
            # The gap runs from when it was last served, which is before the loss was known.
            self._watch.look(booking, Standing("its device was out of service"), now)
            yield from self._watch.unrecorded(booking)
            booking = books.live[booking.id]
            # A node may well be switched off for its maintenance, which is downtime and ends no booking.
            is_planned = not resting.isdisjoint(booking.devices)
            if events := _move(books, market, booking, now, thorough=is_news or not is_planned):
                yield from events
            elif not is_planned:
                yield lifecycle.end(booking, "failed", now, _NO_ROOM)
        if not is_news and self._again_at and now < self._again_at:
            return
        self._again_at = now + _AGAIN_EVERY
        yield from evacuate(books, market, lost, now, thorough=is_news)


def evacuate(
    books: LedgerState, market: OfferCatalog, lost: frozenset[str], now: datetime, *, thorough: bool
) -> Iterator[Event]:
    """Moves bookings that have not begun off devices that will not serve them, and active ones off drained nodes."""
    # These choose first, since an active booking on a drained node can stay and they cannot.
    waiting = stranded(books, lost | books.drained, now)
    if thorough:
        yield from relocate(books, market, waiting, now)
    else:
        yield from relocate(books, market, waiting[:_SOONEST], now, thorough=3)
    for count, booking in enumerate(_active_on(books, books.drained, now)):
        is_worth_it = booking.end - now > booking.lead  # else it would be over before its model had loaded
        if is_worth_it and (events := _move(books, market, booking, now, thorough=thorough or count < 3)):
            yield from uptime.interrupt(booking, now, "it was moved off a node that was being drained")
            yield from events


def _active_on(books: LedgerState, devices: frozenset[str], now: datetime) -> list[Booking]:
    """Those that are hardest to place first."""
    found = (b for b in books.calendar.due(now) if b.is_active and not devices.isdisjoint(b.devices))
    return sorted(found, key=lambda booking: (-len(booking.devices), -booking.share)) if devices else []


def _move(
    books: LedgerState, market: OfferCatalog, booking: Booking, now: datetime, *, thorough: bool = True
) -> list[Event]:
    """For all the rest of its time, or not at all. Bookings that have not begun may make way."""
    if not (offer := market.alternative_for(booking)):
        return []
    want = PlacementRequest.of(booking)._replace(start=now, lead=timedelta(0))
    (draft := CalendarDraft(books.calendar, now)).remove_claim(booking)
    if site := quickest_free_devices(draft, want, offer):
        return [ActiveBookingMoved(booking=booking.id, devices=site)]
    mover = BookingPlacer(draft, market.alternative_for)
    if not thorough or not mover.place(booking.moved(booking.devices, now), want, offer):
        return []
    site = mover.placed.pop(booking.id)
    return [*moves(books, mover.placed), ActiveBookingMoved(booking=booking.id, devices=site)]
