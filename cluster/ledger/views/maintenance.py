"""A block for maintenance or a drain, with the bookings that it affects."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from datetime import datetime

from pydantic import BaseModel, Field

from cluster.ledger.decisions.confirmations import Preview, code_for
from cluster.ledger.decisions.maintenance import affected
from cluster.ledger.state import LedgerState
from cluster.protocol.booking import Booking, BookingState, DeviceBlock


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


class MaintenancePreview(Preview, MaintenanceView):
    pass


class DrainPreview(Preview):
    affected: list[Affected] = Field(
        description="They do not move. An active one is served where it is, and the others do not start there"
    )
    moved: list[Affected] = Field(description="To equal devices. An active one is down until its model is ready there")


def maintenance_view(
    books: LedgerState, block: DeviceBlock, now: datetime, moved: Iterable[str] = ()
) -> MaintenanceView:
    return MaintenanceView(
        **asdict(block),
        affected=[Affected(**vars(booking)) for booking in affected(books, block, now)],
        moved=[Affected(**vars(books.live[name])) for name in dict.fromkeys(moved) if name in books.live],
    )


def maintenance_preview(view: MaintenanceView, *, starts_now: bool) -> MaintenancePreview:
    window = None if starts_now else view.start.timestamp(), view.end - view.start
    code = code_for("maintenance", view.devices, window, _terms(view.moved), _terms(view.affected))
    return MaintenancePreview(**dict(view), confirmation=code)


def drain_preview(node: str, moving: Sequence[Booking], staying: Sequence[Booking]) -> DrainPreview:
    moved, stay = ([Affected(**vars(booking)) for booking in bookings] for bookings in (moving, staying))
    return DrainPreview(moved=moved, affected=stay, confirmation=code_for("drain", node, _terms(moved), _terms(stay)))


def _terms(bookings: Iterable[Affected]) -> list[tuple[str, bool, float]]:
    """Which equal device a booking moves to is left out, since it makes no difference to anyone."""
    return sorted((booking.id, booking.state == "active", booking.end.timestamp()) for booking in bookings)
