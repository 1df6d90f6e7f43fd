"""Step 2: takes the run's share of its key's rate limits, and holds the money that it could cost."""

import asyncio
import time
from contextlib import suppress

from cluster.common.errors import Refusal
from serve_app.limits.lease_pool import BalanceHold
from serve_app.peers.rate_limiter import RateLimitPermit
from serve_app.pipeline.context import RunContext
from serve_app.routing.request_handle import Interrupt

_MOST_EXPECTED_TOKENS = 4096
"""Few answers are longer, though agents allow many times as much.

A rate limit counts at most this much output in advance, and the last of a balance is held in parts of this size.
"""
_NOTICEABLE_S = 0.1
"""A longer wait for money is given to the client as the reason why its request was queued."""


class Reservation:
    """What one run holds of its key's rate limits and of its tenant's money. Each hold ends exactly once."""

    def __init__(self, run: RunContext) -> None:
        self._run = run
        self._quotas = run.caller.bounds(run.admitted_at)
        """The balance and budgets that the run must stay within. With none, no money needs to be held."""
        self._permit: RateLimitPermit | None = None
        self._balance: BalanceHold | None = None
        self._shortfall: BalanceHold | None = None
        self._lock = asyncio.Lock()
        self._holding_after_booking: asyncio.Task[None] | None = None
        self.has_waited = False
        """The run had to wait noticeably for its money to be held."""

    async def reserve(self, *, is_booked: bool) -> None:
        """A booked request needs no money yet. Any other does, so that a tenant who cannot pay takes no place."""
        run, demand = self._run, self._run.demand
        if run.options.batch_deadline:  # It may wait for hours, and must leave both to its tenant's other requests.
            return
        if limits := run.caller.rate_limits:
            expected_tokens = demand.input_tokens + demand.slots * min(demand.max_tokens or 0, _MOST_EXPECTED_TOKENS)
            self._permit = await run.gateway.rate_limiter.acquire(run.caller.key, limits, expected_tokens)
            run.limit_headers = self._permit.headers
        if not is_booked:
            await self.hold_balance()

    async def hold_balance(self) -> None:
        """Holds the most that the run could cost, or else what can be spared. It does nothing if money is held."""
        if self._quotas and not self._balance:
            async with self._lock:
                await self._hold(self._run.demand.max_tokens)

    def hold_after_booking(self, interrupt: Interrupt) -> None:
        """Starts to hold money for a running request whose booking has ended, and interrupts it if there is none.

        The request was sent with no cap on its tokens, so nothing less than its greatest cost will do.
        """

        async def hold_in_full() -> None:
            try:
                async with self._lock:
                    if self._balance:
                        self._run.gateway.lease_pool.settle(self._balance, 0)
                    self._balance = None
                    await self._hold(self._run.demand.max_tokens or self._run.route.context)
            except Refusal as refusal:
                interrupt(refusal)

        if self._quotas:
            self._holding_after_booking = asyncio.create_task(hold_in_full())

    def release_balance(self) -> None:
        """Gives back the money that is held, for a run that goes on at another model's prices."""
        if self._holding_after_booking:
            self._holding_after_booking.cancel()
        self.charge(0)
        self._balance = None

    def token_cap(self, free_tokens: int) -> int | None:
        """Returns the max_tokens that the held money covers, if the request gave none and could generate more.

        `free_tokens` are the output tokens of earlier attempts that a booking covered.
        """
        demand, route = self._run.demand, self._run.route
        if not self._balance or demand.max_tokens is not None or not route.prices.output_mtok_nanos:
            return None
        cap = route.prices.output_within(self._balance.nanos, demand.input_bytes) // demand.slots + free_tokens
        return cap if cap < route.context else None

    def release_rate_limits(self, used_tokens: int | None) -> asyncio.Future[None] | None:
        """Corrects the estimate that the limits were charged. The task, if any, ends when other gateways know."""
        return self._permit.release(used_tokens) if self._permit else None

    async def hold_shortfall(self, owed: int) -> None:
        """A run can owe more than it holds, if its booking ended under it or a provider counted more than was held."""
        if self._holding_after_booking:
            self._holding_after_booking.cancel()
        if self._quotas and (short := owed - (self._balance.nanos if self._balance else 0)) > 0:
            with suppress(Refusal):  # Nothing is left, and a quota is never passed.
                self._shortfall = await self._run.gateway.hold_balance(self._quotas, 1, short)

    def charge(self, owed: int) -> int:
        """Ends the holds on money, and returns what was charged, which never overdraws a quota."""
        if not self._quotas:
            return owed
        charged = 0
        for hold in filter(None, (self._balance, self._shortfall)):
            charged += self._run.gateway.lease_pool.settle(hold, owed - charged)
        return charged

    async def _hold(self, max_tokens: int | None) -> None:
        if self._balance:
            return
        demand, route, asked_s = self._run.demand, self._run.route, time.monotonic()
        fewest, most = (1, route.context) if max_tokens is None else (max_tokens, max_tokens)
        enough = max_tokens or min(most, _MOST_EXPECTED_TOKENS)
        self._balance = await self._run.gateway.hold_balance(
            self._quotas,
            route.prices.charge(demand.input_bytes, fewest * demand.slots),
            route.prices.charge(demand.most_input_tokens, most * demand.slots),
            route.prices.charge(demand.most_input_tokens, enough * demand.slots),
            is_batch=self._run.options.batch_deadline is not None,
        )
        self.has_waited |= time.monotonic() - asked_s > _NOTICEABLE_S
