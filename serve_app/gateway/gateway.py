"""One gateway's parts and state.

Requests read only what is here, so a warm request waits for no actor. `ledger_link.py` keeps it up to date, and the
gateway may go on serving from what it has for `LEASE_S` without contact.
"""

import asyncio
import hmac
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial

from cluster.common.build import BUILD
from cluster.common.clock import Clock, LedgerClock, utc_now
from cluster.common.errors import Unavailable
from cluster.common.ids import new_id
from cluster.common.paths import Paths
from cluster.control.plane.actor import Ledger
from cluster.protocol.callers import Caller, QuotaKey
from cluster.protocol.heartbeat import LEASE_S, Peer, gateway_name
from cluster.protocol.snapshot import Snapshot
from serve_app.common.poison_list import PoisonList
from serve_app.common.prompts import PromptCounter
from serve_app.common.upstream_response import UpstreamResponse
from serve_app.gateway.batch_usage import BatchUsage
from serve_app.gateway.journal import Journal
from serve_app.gateway.ledger_link import DRAINING, NO_LEDGER, LedgerLink
from serve_app.gateway.node_share import NodeShare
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
from serve_app.peers.server import PeerMethod, PeerServer, ServeOpening
from serve_app.routing.dispatcher import Dispatcher
from serve_app.routing.router import Router
from serve_app.routing.upstreams import ReadBatcher, Upstreams
from serve_app.scheduler.node_directory import NodeDirectory
from serve_app.scheduler.request import ScheduledRequest

