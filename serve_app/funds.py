"""Reserves money for prepaid tenants, asking the ledger only when the lease in hand is short."""

import asyncio
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from cluster.errors import OutOfFunds, Refusal
from cluster.units import format_nanos
from serve_app.admission.purse import Purse, Reservation


@dataclass(eq=False)
class _Want:
    tenant: str
    nanos: int
    outcome: asyncio.Future[Reservation]
    asked: bool = False


class Funds:
    def __init__(self, ask_soon: Callable[[], None]) -> None:
        self.purse = Purse()
        self._ask_soon = ask_soon
        self._wants: list[_Want] = []

    async def reserve(self, tenant: str, nanos: int) -> Reservation:
        if reservation := self.purse.reserve(tenant, nanos):
            return reservation
        want = _Want(tenant, nanos, asyncio.get_running_loop().create_future())
        self._wants.append(want)
        self._ask_soon()
        try:
            return await want.outcome
        except asyncio.CancelledError:
            if not want.outcome.cancelled() and not want.outcome.exception():
                self.purse.settle(want.outcome.result(), 0)  # granted in the same instant
            raise

    def ask(self) -> Counter[str]:
        """What to ask the ledger for: one amount per tenant, however many requests wait."""
        wanted: Counter[str] = Counter()
        for want in self._wants:
            want.asked = True
            wanted[want.tenant] += want.nanos
        return Counter({tenant: max(1, nanos - self.purse.free(tenant)) for tenant, nanos in wanted.items()})

    def answer(self, granted: Mapping[str, int], failure: Refusal | None = None) -> None:
        for tenant, nanos in granted.items():
            self.purse.add(tenant, nanos)
        answered = [want for want in self._wants if want.asked and not want.outcome.done()]
        self._wants = [want for want in self._wants if not want.asked]
        for want in answered:
            if reservation := self.purse.reserve(want.tenant, want.nanos):
                want.outcome.set_result(reservation)
            else:
                want.outcome.set_exception(failure or self._shortfall(want))

    def _shortfall(self, want: _Want) -> OutOfFunds:
        return OutOfFunds(
            "insufficient_quota",
            f"This request could cost up to {format_nanos(want.nanos)}, and {want.tenant} has "
            f"{format_nanos(self.purse.free(want.tenant))} to spend. Lower max_tokens, or ask the operator for credit.",
        )
