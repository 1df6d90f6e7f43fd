"""The Ledger actor is the only writer of tenants, keys, bookings and money.

It is a thin shell. The API's routes call its `services`, a deployed driver calls its `session`, hosts are reached
through its `tunnels`, and its own methods are for the gateways and the reconciler.
"""

import asyncio
import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta
from itertools import islice

from cluster.booking.calendar import Calendar
from cluster.common.clock import Clock, utc_now
from cluster.common.errors import SlotbookError, Unavailable, explain
from cluster.common.event_loop import collect_rarely
from cluster.common.fence import Fenced
from cluster.common.metrics import MetricSample
from cluster.common.paths import Paths
from cluster.config.schema import Config
from cluster.control.bookings import progress, workspaces
from cluster.control.bookings.history import with_late_credits
from cluster.control.bookings.records import LIVE_BOOKINGS
from cluster.control.common.service import LEDGER
from cluster.control.models.catalog import record_measurements
from cluster.control.plane.control_plane import DRIVER_HEARD_WITHIN, ControlPlane
from cluster.control.plane.deployment import DriverSession, Handover, RestartCheckpoint
from cluster.control.plane.reloader import Reloader
from cluster.control.plane.timekeeper import Timekeeper
from cluster.control.plane.upkeep import Upkeep
from cluster.control.registry import SCHEMA
from cluster.control.rentals.renter import Renter
from cluster.control.usage import record_usage
from cluster.ledger.projection import Projection
from cluster.ledger.reader import Reader
from cluster.ledger.state import Events, LedgerState
from cluster.ledger.stores import open_store
from cluster.protocol.actual_state import ActualState
from cluster.protocol.callers import BootInfo
from cluster.protocol.changes import ChangePage, LogPosition
from cluster.protocol.heartbeat import Heartbeat, HeartbeatReply
from cluster.protocol.reconcile import ReconcileStatus, TargetState
from cluster.protocol.snapshot import Snapshot, SnapshotChanges, SnapshotVersion
from cluster.protocol.state_changes import LoadFilter, StateReceiver, StateSender

logger = logging.getLogger(__name__)
_TICK_S = 0.2
_WAIT_TO_GRANT_S = 5
_REPORTED_WITHIN = timedelta(seconds=15)
"""A restarted ledger waits this long to hear what gateways hold. What a silent one spends is then forgiven."""
_FETCH_AHEAD = timedelta(hours=24)
"""A booking's model is fetched to its node this long before its changeover."""
_SCRUB_IDLE = 30
"""The scrubber rests this many times as long as it works."""
_SCRUB_EVERY_S = 6 * 3600


