"""The pools of every model, with the waiting and waking that their decisions call for."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import AbstractContextManager, asynccontextmanager, suppress
from dataclasses import replace
from functools import partial

from cluster.common.errors import Busy, Moved, NotFound, Refusal, Unauthenticated, Unavailable
from cluster.common.waiting import within
from cluster.config.schema import GatewayConfig
from cluster.protocol.callers import Caller
from cluster.protocol.gateway import Outage, Replica, Room, Route
from cluster.protocol.reconcile import Load
from serve_app.routing.entry import Entry
from serve_app.scheduler.isolation import isolated
from serve_app.scheduler.pool import Pool
from serve_app.scheduler.ticket import OWN, PauseCause, QueueReason, Ticket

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
        self.is_out_of_reach: Callable[[str, Ticket], bool] = lambda model, ticket: False
        """Its pools know only this gateway's replicas, so whoever knows the other nodes sets this."""
        self._report_soon = report_soon
        self._entries: dict[Ticket, Entry] = {}
        self._unapplied: dict[Pool, Route] = {}
        """The routes that their pools failed to take. Such a pool might give away booked room, so it admits nobody."""
        self._spare_work: dict[Ticket, tuple[Replica, asyncio.Event]] = {}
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
        for ticket, (replica, _) in self._spare_work.items():
            if not all(_lets_be(other, replica) for route in routes.values() for other in route.replicas):
                self._entries[ticket].interrupt(Yielded())

    async def enter(
        self,
        pool: Pool,
        ticket: Ticket,
        interrupt: Interrupt,
        on_booking_end: Callable[[], None] | None = None,
        hang_up: Callable[[], None] = lambda: None,
    ) -> None:
        """Into slots or a queue. Whatever comes of it, the ticket must then be released."""
        self._entries[ticket] = Entry(pool, ticket, interrupt, on_booking_end, hang_up)
        if self._spare_work and ticket.tenant != OWN:
            await self._end_spare_work(pool.devices_for(ticket))
        if route := self._unapplied.get(pool):
            self._apply(pool, route)  # failing again refuses this ticket too
        if not ticket.refusal:
            with self._isolated(pool):
                self._wake(pool, pool.enter(ticket, time.monotonic()))
                if not ticket.is_decided:
                    self._clear_room(pool)
        if ticket.refusal:
            raise ticket.refusal
        if ticket.reason in _NO_REPLICA and self._outage(pool, ticket):
            ticket.reason = "unavailable"

    async def granted(self, ticket: Ticket, *, patiently: bool = False) -> Replica:
        if not ticket.is_decided:
            await self._wait(ticket, patiently=patiently)
        if ticket.refusal:
            raise ticket.refusal
        return ticket.granted

    def longest_wait_s(self, ticket: Ticket, reason: QueueReason, *, patiently: bool) -> float:
        if ticket.is_resumed and not patiently:
            return self.limits.resume_timeout.total_seconds()
        bound = self.limits.run_timeout if patiently else self.limits.queue_timeout
        return (max(bound, self.limits.load_timeout) if reason in _MAY_LOAD else bound).total_seconds()

    def recall(self, ticket: Ticket) -> None:
        if (entry := self._entries.get(ticket)) and not ticket.is_decided:
            entry.refuse(Moved.away())

    def pause(self, ticket: Ticket, cause: PauseCause) -> None:
        entry = self._entries[ticket]
        entry.pool.pause(ticket, cause, time.monotonic())
        entry.hang_up()
        self._schedule(entry.pool)

    def break_off(self, ticket: Ticket) -> None:
        """Its run goes on as if the replica had."""
        self._entries[ticket].hang_up()

    def release(self, ticket: Ticket) -> None:
        if entry := self._entries.pop(ticket, None):
            entry.pool.leave(ticket, time.monotonic())
            self._schedule(entry.pool)

    @asynccontextmanager
    async def own_slots(self, pool: Pool, replica: Replica, slots: int, *, yields: bool) -> AsyncIterator[None]:
        """For Slotbook's own requests. Work that `yields` ends with Yielded once a tenant wants the device."""
        ticket = Ticket(OWN, slots, time.monotonic(), only=replica.id)
        if self._is_draining or (yields and self.quiet_s(replica) is None):
            raise Yielded
        try:
            async with asyncio.timeout(self.limits.run_timeout.total_seconds()) as deadline:
                await self.enter(pool, ticket, lambda refusal: None if deadline.expired() else deadline.reschedule(0))
                await self.granted(ticket)
                if yields:
                    self._spare_work[ticket] = (replica, asyncio.Event())
                else:  # a check that gets no answer shows a stall; a profile may just be long
                    ticket.pulse.expect(ticket, time.monotonic())
                yield
                ticket.pulse.heard(ticket, time.monotonic())
        except TimeoutError:
            raise Yielded from None
        finally:
            self.release(ticket)
            if yields and ticket in self._spare_work:
                self._spare_work.pop(ticket)[1].set()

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
        for ticket, entry in self._entries.items():
            if running_too or ticket.replica is None or ticket.tenant == OWN:
                entry.interrupt(refusal)

    def refuse_unserved(self, refusal: Refusal) -> None:
        """Ends the requests that wait for a replica rather than for its slots, when no news of one can come."""
        for entry in self._entries.values():
            with isolated(entry.interrupt):
                if not entry.ticket.is_decided and entry.pool.reason(entry.ticket, time.monotonic()) == "loading":
                    entry.refuse(refusal)

    def loads(self) -> dict[str, Load]:
        now_s = time.monotonic()
        return {
            replica: load for pool in self.pools.values() for replica, load in pool.loads(self._gateway, now_s).items()
        }

    def rooms(self) -> dict[str, Room]:
        return {name: room for pool in self.pools.values() for name, room in pool.rooms(time.monotonic()).items()}

    def waiting_s(self) -> dict[str, float]:
        waits = {model: pool.spot_wait_s(time.monotonic()) for model, pool in self.pools.items()}
        return {model: waited_s for model, waited_s in waits.items() if waited_s is not None}

    def _review_waiting(self, pool: Pool, is_served: bool, callers: Mapping[str, Caller]) -> None:
        for ticket in pool.waiting():
            entry, caller, model = self._entries[ticket], callers.get(ticket.key), pool.route.model
            with isolated(entry.refuse):
                if not is_served:
                    entry.interrupt(NotFound.model(model, ()))
                elif caller and caller.may_use(model):
                    ticket.weight = caller.weight
                elif caller:
                    entry.interrupt(caller.wrong_model())
                elif ticket.tenant != OWN:
                    message = "This key was revoked while the request waited."
                    entry.interrupt(Unauthenticated("invalid_api_key", message))

    def _apply(self, pool: Pool, route: Route) -> None:
        self._unapplied[pool] = route
        with self._isolated(pool):
            pool.update(route, self.limits, time.monotonic())
            del self._unapplied[pool]
            self._clear_room(pool)
            for ticket in pool.unbooked():
                self._entries[ticket].note_booking_end()
        self._schedule(pool)

    async def _end_spare_work(self, devices: set[str]) -> None:
        """Returns once its connections are closed and its slots free, which takes no round trip."""
        while work := next((item for item in self._spare_work.items() if item[1][0].devices & devices), None):
            ticket, (_, ended) = work
            self._entries[ticket].interrupt(Yielded())
            await ended.wait()

    async def _wait(self, ticket: Ticket, *, patiently: bool) -> None:
        """Past `queue_timeout` it keeps checking for an outage. A timeout names the cause as it is by then."""
        entry, bound_s = self._entries[ticket], self.longest_wait_s(ticket, ticket.reason, patiently=patiently)
        pool, until_s = entry.pool, self.longest_wait_s(ticket, "slots", patiently=patiently)
        if ticket.reason in _MAY_LOAD:
            self._report_soon()
        while True:
            with suppress(TimeoutError):
                await within(ticket.arrived_s + until_s - time.monotonic(), entry.turn.wait())
            if ticket.is_decided:
                return
            reason = pool.reason(ticket, now_s := time.monotonic())
            outage = self._outage(pool, ticket) if reason in _NO_REPLICA else None
            if until_s >= bound_s or (outage and until_s >= outage.wait_s):
                raise _timed_out(pool.route.model, ticket, until_s, reason, outage)
            until_s = min(bound_s, round(now_s - ticket.arrived_s) + _CHECK_OUTAGE_EVERY_S)

    def _outage(self, pool: Pool, ticket: Ticket) -> Outage | None:
        if (outage := pool.outage(ticket)) or not self.is_out_of_reach(pool.route.model, ticket):
            return outage
        return Outage("The node that serves it does not answer.", self.limits.queue_timeout.total_seconds())

    def _clear_room(self, pool: Pool) -> None:
        for ticket in pool.trespassers():
            if ticket.is_movable:
                self.pause(ticket, "booking")
            elif not ticket.paused:
                self._entries[ticket].interrupt(device_booked())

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
            if not entry.ticket.replica:
                entry.refuse(refusal)
        self._wake(pool, (entry.ticket for entry in entries))

    def _wake(self, pool: Pool, decided: Iterable[Ticket]) -> None:
        for ticket in decided:
            (entry := self._entries[ticket]).turn.set()
            if ticket.paused:
                entry.hang_up()
        if pool.waits_on_time and pool not in self._timed:
            self._timed.add(pool)
            asyncio.get_running_loop().call_later(_LOOK_AGAIN_S, self._look_again, pool)

    def _look_again(self, pool: Pool) -> None:
        self._timed.remove(pool)
        self._schedule(pool)


def _timed_out(model: str, ticket: Ticket, waited_s: float, reason: QueueReason, outage: Outage | None) -> Refusal:
    if ticket.is_resumed:
        return resume_timeout(model, waited_s)
    cause = "had no replica for this request" if outage else _CAUSES.get(reason, "had no room for this request")
    return Busy(
        "queue_timeout",
        f"{model} {cause} after {waited_s:g} s. {outage.reason if outage else 'Try again shortly.'}",
        headers={"x-slotbook-queue-reason": "unavailable" if outage else reason},
    )


def _lets_be(other: Replica, measured: Replica) -> bool:
    """Whether spare work on one replica can go on beside another, or beside itself as it now is."""
    settled = other.state in ("ready", "failed") and not other.is_changing
    return settled or not other.devices & measured.devices
