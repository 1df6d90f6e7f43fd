"""Takes each request to the gateway that holds a replica for it, and on to another if it waits or must make way.

The gateway that a request came through owns it from end to end: its rate limits, its money, its metering and its reply.
The replica's gateway only gives it slots and passes bytes on, so that gateway's death loses no usage. The pipeline sees
a `SlotLease`, which behaves the same whether the replica is on this node or another.
"""

import asyncio
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

from cluster.common.errors import Abandoned, NotFound
from cluster.protocol.callers import Caller
from cluster.protocol.heartbeat import Peer
from cluster.protocol.snapshot import Replica, Route
from serve_app.common.upstream_response import PendingResponse
from serve_app.routing.dispatcher import Dispatcher
from serve_app.routing.request_handle import Interrupt, RequestHandle
from serve_app.routing.upstreams import CancelHandle, Upstreams
from serve_app.scheduler.node_directory import NodeDirectory
from serve_app.scheduler.pool import Pool
from serve_app.scheduler.queues import SPOT_QUEUE, is_open_to
from serve_app.scheduler.request import PreemptionCause, ScheduledRequest, isolated

_REBALANCE_EVERY_S = 0.1
_LEAST_WAITING = 4


class SlotLease(Protocol):
    """A request's place in one gateway's pool. A run calls `enter`, then `wait_for_slots`, then `post`."""

    request: ScheduledRequest

    async def enter(self, interrupt: Interrupt, on_booking_end: Callable[[], None], *, in_background: bool) -> bool:
        """Puts the request into slots or a queue, or returns False if it does not pay and no booking covers it."""

    async def wait_for_slots(self) -> None:
        """Waits until the request has slots on a replica, or raises its refusal."""

    @property
    def is_current(self) -> bool:
        """The replica has not restarted or gone since the slots were granted, so the request may be sent."""

    def post(self, path: str, body: bytes) -> PendingResponse:
        """Sends the request to its replica."""

    def withdraw(self) -> None:
        """Makes `wait_for_slots` raise Moved, if the request still waits."""

    def preempt(self, cause: PreemptionCause) -> None:
        """Takes the slots back, and breaks off what was posted."""

    def note_unreachable(self) -> None:
        """Takes the replica out of its pool until a probe succeeds."""

    def note_failure(self) -> None:
        """Has the replica chosen last for a while, since it answered with a failure."""

    def note_cannot_continue(self) -> None:
        """Records that the answer holds more than text, so that the request is not preempted."""

    def release(self) -> asyncio.Future[None] | None:
        """Ends the lease, whatever came of entering. If it returns a future, the slots are free once that is done."""


@dataclass(eq=False)
class LocalSlotLease:
    """A `SlotLease` on one of this gateway's own pools."""

    _dispatcher: Dispatcher
    _upstreams: Upstreams
    _pool: Pool
    request: ScheduledRequest
    _in_background: bool = False
    _cancel_handle: CancelHandle = field(default_factory=CancelHandle)

    async def enter(self, interrupt: Interrupt, on_booking_end: Callable[[], None], *, in_background: bool) -> bool:
        if not (self.request.pays_per_token or self._pool.covers(self.request, time.monotonic())):
            return False
        self._in_background = in_background
        handle = RequestHandle(self._pool, self.request, interrupt, on_booking_end, self._cancel_handle.abort)
        await self._dispatcher.enter(handle)
        return True

    async def wait_for_slots(self) -> None:
        await self._dispatcher.wait_for_slots(self.request, in_background=self._in_background)

    @property
    def is_current(self) -> bool:
        request, replicas = self.request, self._pool.replicas
        if request.replica is None or not replicas.is_current(request.replica):
            return False
        if request.replica.host and (latest := replicas.get(request.replica.id)) and latest.info.is_untrusted:
            # Trust or the opt-in may have been withdrawn since the slots were granted.
            return request.replica.is_untrusted and self._dispatcher.has_opted_in(request.key)
        return True

    def post(self, path: str, body: bytes) -> PendingResponse:
        if not self.request.preempted_for:
            self.request.stall_detector.expect_output(self.request, time.monotonic())
        return self._cancel_handle.attach(self._upstreams.post(self.request.granted_replica, path, body, self.request))

    def withdraw(self) -> None:
        self._dispatcher.withdraw(self.request)

    def preempt(self, cause: PreemptionCause) -> None:
        self._dispatcher.preempt(self.request, cause)

    def note_unreachable(self) -> None:
        if not self.request.preempted_for:
            self._dispatcher.set_down(self._pool, self.request.granted_replica, True)

    def note_failure(self) -> None:
        self._pool.replicas.note_failure(self.request.granted_replica, time.monotonic())

    def note_cannot_continue(self) -> None:
        self.request.can_continue = False
        self._pool.replicas.note_cannot_continue(self.request.granted_replica)

    def count_busy_time(self) -> None:
        """Sets `busy_s` ahead of the release, for an answer that has ended."""
        if replica := self._pool.replicas.get(self.request.granted_replica.id):
            replica.count_busy_time(self.request, time.monotonic())

    def release(self) -> None:
        self._dispatcher.release(self.request)


