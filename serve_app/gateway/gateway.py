"""One gateway's state, and the two loops that keep it in step with the ledger.

Requests read only what is here, so a warm one waits for no actor.
"""

import asyncio
import hmac
import itertools
import logging
import math
import socket
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import TypeVar

from cluster.common.clock import Clock, LedgerClock, utc_now
from cluster.common.errors import Refusal, Unavailable
from cluster.common.event_loop import within
from cluster.common.ids import new_id
from cluster.common.paths import Paths
from cluster.ledger.actor import Ledger
from cluster.protocol.callers import Caller, QuotaKey
from cluster.protocol.heartbeat import LEASE_S, Heartbeat, Peer
from cluster.protocol.snapshot import Snapshot, SnapshotVersion
from serve_app.gateway.journal import Journal
from serve_app.gateway.loops import Loops
from serve_app.health.inspector import ReplicaVerifier
from serve_app.health.prober import Prober
from serve_app.limits.lease_pool import BalanceHold, HoldRequest, LeasePool
from serve_app.metrics.request_metrics import RequestMetrics
from serve_app.peers.client import Peers
from serve_app.peers.guests import Guests
from serve_app.peers.port import PeerPort, Question
from serve_app.peers.rate_limiter import ClusterRateLimiter
from serve_app.peers.wire import password
from serve_app.pipeline.attempts import Suspects
from serve_app.routing.dispatcher import Dispatcher
from serve_app.routing.read_batcher import ReadBatcher
from serve_app.routing.router import Router
from serve_app.routing.upstreams import Upstreams
from serve_app.scheduler.directory import Directory

logger = logging.getLogger(__name__)

_REPORT_EVERY_S = 0.25
_REPORT_AT_MOST_EVERY_S = 0.02
_SHIP_EVERY_S = 5
"""Each batch is a record of the log, for ever. A report has what is newer shipped first."""
_ANSWER_WITHIN_S = 10
_ASK_AGAIN_S = 0.25
_IN_CONTACT_S = 2
_FLUSH_WITHIN_S = 1.5

_NO_LEDGER = ("ledger_unavailable", "The ledger is not answering. Try again shortly.")
_STALLED = ("ledger_unwritable", "The ledger cannot be written, so no money can be set aside. Try again later.")
_DRAINING = ("draining", "Slotbook is stopping.")
_BROKEN = ("restarting", "This gateway has failed, and is being replaced. Try again shortly.")

T = TypeVar("T")


