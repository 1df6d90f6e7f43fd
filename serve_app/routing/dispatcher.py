"""Runs this gateway's scheduler: it keeps a pool for each model, and does the waiting and waking that they call for.

The pools are pure, so the clock, the timeouts and the callbacks into runs are all here. A request goes through `enter`,
`wait_for_slots` and `release`, by way of a `LocalSlotLease`.
"""

import asyncio
import math
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, asynccontextmanager, suppress
from dataclasses import replace
from functools import partial

from cluster.common.errors import Busy, Moved, NotFound, Refusal, Unauthenticated, Unavailable
from cluster.common.event_loop import within
from cluster.config.schema import GatewayConfig
from cluster.protocol.callers import Caller
from cluster.protocol.heartbeat import HeldSlots, SlotCapacity
from cluster.protocol.reconcile import ReplicaLoad
from cluster.protocol.snapshot import Replica, Route, RouteOutage
from serve_app.routing.request_handle import RequestHandle
from serve_app.scheduler.pool import Pool
from serve_app.scheduler.request import INTERNAL_TENANT, PreemptionCause, QueueReason, ScheduledRequest, isolated

_CHECK_OUTAGE_EVERY_S = 1
_MEASURING_PAUSE_S = 1.5
"""Batch work stays away this long after a measurement, by when the next one has begun if there is one."""
_NO_REPLICA = ("loading", "restarting")
_MAY_LOAD = ("loading", "unavailable")
_TIMEOUT_CAUSES = {
    "loading": "was not yet loaded",
    "restarting": "was still restarting or not answering",
    "seat_input": "had not taken this prompt, which is beyond your seat's size or its budget of input,",
}


class GaveWay(Refusal):
    """One of Slotbook's own requests was ended, because a tenant wanted the device."""

    def __init__(self) -> None:
        super().__init__("yielded", "It gave way to a tenant.")


def device_booked() -> Unavailable:
    return Unavailable("device_booked", "The device was needed for a booking. Send the request again.")


def resume_timeout(model: str, bound_s: float) -> Unavailable:
    message = f"The answer was interrupted, and no replica of {model} could continue it in {bound_s:g} s. Ask again."
    return Unavailable("resume_timeout", message)


