"""Holds money from balances and budgets, asking the ledger only when the lease in hand is short."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from cluster.booking.tallies import Tally
from cluster.common.errors import OutOfFunds, Refusal
from cluster.common.units import format_nanos
from serve_app.limits.lease_pool import BalanceHold, Purse

_PATIENCE_S = 2
"""For running requests to give back what they hold and do not spend."""


@dataclass(eq=False)
class _Want:
    bounds: Sequence[Tally]
    least: int
    most: int
    since_s: float
    outcome: asyncio.Future[BalanceHold]
    asked: bool = False


class Funds:
    def __init__(self, ask_soon: Callable[[], None]) -> None:
        self.purse = Purse()
        self._ask_soon = ask_soon
        self._wants: list[_Want] = []
        self.elsewhere: Mapping[Tally, int] = {}
        """What other gateways hold of the bounds last asked for, and may give back."""

    async def hold(self, bounds: Sequence[Tally], least: int, most: int) -> BalanceHold:
        """The most, or else all that there is."""
        if hold := self.purse.reserve(bounds, most):
            return hold
        want = _Want(bounds, least, most, time.monotonic(), asyncio.get_running_loop().create_future())
        self._wants.append(want)
        self._ask_soon()
        try:
            return await want.outcome
        except asyncio.CancelledError:
            if not want.outcome.cancelled() and not want.outcome.exception():
                self.settle(want.outcome.result(), 0)  # granted in the same instant
            raise

    def settle(self, hold: BalanceHold, nanos: int) -> int:
        if self._wants:
            self._ask_soon()
        return self.purse.settle(hold, nanos)

    def ask(self) -> Counter[Tally]:
        """What to ask the ledger for: one amount of each bound, however many requests wait."""
        wanted: Counter[Tally] = Counter()
        for want in self._wants:
            want.asked = True
            wanted.update(dict.fromkeys(want.bounds, want.most))
        return Counter({bound: max(1, nanos - self.purse.free(bound)) for bound, nanos in wanted.items()})

    def answer(self, granted: Mapping[Tally, int], failure: Refusal | None = None) -> None:
        for bound, nanos in granted.items():
            self.purse.add(bound, nanos)
        for want in self._wants:
            if want.asked and not want.outcome.done():
                self._decide(want, failure)
        self._wants = [want for want in self._wants if not want.outcome.done()]

    def _decide(self, want: _Want, failure: Refusal | None) -> None:
        purse = self.purse
        tightest, is_patient = min(want.bounds, key=purse.free), time.monotonic() - want.since_s <= _PATIENCE_S
        may_come_back = all(purse.free(bound) + self._tied_up(bound) >= want.least for bound in want.bounds)
        is_scant = purse.free(tightest) < max(want.least, min(want.most / 2, self._tied_up(tightest)))
        if is_scant and may_come_back and is_patient and not failure:
            return
        # A lease that could not be topped up says nothing of the balance, so no answer is cut short to fit it.
        nanos = want.most if failure else max(want.least, min(want.most, purse.free(tightest)))
        if hold := purse.reserve(want.bounds, nanos):
            want.outcome.set_result(hold)
        else:
            want.outcome.set_exception(failure or self._shortfall(want.least, tightest, may_come_back))

    def _tied_up(self, bound: Tally) -> int:
        return self.purse.reserved(bound) + self.elsewhere.get(bound, 0)

    def _shortfall(self, nanos: int, bound: Tally, may_come_back: bool) -> OutOfFunds:
        cause = (
            f"This request could cost up to {format_nanos(nanos)}, and {bound.describe()} has "
            f"{format_nanos(self.purse.free(bound))} left"
        )
        if not may_come_back:
            return OutOfFunds("insufficient_quota", f"{cause}. Lower max_tokens, or ask the operator for more.")
        return OutOfFunds(
            "insufficient_quota",
            f"{cause}, besides {format_nanos(self._tied_up(bound))} that running requests hold. Try again when "
            "they have ended, or give them a max_tokens.",
            headers={"x-should-retry": "true", "retry-after": "1"},
        )
