"""A block for maintenance, with the bookings that it affects."""

from collections.abc import Iterable
from dataclasses import asdict
from datetime import datetime

from pydantic import BaseModel, Field

from cluster.booking.booking import Block, BookingState
from cluster.ledger.books import Books
from cluster.ledger.decisions.maintenance import affected


class Affected(BaseModel):
    id: str
    tenant: str
    model: str
    state: BookingState
    start: datetime
    end: datetime
    devices: list[str]


class MaintenanceView(BaseModel):
    id: str
    devices: list[str]
    start: datetime
    end: datetime
    reason: str | None
    affected: list[Affected] = Field(description="They stay where they are, and are not charged for the time lost")
    moved: list[Affected] = Field(description="To equal devices, by the request that made it")


def maintenance_view(books: Books, block: Block, now: datetime, moved: Iterable[str] = ()) -> MaintenanceView:
    return MaintenanceView(
        **asdict(block),
        affected=[Affected(**vars(booking)) for booking in affected(books, block, now)],
        moved=[Affected(**vars(books.live[name])) for name in dict.fromkeys(moved) if name in books.live],
    )