class Dispatcher:
    """Keeps the pools, and a handle on each request that has entered one of them."""

    def __init__(self, gateway: str, heartbeat_soon: Callable[[], None]) -> None:
        self.pools: dict[str, Pool] = {}
        self.config = GatewayConfig()
        self.is_out_of_reach: Callable[[str, ScheduledRequest], bool] = lambda model, request: False
        """The pools know only this gateway's replicas, so the router, which knows the other nodes, sets this."""
        self._gateway = gateway
        self._heartbeat_soon = heartbeat_soon
        self._callers: Mapping[str, Caller] = {}
        self._handles: dict[ScheduledRequest, RequestHandle] = {}
        self._unapplied: dict[Pool, Route] = {}
        """These pools failed to take their routes. Such a pool might give away booked capacity, so it admits nobody."""
        self._best_effort: dict[ScheduledRequest, asyncio.Event] = {}
        """Slotbook's own running requests that give way to tenants. Each one's event is set once it has ended."""
        self._timers: set[tuple[Pool, float]] = set()
        self._is_draining = False
        self.is_retired = False
        """The node's next gateway grants its slots now."""
        self._inherited: Sequence[HeldSlots] = ()

    def models(self) -> list[str]:
        return [name for name, pool in self.pools.items() if not pool.route.removed]

    def pool(self, model: str) -> Pool:
        """Returns the model's pool, or raises NotFound."""
        if model not in self.pools or self.pools[model].route.removed:
            raise NotFound.model(model, self.models())
        return self.pools[model]

    def latest(self, caller: Caller) -> Caller:
        """Returns the caller with the settings that it has now, since a run may wait or last for many minutes."""
        return self._callers.get(caller.key, caller)

    def has_opted_in(self, key: str) -> bool:
        """Tells whether the key's tenant lets untrusted hosts serve it, by this gateway's latest snapshot."""
        return bool((caller := self._callers.get(key)) and caller.untrusted_hosts)

    # These methods follow one request.

    async def enter(self, handle: RequestHandle) -> None:
        """Puts the request into slots or a queue. Whatever comes of it, the request must then be released."""
        pool, request = handle.pool, handle.request
        self._handles[request] = handle
        if self._best_effort and request.tenant != INTERNAL_TENANT and not request.is_batch:
            await self._end_best_effort_work({d for r in pool.replicas_for(request) for d in r.info.devices})
        if self.is_retired:
            raise Moved.away()
        if route := self._unapplied.get(pool):
            self._apply(pool, route)  # If this fails again, it refuses this request too.
        if not request.refusal:
            with self._isolated(pool):
                self._wake(pool, pool.enter(request, time.monotonic()))
                if not request.is_decided:
                    self._evict_victims(pool)
        if request.refusal:
            raise request.refusal
        if request.reason in _NO_REPLICA and self._outage(pool, request):
            request.reason = "unavailable"

    async def wait_for_slots(self, request: ScheduledRequest, *, in_background: bool = False) -> None:
        """Waits until the request has slots, or raises its refusal."""
        if not request.is_decided:
            await self._wait(request, in_background=in_background)
        if request.refusal:
            raise request.refusal

    def release(self, request: ScheduledRequest) -> None:
        if handle := self._handles.pop(request, None):
            handle.pool.leave(request, time.monotonic())
            self._schedule(handle.pool)

    def withdraw(self, request: ScheduledRequest) -> None:
        """Ends the request's wait with Moved, so that it can try another node. One that has slots keeps them."""
        if (handle := self._handles.get(request)) and not request.is_decided:
            handle.refuse(Moved.away())

    def preempt(self, request: ScheduledRequest, cause: PreemptionCause) -> None:
        """Frees the request's slots and closes its connection in one instant. To its run, that looks like a crash."""
        handle = self._handles[request]
        handle.pool.preempt(request, cause, time.monotonic())
        handle.abort_upstream()
        self._schedule(handle.pool)

    def abort_upstream(self, request: ScheduledRequest) -> None:
        """Closes the request's connection, and leaves it to the run to give back the slots."""
        self._handles[request].abort_upstream()

    def longest_wait_s(self, request: ScheduledRequest, reason: QueueReason, *, in_background: bool) -> float:
        """Returns how long the request may wait for this reason. A background run may wait for all of its time."""
        if request.deadline_s is not None:  # Its run ends first, with a reason of its own.
            return request.deadline_s - request.arrived_s + _CHECK_OUTAGE_EVERY_S
        if request.is_resumed and not in_background:
            return self.config.resume_timeout.total_seconds()
        bound = self.config.run_timeout if in_background else self.config.queue_timeout
        return (max(bound, self.config.load_timeout) if reason in _MAY_LOAD else bound).total_seconds()

    # These methods serve the probes and checks in `health`.

    @asynccontextmanager
    async def internal_slots(
        self, pool: Pool, replica: Replica, slots: int, *, best_effort: bool
    ) -> AsyncIterator[None]:
        """Holds slots for Slotbook's own requests. Best-effort work gets GaveWay once a tenant wants the device."""
        request = ScheduledRequest(INTERNAL_TENANT, slots, time.monotonic(), only_replica=replica.id)
        if self._is_draining or self.is_retired or (best_effort and self.idle_s(replica) is None):
            raise GaveWay
        if best_effort and self._clear_batches(replica, math.inf):
            self._clear_batches(replica, _MEASURING_PAUSE_S)
            raise GaveWay  # The engine has yet to finish the step that it is in.
        try:
            async with asyncio.timeout(self.config.run_timeout.total_seconds()) as deadline:
                handle = RequestHandle(pool, request, lambda _: None if deadline.expired() else deadline.reschedule(0))
                await self.enter(handle)
                await self.wait_for_slots(request)
                if best_effort:
                    self._best_effort[request] = asyncio.Event()
                else:  # A check that gets no answer shows a stall, whereas a profile may just be long.
                    request.stall_detector.expect_output(request, time.monotonic())
                yield
                request.stall_detector.note_output(request, time.monotonic())
        except TimeoutError:
            raise GaveWay from None
        finally:
            if best_effort:
                self._clear_batches(replica, _MEASURING_PAUSE_S)
            self.release(request)
            if ended := self._best_effort.pop(request, None):
                ended.set()

    def idle_s(self, replica: Replica) -> float | None:
        """Returns how long no model has needed this replica's devices, or None while one does."""
        times = [pool.idle_s(replica.devices, time.monotonic()) for pool in self.pools.values()]
        return None if None in times else min(filter(None, times), default=0)

    def set_rejected(self, pool: Pool, replica: Replica, is_rejected: bool) -> None:
        pool.replicas.set_rejected(replica, is_rejected)
        self._schedule(pool)

    def set_down(self, pool: Pool, replica: Replica, is_down: bool) -> None:
        pool.replicas.set_down(replica, is_down)
        self._schedule(pool)

    # These methods serve the gateway's snapshots and heartbeats.

    def update(self, routes: Mapping[str, Route], config: GatewayConfig, callers: Mapping[str, Caller]) -> None:
        """Applies a snapshot, whose routes must have only this gateway's replicas. Callers are by their keys' ids."""
        self.config, now_s = config, time.monotonic()
        self._callers = callers
        for model, pool in self.pools.items():
            with self._isolated(pool):
                self._recheck_waiting(pool, model in routes and not routes[model].removed)
        # A new pool starts empty, so that a route which cannot be applied fails in `_apply`, for its model alone.
        self.pools = {
            model: self.pools.get(model) or Pool(replace(route, replicas=(), bookings=()), config, now_s)
            for model, route in routes.items()
        }
        self._unapplied.clear()
        for model, pool in self.pools.items():
            pool.has_busy_neighbour = partial(self._has_busy_neighbour, pool)
            self._apply(pool, routes[model])
        for request in self._best_effort:
            if any(_disturbs(other, request.granted_replica) for route in routes.values() for other in route.replicas):
                self._handles[request].interrupt(GaveWay())

    def drain(self, refusal: Refusal, *, running_too: bool) -> None:
        """Ends the waiting requests and Slotbook's own, and starts no more of the latter."""
        self._is_draining = True
        for request, handle in self._handles.items():
            if running_too or request.replica is None or request.tenant == INTERNAL_TENANT:
                handle.interrupt(refusal)

    def retire(self) -> None:
        """Sends the waiting requests to the node's next gateway, and those too that it could not preempt."""
        self.is_retired = True
        for request, handle in self._handles.items():
            if request.tenant == INTERNAL_TENANT:
                handle.interrupt(GaveWay())
            self.withdraw(request)
        replicas = (replica for pool in self.pools.values() for replica in pool.replicas)
        for request in [one for replica in replicas for one in (*replica.borrowers, *replica.batch)]:
            self.preempt(request, "drain")

    def held_slots(self) -> HeldSlots:
        replicas = (replica for pool in self.pools.values() for replica in pool.replicas)
        return {replica.info.id: held for replica in replicas if (held := replica.held_slots())}

    def inherit(self, held: Sequence[HeldSlots]) -> None:
        """Keeps the slots that the node's retired gateways still hold from being granted again."""
        if held != self._inherited:
            self._inherited = held
            for pool in self.pools.values():
                self._count_inherited(pool)
                self._schedule(pool)

    def refuse_awaiting_load(self, refusal: Refusal) -> None:
        """Ends the requests that wait for a replica to load, for when no snapshot can come to announce one."""
        for request, handle in self._handles.items():
            with isolated(handle.interrupt):
                if not request.is_decided and handle.pool.reason(request, time.monotonic()) == "loading":
                    handle.refuse(refusal)

    def loads(self) -> dict[str, ReplicaLoad]:
        now_s = time.monotonic()
        return {name: load for pool in self.pools.values() for name, load in pool.loads(self._gateway, now_s).items()}

    def capacities(self) -> dict[str, SlotCapacity]:
        return {name: free for pool in self.pools.values() for name, free in pool.capacities(time.monotonic()).items()}

    def new_conversations(self, node: str) -> tuple[tuple[str, int], ...]:
        return tuple((model, one) for model, pool in self.pools.items() for one in pool.new_conversations(node))

    def waiting_s(self, *, only_opted_in: bool = False) -> dict[str, float]:
        """Returns how long each model's oldest spot request has lacked an engine."""
        waits = {model: pool.spot_wait_s(time.monotonic(), only_opted_in) for model, pool in self.pools.items()}
        return {model: waited_s for model, waited_s in waits.items() if waited_s is not None}

    def batch_backlog_s(self, *, only_opted_in: bool = False) -> dict[str, float]:
        now_s = time.monotonic()
        waits = {model: pool.batch_backlog_s(now_s, only_opted_in) for model, pool in self.pools.items() if pool.batch}
        return {model: waited_s for model, waited_s in waits.items() if waited_s is not None}

    def _has_busy_neighbour(self, pool: Pool, replica: Replica) -> bool:
        others = (one for other in self.pools.values() if other is not pool for one in other.replicas)
        return any(one.is_busy and one.info.devices & replica.devices for one in others)

    def _clear_batches(self, measured: Replica, for_s: float) -> bool:
        """Keeps batch work off the replica's devices for this long, and tells whether any had to be preempted."""
        had_batches = False
        for pool in self.pools.values():
            for replica in pool.replicas:
                if replica.info.id == measured.id or replica.info.devices & measured.devices:
                    replica.measured_until_s = time.monotonic() + for_s
                    if replica.batch:
                        had_batches = True
                        self._schedule(pool)
        return had_batches

    def _recheck_waiting(self, pool: Pool, is_served: bool) -> None:
        """Ends the waiting requests whose model or key has gone, and gives the others their tenants' new settings."""
        for request in pool.waiting():
            handle, caller, model = self._handles[request], self._callers.get(request.key), pool.route.model
            with isolated(handle.refuse):
                if not is_served:
                    handle.interrupt(NotFound.model(model, ()))
                elif caller and caller.may_use(model):
                    request.weight, request.keep_in_cluster = caller.weight, caller.keep_in_cluster
                    if request.untrusted_hosts != caller.untrusted_hosts:  # Its run chooses a node anew.
                        request.untrusted_hosts = False
                        handle.refuse(Moved.away())
                elif caller:
                    handle.interrupt(caller.wrong_model(model))
                elif request.key:
                    message = "This key was revoked while the request waited."
                    handle.interrupt(Unauthenticated("invalid_api_key", message))

    def _apply(self, pool: Pool, route: Route) -> None:
        self._unapplied[pool] = route
        with self._isolated(pool):
            pool.update(route, self.config, time.monotonic())
            self._count_inherited(pool)
            del self._unapplied[pool]
            self._evict_victims(pool)
            for request in pool.past_their_booking():
                self._handles[request].note_booking_end()
        self._schedule(pool)

    def _count_inherited(self, pool: Pool) -> None:
        for replica in pool.replicas:
            replica.inherit(sum((Counter(held.get(replica.info.id)) for held in self._inherited), Counter()))

    async def _end_best_effort_work(self, devices: set[str]) -> None:
        """Ends the best-effort work on these devices, and waits for its slots, which takes no round trip."""
        while request := next((r for r in self._best_effort if r.granted_replica.devices & devices), None):
            self._handles[request].interrupt(GaveWay())
            await self._best_effort[request].wait()

    async def _wait(self, request: ScheduledRequest, *, in_background: bool) -> None:
        """Waits until the request is decided, or raises a timeout that names the cause as it is by then.

        A request that may wait beyond `queue_timeout` is checked for an outage every second from then on.
        """
        handle = self._handles[request]
        bound_s = self.longest_wait_s(request, request.reason, in_background=in_background)
        pool, until_s = handle.pool, self.longest_wait_s(request, "slots", in_background=in_background)
        if request.reason in _MAY_LOAD:
            self._heartbeat_soon()
        while True:
            with suppress(TimeoutError):
                await within(request.arrived_s + until_s - time.monotonic(), handle.decided.wait())
            if request.is_decided:
                return
            reason = pool.reason(request, now_s := time.monotonic())
            outage = self._outage(pool, request) if reason in _NO_REPLICA else None
            if until_s >= bound_s or (outage and until_s >= outage.wait_s):
                raise _timed_out(pool.route.model, request, until_s, reason, outage)
            until_s = min(bound_s, round(now_s - request.arrived_s) + _CHECK_OUTAGE_EVERY_S)

    def _outage(self, pool: Pool, request: ScheduledRequest) -> RouteOutage | None:
        if (outage := pool.bookings.outage(request)) or not self.is_out_of_reach(pool.route.model, request):
            return outage
        return RouteOutage("The node that serves it does not answer.", self.config.queue_timeout.total_seconds())

    def _evict_victims(self, pool: Pool) -> None:
        """Preempts the requests that are in a booking's way, and ends those that could not be continued."""
        for request in pool.victims():
            if request.is_preemptible:
                self.preempt(request, "booking")
            elif not request.preempted_for:
                self._handles[request].interrupt(device_booked())

    def _schedule(self, pool: Pool) -> None:
        with self._isolated(pool):
            self._wake(pool, pool.schedule(time.monotonic()))

    def _isolated(self, pool: Pool) -> AbstractContextManager[None]:
        """Catches a failure that the pool could not put down to one request, and ends the pool's waiting requests."""
        return isolated(partial(self._refuse_waiting, pool))

    def _refuse_waiting(self, pool: Pool, refusal: Refusal) -> None:
        """Refuses a failed pool's waiting requests, and wakes those that it had decided before it failed."""
        handles = [handle for handle in self._handles.values() if handle.pool is pool]
        for handle in handles:
            if not handle.request.replica:
                handle.refuse(refusal)
        self._wake(pool, (handle.request for handle in handles))

    def _wake(self, pool: Pool, decided: Iterable[ScheduledRequest]) -> None:
        """Tells these requests' runs what the pool has decided, and sets the pool's timer if it needs one."""
        for request in decided:
            (handle := self._handles[request]).decided.set()
            if request.preempted_for:
                handle.abort_upstream()
        if (timer_s := pool.timer_s) and (pool, timer_s) not in self._timers:
            self._timers.add((pool, timer_s))
            asyncio.get_running_loop().call_later(timer_s, self._on_timer, pool, timer_s)

    def _on_timer(self, pool: Pool, timer_s: float) -> None:
        self._timers.remove((pool, timer_s))
        self._schedule(pool)


def _timed_out(
    model: str, request: ScheduledRequest, waited_s: float, reason: QueueReason, outage: RouteOutage | None
) -> Refusal:
    if request.is_resumed:
        return resume_timeout(model, waited_s)
    cause = "had no replica for this request" if outage else _TIMEOUT_CAUSES.get(reason, "had no room for this request")
    return Busy(
        "queue_timeout",
        f"{model} {cause} after {waited_s:g} s. {outage.reason if outage else 'Try again shortly.'}",
        headers={"x-slotbook-queue-reason": "unavailable" if outage else reason},
    )


def _disturbs(other: Replica, measured: Replica) -> bool:
    """Tells whether a replica on the same devices is changing, which ends best-effort work. It may be the same one."""
    is_settled = other.state in ("ready", "failed") and not other.is_changing
    return not is_settled and bool(other.devices & measured.devices)
