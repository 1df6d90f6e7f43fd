"""Nodes that the operator empties until further notice. Their bookings are moved by `rescue`."""

from collections.abc import Iterator
from datetime import datetime

from cluster.booking.offers import OfferCatalog
from cluster.common.errors import NotFound
from cluster.ledger.decisions.rescue import evacuate
from cluster.ledger.records import DrainBegun, DrainUndone, Event
from cluster.ledger.state import LedgerState
from cluster.protocol.booking import Booking


def drain(books: LedgerState, node: str) -> Iterator[Event]:
    if not _is_drained(books, node):
        yield DrainBegun(node=node)


def forecast(books: LedgerState, market: OfferCatalog, node: str, now: datetime) -> tuple[list[Booking], list[Booking]]:
    """The bookings that `rescue` will move off a node that is drained, as they will be; and those that will stay."""
    devices, lost = books.devices_of(node), market.bookable.actual.out_of_service(books.devices)
    there = books.calendar.bookings_on(devices)
    with books.trial():
        books.follow(evacuate(books, market, lost, now, thorough=True), now, actor="")
        moved = [books.live[booking.id] for booking in there if books.live[booking.id].devices != booking.devices]
        return moved, books.calendar.bookings_on(devices)


def undo(books: LedgerState, node: str) -> Iterator[Event]:
    if _is_drained(books, node):
        yield DrainUndone(node=node)


def no_such_node(node: str) -> NotFound:
    return NotFound("node_not_found", f"There is no node {node[:128]!r}. `slotbook status` lists them.")


def _is_drained(books: LedgerState, node: str) -> bool:
    if node not in books.drains and not books.devices_of(node):
        raise no_such_node(node)
    return node in books.drains
