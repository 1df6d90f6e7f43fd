"""The pools of every model, with the waiting and waking that their decisions call for."""

import asyncio
import time
from collections.abc import Callable, Mapping

from cluster.config import GatewayConfig
from cluster.errors import Busy, NotFound, Refusal, Unavailable
from cluster.ledger.messages import Replica, Route
from cluster.reconcile.state import Load
from serve_app.admission.pool import Pool, Ticket

Interrupt = Callable[[Refusal], None]


class Dispatcher:
    def __init__(self, report_soon: Callable[[], None]) -> None:
        self.pools: dict[str, Pool] = {}
        self._limits = GatewayConfig()
        self._report_soon = report_soon
        self._turns: dict[Ticket, asyncio.Event] = {}
        self._interrupts: dict[Ticket, Interrupt] = {}

    def pool(self, model: str) -> Pool:
        if model not in self.pools:
            raise NotFound.model(model, self.pools)
        return self.pools[model]

    def update(self, routes: Mapping[str, Route], limits: GatewayConfig) -> None:
        self._limits, now_s = limits, time.monotonic()
        for name in self.pools.keys() - routes.keys():
            for ticket in self.pools.pop(name).waiting():
                self._interrupts[ticket](NotFound.model(name, routes))
        for name, route in routes.items():
            pool = self.pools.setdefault(name, Pool(route, limits.queue_size, now_s))
            pool.update(route, limits.queue_size, now_s)
            for ticket in pool.trespassers():
                self._interrupts[ticket](Unavailable("device_booked", "The device was booked by another tenant."))
            self._wake(pool)

    async def acquire(self, pool: Pool, ticket: Ticket, interrupt: Interrupt) -> Replica:
        """Whatever comes of it, the ticket must then be released."""
        self._interrupts[ticket] = interrupt
        pool.enter(ticket)
        if ticket.replica is None:
            await self._wait(pool, ticket)
        if ticket.refusal:
            raise ticket.refusal
        assert ticket.replica is not None
        return ticket.replica

    def release(self, pool: Pool, ticket: Ticket) -> None:
        self._interrupts.pop(ticket, None)
        self._turns.pop(ticket, None)
        pool.leave(ticket, time.monotonic())
        self._wake(pool)

    def set_down(self, pool: Pool, replica: Replica, down: bool) -> None:
        pool.set_down(replica, down)
        self._wake(pool)

    def turn_away(self, refusal: Refusal, *, running_too: bool) -> None:
        for ticket, interrupt in self._interrupts.items():
            if running_too or ticket.replica is None:
                interrupt(refusal)

    def loads(self) -> dict[str, Load]:
        now_s = time.monotonic()
        return {replica: load for pool in self.pools.values() for replica, load in pool.loads(now_s).items()}

    def waiting_s(self) -> dict[str, float]:
        waits = {model: pool.spot_wait_s(time.monotonic()) for model, pool in self.pools.items()}
        return {model: waited_s for model, waited_s in waits.items() if waited_s is not None}

    async def _wait(self, pool: Pool, ticket: Ticket) -> None:
        turn = self._turns[ticket] = asyncio.Event()
        bound = self._limits.queue_timeout
        if ticket.reason == "loading":
            bound = max(bound, self._limits.load_timeout)
            self._report_soon()
        try:
            async with asyncio.timeout(ticket.arrived_s + bound.total_seconds() - time.monotonic()):
                await turn.wait()
        except TimeoutError:
            cause = "had no free slot" if ticket.reason == "slots" else f"was still {ticket.reason}"
            raise Busy(
                "queue_timeout", f"{pool.route.model} {cause} after {bound.total_seconds():g} s. Try again shortly."
            ) from None

    def _wake(self, pool: Pool) -> None:
        for ticket in pool.schedule():
            self._turns[ticket].set()
