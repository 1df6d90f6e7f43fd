"""Devices that leave service, by plan or not, and the bookings that are on them."""

from collections.abc import Collection, Iterable, Iterator
from datetime import datetime

from cluster.booking.draft import CalendarDraft, PlacementRequest
from cluster.booking.offers import OfferCatalog
from cluster.booking.placement import BookingPlacer
from cluster.common.errors import NotFound
from cluster.ledger.decisions.bookings import moves
from cluster.ledger.records import BlockEnded, BlockSet, Event
from cluster.ledger.state import LedgerState
from cluster.protocol.booking import Booking, DeviceBlock

_THOROUGH_MOVES = 50
"""After so many, a booking moves only to a site that is free as it is."""


def block(books: LedgerState, market: OfferCatalog, wanted: DeviceBlock, now: datetime) -> Iterator[Event]:
    """`wanted` may name nodes as well as devices."""
    known = {seen.value.device: seen.value.node for seen in books.devices.values()}
    for name in wanted.devices:
        if name not in known and name not in known.values():
            raise NotFound("device_not_found", f"There is no device or node {name[:128]!r}. See `slotbook status`.")
    devices = tuple(device for device, node in known.items() if device in wanted.devices or node in wanted.devices)
    yield BlockSet(block=wanted.id, devices=devices, start=wanted.start, end=wanted.end, reason=wanted.reason)
    yield from relocate(books, market, affected(books, books.blocks[wanted.id], now), now)


def find_block(books: LedgerState, block_id: str) -> DeviceBlock:
    if block_id not in books.blocks:
        raise NotFound("maintenance_not_found", f"There is no maintenance {block_id[:24]!r}; it may have ended.")
    return books.blocks[block_id]


def unblock(books: LedgerState, block_id: str) -> Iterator[Event]:
    yield BlockEnded(block=find_block(books, block_id).id)


def blocked(books: LedgerState, now: datetime) -> frozenset[str]:
    """The devices on which nothing may run. A drain spares those of active bookings, until they move or end."""
    drained = books.drained
    spared = (d for booking in books.calendar.due(now) if booking.is_active for d in booking.devices) if drained else ()
    return drained.difference(spared).union(*(b.devices for b in books.blocks.values() if b.start <= now < b.end))


def affected(books: LedgerState, block: DeviceBlock, now: datetime) -> list[Booking]:
    """Its changeover counts: a model cannot load ahead on a device that is out of service."""
    claims = CalendarDraft(books.calendar, now, cautious=True).between(block.devices, block.start, block.end)
    return sorted((books.live[c.id] for c in claims if isinstance(c, Booking)), key=lambda booking: booking.start)


def stranded(books: LedgerState, devices: Collection[str], now: datetime) -> list[Booking]:
    """Those that have not begun, on those devices or on ones that will be under maintenance. The soonest first."""
    hit = (booking for block in books.blocks.values() for booking in affected(books, block, now))
    found = {booking.id: booking for booking in (*books.calendar.bookings_on(tuple(sorted(devices))), *hit)}
    return sorted((booking for booking in found.values() if not booking.is_active), key=lambda booking: booking.start)


def relocate(
    books: LedgerState,
    market: OfferCatalog,
    bookings: Iterable[Booking],
    now: datetime,
    thorough: int = _THOROUGH_MOVES,
) -> Iterator[Event]:
    """Moves those that have not begun, where an equal device has room."""
    for count, booking in enumerate(books.live[booking.id] for booking in bookings):
        if not booking.is_active and (offer := market.alternative_for(booking)):
            want = PlacementRequest.of(booking).at(now) if booking.floats else PlacementRequest.of(booking)
            mover = BookingPlacer(CalendarDraft(books.calendar, now), market.alternative_for)
            if mover.place(booking, want, offer, chain=2 if count < thorough else 0):
                yield from moves(books, mover.placed)
