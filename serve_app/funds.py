"""Reserves money from balances and budgets, asking the ledger only when the lease in hand is short."""

import asyncio
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from cluster.booking.tallies import Tally
from cluster.errors import OutOfFunds, Refusal
from cluster.units import format_nanos
from serve_app.admission.purse import Purse, Reservation


@dataclass(eq=False)
class _Want:
    bounds: Sequence[Tally]
    nanos: int
    outcome: asyncio.Future[Reservation]
    asked: bool = False


class Funds:
    def __init__(self, ask_soon: Callable[[], None]) -> None:
        self.purse = Purse()
        self._ask_soon = ask_soon
        self._wants: list[_Want] = []

    async def reserve(self, bounds: Sequence[Tally], nanos: int) -> Reservation:
        if reservation := self.purse.reserve(bounds, nanos):
            return reservation
        want = _Want(bounds, nanos, asyncio.get_running_loop().create_future())
        self._wants.append(want)
        self._ask_soon()
        try:
            return await want.outcome
        except asyncio.CancelledError:
            if not want.outcome.cancelled() and not want.outcome.exception():
                self.purse.settle(want.outcome.result(), 0)  # granted in the same instant
            raise

    def ask(self) -> Counter[Tally]:
        """What to ask the ledger for: one amount of each bound, however many requests wait."""
        wanted: Counter[Tally] = Counter()
        for want in self._wants:
            want.asked = True
            wanted.update(dict.fromkeys(want.bounds, want.nanos))
        return Counter({bound: max(1, nanos - self.purse.free(bound)) for bound, nanos in wanted.items()})

    def answer(self, granted: Mapping[Tally, int], failure: Refusal | None = None) -> None:
        for bound, nanos in granted.items():
            self.purse.add(bound, nanos)
        answered = [want for want in self._wants if want.asked and not want.outcome.done()]
        self._wants = [want for want in self._wants if not want.asked]
        for want in answered:
            if reservation := self.purse.reserve(want.bounds, want.nanos):
                want.outcome.set_result(reservation)
            else:
                want.outcome.set_exception(failure or self._shortfall(want))

    def _shortfall(self, want: _Want) -> OutOfFunds:
        tightest = min(want.bounds, key=self.purse.free)
        return OutOfFunds(
            "insufficient_quota",
            f"This request could cost up to {format_nanos(want.nanos)}, and {tightest.describe()} has "
            f"{format_nanos(self.purse.free(tightest))} left. Lower max_tokens, or ask the operator for more.",
        )
