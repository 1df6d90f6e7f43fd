"""The pools of every model, with the waiting and waking that their decisions call for."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import AbstractContextManager, asynccontextmanager, suppress
from dataclasses import replace
from functools import partial

from cluster.common.errors import Busy, Moved, NotFound, Refusal, Unauthenticated, Unavailable
from cluster.common.event_loop import within
from cluster.config.gateway import GatewayConfig
from cluster.protocol.callers import Caller
from cluster.protocol.heartbeat import SlotCapacity
from cluster.protocol.reconcile import ReplicaLoad
from cluster.protocol.snapshot import Replica, Route, RouteOutage
from serve_app.routing.entry import Entry
from serve_app.scheduler.isolation import isolated
from serve_app.scheduler.pool import Pool
from serve_app.scheduler.request import INTERNAL_TENANT, PreemptionCause, QueueReason, ScheduledRequest

Interrupt = Callable[[Refusal], None]

_LOOK_AGAIN_S = 0.01
_CHECK_OUTAGE_EVERY_S = 1
_NO_REPLICA = ("loading", "restarting")
_MAY_LOAD = ("loading", "unavailable")
_CAUSES = {"loading": "was not yet loaded", "restarting": "was still restarting or not answering"}


class Yielded(Refusal):
    """Slotbook's own request gave way."""

    def __init__(self) -> None:
        super().__init__("yielded", "It gave way to a tenant.")


def device_booked() -> Unavailable:
    return Unavailable("device_booked", "The device was needed for a booking. Send the request again.")


def resume_timeout(model: str, bound_s: float) -> Unavailable:
    message = f"The answer was interrupted, and no replica of {model} could continue it in {bound_s:g} s. Ask again."
    return Unavailable("resume_timeout", message)


