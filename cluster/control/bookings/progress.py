"""These decisions move bookings on when the ledger opens, as time passes, and as it hears how replicas are doing."""

from datetime import datetime, timedelta
from functools import partial

from cluster.booking.calendar import Calendar
from cluster.booking.draft import CalendarDraft, PlacementRequest
from cluster.booking.offers import OfferCatalog
from cluster.control.bookings import lifecycle
from cluster.control.bookings.records import LIVE_BOOKINGS
from cluster.control.bookings.relocation import relocate
from cluster.control.bookings.uptime import STOPPED, ReplicaHealth, Uptime, interrupt, replica_health
from cluster.control.common.indexes import ObservedIndex
from cluster.control.devices import BLOCKS, DEVICES, DRAINS
from cluster.ledger import migrations
from cluster.ledger.records import LedgerOpened, StillServing
from cluster.ledger.state import Events, LedgerState
from cluster.protocol.agenda import in_order
from cluster.protocol.booking import Booking, DeviceSet
from cluster.protocol.heartbeat import LEASE_S
from cluster.protocol.reconcile import ReconcileStatus, TargetState

_STILL_SERVING_EVERY = timedelta(seconds=5)


def reopen(state: LedgerState, boot: str, now: datetime) -> Events:
    """Records a start of the ledger, and the time since its last change as downtime for the active bookings."""
    if since := migrations.last_served_at(state.status):
        yield from after_silence(state, since, now, alone=state.status.boot == boot)
    yield LedgerOpened(boot=boot)


def after_silence(state: LedgerState, since: datetime, now: datetime, *, alone: bool) -> Events:
    """Records the time for which the ledger was away as downtime.

    If the ledger `alone` was away, the gateways went on serving for as long as their leases last.
    """
    if (since := since + timedelta(seconds=LEASE_S if alone else 0)) < now:
        yield from stop_serving(state, since, now)


def stop_serving(state: LedgerState, since: datetime, now: datetime) -> Events:
    """Records that no active booking has been served since then."""
    for booking in state[Calendar].due(now):
        yield from interrupt(booking, since, STOPPED)


def end_overdue(state: LedgerState, now: datetime) -> Events:
    yield from lifecycle.ends_due(state[Calendar].agenda(now), now)


def note_still_serving(state: LedgerState, now: datetime) -> Events:
    """Writes an event now and then while bookings are served, which bounds the downtime that a crash is blamed for."""
    is_quiet = now - (state.status.changed_at or now) >= _STILL_SERVING_EVERY
    if is_quiet and any(booking.is_active and not booking.is_down for booking in state[Calendar].due(now)):
        yield StillServing()


def follow_replicas(
    state: LedgerState,
    catalog: OfferCatalog,
    target: TargetState,
    status: ReconcileStatus,
    uptime: Uptime,
    now: datetime,
) -> Events:
    """Starts, interrupts, resumes or fails each booking that is due, according to how its replica is doing."""
    lost = catalog.bookable.actual.out_of_service(state[DEVICES])
    if lost:
        yield from relocate(state, catalog, (b for b in state[Calendar].due(now) if lost.intersection(b.devices)), now)
    if occupied := catalog.bookable.actual.occupied:
        kept_out = (b for b in state[Calendar].due(now) if b.bare and occupied.intersection(b.devices))
        yield from relocate(state, catalog, kept_out, now, thorough=0)
    observed = ObservedIndex(catalog.bookable.actual, status)
    agenda, troubled = state[Calendar].agenda(now), {devices for _, devices in status.bookings}
    health: dict[tuple[str, DeviceSet], ReplicaHealth] = {}
    for replica, bookings in agenda.by_replica.items():
        found = replica_health(bookings[0], target, observed)
        if replica[1] in troubled or not uptime.observe_steady(bookings, found, now):
            health[replica] = found
    for booking in in_order(map(agenda.by_replica.__getitem__, health)):
        replica = booking.model or booking.id, booking.devices
        # The plan may be from before the booking moved.
        problem = status.bookings.get((booking.id, booking.devices))
        if booking.is_active:
            uptime.observe(booking, health[replica], now)
            yield from uptime.unrecorded(booking)
        # A booking for later is given its 15 minutes: the engine is tried again, and the device may come back.
        if problem and (booking.is_active or booking.floats):
            yield lifecycle.end(state[LIVE_BOOKINGS][booking.id], "failed", now, problem.summary)
        elif not booking.is_active:
            free_until = partial(_free_until, state, catalog, booking, now)
            yield from lifecycle.toward_start(booking, health[replica], free_until, now)


def _free_until(state: LedgerState, catalog: OfferCatalog, booking: Booking, now: datetime) -> datetime:
    """Returns how long a booking for now could keep its devices if it began at this instant."""
    draft = CalendarDraft(state[Calendar], now)
    for other in state[Calendar].loading_for_now(now):  # Each counts as it stands, and finds its own place later.
        draft.remove_claim(other)
        draft.add_claim(other)
    draft.remove_claim(booking)
    # Maintenance is downtime, and does not end a booking.
    draft.hide([*state[BLOCKS].values(), *state[DRAINS].values()])
    wanted = PlacementRequest.of(booking, catalog.capacity_for(booking))._replace(lead=timedelta(0)).at(now)
    unsold = wanted._replace(start=max(now, booking.end))
    return min(draft.free_until(request, booking.devices) for request in (wanted.without_margin(), unsold))
