"""What the ledger does unasked: when it opens, as time passes, and as it hears how replicas are doing."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from functools import partial

from cluster.booking.draft import CalendarDraft, PlacementRequest
from cluster.booking.offers import OfferCatalog
from cluster.common.ids import new_id
from cluster.control.bookings import lifecycle, uptime
from cluster.control.bookings.standing import STOPPED, Standings
from cluster.control.bookings.uptime import Uptime
from cluster.ledger import records
from cluster.ledger.decisions.maintenance import relocate
from cluster.ledger.records import Event
from cluster.ledger.state import LedgerState
from cluster.protocol.booking import Booking
from cluster.protocol.heartbeat import LEASE_S
from cluster.protocol.reconcile import ReconcileStatus, TargetState

_STILL_SERVING_EVERY = timedelta(seconds=5)


def reopen(books: LedgerState, boot: str, now: datetime) -> Iterator[Event]:
    status = books.status
    # A log from before there were openings does not say until when its bookings were served.
    if status.boot and status.changed_at:
        yield from after_silence(books, status.changed_at, now, alone=status.boot == boot)
    yield records.LedgerOpened(boot=boot)


def after_silence(books: LedgerState, since: datetime, now: datetime, *, alone: bool) -> Iterator[Event]:
    """If the ledger `alone` was away, the gateways went on serving for as long as their leases last."""
    if (since := since + timedelta(seconds=LEASE_S if alone else 0)) < now:
        yield from stop_serving(books, since, now)


def stop_serving(books: LedgerState, since: datetime, now: datetime) -> Iterator[Event]:
    for booking in books.calendar.due(now):
        yield from uptime.interrupt(booking, since, STOPPED)


def adopt_operator_key(books: LedgerState, sha256: str | None) -> Iterator[Event]:
    """Once. A key that has been revoked since does not come back with the next start."""
    if sha256 and all(key.sha256 != sha256 for key in books.keys.values()):
        yield records.OperatorKeySet(key=new_id("key"), sha256=sha256)


def keep_time(books: LedgerState, now: datetime) -> Iterator[Event]:
    yield from filter(None, (lifecycle.on_time(booking, now) for booking in books.calendar.due(now)))
    yield from [records.BlockEnded(block=block.id) for block in books.blocks.values() if block.end <= now]
    is_quiet = now - (books.status.changed_at or now) >= _STILL_SERVING_EVERY
    if is_quiet and any(booking.is_active and not booking.is_down for booking in books.calendar.due(now)):
        yield records.StillServing()


def follow_news(
    books: LedgerState,
    market: OfferCatalog,
    desired: TargetState,
    outlook: ReconcileStatus,
    watch: Uptime,
    now: datetime,
) -> Iterator[Event]:
    lost = market.bookable.actual.out_of_service(books.devices)
    if lost:
        yield from relocate(books, market, (b for b in books.calendar.due(now) if lost.intersection(b.devices)), now)
    standings = Standings(desired, market.bookable.actual)
    due = books.calendar.due(now)
    for booking in due:
        # The plan may be from before the booking moved.
        problem = outlook.bookings.get((booking.id, booking.devices))
        if booking.is_active:
            watch.look(booking, standings.of(booking), now)
            yield from watch.unrecorded(booking)
        # One for later is given its 15 minutes: the engine is tried again, and the device may come back.
        if problem and (booking.is_active or booking.floats):
            yield lifecycle.end(books.live[booking.id], "failed", now, problem.summary)
        elif not booking.is_active:
            free_until = partial(_room_until, books, booking, now)
            yield from lifecycle.toward_start(booking, standings.of(booking), free_until, now)


def _room_until(books: LedgerState, booking: Booking, now: datetime) -> datetime:
    draft = CalendarDraft(books.calendar, now)
    for other in books.calendar.loading_for_now(now):  # as they stand: each finds its own room when it is ready
        draft.remove_claim(other)
        draft.add_claim(other)
    draft.remove_claim(booking)
    draft.hide([*books.blocks.values(), *books.drains.values()])  # maintenance is downtime, and does not end a booking
    return draft.free_until(PlacementRequest.of(booking)._replace(lead=timedelta(0)).at(now), booking.devices)