class _OpenLease(NamedTuple):
    node: str
    model: str
    interrupt: Interrupt


@dataclass
class Router:
    """Opens slot leases for the requests that came through this gateway, and watches over them until they close."""

    _dispatcher: Dispatcher
    _upstreams: Upstreams
    _directory: NodeDirectory
    _remote_lease: Callable[[Peer, str, ScheduledRequest], SlotLease]
    """Makes a lease on a model's pool at another gateway, as `peers.remote_lease` does."""
    routes: Mapping[str, Route] = field(default_factory=dict)
    """These routes have every node's replicas, whereas the dispatcher's have only this node's."""
    model_names: Mapping[str, str] = field(default_factory=dict)
    _leases: dict[SlotLease, _OpenLease] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._dispatcher.is_out_of_reach = self._is_out_of_reach

    def route(self, name: str, caller: Caller) -> Route:
        """Returns the route that serves a name which a client sent, if there is one and the caller may use it."""
        if model := self.model_names.get(name):
            caller.require_model(model)
            return self.routes[model]
        for route in self._with_loras(caller):
            if (lora := route.loras.get(name)) and lora.is_open_to(caller.tenant):
                return route.through(lora)
        raise NotFound.model(name, self.names_for(caller))

    def names_for(self, caller: Caller) -> list[str]:
        loras = (lora for route in self._with_loras(caller) for lora in route.loras.values())
        models = [name for name, model in self.model_names.items() if caller.may_use(model)]
        return models + [lora.name for lora in loras if lora.is_open_to(caller.tenant)]

    def _with_loras(self, caller: Caller) -> Iterator[Route]:
        return (one for one in self.routes.values() if one.loras and not one.removed and caller.may_use(one.model))

    def has_room(self, model: str, request: ScheduledRequest) -> bool:
        own = self._dispatcher.pool(model).capacities(now_s := time.monotonic())
        return self._directory.has_room(request, self.routes[model], own, now_s)

    def batch_window(self, model: str, tenant: str) -> int:
        """Returns how many runs of the tier `batch` the tenant should have open for the model at this gateway.

        They are those that have slots, and enough that wait to fill the slots that come free before it asks again.
        Every gateway runs a part of each batch, and so keeps only its share waiting.
        """
        theirs = (lease.request for lease, opened in self._leases.items() if opened.model == model)
        running = sum(one.tenant == tenant and one.is_batch and one.replica is not None for one in theirs)
        slots = sum(replica.slots for replica in self.routes[model].replicas if replica.takes_batches)
        return running + max(_LEAST_WAITING, slots // 2 // (1 + len(self._directory.peers)))

    def is_booked(self, model: str, request: ScheduledRequest) -> bool:
        """Tells whether the request has an active booking, on any node."""
        return bool(self._dispatcher.pool(model).bookings.booked_queue(request))

    def has_another_replica(self, model: str, failed: ScheduledRequest) -> bool:
        """Tells whether a replica that answers now could take a request that its own replica has failed."""
        pool, retry = self._dispatcher.pool(model), failed.fresh_copy(avoid=failed.avoid | {failed.granted_replica.id})
        elsewhere = self._directory.better_than(self._directory.here, retry, self.routes[model], {}, time.monotonic())
        return elsewhere is not None or bool(pool.replicas_for(retry))

    def is_draining(self, model: str, replica: Replica) -> bool:
        """Tells whether the latest snapshot has this replica draining or stopping."""
        replicas = self.routes[model].replicas if model in self.routes else ()
        return any(latest.id == replica.id and latest.state in ("draining", "stopping") for latest in replicas)

    def nodes_for(self, model: str, request: ScheduledRequest) -> list[str]:
        """Returns the nodes at which the request could get slots, the best first."""
        pool = self._dispatcher.pool(model)
        if not self._directory.peers:
            return [self._directory.here]
        return self._directory.ranked(request, self.routes[model], pool.capacities(now_s := time.monotonic()), now_s)

    def open(self, node: str, model: str, request: ScheduledRequest, interrupt: Interrupt) -> SlotLease:
        """Returns a lease at that node, which has not yet entered its pool. The caller must `close` it."""
        request.entered_s = time.monotonic()
        if peer := self._directory.peers.get(node):
            lease = self._remote_lease(peer, model, request)
            self._directory.note_requested(node, model, request.slots)
        else:
            lease = LocalSlotLease(self._dispatcher, self._upstreams, self._dispatcher.pool(model), request)
        self._leases[lease] = _OpenLease(node if peer else self._directory.here, model, interrupt)
        return lease

    def close(self, lease: SlotLease) -> asyncio.Future[None] | None:
        """Releases the lease. If it returns a future, the slots are free once that is done."""
        if (opened := self._leases.pop(lease, None)) and opened.node != self._directory.here:
            self._directory.note_requested(opened.node, opened.model, -lease.request.slots)
        return lease.release()

    async def rebalance(self) -> None:
        """Runs one turn of the loop that ends slow readers, and moves requests to where they are better off."""
        await asyncio.sleep(_REBALANCE_EVERY_S)
        now_s, limit_s = time.monotonic(), self._dispatcher.config.slow_reader_timeout.total_seconds()
        for lease, (_, _, interrupt) in self._leases.items():
            if lease.request.progress.held_up_s(now_s) > limit_s:
                with isolated(interrupt):
                    interrupt(Abandoned("slow_reader", f"The answer has waited {limit_s:g} s in all to be read."))
        if self._directory.peers:
            self._move_waiting(now_s)
        for model in {opened.model for opened in self._leases.values()} & self.routes.keys():
            self._move_running(self.routes[model], now_s)

    def _is_out_of_reach(self, model: str, request: ScheduledRequest) -> bool:
        return model in self.routes and self._directory.is_out_of_reach(request, self.routes[model], time.monotonic())

    def _move_waiting(self, now_s: float) -> None:
        """Sends waiting requests to better nodes: the longest waiting first, and no more than there is capacity for."""
        served = (lease for lease, opened in self._leases.items() if opened.model in self.routes)
        waiting = [lease for lease in served if not lease.request.replica]
        models = {self._leases[lease].model for lease in waiting}
        own = {model: self._dispatcher.pools[model].capacities(now_s) for model in models}
        promised: list[tuple[str, str, int]] = []
        for lease in sorted(waiting, key=lambda lease: lease.request.arrived_s):
            (node, model, interrupt), slots = self._leases[lease], lease.request.slots
            with isolated(interrupt):
                if better := self._directory.better_than(node, lease.request, self.routes[model], own[model], now_s):
                    self._directory.note_requested(better, model, slots)
                    promised.append((better, model, slots))
                    lease.withdraw()
        for node, model, slots in promised:  # Each is counted again when it opens its lease there.
            self._directory.note_requested(node, model, -slots)

    def _move_running(self, route: Route, now_s: float) -> None:
        """Preempts spot work on replicas that are being cleared, as far as others have capacity for it.

        The rest may yet finish where it is.
        """
        if not (clearing := {replica.id: cause for replica in route.replicas if (cause := _cleared_for(replica))}):
            return
        others = tuple(replica for replica in route.replicas if replica.id not in clearing and replica.state == "ready")
        remaining = replace(route, replicas=others)
        own, moved = self._dispatcher.pools[route.model].capacities(now_s), 0
        for lease in [lease for lease in self._leases if lease.request.is_preemptible and not lease.request.booking]:
            if (replica := lease.request.granted_replica).id in clearing:
                with isolated(self._leases[lease].interrupt):
                    continuation = lease.request.fresh_copy(weights_id=replica.weights_id)
                    if self._directory.free_slots(continuation, remaining, own, now_s) > moved:
                        moved += 1
                        lease.preempt(clearing[replica.id])


def _cleared_for(replica: Replica) -> PreemptionCause | None:
    """Returns why spot work must leave this replica, if it must."""
    if replica.state == "draining":
        return "drain"
    is_about_to_begin = not replica.bookings or replica.is_changing
    return "booking" if is_about_to_begin and not is_open_to(replica, SPOT_QUEUE) else None