_IN_CONTACT_S = 2
_PEERS_WITHIN_S = 1.5
_MEETS_PEERS_WITHIN_S = 20
"""This is longer than a new ledger waits to hear from every node, before which it lists no peers."""
_BUSY_RUNS, _LONG_ANSWER_S = 16, 0.5
"""With this many runs in flight, an answer that has streamed for this long is read a few tokens at a time."""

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
        share: NodeShare | None = None,
    ) -> None:
        self.id = new_id("gateway")
        self.started_s = time.monotonic()
        self.ledger, self.paths = ledger, paths
        self.clock = LedgerClock(own_clock)
        self.link: LedgerLink = LedgerLink(self)

        # A request passes through these.
        self._share = share or NodeShare(paths.run)
        self.directory = NodeDirectory(node, self._share.number, self._share.holds)
        self.peers = PeerClient(self.directory)
        self.poison_list = PoisonList()
        self.tokenizers = TokenizerPool(self.peers)
        self.prompt_counter = PromptCounter()
        self.rate_limiter = ClusterRateLimiter(self.peers)
        self.lease_pool = LeasePool(self.link.heartbeat_now.set)
        self.dispatcher = Dispatcher(self.id, self.link.heartbeat_now.set)
        self.upstreams = Upstreams()
        self.router = Router(self.dispatcher, self.upstreams, self.directory, partial(RemoteSlotLease, self.peers))
        self._read_batcher = ReadBatcher()
        self.journal = Journal(paths.journals, self._share.number, self._share.count)
        self.batch_usage = BatchUsage()
        self.metrics = RequestMetrics()
        self.tracer = Tracer(self.directory.node)
        self.request_log = RequestLog(paths.requests, self.clock, self.tracer.add, self._share.count)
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
        handler = self._peer_handler = PeerHandler(self.dispatcher, self.upstreams, self.batch_reads)
        topics: dict[str, ServeOpening] = {
            "acquire_slots": handler.serve_lease,
            "acquire_permit": self.rate_limiter.serve_permit,
        }
        self.server: PeerServer | None = None
        if peer_listener:
            self.server = PeerServer(peer_listener, self._password, handler.relay, topics, self.peer_methods)

        # These watch the replicas.
        self.prober = Prober(self.dispatcher, self.upstreams)
        self.verifier = ReplicaVerifier(self.dispatcher, self.upstreams, self.link.heartbeat_now.set)
        self.hidden_checker = HiddenChecker(self.router, self.dispatcher, self.verifier.note_failed_host)

        self.has_batches = asyncio.Event()
        self._was_ready = False
        self.is_stopping: Callable[[], bool] = lambda: False
        """Says whether Serve waits for the gateway's connections to end, in order to stop it."""

        self.loops = LoopSupervisor()
        # A replacement would get no snapshot from an absent ledger either, so only time in contact counts.
        self.loops.start("applying snapshots", self.link.watch, is_due=lambda: self.ledger_silence_s < _IN_CONTACT_S)
        self.loops.start("reporting to the ledger", self.link.send_heartbeat)
        self.loops.start("syncing the journal", self.journal.sync_forever, is_endless=True)
        self.loops.start("moving requests", self.router.rebalance)
        self.loops.start("probing replicas", self.prober.probe_forever, is_endless=True)
        self.loops.start(
            "watching embedders", partial(watch_embedders, self.dispatcher, self.upstreams), is_endless=True
        )
        self.loops.start("reading KV use", KvReader(self.dispatcher, self.upstreams).read_forever, is_endless=True)
        self.loops.start("checking replicas", self.verifier.verify_forever, is_endless=True)
        self.run_housekeeping(self.request_log.write_when_due)
        self.run_housekeeping(self.tracer.send_when_due)
        if self.server:
            self.loops.start("serving its peers", self.server.serve_forever, is_endless=True)

    # These methods serve requests.

    @property
    def snapshot(self) -> Snapshot:
        """Returns the latest snapshot, or refuses the request if the gateway has been cut off for too long."""
        if self.link.snapshot is None or self.is_cut_off:
            raise Unavailable(*NO_LEDGER)
        return self.link.snapshot

    @property
    def last_snapshot(self) -> Snapshot:
        """Returns the snapshot however old it is. It is for /metrics, which matters most while the ledger is away."""
        if self.link.snapshot is None:
            raise Unavailable(*NO_LEDGER)
        return self.link.snapshot

    def require_contact(self) -> None:
        """Call this before refusing a secret as wrong, since it may be one that this gateway has not heard of yet."""
        if not self.link.in_contact:
            raise Unavailable(*NO_LEDGER)

    def require_accepting(self, *, booked: bool) -> None:
        """Refuses a new run if the gateway is stopping or broken, or if the journal has no space for its usage."""
        if self.snapshot.draining:
            raise Unavailable(*DRAINING)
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

    def batch_reads(self, request: ScheduledRequest, answer: UpstreamResponse) -> None:
        """Pauses an answer, unless its tokens are promised or timed, or it is short and would only hold its slot.

        Nor is one paused whose tokens come too slowly for two to be read together.
        """
        progress, interval_s = request.progress, self.dispatcher.config.stream_interval.total_seconds()
        if _LONG_ANSWER_S < progress.last_s - progress.first_s < progress.tokens * interval_s:
            is_busy = self.runs_in_flight + len(self._peer_handler.leases) >= _BUSY_RUNS
            if is_busy and not (request.booking or request.latency_estimator):
                self._read_batcher.pause(answer, interval_s)

    def cache_salt(self, caller: Caller) -> str:
        """Returns the salt that keeps a tenant from learning another's prompts by the speed of a prefix cache."""
        return _salt(self.snapshot.secret, caller.tenant)

    def find_peer(self, matches: Callable[[str], bool]) -> Peer | None:
        """Returns the other gateway whose id matches. It returns None only if there is known to be no such gateway."""
        if self.server and not (self.directory.knows_peers or matches(self.id)):
            raise Unavailable(*NO_LEDGER)
        others = (peer for peer in self.directory.peers.values() if peer.gateway != self.id)
        return next((peer for peer in others if matches(peer.gateway)), None)

    async def flush_usage(self) -> None:
        """Has every gateway ship its usage, so that a report asked for here includes the runs that have just ended."""
        await asyncio.gather(self.flush_own_usage(), self.peers.call_all("flush", _PEERS_WITHIN_S))

    async def flush_own_usage(self) -> None:
        """Returns once a heartbeat has shipped the next batch of this gateway's usage, or has failed to."""
        if self.journal.unshipped:
            await self.link.next_heartbeat()

    async def add_to_poison_list(self, identity: bytes) -> None:
        """Has every gateway refuse this request, since its client's retries would cost each of them four crashes."""
        await self._note_poison(identity)
        await self.peers.call_all("poison", _PEERS_WITHIN_S, identity)

    # These methods concern the gateway's own health and life.

    @property
    def ledger_silence_s(self) -> float:
        return time.monotonic() - self.link.answered_s

    @property
    def siblings(self) -> tuple[str, ...]:
        """The names of the node's other gateways, whether or not they run. A retired gateway has none."""
        return () if self.directory.is_retired else self._share.siblings(self.directory.node)

    @property
    def is_acquainted(self) -> bool:
        """The gateway has a snapshot, and knows its siblings, without which it would count keys that are theirs."""
        return self.link.snapshot is not None and all(name in self.directory.peers for name in self.siblings)

    async def until_acquainted(self) -> None:
        """Call this before taking clients on a port that others share, which would serve them meanwhile."""
        while not self.is_acquainted and time.monotonic() - self.started_s < _MEETS_PEERS_WITHIN_S:
            await asyncio.sleep(0.02)

    @property
    def is_ready(self) -> bool:
        """Once the gateway is ready it stays so, until it drains, fails or is cut off."""
        if (snapshot := self.link.snapshot) is None or self.is_cut_off or self.loops.fault:
            return False
        if not self._was_ready and snapshot.settled and self.is_acquainted:
            self._was_ready = self.journal.is_replayed and self._has_met_providers
        return self._was_ready and not snapshot.draining

    @property
    def _has_met_providers(self) -> bool:
        """Other gateways reach providers through the head's, and would refuse their requests until they know of it."""
        directory, is_overdue = self.directory, time.monotonic() - self.started_s > _MEETS_PEERS_WITHIN_S
        knows_head = not self.server or directory.ledger_node in (directory.name, *directory.peers)
        return self.prober.has_probed_providers and (knows_head or is_overdue)

    @property
    def fault(self) -> str | None:
        """Says why the gateway must be replaced, if it must. An absent ledger is no reason."""
        node = f" on {self.directory.here}" if self.directory.here else ""
        return self.loops.fault and f"The gateway{node} {self.loops.fault}. Its {self._share.log}.jsonl has the cause."

    @property
    def is_draining(self) -> bool:
        return self.link.snapshot is not None and self.link.snapshot.draining

    @property
    def is_node_released(self) -> bool:
        """Slotbook has given this gateway's node back to the cluster."""
        return self.link.snapshot is not None and self.directory.node not in self.link.snapshot.nodes

    @property
    def unfinished(self) -> int:
        """Counts what a stop must wait for: requests in flight, including peers', and usage not yet shipped."""
        unshipped = self.journal.unshipped + len(self.batch_usage.runs)
        return self.runs_in_flight + len(self._peer_handler.leases) + unshipped

    @property
    def is_outdated(self) -> bool:
        """An upgrade is under way, and has yet to end this gateway."""
        if (snapshot := self.link.snapshot) is None or self.is_cut_off or self.is_node_released:
            return False
        return snapshot.ledger_build != BUILD and not snapshot.draining

    async def retire(self) -> None:
        """Leaves the node's slots to its next gateway, and returns once the ledger has heard which are still held."""
        self.dispatcher.retire()
        self.directory.rename(self.as_peer())
        await self.link.next_heartbeat()

    async def reinstate(self) -> None:
        """Takes the node's slots back from a successor that has died."""
        self.dispatcher.is_retired = False
        self.directory.rename(self.as_peer())
        self.journal.adopt_abandoned()

    async def leave(self) -> None:
        """Gives back its leases and has its peers forget it, which they would otherwise do only after a while."""
        self.link.is_leaving = True
        await self.link.next_heartbeat()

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
    def is_cut_off(self) -> bool:
        return time.monotonic() - self.link.answered_s > LEASE_S

    # These methods answer the other gateways.

    def _password(self, even_cut_off: bool) -> str:
        return peer_password((self.last_snapshot if even_cut_off else self.snapshot).secret, self.id)

    async def _note_poison(self, identity: bytes) -> None:
        self.poison_list.add(identity, time.monotonic())

    def as_peer(self) -> Peer:
        node, url, dispatcher = self.directory.node, self.server.url if self.server else "", self.dispatcher
        if dispatcher.is_retired:
            return Peer(self.id, f"{node}~{self.id}", url, retired_from=node, held=dispatcher.held_slots(), siblings=())
        name, share = gateway_name(node, self._share.number), self._share
        peer = Peer(self.id, name, url, dispatcher.capacities(), dispatcher.new_conversations(name))
        return replace(peer, siblings=self.siblings, devices=share.devices)


@lru_cache(maxsize=4096)
def _salt(secret: bytes, tenant: str | None) -> str:
    return hmac.digest(secret, f"salt {tenant}".encode(), "sha256").hex()
