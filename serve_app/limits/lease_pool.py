"""One gateway's leases: the slices of balances and budgets that it may spend without asking."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from cluster.booking.tallies import Tally


@dataclass
class BalanceHold:
    bounds: Sequence[Tally]
    nanos: int
    """Of each."""
    settled: bool = False


class Purse:
    def __init__(self) -> None:
        self._free: Counter[Tally] = Counter()
        self._reserved: Counter[Tally] = Counter()

    def free(self, bound: Tally) -> int:
        return self._free[bound]

    def held(self) -> Counter[Tally]:
        return self._free + self._reserved

    def reserved(self, bound: Tally) -> int:
        return self._reserved[bound]

    def add(self, bound: Tally, nanos: int) -> None:
        self._free[bound] += nanos

    def give_back(self, tenants: Collection[str]) -> None:
        for bound in [bound for bound in self._free if bound.tenant in tenants]:
            del self._free[bound]

    def give_back_all(self) -> None:
        self._free.clear()

    def reserve(self, bounds: Sequence[Tally], nanos: int) -> BalanceHold | None:
        if any(nanos > self._free[bound] for bound in bounds):
            return None
        for bound in bounds:
            self._free[bound] -= nanos
            self._reserved[bound] += nanos
        return BalanceHold(bounds, nanos)

    def settle(self, hold: BalanceHold, nanos: int) -> int:
        """Returns the charge, and nothing the second time. Beyond the hold it takes only what is free."""
        if hold.settled:
            return 0
        hold.settled = True
        charge = min(nanos, hold.nanos + min(map(self.free, hold.bounds)))
        for bound in hold.bounds:
            self._reserved[bound] -= hold.nanos
            self._free[bound] += hold.nanos - charge
        return charge
