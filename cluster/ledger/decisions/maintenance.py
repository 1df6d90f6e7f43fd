"""Devices that leave service, by plan or not, and the bookings that are on them."""

from collections.abc import Iterable, Iterator
from datetime import datetime

from cluster.booking.booking import Block, Booking
from cluster.booking.draft import Draft
from cluster.booking.offers import Market
from cluster.booking.placement import Mover
from cluster.errors import NotFound
from cluster.ledger.books import Books
from cluster.ledger.decisions.bookings import moves
from cluster.ledger.records import BlockEnded, BlockSet, Event

_THOROUGH_MOVES = 50
"""After so many, a booking moves only to a site that is free as it is."""


def block(books: Books, market: Market, wanted: Block, now: datetime) -> Iterator[Event]:
    """`wanted` may name nodes as well as devices."""
    known = {seen.value.device: seen.value.node for seen in books.devices.values()}
    for name in wanted.devices:
        if name not in known and name not in known.values():
            raise NotFound("device_not_found", f"There is no device or node {name[:128]!r}. See `slotbook status`.")
    devices = tuple(device for device, node in known.items() if device in wanted.devices or node in wanted.devices)
    yield BlockSet(block=wanted.id, devices=devices, start=wanted.start, end=wanted.end, reason=wanted.reason)
    yield from relocate(books, market, affected(books, books.blocks[wanted.id]), now)


def find_block(books: Books, block_id: str) -> Block:
    if block_id not in books.blocks:
        raise NotFound("maintenance_not_found", f"There is no maintenance {block_id[:24]!r}; it may have ended.")
    return books.blocks[block_id]


def unblock(books: Books, block_id: str) -> Iterator[Event]:
    yield BlockEnded(block=find_block(books, block_id).id)


def affected(books: Books, block: Block) -> list[Booking]:
    """Its changeover counts: a model cannot load ahead on a device that is out of service."""
    claims = (claim for d in block.devices for claim in books.calendar.timelines[d].between(block.start, block.end))
    bookings = {c.id: c for c in claims if isinstance(c, Booking)}
    return sorted(bookings.values(), key=lambda booking: booking.start)


def relocate(books: Books, market: Market, bookings: Iterable[Booking], now: datetime) -> Iterator[Event]:
    """Moves those that have not begun, where an equal device has room."""
    for count, booking in enumerate(bookings):
        if not booking.is_active and (offer := market.equal_to(booking)):
            mover = Mover(Draft(books.calendar, now), market.equal_to)
            if mover.place(books.live[booking.id], offer, chain=2 if count < _THOROUGH_MOVES else 0):
                yield from moves(books, mover.placed)
