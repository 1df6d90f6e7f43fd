"""The actor that alone writes tenants, keys, bookings and money. Here it serves the reconciler and the gateways."""

import asyncio
import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta
from functools import partial
from itertools import islice

from cluster.booking.offers import OfferCatalog
from cluster.common.clock import Clock, utc_now
from cluster.common.errors import SlotbookError, Unavailable, explain
from cluster.common.event_loop import collect_rarely
from cluster.common.metrics import MetricSample
from cluster.common.paths import Paths
from cluster.config.schema import Config
from cluster.control.bookings.uptime import Uptime
from cluster.control.webhooks.notifier import Notifier
from cluster.ledger.decisions import late_misses, progress, quarantines, usage
from cluster.ledger.decisions.rescue import Rescue
from cluster.ledger.desks.audit import AuditDesk
from cluster.ledger.desks.desk import LEDGER
from cluster.ledger.desks.driver import DriverDesk
from cluster.ledger.desks.feeds import FeedDesk
from cluster.ledger.desks.figures import FigureDesk
from cluster.ledger.desks.reports import ReportDesk
from cluster.ledger.desks.sign_ins import SignInDesk
from cluster.ledger.desks.tenants import TenantDesk
from cluster.ledger.memo import Memo
from cluster.ledger.projection import Projection
from cluster.ledger.reader import Reader
from cluster.ledger.records import Event, StillServing
from cluster.ledger.state import LedgerState
from cluster.ledger.stores import open_store
from cluster.ledger.views.figures import Happenings
from cluster.protocol.callers import BootInfo, QuotaKey
from cluster.protocol.heartbeat import Heartbeat, HeartbeatReply
from cluster.protocol.reconcile import ActualState, ReconcileStatus, TargetState
from cluster.protocol.snapshot import Snapshot, SnapshotVersion

logger = logging.getLogger(__name__)

_TICK_S = 0.2
_NEWS_IS_FRESH_S = 1
_WAIT_TO_GRANT_S = 5
_REPORTED_WITHIN = timedelta(seconds=15)
_DRIVER_HEARD_WITHIN = timedelta(seconds=10)
_FETCH_AHEAD = timedelta(hours=24)
_NO_DRIVER = (
    "No driver is running. Serving goes on, but no booking starts and no engine or node is looked after. "
    "Submit `slotbook deploy` again."
)
_SCRUB_IDLE = 30
"""The scrubber rests this many times as long as it works."""
_SCRUB_EVERY_S = 6 * 3600