class Ledger(Fenced):
    _plane_class = ControlPlane

    def __init__(self, config: Config, paths: Paths, boot: BootInfo, clock: Clock = utc_now) -> None:
        super().__init__(paths)
        collect_rarely()
        if checkpoint := RestartCheckpoint.find(paths, boot):
            config, boot = checkpoint.config, checkpoint.boot
        self.plane = plane = self._plane_class(config, paths, self._read(config, paths), boot, clock)
        self._timekeeper, self.upkeep = Timekeeper(plane), Upkeep(plane)
        self.certificates = plane.certificates
        self.services, self.tunnels = plane.services, plane.tunnels
        self.session = DriverSession(plane, paths, self._begin_term)
        self.reloader = Reloader(plane, self.session.save_reloaded)
        self.renter = Renter(plane, self.session.lacking)
        self._targets, self._observations = StateSender(plane.gateways.epoch), StateReceiver(ActualState())
        self._loads = LoadFilter()
        self._started_at = clock()
        if checkpoint and checkpoint.is_deployed:
            plane.is_deployed, plane.cluster.actual, plane.cluster.status = True, checkpoint.actual, checkpoint.status
            plane.publish()
        loops = self._notify(), self._keep_time(), self._serve_waitlist(), self._rent(), self._scrub(), self._keep_log()
        self._tasks = list(map(asyncio.create_task, loops))

    def __repr__(self) -> str:
        return "Ledger"

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        async with self.plane.writer.lock:
            await asyncio.wait(self._tasks)
        await self.plane.notifier.close()
        await self.renter.close()

    # The gateways call these.

    async def watch_changes(self, seen: SnapshotVersion | None, position: LogPosition | None) -> SnapshotChanges | None:
        """Answers a gateway's long poll for the changes that lead to the next snapshot."""
        return await self.plane.publisher.changes_after(seen, position)

    async def watch(self, seen: SnapshotVersion | None) -> Snapshot | None:
        """Answers with the whole of the next snapshot, which is how a gateway of 0.4 asks during an upgrade."""
        return await self.plane.publisher.whole_after(seen)

    async def report(self, heartbeat: Heartbeat) -> HeartbeatReply | None:
        """Records the usage and measurements in a gateway's heartbeat, and grants the leases that it wants.

        Without a reply, the gateway is to ask again once it has this ledger's snapshot.
        """
        plane, gateways, leases = self.plane, self.plane.gateways, self.plane.leases
        if not gateways.record_heartbeat(heartbeat, plane.clock()):
            return HeartbeatReply(False, {}, is_stalled=True, now=plane.clock())
        nodes = plane.cluster.actual.nodes if plane.is_deployed and plane.cluster.actual else ()
        if not leases.known.is_set() and gateways.has_heard_all(nodes):
            leases.known.set()
        plane.publisher.note_heartbeat()

        def record(state: LedgerState, now: datetime) -> Events:
            shipped = record_usage(state, heartbeat.usage) if heartbeat.usage else ()
            yield from with_late_credits(state, plane.db, shipped, now)
            yield from record_measurements(state, heartbeat.verification_records)

        recorded = False
        if heartbeat.usage or heartbeat.verification_records:
            with suppress(Unavailable):  # The gateway keeps them, and the ledger's faults say why.
                await plane.commit(heartbeat.gateway, record)
                gateways.release_recorded(heartbeat)
                recorded = True
        must_wait = heartbeat.wanted and not leases.known.is_set()
        if must_wait and heartbeat.version and heartbeat.version.epoch != gateways.epoch:
            return None  # The wait would be for this gateway's next heartbeat, which comes only after the reply.
        may_grant = not must_wait or await leases.until_known(_WAIT_TO_GRANT_S)
        granted = await leases.grant(heartbeat.gateway, heartbeat.wanted if may_grant else {})
        elsewhere = {quota: gateways.unspent(quota, besides=heartbeat.gateway) for quota in granted}
        now = plane.clock()
        peers = gateways.peers(now, plane.snapshot.nodes) if heartbeat.peer and leases.known.is_set() else None
        return HeartbeatReply(recorded, granted, plane.writer.fault is not None or not may_grant, peers, now, elsewhere)

    async def metrics(self) -> list[MetricSample]:
        """Returns the ledger's part of /metrics.

        That includes the driver's part, since no gateway can reach the driver.
        """
        now, observed_at, writer = self.plane.clock(), self._timekeeper.observed_at, self.plane.writer
        return [
            MetricSample("ledger_uptime_seconds", (), max(0, (now - self._started_at).total_seconds())),
            MetricSample("driver_up", (), observed_at is not None and now - observed_at <= DRIVER_HEARD_WITHIN),
            MetricSample("ledger_writable", (), writer.fault is None),
            MetricSample("ledger_write_seconds", (), writer.times.value()),
            *self.upkeep.metrics(),
            *self.services.metrics.collect(),
            *self.services.rentals.metrics(),
        ]

    async def has_owner(self, name: str) -> bool:
        """Says whether the reconciler has seen the `RuntimeOwner` with this name."""
        return any(device.owner == name for device in (self.plane.cluster.actual or ActualState()).devices)

    # The owners call this.

    async def workspace_end(self, booking_id: str, revision: str, /) -> datetime | None:
        return workspaces.workspace_end(self.plane.state, booking_id, revision, self.plane.clock())

    # The driver and its reconciler call these.

    async def target_state(self) -> TargetState:
        """Returns the target state for the reconciler."""
        soon = self.plane.state[Calendar].agenda(self.plane.clock() + _FETCH_AHEAD)
        plane, actual = self.plane, self.plane.cluster.actual or ActualState()
        to_start = tuple(workspaces.workspaces_to_start(plane.state, plane.config.workspaces, actual, plane.clock()))
        return replace(plane.target_state(), upcoming=soon.places, counted_on=soon.places_to_wake, workspaces=to_start)

    async def target_changes(self, seen: LogPosition | None) -> ChangePage:
        target = await self.target_state()
        return self._targets.changes(replace(target, loads=self._loads.of(target.loads)), seen)

    async def observe_changes(self, page: ChangePage, status: ReconcileStatus) -> bool:
        """Observes the actual state to which the changes lead, or returns False if it lacks the state before them."""
        if is_taken := self._observations.take(page):
            await self.observe(self._observations.state, status)
        return is_taken

    async def observe(self, actual: ActualState, status: ReconcileStatus) -> None:
        """Takes what the reconciler saw and concluded, publishes the routes, and moves the bookings on."""
        plane, cluster = self.plane, self.plane.cluster
        self.services.metrics.count_restarts(before := cluster.actual or actual, actual)
        cluster.actual, cluster.status, self._timekeeper.observed_at = actual, status, plane.clock()
        self._timekeeper.uptime.forget_recorded(plane.state[LIVE_BOOKINGS])
        plane.publish()
        plane.has_observed.set()
        self.session.note_observed(before, actual, status)
        with suppress(Unavailable):  # The ledger's faults say why.
            await plane.commit(LEDGER, self._advance)

    async def report_metrics(self, metrics: Sequence[MetricSample]) -> None:
        """Keeps the driver's metrics, which it sends in full each time."""
        self.services.metrics.of_driver = metrics

    async def drain(self, *, stopping: bool) -> None:
        """Tells the gateways to admit nothing new, and with `stopping` to end what still runs."""
        self.plane.cluster.draining = True
        if self.plane.cluster.actual:
            self.plane.publisher.publish(draining=True, stopping=stopping)
        with suppress(Unavailable):
            await self.plane.commit(LEDGER, lambda state, now: progress.stop_serving(state, now, now))
        await self.plane.publisher.until_known()

    async def gateway_heartbeats(self) -> list[Heartbeat]:
        return self.plane.gateways.live(self.plane.clock())

    # Only a deployed driver calls these.

    async def check_term(self) -> None:
        """Does nothing, but is refused to a superseded driver like every call. Ray's own calls have no such fence."""

    async def begin_removal(self) -> Handover:
        """Supersedes the driver for good."""
        return self.session.begin_removal()

    # The ledger does these by itself.

    def _read(self, config: Config, paths: Paths) -> Reader:
        """Opens the log and the projection. Subclasses open them in other ways."""
        return Reader(open_store(config.ledger, paths.ledger), Projection(SCHEMA, paths.projection), load="state")

    def _advance(self, state: LedgerState, now: datetime) -> Events:
        return self._timekeeper.advance(state, now, last_write_failed=self.plane.writer.fault is not None)

    async def _keep_time(self) -> None:
        plane = self.plane
        while True:
            plane.gateways.expire(plane.clock())
            if plane.clock() - self._started_at > _REPORTED_WITHIN:
                plane.leases.known.set()
            if plane.is_driverless:  # Nothing else would tell the gateways of a booking's end and its grace.
                plane.publish()
                self.session.save_checkpoint()  # The driver's last observation may have come too soon for one.
            try:
                await plane.commit(LEDGER, self._advance)
            except Unavailable:  # The ledger's faults say why.
                self._timekeeper.awake_at = plane.clock()
                plane.cluster.draining |= plane.writer.is_fenced
            except Exception:
                logger.exception("The ledger could not move its bookings on")
            await asyncio.sleep(_TICK_S)

    async def _serve_waitlist(self) -> None:
        """This has a loop of its own, since it may wait for leases, and bookings must start and end meanwhile."""
        while True:
            try:
                with suppress(Unavailable):  # The ledger's faults say why.
                    await self.plane.waitlist.catch_up()
            except Exception:
                logger.exception("The ledger could not serve its waitlist")
            await asyncio.sleep(_TICK_S)

    async def _rent(self) -> None:
        while True:
            try:
                with suppress(Unavailable):  # The ledger's faults say why.
                    await self.renter.step()
            except Exception:
                logger.exception("The ledger could not look after its rentals")
            await asyncio.sleep(1)

    async def _notify(self) -> None:
        """Works out the webhooks' notices. Its first turn precedes the first write, which drops old ended bookings."""
        plane = self.plane
        while not plane.writer.is_fenced:
            try:
                view = self.services.bookings.view
                plane.notifier.tick(plane.config.webhooks, plane.state, plane.cluster.actual, view, plane.clock())
            except Exception:
                logger.exception("The ledger could not work out its webhooks' notices")
            await asyncio.sleep(1)

    async def _keep_log(self) -> None:
        await self.upkeep.load_history()
        await self.upkeep.keep_compacting()

    async def _scrub(self) -> None:
        """Reads every record once, to find a disk's own decay, and after that only those that are new or changed."""
        everything = True
        while True:
            steps = self.plane.reader.scrubber.check(self.plane.reader.log.position.number, everything=everything)
            try:
                began_s = time.monotonic()
                while await asyncio.to_thread(list, islice(steps, 10)):
                    await asyncio.sleep(_SCRUB_IDLE * (time.monotonic() - began_s))
                    began_s = time.monotonic()
                self.plane.damage, everything = None, False
            except (SlotbookError, OSError) as error:
                self.plane.damage = explain(error)
            await asyncio.sleep(_SCRUB_EVERY_S)
