"""One gateway's state, and the two loops that keep it in step with the ledger.

One loop receives snapshots, which hold the keys, routes and bookings. The other sends heartbeats, which carry usage and
load, and whose replies top up the leases on money. Requests read only what is here, so a warm request waits for no
actor. The gateway may go on serving from what it has for `LEASE_S` without contact.
"""

import asyncio
import hmac
import itertools
import logging
import math
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial

from cluster.common.build import BUILD
from cluster.common.clock import Clock, LedgerClock, utc_now
from cluster.common.errors import Refusal, Unavailable
from cluster.common.event_loop import within
from cluster.common.ids import new_id
from cluster.common.paths import Paths
from cluster.control.plane.actor import Ledger
from cluster.protocol.callers import Caller, QuotaKey
from cluster.protocol.heartbeat import LEASE_S, Heartbeat, HeartbeatReply, Peer
from cluster.protocol.snapshot import Snapshot, SnapshotVersion
from serve_app.common.poison_list import PoisonList
from serve_app.common.prompts import PromptCounter
from serve_app.gateway.batch_usage import BatchUsage
from serve_app.gateway.journal import Journal
from serve_app.gateway.supervisor import LoopBody, LoopSupervisor
from serve_app.gateway.tokenizer_pool import TokenizerPool
from serve_app.health.embedders import watch_embedders
from serve_app.health.hidden_checks import HiddenChecker
from serve_app.health.kv_reader import KvReader
from serve_app.health.prober import Prober
from serve_app.health.verifier import ReplicaVerifier
from serve_app.limits.lease_pool import BalanceHold, HoldRequest, LeasePool
from serve_app.metrics.request_log import RequestLog, RequestQuery
from serve_app.metrics.request_metrics import RequestMetrics
from serve_app.metrics.tracing import Tracer
from serve_app.peers.client import PeerClient
from serve_app.peers.handler import PeerHandler
from serve_app.peers.messages import peer_password
from serve_app.peers.rate_limiter import ClusterRateLimiter
from serve_app.peers.remote_lease import RemoteSlotLease
from serve_app.peers.server import PeerMethod, PeerServer
from serve_app.routing.dispatcher import Dispatcher
from serve_app.routing.router import Router
from serve_app.routing.upstreams import ReadBatcher, Upstreams
from serve_app.scheduler.node_directory import NodeDirectory

logger = logging.getLogger(__name__)

_HEARTBEAT_EVERY_S = 0.25
_HEARTBEAT_AT_MOST_EVERY_S = 0.02
_SHIP_USAGE_EVERY_S = 5
"""Usage is shipped rarely, since each batch stays in the log for ever. A usage report first flushes what is newer."""
_ANSWER_WITHIN_S = 10
_RETRY_AFTER_S = 0.25
_IN_CONTACT_S = 2
_PEERS_WITHIN_S = 1.5

_NO_LEDGER = ("ledger_unavailable", "The ledger is not answering. Try again shortly.")
_STALLED = ("ledger_unwritable", "The ledger cannot be written, so no money can be set aside. Try again later.")
_DRAINING = ("draining", "Slotbook is stopping.")
_BROKEN = ("restarting", "This gateway has failed, and is being replaced. Try again shortly.")


