"""Bookings are moved off devices that are lost, quarantined, drained or due for maintenance.

A booking moves only if one equal device or set is free for all the rest of its time. A warm replica is preferred, and a
seat must fit beside the seats that are there. An active bare booking never moves, since its tenant's processes and
files would stay behind. It waits a while for its devices instead, as a node that restarts is soon back.
"""

from collections.abc import Collection, Iterable
from datetime import datetime, timedelta

from cluster.booking.calendar import Calendar
from cluster.booking.draft import CalendarDraft, PlacementRequest
from cluster.booking.offers import Offer, OfferCatalog
from cluster.booking.placement import BookingPlacer, quickest_free_devices
from cluster.control.bookings import lifecycle
from cluster.control.bookings.records import LIVE_BOOKINGS, ActiveBookingMoved
from cluster.control.bookings.sale import moves
from cluster.control.bookings.uptime import ReplicaHealth, Uptime, interrupt
from cluster.control.common.host_offers import outside_hours
from cluster.control.devices import BLOCKS, DEVICES, blocked_devices, drained_devices
from cluster.ledger.records import Event
from cluster.ledger.state import Events, LedgerState
from cluster.protocol.booking import Booking, DeviceBlock

_THOROUGH_MOVES = 50
"""After this many moves in one decision, a booking moves only to a place for which no other must make way."""
_AGAIN_EVERY = timedelta(seconds=5)
_SOONEST = 50
_BARE_WAITS_FOR = timedelta(minutes=15)
_NOT_BACK = "Its device went out of service, and was not back within 15 minutes. Only the time served is charged."
_NO_CAPACITY = (
    "Its device went out of service, and no equal one was free for the rest of its time. "
    "Only the time served is charged."
)


class Relocator:
    """The relocator tries to move every booking when a device leaves service.

    After that it tries the soonest ones again now and then, since capacity may come free.
    """

    def __init__(self, uptime: Uptime) -> None:
        self._uptime = uptime
        self._known: frozenset[str] = frozenset()
        self._again_at: datetime | None = None

    def step(self, state: LedgerState, catalog: OfferCatalog, now: datetime) -> Events:
        """Moves the bookings that must move. An active one on a lost device fails if it has nowhere to go."""
        lost, drained = catalog.bookable.actual.out_of_service(state[DEVICES]), drained_devices(state)
        is_new, self._known = not (lost | drained) <= self._known, lost | drained
        blocked = blocked_devices(state, now)
        for booking in _active_on(state, lost, now):
            # The gap runs from when it was last served, which is before the loss was known.
            self._uptime.observe(booking, ReplicaHealth("its device was out of service"), now)
            yield from self._uptime.unrecorded(booking)
            booking = state[LIVE_BOOKINGS][booking.id]
            # A node may well be switched off for its maintenance, which is downtime and ends no booking.
            is_planned = not blocked.isdisjoint(booking.devices)
            if booking.bare:
                if not is_planned and booking.is_down and now - booking.outages[-1].start >= _BARE_WAITS_FOR:
                    yield lifecycle.end(booking, "failed", now, _NOT_BACK)
            elif events := move_active(state, catalog, booking, now, thorough=is_new or not is_planned):
                yield from events
            elif not is_planned:
                yield lifecycle.end(booking, "failed", now, _NO_CAPACITY)
        if not is_new and self._again_at and now < self._again_at:
            return
        self._again_at = now + _AGAIN_EVERY
        yield from evacuate(state, catalog, lost, now, thorough=is_new)


def evacuate(
    state: LedgerState,
    catalog: OfferCatalog,
    lost: frozenset[str],
    now: datetime,
    *,
    thorough: bool,
    is_urgent: bool = False,
) -> Events:
    """Moves bookings that have not begun off devices that will not serve them, and active ones off drained nodes."""
    # These choose first, since an active booking on a drained node can stay and they cannot.
    waiting = _stranded(state, catalog, lost | drained_devices(state), now)
    if thorough:
        yield from relocate(state, catalog, waiting, now)
    else:
        yield from relocate(state, catalog, waiting[:_SOONEST], now, thorough=3)
    for count, booking in enumerate(_active_on(state, drained_devices(state), now)):
        is_worth_it = is_urgent or booking.end - now > booking.lead  # Or it would end before its model had loaded.
        if is_worth_it and (events := move_active(state, catalog, booking, now, thorough=thorough or count < 3)):
            yield from interrupt(booking, now, "it was moved off a node that was being drained")
            yield from events


