"""The two loops that keep a gateway in step with the ledger.

One loop receives snapshots, which hold the keys, routes and bookings. The other sends heartbeats, which carry usage and
load, and whose replies top up the leases on money.
"""

import asyncio
import itertools
import logging
import math
import time
from contextlib import suppress
from dataclasses import replace
from typing import Protocol

from cluster.common.clock import LedgerClock
from cluster.common.errors import Refusal, Unavailable
from cluster.common.event_loop import within
from cluster.control.plane.actor import Ledger
from cluster.protocol.changes import TableCopy
from cluster.protocol.heartbeat import Heartbeat, HeartbeatReply, Peer
from cluster.protocol.snapshot import Snapshot, SnapshotVersion
from serve_app.gateway.batch_usage import BatchUsage
from serve_app.gateway.journal import Journal
from serve_app.gateway.tokenizer_pool import TokenizerPool
from serve_app.health.prober import Prober
from serve_app.health.verifier import ReplicaVerifier
from serve_app.limits.lease_pool import LeasePool
from serve_app.metrics.request_log import RequestLog
from serve_app.metrics.tracing import Tracer
from serve_app.peers.client import PeerClient
from serve_app.peers.server import PeerServer
from serve_app.routing.dispatcher import Dispatcher
from serve_app.routing.router import Router
from serve_app.routing.upstreams import Upstreams
from serve_app.scheduler.node_directory import NodeDirectory

logger = logging.getLogger(__name__)

_HEARTBEAT_EVERY_S = 0.25
_HEARTBEAT_AT_MOST_EVERY_S = 0.02
_SHIP_USAGE_EVERY_S = 5
"""Usage is shipped rarely, since each batch stays in the log for ever. A usage report first flushes what is newer."""
_ANSWER_WITHIN_S = 10
_RETRY_AFTER_S = 0.25

NO_LEDGER = ("ledger_unavailable", "The ledger is not answering. Try again shortly.")
_STALLED = (
    "ledger_unwritable",
    "No money can be set aside, since the ledger cannot be written or has yet to hear from a node. Try again later.",
)
DRAINING = ("draining", "Slotbook is stopping.")


class LinkedGateway(Protocol):
    """What the loops update and report of a `Gateway`, which describes these."""

    id: str
    ledger: Ledger
    clock: LedgerClock
    directory: NodeDirectory
    peers: PeerClient
    server: PeerServer | None
    router: Router
    dispatcher: Dispatcher
    upstreams: Upstreams
    tokenizers: TokenizerPool
    lease_pool: LeasePool
    journal: Journal
    batch_usage: BatchUsage
    has_batches: asyncio.Event
    request_log: RequestLog
    tracer: Tracer
    prober: Prober
    verifier: ReplicaVerifier
    tls_fault: str | None

    @property
    def fault(self) -> str | None: ...
    @property
    def unfinished(self) -> int: ...
    @property
    def is_ready(self) -> bool: ...
    @property
    def is_draining(self) -> bool: ...
    @property
    def is_cut_off(self) -> bool: ...
    def as_peer(self) -> Peer: ...
    async def flush_requests(self) -> None: ...