class Gateway:
    """Builds one gateway's parts and starts its loops. In a cluster it serves other gateways on `peer_listener`."""

    def __init__(
        self,
        ledger: Ledger,
        paths: Paths,
        node: str | None = None,
        peer_listener: socket.socket | None = None,
        own_clock: Clock = utc_now,
    ) -> None:
        self.id = new_id("gateway")
        self.started_s = time.monotonic()
        self.ledger, self.paths = ledger, paths
        self.clock = LedgerClock(own_clock)
        self._heartbeat_now = asyncio.Event()

        # A request passes through these.
        self.directory = NodeDirectory(node)
        self.peers = PeerClient(self.directory)
        self.poison_list = PoisonList()
        self.tokenizers = TokenizerPool(self.peers)
        self.prompt_counter = PromptCounter()
        self.rate_limiter = ClusterRateLimiter(self.peers)
        self.lease_pool = LeasePool(self._heartbeat_now.set)
        self.dispatcher = Dispatcher(self.id, self._heartbeat_now.set)
        self.upstreams = Upstreams()
        self.router = Router(self.dispatcher, self.upstreams, self.directory, partial(RemoteSlotLease, self.peers))
        self.read_batcher = ReadBatcher()
        self.journal = Journal(paths.journals)
        self.batch_usage = BatchUsage()
        self.metrics = RequestMetrics()
        self.tracer = Tracer(self.directory.node)
        self.request_log = RequestLog(paths.requests, self.clock, self.tracer.add)
        self.runs_in_flight = 0
        self.tls_fault: str | None = None

        # These serve the other gateways.
        self.peer_methods: dict[str, PeerMethod] = {
            "flush": lambda _: self.flush_own_usage(),
            "poison": self._note_poison,
            "requests": lambda query: self.request_log.search(RequestQuery.model_validate_json(query)),
            "tokenizer": self.tokenizers.read_own,
        }
        """Other gateways may call these by name. The API adds its own."""
        handler = self._peer_handler = PeerHandler(self.dispatcher, self.upstreams)
        topics = {"acquire_slots": handler.serve_lease, "acquire_permit": self.rate_limiter.serve_permit}
        self._server = None
        if peer_listener:
            self._server = PeerServer(peer_listener, self._password, handler.relay, topics, self.peer_methods)

        # These watch the replicas.
        self.prober = Prober(self.dispatcher, self.upstreams)
        self._verifier = ReplicaVerifier(self.dispatcher, self.upstreams, self._heartbeat_now.set)
        self.hidden_checker = HiddenChecker(self.router, self.dispatcher, self._verifier.note_failed_host)

        # These follow the ledger.
        self._snapshot: Snapshot | None = None
        self.has_batches = asyncio.Event()
        self._applied: SnapshotVersion | None = None
        """The version of the last snapshot that was applied in full."""
        self._answered_s = -math.inf
        """When the last heartbeat that the ledger answered was sent. The leases last for `LEASE_S` from then."""
        self._was_answered = asyncio.Event()
        self._shipped_s = 0.0
        self._heartbeat_numbers = itertools.count(1)
        self._in_contact = self._was_ready = False
        self._flushes: list[asyncio.Event] = []
        self._is_leaving = False
        self.is_stopping: Callable[[], bool] = lambda: False
        """Says whether Serve waits for the gateway's connections to end, in order to stop it."""

        self._heartbeat_now.set()
        self.loops = LoopSupervisor()
        # A replacement would get no snapshot from an absent ledger either, so only time in contact counts.
        self.loops.start("applying snapshots", self._watch, is_due=lambda: self.ledger_silence_s < _IN_CONTACT_S)
        self.loops.start("reporting to the ledger", self._send_heartbeat)
        self.loops.start("syncing the journal", self.journal.sync_forever, is_endless=True)
        self.loops.start("moving requests", self.router.rebalance)
        self.loops.start("probing replicas", self.prober.probe_forever, is_endless=True)
        self.loops.start(
            "watching embedders", partial(watch_embedders, self.dispatcher, self.upstreams), is_endless=True
        )
        self.loops.start("reading KV use", KvReader(self.dispatcher, self.upstreams).read_forever, is_endless=True)
        self.loops.start("checking replicas", self._verifier.verify_forever, is_endless=True)
        self.run_housekeeping(self.request_log.write_when_due)
        self.run_housekeeping(self.tracer.send_when_due)
        if self._server:
            self.loops.start("serving its peers", self._server.serve_forever, is_endless=True)

    # These methods serve requests.

    @property
    def snapshot(self) -> Snapshot:
        """Returns the latest snapshot, or refuses the request if the gateway has been cut off for too long."""
        if self._snapshot is None or self._is_cut_off:
            raise Unavailable(*_NO_LEDGER)
        return self._snapshot

    @property
    def last_snapshot(self) -> Snapshot:
        """Returns the snapshot however old it is. It is for /metrics, which matters most while the ledger is away."""
        if self._snapshot is None:
            raise Unavailable(*_NO_LEDGER)
        return self._snapshot

    def require_contact(self) -> None:
        """Call this before refusing a secret as wrong, since it may be one that this gateway has not heard of yet."""
        if not self._in_contact:
            raise Unavailable(*_NO_LEDGER)

    def require_accepting(self, *, booked: bool) -> None:
        """Refuses a new run if the gateway is stopping or broken, or if the journal has no space for its usage."""
        if self.snapshot.draining:
            raise Unavailable(*_DRAINING)
        if self.loops.fault:
            raise Unavailable(*_BROKEN)
        if not self.journal.reserve(self.runs_in_flight, booked=booked):
            raise Unavailable("usage_unrecorded", "Usage cannot be recorded; the server's disk may be full.")

    async def hold_balance(
        self, bounds: Sequence[QuotaKey], least: int, most: int, enough: int = 0, *, is_batch: bool = False
    ) -> BalanceHold:
        """Sets aside `most` nanos, or else what there is, if that is at least `least`. See `HoldRequest` for the rest.

        It waits for the ledger only if the leases in hand are too small. `lease_pool.settle` ends the hold.
        """
        if hold := self.lease_pool.reserve(bounds, most, spare=most if is_batch else 0):
            return hold
        outcome: asyncio.Future[BalanceHold] = asyncio.get_running_loop().create_future()
        self.lease_pool.enqueue(
            HoldRequest(bounds, least, most, time.monotonic(), outcome, enough or most, is_batch=is_batch)
        )
        try:
            return await outcome
        except asyncio.CancelledError:
            if not outcome.cancelled() and not outcome.exception():  # The hold was granted in the same instant.
                self.lease_pool.settle(outcome.result(), 0)
            raise

    def cache_salt(self, caller: Caller) -> str:
        """Returns the salt that keeps a tenant from learning another's prompts by the speed of a prefix cache."""
        return _salt(self.snapshot.secret, caller.tenant)

    def find_peer(self, matches: Callable[[str], bool]) -> Peer | None:
        """Returns the other gateway whose id matches. It returns None only if there is known to be no such gateway."""
        if self._server and not (self.directory.knows_peers or matches(self.id)):
            raise Unavailable(*_NO_LEDGER)
        others = (peer for peer in self.directory.peers.values() if peer.gateway != self.id)
        return next((peer for peer in others if matches(peer.gateway)), None)

    async def flush_usage(self) -> None:
        """Has every gateway ship its usage, so that a report asked for here includes the runs that have just ended."""
        await asyncio.gather(self.flush_own_usage(), self.peers.call_all("flush", _PEERS_WITHIN_S))

    async def flush_own_usage(self) -> None:
        """Returns once a heartbeat has shipped the next batch of this gateway's usage, or has failed to."""
        if self.journal.unshipped:
            await self._next_heartbeat()

    async def add_to_poison_list(self, identity: bytes) -> None:
        """Has every gateway refuse this request, since its client's retries would cost each of them four crashes."""
        await self._note_poison(identity)
        await self.peers.call_all("poison", _PEERS_WITHIN_S, identity)

    # These methods concern the gateway's own health and life.

    @property
    def ledger_silence_s(self) -> float:
        return time.monotonic() - self._answered_s

    @property
    def is_ready(self) -> bool:
        """Once the gateway is ready it stays so, until it drains, fails or is cut off."""
        if (snapshot := self._snapshot) is None or self._is_cut_off or self.loops.fault:
            return False
        self._was_ready |= snapshot.settled and self.journal.is_replayed and self.prober.has_probed_providers
        return self._was_ready and not snapshot.draining

    @property
    def fault(self) -> str | None:
        """Says why the gateway must be replaced, if it must. An absent ledger is no reason."""
        node = f" on {self.directory.node}" if self.directory.node else ""
        return self.loops.fault and f"The gateway{node} {self.loops.fault}. Its gateway.jsonl has the cause."

    @property
    def is_draining(self) -> bool:
        return self._snapshot is not None and self._snapshot.draining

    @property
    def is_node_released(self) -> bool:
        """Slotbook has given this gateway's node back to the cluster."""
        return self._snapshot is not None and self.directory.node not in self._snapshot.nodes

    @property
    def unfinished(self) -> int:
        """Counts what a stop must wait for: requests in flight, including peers', and usage not yet shipped."""
        unshipped = self.journal.unshipped + len(self.batch_usage.runs)
        return self.runs_in_flight + len(self._peer_handler.leases) + unshipped

    @property
    def is_outdated(self) -> bool:
        """An upgrade is under way, and has yet to end this gateway."""
        if (snapshot := self._snapshot) is None or self._is_cut_off or self.is_node_released:
            return False
        return snapshot.ledger_build != BUILD and not snapshot.draining

    async def retire(self) -> None:
        """Leaves the node's slots to its next gateway, and returns once the ledger has heard which are still held."""
        self.dispatcher.retire()
        self.directory.rename(self._as_peer())
        await self._next_heartbeat()

    def reinstate(self) -> None:
        """Takes the node's slots back from a successor that has died."""
        self.dispatcher.is_retired = False
        self.directory.rename(self._as_peer())
        self.journal.adopt_abandoned()

    async def leave(self) -> None:
        """Gives back its leases and has its peers forget it, which they would otherwise do only after a while."""
        self._is_leaving = True
        await self._next_heartbeat()

    def run_housekeeping(self, body: LoopBody) -> None:
        """Repeats work that may fail for as long as a disk or a bucket does, which no new gateway would cure."""
        self.loops.start("housekeeping", body, is_due=lambda: False)

    def abort_requests(self) -> None:
        """Ends every request at once, because the node's next gateway cannot start while this one waits for them."""
        self.dispatcher.drain(Unavailable(*_BROKEN), running_too=True)

    async def flush_requests(self) -> None:
        """Writes the last requests' records and sends their traces, before the gateway stops."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_PEERS_WITHIN_S):
                await self.request_log.write()
                await self.tracer.send()

    async def close(self) -> None:
        await self.loops.close()
        for check in self.hidden_checker.running:
            check.cancel()
        await self.flush_requests()
        self.request_log.close()
        await self.tokenizers.close()
        await self.upstreams.close()
        await self.peers.close()
        self.journal.close()

    @property
    def _is_cut_off(self) -> bool:
        return time.monotonic() - self._answered_s > LEASE_S

    # These methods answer the other gateways.

    def _password(self, even_cut_off: bool) -> str:
        return peer_password((self.last_snapshot if even_cut_off else self.snapshot).secret, self.id)

    async def _note_poison(self, identity: bytes) -> None:
        self.poison_list.add(identity, time.monotonic())

    # These methods are the two loops.

    async def _watch(self) -> None:
        """Waits for the ledger to have a newer snapshot, or to say that it has none, and applies it."""
        await self._was_answered.wait()  # The first reply says which slots the node's last gateway still holds.
        while True:
            try:
                snapshot = await within(_ANSWER_WITHIN_S, self.ledger.watch(self._applied))
                break
            except Exception as error:
                _log_ledger_failure(error)
            await asyncio.sleep(_RETRY_AFTER_S)
        if snapshot:
            await self._apply_snapshot(snapshot)

    async def _apply_snapshot(self, snapshot: Snapshot) -> None:
        self._snapshot, self.router.routes, self.peers.secret = snapshot, snapshot.routes, snapshot.secret
        self.router.model_names = snapshot.model_names
        self.directory.ledger_node = snapshot.ledger_node or self.directory.node
        local = {model: self.directory.local_route(route) for model, route in snapshot.routes.items()}
        self.dispatcher.update(local, snapshot.config, snapshot.callers.values())
        self.request_log.config = snapshot.config
        self.tracer.configure(snapshot.config)
        self.tokenizers.update(snapshot.routes)
        self._verifier.forget_hosts_besides(local.values())
        if snapshot.draining:
            self.dispatcher.drain(Unavailable(*_DRAINING), running_too=snapshot.stopping)
        (self.has_batches.set if snapshot.batches else self.has_batches.clear)()
        self._applied = snapshot.version
        self._heartbeat_now.set()
        await self.upstreams.keep_only(replica for route in local.values() for replica in route.replicas)

    async def _next_heartbeat(self) -> None:
        """Returns once a heartbeat that was composed after this call has been answered, or has failed."""
        self._flushes.append(flushed := asyncio.Event())
        self._heartbeat_now.set()
        await flushed.wait()

    async def _send_heartbeat(self) -> None:
        """Sends the next heartbeat when it is due, and applies the reply.

        Heartbeats go one at a time, and each states all that this gateway holds. So the ledger need not store leases,
        and a lost reply loses nothing.
        """
        await asyncio.sleep(_HEARTBEAT_AT_MOST_EVERY_S)
        with suppress(TimeoutError):
            await within(_HEARTBEAT_EVERY_S, self._heartbeat_now.wait())
        self._heartbeat_now.clear()
        if self.is_draining:  # Once a heartbeat says that all is done, it may be killed.
            await self.flush_requests()
        flushes, self._flushes = self._flushes, []
        heartbeat, sent_s = self._compose_heartbeat(flush=bool(flushes)), time.monotonic()
        try:
            reply = await within(_ANSWER_WITHIN_S, self.ledger.report(heartbeat))
        except Exception as error:
            _log_ledger_failure(error)
            reply = None
        finally:
            for flushed in flushes:
                flushed.set()
        if reply:
            return self._apply_reply(heartbeat, reply, sent_s)
        if self._is_cut_off or not (self._snapshot and self._snapshot.is_ledger_retiring):
            self._in_contact = False
            self.lease_pool.top_up({}, time.monotonic(), Unavailable(*_NO_LEDGER))
        return await asyncio.sleep(_RETRY_AFTER_S)

    def _compose_heartbeat(self, *, flush: bool) -> Heartbeat:
        now_s = time.monotonic()
        if self._is_cut_off:  # The leases have expired, and may be another gateway's by now.
            self.lease_pool.give_back_all()
            self.dispatcher.refuse_awaiting_load(Unavailable(*_NO_LEDGER))
        elif self._is_leaving:
            self.lease_pool.give_back_all()
        elif self._snapshot:
            self.lease_pool.give_back(self._snapshot.recalled)
        usage, unspent = None, self.lease_pool.unspent()
        if flush or now_s - self._shipped_s >= _SHIP_USAGE_EVERY_S or self.journal.is_behind or not self.is_ready:
            usage, self._shipped_s = self.journal.next_batch(), now_s
        loads = {} if self.dispatcher.is_retired else self.dispatcher.loads()
        return Heartbeat(
            gateway=self.id,
            version=self._applied,
            number=next(self._heartbeat_numbers),
            node=self.directory.name or None,
            peer=self._as_peer() if self._server and not self._is_leaving else None,
            usage=usage,
            leased=unspent + self.journal.charges() + self.batch_usage.charges,
            unspent=unspent,
            wanted=self.lease_pool.wanted(),
            verification_records=tuple(self._verifier.unsent_records),
            loads={
                replica: replace(load, checks=self._verifier.results(replica, load.generation))
                for replica, load in loads.items()
            },
            waiting_s=self.dispatcher.waiting_s(),
            batch_backlog_s=self.dispatcher.batch_backlog_s(),
            opted_in_waiting_s=self.dispatcher.waiting_s(only_opted_in=True),
            opted_in_backlog_s=self.dispatcher.batch_backlog_s(only_opted_in=True),
            provider_faults=dict(self.prober.provider_faults),
            provider_contexts=dict(self.prober.provider_contexts),
            unfinished=self.unfinished,
            ready=self.is_ready,
            faults=(*self.journal.faults(), *filter(None, [self.fault, self.tls_fault])),
        )

    def _as_peer(self) -> Peer:
        node, url, dispatcher = self.directory.node, self._server.url if self._server else "", self.dispatcher
        if dispatcher.is_retired:
            return Peer(self.id, f"{node}~{self.id}", url, retired_from=node, held=dispatcher.held_slots())
        return Peer(self.id, node, url, dispatcher.capacities(), dispatcher.new_conversations(node))

    def _apply_reply(self, heartbeat: Heartbeat, reply: HeartbeatReply, sent_s: float) -> None:
        # A slow reply excuses a clock that seems ahead, but only if the clocks have been compared before.
        self.clock.follow(reply.now, time.monotonic() - sent_s if self._was_answered.is_set() else 0)
        self._was_answered.set()
        self._in_contact, self._answered_s = True, sent_s
        if reply.peers is not None:
            predecessors = len(self.directory.predecessors)
            self.directory.update(reply.peers)
            self.dispatcher.inherit([peer.held for peer in self.directory.predecessors])
            if len(self.directory.predecessors) < predecessors:  # It may have died with usage unshipped.
                self.journal.adopt_abandoned()
        if reply.recorded:
            del self._verifier.unsent_records[: len(heartbeat.verification_records)]
            if heartbeat.usage:
                self.journal.acknowledge(heartbeat.usage)
        self.lease_pool.held_elsewhere = reply.elsewhere
        self.lease_pool.top_up(reply.granted, time.monotonic(), Unavailable(*_STALLED) if reply.is_stalled else None)


def _log_ledger_failure(error: Exception) -> None:
    """The error is only logged, since a ledger that is away or has failed says nothing of this gateway's health."""
    logger.warning("The ledger did not answer: %r", error, exc_info=not isinstance(error, Refusal | TimeoutError))


@lru_cache(maxsize=4096)
def _salt(secret: bytes, tenant: str | None) -> str:
    return hmac.digest(secret, f"salt {tenant}".encode(), "sha256").hex()