class Gateway:
    def __init__(
        self,
        ledger: Ledger,
        paths: Paths,
        node: str | None = None,
        peer_listener: socket.socket | None = None,
        own_clock: Clock = utc_now,
    ) -> None:
        self.id = new_id("gateway")
        self.ledger = ledger
        self.clock = LedgerClock(own_clock)
        self._report_now = asyncio.Event()
        self.dispatcher = Dispatcher(self.id, self._report_now.set)
        self.lease_pool = LeasePool(self._report_now.set)
        self.journal = Journal(paths.journals)
        self.upstreams = Upstreams()
        self.directory = Directory(node)
        self.peers = Peers(self.directory)
        self.rate_limiter = ClusterRateLimiter(self.peers)
        self.router = Router(self.dispatcher, self.upstreams, self.peers)
        self.peer_methods: dict[str, Question] = {"flush": self._flush_for_peer, "suspect": self._note_suspect}
        """What other gateways may ask of this one."""
        self._guests = Guests(self.dispatcher, self.upstreams)
        topics = {"stays": self._guests.host, "gates": self.rate_limiter.host}
        self._port = (
            PeerPort(peer_listener, self._password, self._guests, topics, self.peer_methods) if peer_listener else None
        )
        self.read_batcher = ReadBatcher()
        self.prober = Prober(self.dispatcher, self.upstreams)
        self._inspector = ReplicaVerifier(self.dispatcher, self.upstreams, self._report_now.set)
        self.runs_in_flight = 0
        self.metrics = RequestMetrics()
        self.poison_list = Suspects()
        self.born_s = time.monotonic()
        self._snapshot: Snapshot | None = None
        self._applied: SnapshotVersion | None = None
        """The version of the last snapshot that was applied in full."""
        self._heard_s = -math.inf
        self._shipped_s = 0.0
        self._numbers = itertools.count(1)
        self._in_contact = self._was_ready = False
        self._flushes: list[asyncio.Event] = []
        self.loops = Loops()
        # A replacement would get no snapshot from an absent ledger either, so only time in contact counts.
        self.loops.repeat("applying snapshots", self._watch, is_due=lambda: self.silence_s < _IN_CONTACT_S)
        self.loops.repeat("reporting to the ledger", self._report)
        self.loops.run("syncing the journal", self.journal.sync_forever)
        self.loops.repeat("moving requests", self.router.look_after)
        self.loops.run("probing replicas", self.prober.probe_forever)
        self.loops.run("checking replicas", self._inspector.inspect_forever)
        if self._port:
            self.loops.run("serving its peers", self._port.serve_forever)

    def run_housekeeping(self, turn: Callable[[], Awaitable[None]]) -> None:
        """For work that may fail for as long as a disk or a bucket does, which no replacement would cure."""
        self.loops.repeat("housekeeping", turn, is_due=lambda: False)

    def abort_requests(self) -> None:
        """Ends every request at once. The node's next gateway cannot start while this one waits for them."""
        self.dispatcher.turn_away(Unavailable(*_BROKEN), running_too=True)

    async def close(self) -> None:
        await self.loops.close()
        await self.upstreams.close()
        await self.peers.close()
        self.journal.close()

    @property
    def unfinished(self) -> int:
        """Requests under way, and runs not yet shipped."""
        return self.runs_in_flight + len(self._guests) + self.journal.unshipped

    @property
    def snapshot(self) -> Snapshot:
        if self._snapshot is None or self._is_cut_off:
            raise Unavailable(*_NO_LEDGER)
        return self._snapshot

    @property
    def last_snapshot(self) -> Snapshot:
        """However old. Only for /metrics, which matters most while the ledger is away."""
        if self._snapshot is None:
            raise Unavailable(*_NO_LEDGER)
        return self._snapshot

    @property
    def silence_s(self) -> float:
        return time.monotonic() - self._heard_s

    @property
    def fault(self) -> str | None:
        """Why this gateway must be replaced. An absent ledger is no reason."""
        node = f" on {self.directory.node}" if self.directory.node else ""
        return self.loops.fault and f"The gateway{node} {self.loops.fault}. Its gateway.jsonl has the cause."

    @property
    def is_ready(self) -> bool:
        """Once ready it stays so, until it drains, fails or is cut off."""
        if (snapshot := self._snapshot) is None or self._is_cut_off or self.loops.fault:
            return False
        self._was_ready |= snapshot.settled and self.journal.is_replayed and self.prober.has_probed_providers
        return self._was_ready and not snapshot.draining

    @property
    def is_node_released(self) -> bool:
        """Its node has been given back."""
        return self._snapshot is not None and self.directory.node not in self._snapshot.nodes

    def require_contact(self) -> None:
        """Before a secret is called wrong: it may be one that this gateway has not heard of yet."""
        if not self._in_contact:
            raise Unavailable(*_NO_LEDGER)

    def find_peer(self, is_it: Callable[[str], bool]) -> Peer | None:
        """By its gateway's id. None only if there is known to be no such other gateway."""
        if self._port and not (self.directory.has_heard or is_it(self.id)):
            raise Unavailable(*_NO_LEDGER)
        return next((peer for peer in self.directory.peers.values() if is_it(peer.gateway)), None)

    def cache_salt(self, caller: Caller) -> str:
        """Keeps one tenant from learning another's prompts by the speed of an engine's prefix cache."""
        return _salt(self.snapshot.secret, caller.tenant)

    def require_accepting(self, *, booked: bool) -> None:
        if self.snapshot.draining:
            raise Unavailable(*_DRAINING)
        if self.loops.fault:
            raise Unavailable(*_BROKEN)
        if not self.journal.reserve(self.runs_in_flight, booked=booked):
            raise Unavailable("usage_unrecorded", "Usage cannot be recorded; the server's disk may be full.")

    async def hold_balance(self, bounds: Sequence[QuotaKey], least: int, most: int) -> BalanceHold:
        if hold := self.lease_pool.reserve(bounds, most):
            return hold
        outcome: asyncio.Future[BalanceHold] = asyncio.get_running_loop().create_future()
        self.lease_pool.enqueue(HoldRequest(bounds, least, most, time.monotonic(), outcome))
        try:
            return await outcome
        except asyncio.CancelledError:
            if not outcome.cancelled() and not outcome.exception():
                self.lease_pool.settle(outcome.result(), 0)
            raise

    async def flush_usage(self) -> None:
        """So that a report asked for here includes the runs that have just ended, at any gateway."""
        await asyncio.gather(self.flush_own_usage(), self.peers.call_all("flush", _FLUSH_WITHIN_S))

    async def flush_own_usage(self) -> None:
        if self.journal.unshipped:
            self._flushes.append(flushed := asyncio.Event())
            self._report_now.set()
            await flushed.wait()

    async def add_to_poison_list(self, identity: bytes) -> None:
        """At every gateway, or its client's retries would cost each of them four crashes."""
        await self._note_suspect(identity)
        await self.peers.call_all("suspect", _FLUSH_WITHIN_S, identity)

    async def _flush_for_peer(self, _: bytes) -> bytes:
        await self.flush_own_usage()
        return b""

    async def _note_suspect(self, identity: bytes) -> bytes:
        self.poison_list.add(identity, time.monotonic())
        return b""

    @property
    def _is_cut_off(self) -> bool:
        return self.silence_s > LEASE_S

    def _password(self, even_cut_off: bool) -> str:
        return password((self.last_snapshot if even_cut_off else self.snapshot).secret, self.id)

    async def _watch(self) -> None:
        while True:
            with suppress(_NoAnswer):
                if snapshot := await _ask(self.ledger.watch(self._applied)):
                    await self._apply(snapshot)
                return
            await asyncio.sleep(_ASK_AGAIN_S)

    async def _apply(self, snapshot: Snapshot) -> None:
        self._snapshot, self.router.routes, self.peers.secret = snapshot, snapshot.routes, snapshot.secret
        self.directory.ledger_node = snapshot.ledger_node or self.directory.node
        own = {model: self.directory.own_part(route) for model, route in snapshot.routes.items()}
        self.dispatcher.update(own, snapshot.limits, snapshot.callers.values())
        if snapshot.draining:
            self.dispatcher.turn_away(Unavailable(*_DRAINING), running_too=snapshot.stopping)
        self._applied = snapshot.version
        self._report_now.set()
        await self.upstreams.keep_only(replica for route in own.values() for replica in route.replicas)

    async def _report(self) -> None:
        """One at a time, so that each can state the whole of what this gateway holds."""
        await asyncio.sleep(_REPORT_AT_MOST_EVERY_S)
        with suppress(TimeoutError):
            await within(_REPORT_EVERY_S, self._report_now.wait())
        self._report_now.clear()
        flushes, self._flushes = self._flushes, []
        report, sent_s = self._compose(ship=bool(flushes)), time.monotonic()
        try:
            answer = await _ask(self.ledger.report(report))
        except _NoAnswer:
            answer = None
        finally:
            for flushed in flushes:
                flushed.set()
        if answer is None:
            self._in_contact = False
            self.lease_pool.top_up({}, time.monotonic(), Unavailable(*_NO_LEDGER))
            await asyncio.sleep(_ASK_AGAIN_S)
            return
        # A slow answer excuses a clock that seems ahead, but only if it has been compared before.
        self.clock.follow(answer.now, time.monotonic() - sent_s if math.isfinite(self._heard_s) else 0)
        self._in_contact, self._heard_s = True, sent_s
        if answer.peers is not None:
            self.directory.hear(answer.peers)
        if answer.booked:
            del self._inspector.verification_records[: len(report.verification_records)]
        if answer.booked and report.usage:
            self.journal.booked(report.usage)
        self.lease_pool.held_elsewhere = answer.elsewhere
        self.lease_pool.top_up(answer.granted, time.monotonic(), Unavailable(*_STALLED) if answer.is_stalled else None)

    def _compose(self, *, ship: bool) -> Heartbeat:
        snapshot, now_s = self._snapshot, time.monotonic()
        if self._is_cut_off:  # its leases have expired, and may be another's by now
            self.lease_pool.give_back_all()
            self.dispatcher.refuse_unserved(Unavailable(*_NO_LEDGER))
        elif snapshot:
            self.lease_pool.give_back(snapshot.recalled)
        usage, held = None, self.lease_pool.unspent()
        if ship or now_s - self._shipped_s >= _SHIP_EVERY_S or self.journal.is_behind or not self.is_ready:
            usage, self._shipped_s = self.journal.next_batch(), now_s
        return Heartbeat(
            gateway=self.id,
            version=self._applied,
            number=next(self._numbers),
            node=self.directory.node or None,
            peer=Peer(self.id, self.directory.node, self._port.url, self.dispatcher.capacities())
            if self._port
            else None,
            usage=usage,
            leased=held + self.journal.charges(),
            unspent=held,
            wanted=self.lease_pool.wanted(),
            verification_records=tuple(self._inspector.verification_records),
            loads={
                replica: replace(load, checks=self._inspector.checks(replica, load.generation))
                for replica, load in self.dispatcher.loads().items()
            },
            waiting_s=self.dispatcher.waiting_s(),
            provider_faults=dict(self.prober.provider_faults),
            unfinished=self.unfinished,
            ready=self.is_ready,
            faults=(*self.journal.faults(), *filter(None, [self.fault])),
        )


class _NoAnswer(Exception):
    """The ledger is away or has failed, which says nothing of this gateway's health."""


async def _ask(call: Awaitable[T]) -> T:
    try:
        return await within(_ANSWER_WITHIN_S, call)
    except Exception as error:
        logger.warning("The ledger did not answer: %r", error, exc_info=not isinstance(error, Refusal | TimeoutError))
        raise _NoAnswer from None


@lru_cache(maxsize=4096)
def _salt(secret: bytes, tenant: str | None) -> str:
    return hmac.digest(secret, f"salt {tenant}".encode(), "sha256").hex()