def affected_by(state: LedgerState, block: DeviceBlock, now: datetime) -> list[Booking]:
    """Returns the bookings that a block overlaps, soonest first.

    A changeover counts too, since a model cannot load ahead on a device that is out of service.
    """
    claims = CalendarDraft(state[Calendar], now, cautious=True).between(block.devices, block.start, block.end)
    bookings = (state[LIVE_BOOKINGS][claim.id] for claim in claims if isinstance(claim, Booking))
    return sorted(bookings, key=lambda booking: booking.start)


def _stranded(state: LedgerState, catalog: OfferCatalog, devices: Collection[str], now: datetime) -> list[Booking]:
    """Returns the bookings that have not begun and are on these devices or may not stay on theirs, soonest first."""
    hit = (booking for block in state[BLOCKS].values() for booking in affected_by(state, block, now))
    found = {booking.id: booking for booking in (*state[Calendar].bookings_on(tuple(sorted(devices))), *hit)}
    found |= {booking.id: booking for booking in outside_hours(state)}
    if catalog.bookable.untrusted_hosts:
        found |= {
            booking.id: booking for booking in state[LIVE_BOOKINGS].values() if catalog.hosts.is_misplaced(booking)
        }
    return sorted((booking for booking in found.values() if not booking.is_active), key=lambda booking: booking.start)


def relocate(
    state: LedgerState,
    catalog: OfferCatalog,
    bookings: Iterable[Booking],
    now: datetime,
    thorough: int = _THOROUGH_MOVES,
) -> Events:
    """Moves those of these bookings that have not begun, wherever an equal device has capacity."""
    for count, booking in enumerate(state[LIVE_BOOKINGS][booking.id] for booking in bookings):
        for offer in () if booking.is_active else catalog.refuges_for(booking):
            wanted = (
                PlacementRequest.of(booking, offer.capacity)
                .without_margin()
                .at(now if booking.floats else booking.start)
            )
            placer = BookingPlacer(CalendarDraft(state[Calendar], now), catalog.alternative_for)
            if placer.place(booking, wanted, offer, chain=2 if count < thorough else 0):
                yield from moves(state, placer.placed)
                break


def _active_on(state: LedgerState, devices: frozenset[str], now: datetime) -> list[Booking]:
    """Returns the active bookings on these devices, with those that are hardest to place first."""
    found = (b for b in state[Calendar].due(now) if b.is_active and not devices.isdisjoint(b.devices))
    return sorted(found, key=lambda booking: (-len(booking.devices), -booking.share)) if devices else []


def move_active(
    state: LedgerState, catalog: OfferCatalog, booking: Booking, now: datetime, *, thorough: bool
) -> list[Event]:
    """Returns the events that move an active booking, or none. Bookings that have not begun may make way for it."""
    offers = () if booking.bare else catalog.refuges_for(booking)
    return next(filter(None, (_move_to(state, catalog, booking, offer, now, thorough) for offer in offers)), [])


def _move_to(
    state: LedgerState, catalog: OfferCatalog, booking: Booking, offer: Offer, now: datetime, thorough: bool
) -> list[Event]:
    wanted = PlacementRequest.of(booking, offer.capacity).without_margin()._replace(start=now, lead=timedelta(0))
    (draft := CalendarDraft(state[Calendar], now)).remove_claim(booking)
    if device_set := quickest_free_devices(draft, wanted, offer):
        return [ActiveBookingMoved(booking=booking.id, devices=device_set)]
    placer = BookingPlacer(draft, catalog.alternative_for)
    if not thorough or not placer.place(booking.moved(booking.devices, now), wanted, offer):
        return []
    device_set = placer.placed.pop(booking.id)
    return [*moves(state, placer.placed), ActiveBookingMoved(booking=booking.id, devices=device_set)]
