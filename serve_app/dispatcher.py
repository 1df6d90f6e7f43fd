"""The pools of every model, with the waiting and waking that their decisions call for."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager

from cluster.config import GatewayConfig
from cluster.errors import Busy, NotFound, Refusal, Unavailable
from cluster.ledger.messages import Replica, Route
from cluster.reconcile.state import Load
from serve_app.admission.member import OWN, Ticket
from serve_app.admission.pool import Pool

Interrupt = Callable[[Refusal], None]


class Yielded(Refusal):
    """Slotbook's own request gave way."""

    def __init__(self) -> None:
        super().__init__("yielded", "It gave way to a tenant.")


class Dispatcher:
    def __init__(self, gateway: str, report_soon: Callable[[], None]) -> None:
        self._gateway = gateway
        self.pools: dict[str, Pool] = {}
        self.limits = GatewayConfig()
        self._report_soon = report_soon
        self._turns: dict[Ticket, asyncio.Event] = {}
        self._interrupts: dict[Ticket, Interrupt] = {}
        self._on_booking_end: dict[Ticket, Callable[[], None]] = {}
        self._spare_work: dict[Ticket, tuple[Replica, asyncio.Event]] = {}
        self._is_draining = False

    def models(self) -> list[str]:
        return [name for name, pool in self.pools.items() if not pool.route.removed]

    def pool(self, model: str) -> Pool:
        if model not in self.pools or self.pools[model].route.removed:
            raise NotFound.model(model, self.models())
        return self.pools[model]

    def update(self, routes: Mapping[str, Route], limits: GatewayConfig) -> None:
        self.limits, now_s = limits, time.monotonic()
        for name, pool in self.pools.items():
            for ticket in pool.waiting() if name not in routes or routes[name].removed else ():
                self._interrupts[ticket](NotFound.model(name, ()))
        self.pools = {name: pool for name, pool in self.pools.items() if name in routes}
        for name, route in routes.items():
            pool = self.pools.setdefault(name, Pool(route, limits.queue_size, now_s))
            pool.update(route, limits.queue_size, now_s)
            self._clear_room(pool)
            for ticket in self._on_booking_end.keys() & pool.unbooked():
                self._on_booking_end.pop(ticket)()
            self._wake(pool)
        for ticket, (replica, _) in self._spare_work.items():
            if not all(_lets_be(other, replica) for route in routes.values() for other in route.replicas):
                self._interrupts[ticket](Yielded())

    async def acquire(
        self, pool: Pool, ticket: Ticket, interrupt: Interrupt, on_booking_end: Callable[[], None] = lambda: None
    ) -> Replica:
        """Whatever comes of it, the ticket must then be released."""
        self._interrupts[ticket], self._on_booking_end[ticket] = interrupt, on_booking_end
        if self._spare_work and ticket.tenant != OWN:
            await self._end_spare_work(pool.devices_for(ticket))
        pool.enter(ticket, time.monotonic())
        if ticket.replica is None:
            self._clear_room(pool)
            await self._wait(pool, ticket)
        if ticket.refusal:
            raise ticket.refusal
        assert ticket.replica is not None
        return ticket.replica

    def release(self, pool: Pool, ticket: Ticket) -> None:
        self._interrupts.pop(ticket, None)
        self._on_booking_end.pop(ticket, None)
        self._turns.pop(ticket, None)
        pool.leave(ticket, time.monotonic())
        self._wake(pool)

    @asynccontextmanager
    async def own_slots(self, pool: Pool, replica: Replica, slots: int, *, yields: bool) -> AsyncIterator[None]:
        """For Slotbook's own requests. Work that `yields` ends with Yielded once a tenant wants the device."""
        ticket = Ticket(OWN, slots, time.monotonic(), only=replica.id)
        if self._is_draining or (yields and self.quiet_s(replica) is None):
            raise Yielded
        try:
            async with asyncio.timeout(self.limits.run_timeout.total_seconds()) as deadline:
                await self.acquire(pool, ticket, lambda refusal: None if deadline.expired() else deadline.reschedule(0))
                if yields:
                    self._spare_work[ticket] = (replica, asyncio.Event())
                else:  # a check that gets no answer shows a stall; a profile may just be long
                    ticket.pulse.expect(ticket, time.monotonic())
                yield
                ticket.pulse.heard(ticket, time.monotonic())
        except TimeoutError:
            raise Yielded from None
        finally:
            self.release(pool, ticket)
            if yields and ticket in self._spare_work:
                self._spare_work.pop(ticket)[1].set()

    def quiet_s(self, replica: Replica) -> float | None:
        """How long no model has needed this replica's devices; None while one does."""
        times = [pool.quiet_s(replica.devices, time.monotonic()) for pool in self.pools.values()]
        return None if None in times else min(filter(None, times), default=0)

    def set_rejected(self, pool: Pool, replica: Replica, rejected: bool) -> None:
        pool.set_rejected(replica, rejected)
        self._wake(pool)

    def set_down(self, pool: Pool, replica: Replica, down: bool) -> None:
        pool.set_down(replica, down)
        self._wake(pool)

    def turn_away(self, refusal: Refusal, *, running_too: bool) -> None:
        self._is_draining = True
        for ticket, interrupt in self._interrupts.items():
            if running_too or ticket.replica is None or ticket.tenant == OWN:
                interrupt(refusal)

    def loads(self) -> dict[str, Load]:
        now_s = time.monotonic()
        return {
            replica: load for pool in self.pools.values() for replica, load in pool.loads(self._gateway, now_s).items()
        }

    def waiting_s(self) -> dict[str, float]:
        waits = {model: pool.spot_wait_s(time.monotonic()) for model, pool in self.pools.items()}
        return {model: waited_s for model, waited_s in waits.items() if waited_s is not None}

    async def _end_spare_work(self, devices: set[str]) -> None:
        """Returns once its connections are closed and its slots free, which takes no round trip."""
        while work := next((item for item in self._spare_work.items() if item[1][0].devices & devices), None):
            ticket, (_, ended) = work
            self._interrupts[ticket](Yielded())
            await ended.wait()

    async def _wait(self, pool: Pool, ticket: Ticket) -> None:
        turn = self._turns[ticket] = asyncio.Event()
        bound = self.limits.queue_timeout
        if ticket.reason == "loading":
            bound = max(bound, self.limits.load_timeout)
            self._report_soon()
        try:
            async with asyncio.timeout(ticket.arrived_s + bound.total_seconds() - time.monotonic()):
                await turn.wait()
        except TimeoutError:
            cause = "had no free slot" if ticket.reason == "slots" else f"was still {ticket.reason}"
            raise Busy(
                "queue_timeout", f"{pool.route.model} {cause} after {bound.total_seconds():g} s. Try again shortly."
            ) from None

    def _clear_room(self, pool: Pool) -> None:
        for ticket in pool.trespassers():
            self._interrupts[ticket](Unavailable("device_booked", "The device was booked by another tenant."))

    def _wake(self, pool: Pool) -> None:
        for ticket in pool.schedule(time.monotonic()):
            self._turns[ticket].set()


def _lets_be(other: Replica, measured: Replica) -> bool:
    """Whether spare work on one replica can go on beside another, or beside itself as it now is."""
    settled = other.state in ("ready", "failed") and not other.is_changing
    return settled or not other.devices & measured.devices