class Dispatcher:
    def __init__(self, gateway: str, report_soon: Callable[[], None]) -> None:
        self._gateway = gateway
        self.pools: dict[str, Pool] = {}
        self.limits = GatewayConfig()
        self.is_out_of_reach: Callable[[str, ScheduledRequest], bool] = lambda model, request: False
        """Its pools know only this gateway's replicas, so whoever knows the other nodes sets this."""
        self._report_soon = report_soon
        self._entries: dict[ScheduledRequest, Entry] = {}
        self._unapplied: dict[Pool, Route] = {}
        """The routes that their pools failed to take. Such a pool might give away booked room, so it admits nobody."""
        self._spare_work: dict[ScheduledRequest, tuple[Replica, asyncio.Event]] = {}
        self._timed: set[Pool] = set()
        self._is_draining = False

    def models(self) -> list[str]:
        return [name for name, pool in self.pools.items() if not pool.route.removed]

    def pool(self, model: str) -> Pool:
        if model not in self.pools or self.pools[model].route.removed:
            raise NotFound.model(model, self.models())
        return self.pools[model]

    def update(self, routes: Mapping[str, Route], limits: GatewayConfig, callers: Iterable[Caller]) -> None:
        self.limits, now_s = limits, time.monotonic()
        by_key = {caller.key: caller for caller in callers}
        for model, pool in self.pools.items():
            with self._isolated(pool):
                self._review_waiting(pool, model in routes and not routes[model].removed, by_key)
        self.pools = {
            model: self.pools.get(model) or Pool(replace(route, replicas=(), holds=()), limits, now_s)
            for model, route in routes.items()
        }
        self._unapplied.clear()
        for model, pool in self.pools.items():
            self._apply(pool, routes[model])
        for request, (replica, _) in self._spare_work.items():
            if not all(_lets_be(other, replica) for route in routes.values() for other in route.replicas):
                self._entries[request].interrupt(Yielded())

    async def enter(
        self,
        pool: Pool,
        request: ScheduledRequest,
        interrupt: Interrupt,
        on_booking_end: Callable[[], None] | None = None,
        hang_up: Callable[[], None] = lambda: None,
    ) -> None:
        """Into slots or a queue. Whatever comes of it, the ticket must then be released."""
        self._entries[request] = Entry(pool, request, interrupt, on_booking_end, hang_up)
        if self._spare_work and request.tenant != INTERNAL_TENANT:
            await self._end_spare_work(pool.devices_for(request))
        if route := self._unapplied.get(pool):
            self._apply(pool, route)  # failing again refuses this ticket too
        if not request.refusal:
            with self._isolated(pool):
                self._wake(pool, pool.enter(request, time.monotonic()))
                if not request.is_decided:
                    self._clear_room(pool)
        if request.refusal:
            raise request.refusal
        if request.reason in _NO_REPLICA and self._outage(pool, request):
            request.reason = "unavailable"

    async def granted(self, request: ScheduledRequest, *, in_background: bool = False) -> Replica:
        if not request.is_decided:
            await self._wait(request, in_background=in_background)
        if request.refusal:
            raise request.refusal
        return request.granted

    def longest_wait_s(self, request: ScheduledRequest, reason: QueueReason, *, in_background: bool) -> float:
        if request.is_resumed and not in_background:
            return self.limits.resume_timeout.total_seconds()
        bound = self.limits.run_timeout if in_background else self.limits.queue_timeout
        return (max(bound, self.limits.load_timeout) if reason in _MAY_LOAD else bound).total_seconds()

    def recall(self, request: ScheduledRequest) -> None:
        if (entry := self._entries.get(request)) and not request.is_decided:
            entry.refuse(Moved.away())

    def pause(self, request: ScheduledRequest, cause: PreemptionCause) -> None:
        entry = self._entries[request]
        entry.pool.pause(request, cause, time.monotonic())
        entry.hang_up()
        self._schedule(entry.pool)

    def break_off(self, request: ScheduledRequest) -> None:
        """Its run goes on as if the replica had."""
        self._entries[request].hang_up()

    def release(self, request: ScheduledRequest) -> None:
        if entry := self._entries.pop(request, None):
            entry.pool.leave(request, time.monotonic())
            self._schedule(entry.pool)

    @asynccontextmanager
    async def own_slots(self, pool: Pool, replica: Replica, slots: int, *, yields: bool) -> AsyncIterator[None]:
        """For Slotbook's own requests. Work that `yields` ends with Yielded once a tenant wants the device."""
        request = ScheduledRequest(INTERNAL_TENANT, slots, time.monotonic(), only_replica=replica.id)
        if self._is_draining or (yields and self.quiet_s(replica) is None):
            raise Yielded
        try:
            async with asyncio.timeout(self.limits.run_timeout.total_seconds()) as deadline:
                await self.enter(pool, request, lambda refusal: None if deadline.expired() else deadline.reschedule(0))
                await self.granted(request)
                if yields:
                    self._spare_work[request] = (replica, asyncio.Event())
                else:  # a check that gets no answer shows a stall; a profile may just be long
                    request.stall_detector.expect_output(request, time.monotonic())
                yield
                request.stall_detector.note_output(request, time.monotonic())
        except TimeoutError:
            raise Yielded from None
        finally:
            self.release(request)
            if yields and request in self._spare_work:
                self._spare_work.pop(request)[1].set()

    def quiet_s(self, replica: Replica) -> float | None:
        """How long no model has needed this replica's devices; None while one does."""
        times = [pool.quiet_s(replica.devices, time.monotonic()) for pool in self.pools.values()]
        return None if None in times else min(filter(None, times), default=0)

    def set_rejected(self, pool: Pool, replica: Replica, rejected: bool) -> None:
        pool.members.set_rejected(replica, rejected)
        self._schedule(pool)

    def set_down(self, pool: Pool, replica: Replica, down: bool) -> None:
        pool.members.set_down(replica, down)
        self._schedule(pool)

    def turn_away(self, refusal: Refusal, *, running_too: bool) -> None:
        self._is_draining = True
        for request, entry in self._entries.items():
            if running_too or request.replica is None or request.tenant == INTERNAL_TENANT:
                entry.interrupt(refusal)

    def refuse_unserved(self, refusal: Refusal) -> None:
        """Ends the requests that wait for a replica rather than for its slots, when no news of one can come."""
        for entry in self._entries.values():
            with isolated(entry.interrupt):
                if not entry.request.is_decided and entry.pool.reason(entry.request, time.monotonic()) == "loading":
                    entry.refuse(refusal)

    def loads(self) -> dict[str, ReplicaLoad]:
        now_s = time.monotonic()
        return {
            replica: load for pool in self.pools.values() for replica, load in pool.loads(self._gateway, now_s).items()
        }

    def capacities(self) -> dict[str, SlotCapacity]:
        return {name: room for pool in self.pools.values() for name, room in pool.capacities(time.monotonic()).items()}

    def waiting_s(self) -> dict[str, float]:
        waits = {model: pool.spot_wait_s(time.monotonic()) for model, pool in self.pools.items()}
        return {model: waited_s for model, waited_s in waits.items() if waited_s is not None}

    def _review_waiting(self, pool: Pool, is_served: bool, callers: Mapping[str, Caller]) -> None:
        for request in pool.waiting():
            entry, caller, model = self._entries[request], callers.get(request.key), pool.route.model
            with isolated(entry.refuse):
                if not is_served:
                    entry.interrupt(NotFound.model(model, ()))
                elif caller and caller.may_use(model):
                    request.weight = caller.weight
                elif caller:
                    entry.interrupt(caller.wrong_model())
                elif request.tenant != INTERNAL_TENANT:
                    message = "This key was revoked while the request waited."
                    entry.interrupt(Unauthenticated("invalid_api_key", message))

    def _apply(self, pool: Pool, route: Route) -> None:
        self._unapplied[pool] = route
        with self._isolated(pool):
            pool.update(route, self.limits, time.monotonic())
            del self._unapplied[pool]
            self._clear_room(pool)
            for request in pool.unbooked():
                self._entries[request].note_booking_end()
        self._schedule(pool)

    async def _end_spare_work(self, devices: set[str]) -> None:
        """Returns once its connections are closed and its slots free, which takes no round trip."""
        while work := next((item for item in self._spare_work.items() if item[1][0].devices & devices), None):
            request, (_, ended) = work
            self._entries[request].interrupt(Yielded())
            await ended.wait()

    async def _wait(self, request: ScheduledRequest, *, in_background: bool) -> None:
        """Past `queue_timeout` it keeps checking for an outage. A timeout names the cause as it is by then."""
        entry, bound_s = (
            self._entries[request],
            self.longest_wait_s(request, request.reason, in_background=in_background),
        )
        pool, until_s = entry.pool, self.longest_wait_s(request, "slots", in_background=in_background)
        if request.reason in _MAY_LOAD:
            self._report_soon()
        while True:
            with suppress(TimeoutError):
                await within(request.arrived_s + until_s - time.monotonic(), entry.turn.wait())
            if request.is_decided:
                return
            reason = pool.reason(request, now_s := time.monotonic())
            outage = self._outage(pool, request) if reason in _NO_REPLICA else None
            if until_s >= bound_s or (outage and until_s >= outage.wait_s):
                raise _timed_out(pool.route.model, request, until_s, reason, outage)
            until_s = min(bound_s, round(now_s - request.arrived_s) + _CHECK_OUTAGE_EVERY_S)

    def _outage(self, pool: Pool, request: ScheduledRequest) -> RouteOutage | None:
        if (outage := pool.outage(request)) or not self.is_out_of_reach(pool.route.model, request):
            return outage
        return RouteOutage("The node that serves it does not answer.", self.limits.queue_timeout.total_seconds())

    def _clear_room(self, pool: Pool) -> None:
        for request in pool.trespassers():
            if request.is_preemptible:
                self.pause(request, "booking")
            elif not request.preempted_for:
                self._entries[request].interrupt(device_booked())

    def _schedule(self, pool: Pool) -> None:
        with self._isolated(pool):
            self._wake(pool, pool.schedule(time.monotonic()))

    def _isolated(self, pool: Pool) -> AbstractContextManager[None]:
        """For a failure that the pool could not put down to one ticket. It ends the pool's waiting requests."""
        return isolated(partial(self._refuse_waiting, pool))

    def _refuse_waiting(self, pool: Pool, refusal: Refusal) -> None:
        """Whatever the pool decided before it failed has been told to nobody, so that is done here as well."""
        entries = [entry for entry in self._entries.values() if entry.pool is pool]
        for entry in entries:
            if not entry.request.replica:
                entry.refuse(refusal)
        self._wake(pool, (entry.request for entry in entries))

    def _wake(self, pool: Pool, decided: Iterable[ScheduledRequest]) -> None:
        for request in decided:
            (entry := self._entries[request]).turn.set()
            if request.preempted_for:
                entry.hang_up()
        if pool.waits_on_time and pool not in self._timed:
            self._timed.add(pool)
            asyncio.get_running_loop().call_later(_LOOK_AGAIN_S, self._look_again, pool)

    def _look_again(self, pool: Pool) -> None:
        self._timed.remove(pool)
        self._schedule(pool)


def _timed_out(
    model: str, request: ScheduledRequest, waited_s: float, reason: QueueReason, outage: RouteOutage | None
) -> Refusal:
    if request.is_resumed:
        return resume_timeout(model, waited_s)
    cause = "had no replica for this request" if outage else _CAUSES.get(reason, "had no room for this request")
    return Busy(
        "queue_timeout",
        f"{model} {cause} after {waited_s:g} s. {outage.reason if outage else 'Try fresh_copy shortly.'}",
        headers={"x-slotbook-queue-reason": "unavailable" if outage else reason},
    )


def _lets_be(other: Replica, measured: Replica) -> bool:
    """Whether spare work on one replica can go on beside another, or beside itself as it now is."""
    settled = other.state in ("ready", "failed") and not other.is_changing
    return settled or not other.devices & measured.devices
