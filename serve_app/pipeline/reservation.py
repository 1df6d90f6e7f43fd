"""All that one run holds: its part of its key's limits, its balance hold and its slots. They are released together."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime

from cluster.common.errors import Moved, Refusal, Unavailable
from cluster.protocol.callers import Caller
from cluster.protocol.snapshot import ANY_WEIGHTS, Route
from serve_app.gateway.gateway import Gateway
from serve_app.limits.lease_pool import BalanceHold
from serve_app.peers.rate_limiter import RateLimitPermit
from serve_app.pipeline.exchange import Count, Demand, Headers
from serve_app.pipeline.options import Options
from serve_app.routing.dispatcher import resume_timeout
from serve_app.routing.request_handle import Interrupt
from serve_app.routing.router import SlotLease
from serve_app.scheduler.request import OPERATOR_TENANT, QueueReason, ScheduledRequest

_NOTICEABLE_S = 0.1


class Reservation:
    def __init__(
        self, gateway: Gateway, caller: Caller, route: Route, demand: Demand, at: datetime, options: Options
    ) -> None:
        self._gateway = gateway
        self._caller = caller
        self._route = route
        self._demand = demand
        self._options = options
        self._bounds = caller.bounds(at)
        self._earlier: Count | None = None
        """Of its earlier pieces."""
        self._covered_tokens = 0
        """Of their output, by a booking."""
        self._pass: RateLimitPermit | None = None
        self._balance: BalanceHold | None = None
        self._shortfall: BalanceHold | None = None
        self._holding = asyncio.Lock()
        self._earlier_reason: QueueReason = "none"
        self.prices = route.prices
        self.limit_headers: dict[str, str] = {}
        self.ticket = ScheduledRequest(
            caller.tenant or OPERATOR_TENANT,
            demand.slots,
            time.monotonic(),
            caller.key,
            weight=caller.weight,
            input_tokens=demand.input_tokens,
            max_tokens=demand.max_tokens,
            conversation=demand.conversation,
            only_replica=options.replica,
            booking=options.booking,
            avoid=frozenset() if options.replica else demand.unsuitable,
            can_continue=demand.can_continue and options.may_continue and not options.replica,
        )
        self.lease: SlotLease | None = None

    @property
    def reason(self) -> QueueReason:
        return self._earlier_reason if self.ticket.reason == "none" else self.ticket.reason

    @property
    def has_changed_replica(self) -> bool:
        """A replica has failed it, and it was sent to another."""
        return bool(self.ticket.avoid - self._demand.unsuitable)

    @property
    def limit_header_bytes(self) -> Headers:
        return [(name.encode(), value.encode()) for name, value in self.limit_headers.items()]

    @property
    def cap(self) -> int | None:
        """The max_tokens that the balance covers, if the request gave none and could generate more."""
        demand = self._demand
        if self.ticket.hold or not self._balance or demand.max_tokens is not None or not self.prices.output_mtok_nanos:
            return None
        covered = (
            self.prices.output_within(self._balance.nanos, demand.input_bytes) // demand.slots + self._covered_tokens
        )
        return covered if covered < self._route.context else None

    async def take_slots(
        self, interrupt: Interrupt, on_booking_end: Callable[[], None], on_entered: Callable[[], None]
    ) -> SlotLease:
        if (limits := self._caller.rate_limits) and not self._pass:
            expected_tokens = self._demand.input_tokens + self._demand.slots * (self._demand.max_tokens or 0)
            self._pass = await self._gateway.rate_limiter.acquire(self._caller.key, limits, expected_tokens)
            self.limit_headers = self._pass.headers
        while True:
            try:
                lease = await self._enter(interrupt, on_booking_end)
                on_entered()
                await lease.granted()
            except Moved:
                await self.give_up_slots()
                self.ticket = self.ticket.fresh_copy(moves=self.ticket.moves + 1)
                self.require_time_left()
            else:
                if self.ticket.hold is None:
                    await self.hold_balance()  # its booking may have ended while it waited
                return lease

    async def hold_balance(self) -> None:
        if self._bounds:
            async with self._holding:
                await self._hold(self._demand.max_tokens)

    async def hold_in_full(self) -> None:
        """For a request that was sent with no cap."""
        if self._bounds:
            async with self._holding:
                if self._balance:
                    self._gateway.lease_pool.settle(self._balance, 0)
                self._balance = None
                await self._hold(self._demand.max_tokens or self._route.context)

    async def give_up_slots(self) -> None:
        """Before the answer has ended."""
        ticket, self._earlier_reason = self.ticket, self.reason
        ticket.used = ticket.used_so_far
        if leaving := self._end_stay():
            await asyncio.wait([leaving])

    def renew(self, count: Count | None, covered_tokens: int, *, is_resumed: bool, avoid: bool) -> None:
        """A ticket for the piece that follows what was counted."""
        last, demand, generated = self.ticket, self._demand, count.output_tokens if count else 0
        self._earlier, self._covered_tokens = count, covered_tokens
        waited_s = last.granted_s - last.arrived_s if last.is_resumed else 0
        avoided = demand.unsuitable if is_resumed else last.avoid  # one that failed it earlier may be all that is left
        self.ticket = last.fresh_copy(
            arrived_s=time.monotonic() - waited_s if is_resumed else last.arrived_s,
            input_tokens=count.input_tokens + generated if count else demand.input_tokens,
            max_tokens=demand.max_tokens and demand.max_tokens - generated,
            avoid=last.avoid | {last.granted.id} if avoid else avoided,
            weights=_surer(last.weights, last.granted.weights) if count else None,
            is_resumed=is_resumed,
            preemptions=last.preemptions + (last.preempted_for == "lending"),
        )

    def require_time_left(self) -> None:
        """A holder bounds the wait in its queue, but not if it is out of reach, or its replica says to try later."""
        bound_s = self._gateway.dispatcher.longest_wait_s(
            self.ticket, self.reason, in_background=self._options.in_background
        )
        if time.monotonic() - self.ticket.arrived_s > bound_s:
            if self.ticket.is_resumed:
                raise resume_timeout(self._route.model, bound_s)
            message = f"No node that serves {self._route.model} took this request in {bound_s:g} s. Try again shortly."
            raise Unavailable("node_unreachable", message)

    async def leave(self, count: Count | None, *, refused: bool) -> None:
        """Its slots and its key's limits. Other gateways know before it returns, and so before the next request."""
        if count:
            prefilled = 0 if self.ticket.is_resumed else count.input_tokens - count.cached_tokens
            self.ticket.used = (prefilled, count.output_tokens - (self._earlier.output_tokens if self._earlier else 0))
        elif refused:
            self.ticket.used = (0, 0)
        leaving = [self._end_stay()]
        if self._pass:
            sent = (0 if refused else self.ticket.input_tokens) if self.ticket.replica else None
            leaving.append(self._pass.release(count.input_tokens + count.output_tokens if count else sent))
        if any(leaving):
            await asyncio.wait(filter(None, leaving))

    async def hold_shortfall(self, owed: int) -> None:
        """A run can owe more than it holds, if its booking ended under it or a provider counted more than was held."""
        if self._bounds and (short := owed - (self._balance.nanos if self._balance else 0)) > 0:
            with suppress(Refusal):  # Nothing is left, and a bound is never passed.
                self._shortfall = await self._gateway.hold_balance(self._bounds, 1, short)

    def settle(self, owed: int) -> int:
        """Returns the charge, which never overdraws a bound."""
        if not self._bounds:
            return owed
        charged = 0
        for hold in filter(None, (self._balance, self._shortfall)):
            charged += self._gateway.lease_pool.settle(hold, owed - charged)
        return charged

    async def _enter(self, interrupt: Interrupt, on_booking_end: Callable[[], None]) -> SlotLease:
        """Under a booking, or else with its money held first, so that a tenant who cannot pay takes no place."""
        router, model, ticket = self._gateway.router, self._route.model, self.ticket

        async def enter_at(node: str) -> SlotLease | None:
            self._gateway.require_accepting(booked=not ticket.pays_per_token)
            lease = self.lease = router.open(node, model, ticket, interrupt)
            if await lease.enter(interrupt, on_booking_end, in_background=self._options.in_background):
                return lease
            self._end_stay()
            return None

        is_booked = ticket.booking or router.is_booked(model, ticket)
        for node in router.nodes_for(model, ticket) if is_booked else ():
            if lease := await enter_at(node):
                return lease
        ticket.pays_per_token = True
        await self.hold_balance()
        lease = await enter_at(router.nodes_for(model, ticket)[0])
        assert lease is not None
        return lease

    def _end_stay(self) -> asyncio.Task[None] | None:
        lease, self.lease = self.lease, None
        return self._gateway.router.close(lease) if lease else None

    async def _hold(self, max_tokens: int | None) -> None:
        if self._balance:
            return
        demand, asked_s = self._demand, time.monotonic()
        fewest, most = (1, self._route.context) if max_tokens is None else (max_tokens, max_tokens)
        self._balance = await self._gateway.hold_balance(
            self._bounds,
            self.prices.charge(demand.input_bytes, fewest * demand.slots),
            self.prices.charge(demand.most_input_tokens, most * demand.slots),
        )
        if time.monotonic() - asked_s > _NOTICEABLE_S:
            self._earlier_reason = "balance"


def _surer(known: str | None, last: str | None) -> str | None:
    return last if known in (None, ANY_WEIGHTS) else known
