"""The timekeeper decides the changes that nobody asks for: those that follow from time, and from what is observed."""

from datetime import datetime, timedelta

from cluster.booking.calendar import Calendar
from cluster.common.identity import Same
from cluster.control import maintenance
from cluster.control.bookings import progress
from cluster.control.bookings.consent import leave_untrusted_hosts
from cluster.control.bookings.gpu_use import GpuUseMeter
from cluster.control.bookings.relocation import Relocator
from cluster.control.bookings.uptime import Uptime
from cluster.control.common.service import ServiceContext
from cluster.control.devices import DEVICES, QUARANTINES, record_devices
from cluster.control.hosts.offers import record_offers
from cluster.control.models.catalog import record_loads
from cluster.control.models.records import ENGINE_LOADS
from cluster.ledger.records import StillServing
from cluster.ledger.state import Events, LedgerState
from cluster.protocol.actual_state import ActualState

_FRESH_FOR = timedelta(seconds=1)


class Timekeeper:
    def __init__(self, context: ServiceContext) -> None:
        self._context = context
        self.uptime = Uptime()
        self._relocator = Relocator(self.uptime)
        self._gpu_use = GpuUseMeter()
        self._recorded: tuple[object, ActualState] | None = None
        state = context.state
        self._touched = state[DEVICES].watch(), state[QUARANTINES].watch(), state[ENGINE_LOADS].watch()
        self.awake_at = context.clock()
        """The ledger last ran at this time. A long gap since then counts as downtime for the active bookings."""
        self.observed_at: datetime | None = None

    def advance(self, state: LedgerState, now: datetime, *, last_write_failed: bool) -> Events:
        """Decides what has become due. It runs several times a second, and after each observation by the reconciler.

        Bookings end on time even while no reconciler runs, but they start only on a fresh observation. The write of
        these events may fail, so whatever is noted in memory here must make a later call do the same again.
        """
        context, cluster = self._context, self._context.cluster
        if last_write_failed:
            self._relocator = Relocator(self.uptime)
            yield StillServing()  # There may be nothing else to write, and only a write shows that writes work again.
        for booking in state[Calendar].due(now) if self.uptime.with_outages else ():
            if booking.id in self.uptime.with_outages:
                yield from self.uptime.unrecorded(booking)
        yield from progress.after_silence(state, self.awake_at, now, alone=True)  # The machine may have slept.
        self.awake_at = now
        yield from keep_time(state, now)
        if cluster.actual and self.observed_at and now - self.observed_at <= _FRESH_FOR:
            yield from self._record_observed(state, cluster.actual, now)
            catalog = context.offers()
            yield from leave_untrusted_hosts(state, catalog, now)
            yield from self._relocator.step(state, catalog, now)
            target = context.target_state()
            yield from progress.follow_replicas(state, catalog, target, cluster.status, self.uptime, now)
            yield from self._gpu_use.step(state, cluster.actual, now)
            cluster.to_profile = {
                model: (device_type, until)
                for model, (device_type, until) in cluster.to_profile.items()
                if now < until and (offer := catalog.at_place(model, device_type)) and not offer.capacity
            }

    def _record_observed(self, state: LedgerState, actual: ActualState, now: datetime) -> Events:
        """Looks only at the reports that are new, and at those whose rows an event has touched, written or not."""
        basis, recorded, self._recorded = (actual.hosts, Same(self._context.models)), self._recorded, None
        known = recorded[1] if recorded and recorded[0] == basis else ActualState()
        if touched := {key for take in self._touched for key in take()}:
            touched |= {engine.spec.devices[0].id for engine in known.engines if engine.spec.id in touched}
            known = ActualState(tuple([status for status in known.devices if status.device.id not in touched]))
        yield from record_devices(state, changed := actual.changed_since(known))
        yield from record_offers(state, actual, now)
        yield from record_loads(state, self._context.models, changed)
        self._recorded = basis, actual


def keep_time(state: LedgerState, now: datetime) -> Events:
    """Yields what the clock alone decides."""
    yield from progress.end_overdue(state, now)
    yield from maintenance.end_expired(state, now)
    yield from progress.note_still_serving(state, now)
