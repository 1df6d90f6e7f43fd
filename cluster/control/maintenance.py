"""Maintenance takes devices out of service for a window of time. Their bookings move if they can.

A booking that cannot move stays where it is, and is not charged for the time that it loses.
"""

from collections.abc import Iterable
from dataclasses import asdict
from datetime import datetime, timedelta
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, Field

from cluster.booking.offers import OfferCatalog
from cluster.common.errors import NotFound
from cluster.common.ids import new_id
from cluster.common.units import Instant, format_time
from cluster.control.bookings.records import LIVE_BOOKINGS, BookingMoved
from cluster.control.bookings.relocation import affected_by, relocate
from cluster.control.bookings.sale import start_of
from cluster.control.common.confirmations import Planned, Preview, code_for, confirmed
from cluster.control.common.service import Service
from cluster.control.devices import BLOCKS, DEVICES
from cluster.ledger.schema import Feature, Summary
from cluster.ledger.state import Events, LedgerState
from cluster.protocol.booking import Booking, BookingState, DeviceBlock
from cluster.protocol.callers import ChangeContext
from cluster.protocol.records import Stored

# Records


class BlockSet(Stored):
    type: Literal["block_set"] = "block_set"
    block: str
    devices: tuple[str, ...]
    start: Instant
    end: Instant
    reason: str | None = None


class BlockEnded(Stored):
    type: Literal["block_ended"] = "block_ended"
    block: str


def _apply(state: LedgerState, event: BlockSet | BlockEnded, at: datetime, author: str) -> None:
    if isinstance(event, BlockSet):
        state[BLOCKS].put(event.block, DeviceBlock(event.block, event.devices, event.start, event.end, event.reason))
    else:
        state[BLOCKS].put(event.block, None)


def _summarize(event: BlockSet | BlockEnded, *_: object) -> Summary:
    if isinstance(event, BlockEnded):
        return event.block, f"Ended the maintenance {event.block}"
    window = f"from {format_time(event.start)} to {format_time(event.end)}"
    reason = f" ({event.reason})" if event.reason else ""
    return event.block, f"Set maintenance{reason} {window} on {', '.join(event.devices)}"


FEATURE = Feature(BlockSet | BlockEnded, _apply, [], _summarize)

# Decisions


def set_block(state: LedgerState, catalog: OfferCatalog, wanted: DeviceBlock, now: datetime) -> Events:
    """Blocks devices, and moves the bookings that have not begun. `wanted` may name nodes as well as devices."""
    known = {seen.value.device: seen.value.node for seen in state[DEVICES].values()}
    for name in wanted.devices:
        if name not in known and name not in known.values():
            raise NotFound("device_not_found", f"There is no device or node {name[:128]!r}. See `slotbook status`.")
    devices = tuple(device for device, node in known.items() if device in wanted.devices or node in wanted.devices)
    yield BlockSet(block=wanted.id, devices=devices, start=wanted.start, end=wanted.end, reason=wanted.reason)
    yield from relocate(state, catalog, affected_by(state, state[BLOCKS][wanted.id], now), now)


def find_block(state: LedgerState, block_id: str) -> DeviceBlock:
    if block_id not in state[BLOCKS]:
        raise NotFound("maintenance_not_found", f"There is no maintenance {block_id[:24]!r}; it may have ended.")
    return state[BLOCKS][block_id]


def end_expired(state: LedgerState, now: datetime) -> list[BlockEnded]:
    return [BlockEnded(block=block.id) for block in state[BLOCKS].values() if block.end <= now]


# Views


class AffectedBooking(BaseModel):
    id: str
    tenant: str
    model: Annotated[str | None, AfterValidator(lambda name: name or None)] = Field(description="Null if it is bare")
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
    affected: list[AffectedBooking] = Field(
        description="They stay where they are, and are not charged for the time lost"
    )
    moved: list[AffectedBooking] = Field(description="To equal devices, by the request that made it")


class MaintenancePreview(Preview, MaintenanceView):
    pass


def as_affected(bookings: Iterable[Booking]) -> list[AffectedBooking]:
    return [AffectedBooking(**vars(booking)) for booking in bookings]


def maintenance_view(
    state: LedgerState, block: DeviceBlock, now: datetime, moved: Iterable[str] = ()
) -> MaintenanceView:
    return MaintenanceView(
        **asdict(block),
        affected=as_affected(affected_by(state, block, now)),
        moved=as_affected(filter(None, map(state[LIVE_BOOKINGS].get, dict.fromkeys(moved)))),
    )


def maintenance_preview(view: MaintenanceView, *, starts_now: bool) -> MaintenancePreview:
    window = None if starts_now else view.start.timestamp(), view.end - view.start
    code = code_for("maintenance", view.devices, window, confirmed_terms(view.moved), confirmed_terms(view.affected))
    return MaintenancePreview(**dict(view), confirmation=code)


def confirmed_terms(bookings: Iterable[AffectedBooking]) -> list[tuple[str, bool, float]]:
    """Returns what a confirmation binds of these bookings.

    It leaves out which equal device a booking moves to, since that makes no difference to anyone.
    """
    return sorted((booking.id, booking.state == "active", booking.end.timestamp()) for booking in bookings)


# Service


class MaintenanceService(Service):
    async def schedule(
        self,
        origin: ChangeContext,
        devices: tuple[str, ...],
        start: datetime | None,
        duration: timedelta,
        reason: str | None,
        confirmation: str | None = None,
        *,
        dry_run: bool = False,
    ) -> MaintenanceView:
        name, moved = new_id("mnt"), list[str]()

        def plan(state: LedgerState, now: datetime) -> Planned[MaintenancePreview]:
            wanted = DeviceBlock(name, devices, begins := start_of(start, now), begins + duration, reason)
            moved.clear()
            for event in set_block(state, self.context.offers(), wanted, now):
                if isinstance(event, BookingMoved):
                    moved.append(event.booking)
                yield event
            view = maintenance_view(state, state[BLOCKS][name], now, moved)
            return maintenance_preview(view, starts_now=begins == now)

        if dry_run:
            return self._preview(origin.caller, plan)
        made = await self.context.change(origin, name, confirmed(plan, confirmation))
        return maintenance_view(self.state, find_block(self.state, made), self.context.clock(), moved)

    async def all(self) -> list[MaintenanceView]:
        blocks = sorted(self.state[BLOCKS].values(), key=lambda block: block.start)
        return [maintenance_view(self.state, block, self.context.clock()) for block in blocks]

    async def end(self, origin: ChangeContext, block_id: str) -> None:
        await self.context.change(
            origin, block_id, lambda state, now: [BlockEnded(block=find_block(state, block_id).id)]
        )
