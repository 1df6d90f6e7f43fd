"""All that one run holds: its part of its key's limits, its balance hold and its slots. They are released together."""

import asyncio
import time
from collections.abc import Callable
from datetime import datetime

from cluster.ledger.callers import Caller
from cluster.ledger.messages import Replica
from serve_app.admission.pool import Pool
from serve_app.admission.purse import BalanceHold
from serve_app.admission.rate_limits import Gate
from serve_app.admission.ticket import OPERATOR, QueueReason, Ticket
from serve_app.dispatcher import Interrupt
from serve_app.gateway import Gateway
from serve_app.inference.exchange import Count, Demand

_NOTICEABLE_S = 0.1


class Reservation:
    def __init__(
        self, gateway: Gateway, caller: Caller, pool: Pool, demand: Demand, at: datetime, only: str | None
    ) -> None:
        self._gateway = gateway
        self._caller = caller
        self._pool = pool
        self._demand = demand
        self._only = only
        self._bounds = caller.bounds(at)
        self._arrived_s = time.monotonic()
        self._expected_tokens = demand.input_tokens + demand.slots * (demand.max_tokens or 0)
        self._gate: Gate | None = None
        self._balance: BalanceHold | None = None
        self._holding = asyncio.Lock()
        self._earlier_reason: QueueReason = "none"
        self.prices = pool.route.prices
        self.limit_headers: dict[str, str] = {}
        self.ticket = self._new_ticket(frozenset())

    @property
    def reason(self) -> QueueReason:
        return self._earlier_reason if self.ticket.reason == "none" else self.ticket.reason

    @property
    def cap(self) -> int | None:
        """The max_tokens that the balance covers, if the request gave none and could generate more."""
        demand = self._demand
        if self.ticket.hold or not self._balance or demand.max_tokens is not None or not self.prices.output_mtok_nanos:
            return None
        covered = self.prices.output_within(self._balance.nanos, demand.input_bytes) // demand.slots
        return covered if covered < self._pool.route.context else None

    async def enter(self, interrupt: Interrupt, on_booking_end: Callable[[], None]) -> None:
        """Into slots or a queue. Money comes first, so that a tenant who cannot pay takes no place."""
        if (limits := self._caller.rate_limits) and not self._gate:
            gate = self._gateway.gates[self._caller.key]
            self.limit_headers = gate.enter(limits, self._expected_tokens, time.monotonic())
            self._gate = gate
        self.ticket.pays = not self._pool.covers(self.ticket, time.monotonic())
        if self.ticket.pays:
            await self.hold_balance()
        self._gateway.require_open(booked=not self.ticket.pays)
        await self._gateway.dispatcher.enter(self._pool, self.ticket, interrupt, on_booking_end)

    async def replica(self, *, patiently: bool) -> Replica:
        replica = await self._gateway.dispatcher.granted(self.ticket, patiently=patiently)
        if self.ticket.hold is None:
            await self.hold_balance()  # its booking may have ended while it waited
        return replica

    async def hold_balance(self) -> None:
        if self._bounds:
            async with self._holding:
                await self._hold(self._demand.max_tokens)

    async def hold_in_full(self) -> None:
        """For a request that was sent with no cap."""
        if self._bounds:
            async with self._holding:
                if self._balance:
                    self._gateway.funds.settle(self._balance, 0)
                self._balance = None
                await self._hold(self._demand.max_tokens or self._pool.route.context)

    def give_up_slots(self, *, avoid: bool) -> None:
        """To enter again, and with `avoid` for another replica."""
        ticket, self._earlier_reason = self.ticket, self.reason
        assert ticket.replica is not None
        ticket.used = (0, 0)
        self._gateway.dispatcher.release(ticket)
        self.ticket = self._new_ticket(ticket.avoid | {ticket.replica.id} if avoid else ticket.avoid)

    def release(self, count: Count | None, nanos: int, *, refused: bool) -> int:
        """Returns the charge, which never overdraws a bound."""
        if count or refused:
            self.ticket.used = (count.input_tokens - count.cached_tokens, count.output_tokens) if count else (0, 0)
        self._gateway.dispatcher.release(self.ticket)
        if self._gate:
            sent = (0 if refused else self.ticket.input_tokens) if self.ticket.replica else None
            tokens = count.input_tokens + count.output_tokens if count else sent
            self._gate.leave(self._expected_tokens, tokens, time.monotonic())
        if not self._bounds:
            return nanos
        return self._gateway.funds.settle(self._balance, nanos) if self._balance else 0

    async def _hold(self, max_tokens: int | None) -> None:
        if self._balance:
            return
        demand, asked_s = self._demand, time.monotonic()
        fewest, most = (1, self._pool.route.context) if max_tokens is None else (max_tokens, max_tokens)
        self._balance = await self._gateway.funds.hold(
            self._bounds,
            self.prices.charge(demand.input_bytes, fewest * demand.slots),
            self.prices.charge(demand.most_input_tokens, most * demand.slots),
        )
        if time.monotonic() - asked_s > _NOTICEABLE_S:
            self._earlier_reason = "balance"

    def _new_ticket(self, avoid: frozenset[str]) -> Ticket:
        caller, demand = self._caller, self._demand
        return Ticket(
            caller.tenant or OPERATOR,
            demand.slots,
            self._arrived_s,
            caller.key,
            weight=caller.weight,
            input_tokens=demand.input_tokens,
            max_tokens=demand.max_tokens,
            conversation=demand.conversation,
            only=self._only,
            avoid=avoid,
        )