class Ledger(TenantDesk, SignInDesk, FeedDesk, AuditDesk, ReportDesk, FigureDesk, DriverDesk):
    def __init__(self, config: Config, paths: Paths, boot: BootInfo, clock: Clock = utc_now) -> None:
        collect_rarely()
        if memo := Memo.find(paths, boot):
            config, boot = memo.config, memo.boot
        super().__init__(config, paths, self._read(config, paths), boot, clock)
        self._uptime = Uptime()
        self._rescue = Rescue(self._uptime)
        self._awake_at = self._born_at = clock()
        self._observed_at: datetime | None = None
        self._notifier = Notifier(paths.webhooks, clock)
        self._happenings = Happenings()
        self._writer.on_applied = partial(self._happenings.note_changes, self._books)
        if memo:
            self._is_deployed, self._observed, self._outlook = True, memo.observed, memo.outlook or ReconcileStatus()
            self._publish()
        self._tasks = list(map(asyncio.create_task, (self._notify(), self._keep_time(), self._scrub())))

    def __repr__(self) -> str:
        return "Ledger"

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        async with self._writer.turn:
            await asyncio.wait(self._tasks)
        await self._notifier.close()

    # For the reconciler

    async def desired(self) -> TargetState:
        soon = self._books.calendar.due(self._clock() + _FETCH_AHEAD)
        return replace(self._desired(), upcoming=frozenset((booking.model, booking.devices[0]) for booking in soon))

    async def observe(self, observed: ActualState, outlook: ReconcileStatus) -> None:
        self._happenings.note_engines(self._observed or observed, observed)
        self._observed, self._outlook, self._observed_at = observed, outlook, self._clock()
        self._uptime.forget_recorded(self._books.live)
        self._publish()
        self._looked.set()
        self._note_what_runs()
        with suppress(Unavailable):  # `faults` says why
            await self._commit(LEDGER, self._advance)

    async def drain(self, *, stopping: bool) -> None:
        self._draining = True
        if self._observed:
            self._publisher.publish(draining=True, stopping=stopping)
        with suppress(Unavailable):
            await self._commit(LEDGER, lambda books, now: progress.stop_serving(books, now, now))
        await self._publisher.until_known()

    async def gateway_reports(self) -> list[Heartbeat]:
        return self._gateways.live(self._clock())

    # For the gateways

    async def watch(self, seen: SnapshotVersion | None) -> Snapshot | None:
        return await self._publisher.next_after(seen)

    async def report(self, report: Heartbeat) -> HeartbeatReply:
        if not self._gateways.hear(report, self._clock()):
            return HeartbeatReply(False, {}, is_stalled=True, now=self._clock())
        if self._gateways.nodes >= set(self._observed.caches if self._is_deployed and self._observed else ()):
            self._leases_known.set()
        self._publisher.wake()

        def record(books: LedgerState, now: datetime) -> Iterator[Event]:
            shipped = usage.ship(books, report.usage) if report.usage else ()
            yield from late_misses.credit_before(books, shipped, self._reader.booking, now)
            yield from usage.record_findings(books, report.verification_records)

        booked = False
        if report.usage or report.verification_records:
            with suppress(Unavailable):  # the gateway keeps them; `faults` says why
                await self._commit(report.gateway, record)
                self._gateways.booked(report)
                booked = True
        may_grant = self._leases_known.is_set() or not report.wanted or await self._until_leases_known(_WAIT_TO_GRANT_S)
        granted = await self._lease(report.gateway, report.wanted if may_grant else {})
        elsewhere = {tally: self._gateways.unspent(tally, besides=report.gateway) for tally in granted}
        now, nodes = self._clock(), self._publisher.snapshot.nodes
        peers = self._gateways.peers(now, nodes) if report.peer and self._leases_known.is_set() else None
        return HeartbeatReply(booked, granted, self._writer.fault is not None or not may_grant, peers, now, elsewhere)

    async def figures(self) -> list[MetricSample]:
        now = self._clock()
        has_driver = self._observed_at is not None and now - self._observed_at <= _DRIVER_HEARD_WITHIN
        uptime = MetricSample("ledger_uptime_seconds", (), max(0, (now - self._born_at).total_seconds()))
        return [uptime, *self._figures(has_driver=has_driver)]

    async def has_owner(self, name: str) -> bool:
        return self._observed is not None and any(status.owner == name for status in self._observed.devices)

    def _read(self, config: Config, paths: Paths) -> Reader:
        return Reader(open_store(config.ledger, paths.ledger), Projection(paths.projection))

    async def _lease(self, gateway: str, wanted: Mapping[QuotaKey, int]) -> dict[QuotaKey, int]:
        """What is short is recalled all at once, since each recall may wait for a gateway that has just died."""

        async def grant(tally: QuotaKey, nanos: int) -> int:
            async with self._writer.turn:
                if self._writer.fault:  # the write that failed may yet turn out to have spent this money
                    return 0
                left, sparingly = self._books.left(tally), self._recalls[tally.tenant] > 0
                return nanos if left is None else self._gateways.grant(gateway, tally, nanos, left, sparingly=sparingly)

        granted = {tally: await grant(tally, nanos) for tally, nanos in wanted.items()}
        if short := [t for t in wanted if granted[t] < wanted[t] and self._gateways.leased(t, besides=gateway)]:
            async with self._recalled(*{tally.tenant for tally in short}, besides=gateway):
                for tally in short:
                    granted[tally] += await grant(tally, wanted[tally] - granted[tally])
        return granted

    def _advance(self, books: LedgerState, now: datetime) -> Iterator[Event]:
        """Bookings end on time even while no reconciler runs. They start only on fresh news.

        Its write may fail, so whatever it notes in memory must make a later turn do the same again.
        """
        if self._writer.fault:
            self._rescue = Rescue(self._uptime)
            yield StillServing()  # nothing else may be written, to find that writes work again
        for booking in books.calendar.due(now):
            yield from self._uptime.unrecorded(booking)
        yield from progress.after_silence(books, self._awake_at, now, alone=True)  # as when the machine slept
        self._awake_at = now
        yield from progress.keep_time(books, now)
        if self._observed and self._observed_at and (now - self._observed_at).total_seconds() <= _NEWS_IS_FRESH_S:
            yield from usage.record_devices(books, self._observed)
            yield from quarantines.record(books, self._observed)
            yield from usage.record_loads(books, self._catalog.models, self._observed)
            yield from self._rescue.step(books, market := self._market(), now)
            yield from progress.follow_news(books, market, self._desired(), self._outlook, self._uptime, now)
            self._forget_profiled(market, now)

    def _forget_profiled(self, market: OfferCatalog, now: datetime) -> None:
        self._to_profile = {
            model: (device_type, until)
            for model, (device_type, until) in self._to_profile.items()
            if now < until and (offer := market.of_type(model, device_type)) and not offer.speeds
        }

    async def _keep_time(self) -> None:
        while True:
            self._gateways.expire(self._clock())
            if self._clock() - self._born_at > _REPORTED_WITHIN:  # what a silent one spends is then forgiven
                self._leases_known.set()
            if self._is_deployed and self._is_driverless:  # or a booking's end and grace would not reach the gateways
                self._publish()
            try:
                await self._commit(LEDGER, self._advance)
            except Unavailable:  # `faults` says why
                self._awake_at = self._clock()
                self._draining |= self._writer.is_fenced
            except Exception:
                logger.exception("The ledger could not move its bookings on")
            await asyncio.sleep(_TICK_S)

    def _desired(self) -> TargetState:
        desired = super()._desired()
        faults = (
            *desired.faults,
            *self._gateways.faults(self._clock()),
            *self._notifier.faults,
            *([_NO_DRIVER] if self._is_driverless else self._driver_faults),
        )
        return replace(desired, faults=faults, has_driver=not self._is_driverless)

    @property
    def _is_driverless(self) -> bool:
        return self._is_deployed and self._clock() - (self._driver_heard_at or self._born_at) > _DRIVER_HEARD_WITHIN

    async def _notify(self) -> None:
        """Its first look comes before the first write, which forgets bookings that ended long ago."""
        while not self._writer.is_fenced:
            try:
                self._notifier.tick(
                    self._config.webhooks, self._books, self._observed, self._booking_view, self._clock()
                )
            except Exception:
                logger.exception("The ledger could not work out its webhooks' notices")
            await asyncio.sleep(1)

    async def _scrub(self) -> None:
        """Reads every record once, for a disk's own decay, and then those that are new or changed."""
        everything = True
        while True:
            steps = self._reader.scrubber.check(self._reader.log.position.number, everything=everything)
            try:
                began_s = time.monotonic()
                while await asyncio.to_thread(list, islice(steps, 10)):
                    await asyncio.sleep(_SCRUB_IDLE * (time.monotonic() - began_s))
                    began_s = time.monotonic()
                self._damage, everything = None, False
            except (SlotbookError, OSError) as error:
                self._damage = explain(error)
            await asyncio.sleep(_SCRUB_EVERY_S)