class LedgerLink:
    def __init__(self, gateway: LinkedGateway) -> None:
        self._gateway = gateway
        self.snapshot: Snapshot | None = None
        self._copy = TableCopy()
        self._applied: SnapshotVersion | None = None
        """The version of the last snapshot that was applied in full."""
        self.answered_s = -math.inf
        """When the last heartbeat that the ledger answered was sent. The leases last for `LEASE_S` from then."""
        self.in_contact = self.is_leaving = False
        self.heartbeat_now = asyncio.Event()
        self.heartbeat_now.set()
        self._was_answered = asyncio.Event()
        self._shipped_s = 0.0
        self._heartbeat_numbers = itertools.count(1)
        self._flushes: list[asyncio.Event] = []

    async def watch(self) -> None:
        """Waits for the ledger to have a newer snapshot, or to say that it has none, and applies it."""
        await self._was_answered.wait()  # The first reply says which slots the node's last gateway still holds.
        while True:
            try:
                snapshot = await within(_ANSWER_WITHIN_S, self._next_snapshot())
                break
            except Exception as error:
                _log_ledger_failure(error)
            await asyncio.sleep(_RETRY_AFTER_S)
        if snapshot:
            await self._apply_snapshot(snapshot)

    async def _next_snapshot(self) -> Snapshot | None:
        """Takes the next page of changes, and returns the snapshot if that was the last."""
        ledger = self._gateway.ledger
        try:
            changes = await ledger.watch_changes(self._applied, self._copy.position)
        except AttributeError:  # During an upgrade the ledger may be of 0.4, which sends only whole snapshots.
            return await ledger.watch(self._applied)
        if not changes:
            return None
        self._copy.take(changes.page)
        return Snapshot.of(changes.version, self._copy.tables) if changes.page.is_last else None

    async def _apply_snapshot(self, snapshot: Snapshot) -> None:
        gateway = self._gateway
        self.snapshot, gateway.router.routes, gateway.peers.secret = snapshot, snapshot.routes, snapshot.secret
        gateway.router.model_names = snapshot.model_names
        gateway.directory.ledger_node = snapshot.ledger_node or gateway.directory.node
        local = {model: gateway.directory.local_route(route) for model, route in snapshot.routes.items()}
        gateway.dispatcher.update(local, snapshot.config, snapshot.callers_by_id)
        gateway.request_log.config = snapshot.config
        gateway.tracer.configure(snapshot.config)
        gateway.tokenizers.update(snapshot.routes)
        gateway.verifier.forget_hosts_besides(local.values())
        if snapshot.draining:
            gateway.dispatcher.drain(Unavailable(*DRAINING), running_too=snapshot.stopping)
        (gateway.has_batches.set if snapshot.batches else gateway.has_batches.clear)()
        self._applied = snapshot.version
        self.heartbeat_now.set()
        await gateway.upstreams.keep_only(replica for route in local.values() for replica in route.replicas)

    async def next_heartbeat(self) -> None:
        """Returns once a heartbeat that was composed after this call has been answered, or has failed."""
        self._flushes.append(flushed := asyncio.Event())
        self.heartbeat_now.set()
        await flushed.wait()

    async def send_heartbeat(self) -> None:
        """Sends the next heartbeat when it is due, and applies the reply.

        Heartbeats go one at a time, and each states all that this gateway holds. So the ledger need not store leases,
        and a lost reply loses nothing.
        """
        gateway = self._gateway
        await asyncio.sleep(_HEARTBEAT_AT_MOST_EVERY_S)
        with suppress(TimeoutError):
            await within(_HEARTBEAT_EVERY_S, self.heartbeat_now.wait())
        self.heartbeat_now.clear()
        if gateway.is_draining:  # Once a heartbeat says that all is done, it may be killed.
            await gateway.flush_requests()
        flushes, self._flushes = self._flushes, []
        heartbeat, sent_s = self._compose_heartbeat(flush=bool(flushes)), time.monotonic()
        try:
            reply = await within(_ANSWER_WITHIN_S, gateway.ledger.report(heartbeat))
        except Exception as error:
            _log_ledger_failure(error)
            if gateway.is_cut_off or not (self.snapshot and self.snapshot.is_ledger_retiring):
                self.in_contact = False
                gateway.lease_pool.top_up({}, time.monotonic(), Unavailable(*NO_LEDGER))
            reply = None
        finally:
            for flushed in flushes:
                flushed.set()
        if reply:
            return self._apply_reply(heartbeat, reply, sent_s)
        return await asyncio.sleep(_RETRY_AFTER_S)

    def _compose_heartbeat(self, *, flush: bool) -> Heartbeat:
        gateway, now_s = self._gateway, time.monotonic()
        if gateway.is_cut_off:  # The leases have expired, and may be another gateway's by now.
            gateway.lease_pool.give_back_all()
            gateway.dispatcher.refuse_awaiting_load(Unavailable(*NO_LEDGER))
        elif self.is_leaving:
            gateway.lease_pool.give_back_all()
        elif self.snapshot:
            gateway.lease_pool.give_back(self.snapshot.recalled)
            gateway.lease_pool.give_back_idle(now_s)
        usage, unspent = None, gateway.lease_pool.unspent()
        if flush or now_s - self._shipped_s >= _SHIP_USAGE_EVERY_S or gateway.journal.is_behind or not gateway.is_ready:
            usage, self._shipped_s = gateway.journal.next_batch(), now_s
        loads = {} if gateway.dispatcher.is_retired else gateway.dispatcher.loads()
        replicas = (replica.info for pool in gateway.dispatcher.pools.values() for replica in pool.replicas)
        loads = gateway.upstreams.hosts.as_heard(loads, replicas)
        return Heartbeat(
            gateway=gateway.id,
            version=self._applied,
            number=next(self._heartbeat_numbers),
            node=gateway.directory.name or None,
            peer=gateway.as_peer() if gateway.server and not self.is_leaving else None,
            usage=usage,
            leased=unspent + gateway.journal.charges() + gateway.batch_usage.charges,
            unspent=unspent,
            wanted=gateway.lease_pool.wanted(),
            verification_records=tuple(gateway.verifier.unsent_records),
            loads={
                replica: replace(load, checks=gateway.verifier.results(replica, load.generation))
                for replica, load in loads.items()
            },
            waiting_s=gateway.dispatcher.waiting_s(),
            batch_backlog_s=gateway.dispatcher.batch_backlog_s(),
            opted_in_waiting_s=gateway.dispatcher.waiting_s(only_opted_in=True),
            opted_in_backlog_s=gateway.dispatcher.batch_backlog_s(only_opted_in=True),
            provider_faults=dict(gateway.prober.provider_faults),
            provider_contexts=dict(gateway.prober.provider_contexts),
            unfinished=gateway.unfinished,
            ready=gateway.is_ready,
            faults=(*gateway.journal.faults(), *filter(None, [gateway.fault, gateway.tls_fault])),
        )

    def _apply_reply(self, heartbeat: Heartbeat, reply: HeartbeatReply, sent_s: float) -> None:
        gateway = self._gateway
        # A slow reply excuses a clock that seems ahead, but only if the clocks have been compared before.
        gateway.clock.follow(reply.now, time.monotonic() - sent_s if self._was_answered.is_set() else 0)
        self._was_answered.set()
        self.in_contact, self.answered_s = True, sent_s
        if reply.peers is not None:
            predecessors = len(gateway.directory.predecessors)
            gateway.directory.update(reply.peers)
            # A host may have come here from the retired gateway of any node. The directory lacks that of this node
            # for as long as it stands in for this gateway.
            retired = (peer for peer in reply.peers.values() if peer.retired_from and peer.gateway != gateway.id)
            gateway.dispatcher.inherit([peer.held for peer in retired])
            if len(gateway.directory.predecessors) < predecessors:  # It may have died with usage unshipped.
                gateway.journal.adopt_abandoned()
        if reply.recorded:
            del gateway.verifier.unsent_records[: len(heartbeat.verification_records)]
            if heartbeat.usage:
                gateway.journal.acknowledge(heartbeat.usage)
        gateway.lease_pool.held_elsewhere = reply.elsewhere
        gateway.lease_pool.top_up(reply.granted, time.monotonic(), Unavailable(*_STALLED) if reply.is_stalled else None)


def _log_ledger_failure(error: Exception) -> None:
    """The error is only logged, since a ledger that is away or has failed says nothing of this gateway's health."""
    logger.warning("The ledger did not answer: %r", error, exc_info=not isinstance(error, Refusal | TimeoutError))
