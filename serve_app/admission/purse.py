"""One gateway's leases: the slices of prepaid balances that it may spend without asking."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass
class Reservation:
    tenant: str
    nanos: int
    settled: bool = False


class Purse:
    def __init__(self) -> None:
        self._free: Counter[str] = Counter()
        self._reserved: Counter[str] = Counter()

    def free(self, tenant: str) -> int:
        return self._free[tenant]

    def held(self) -> Counter[str]:
        return self._free + self._reserved

    def add(self, tenant: str, nanos: int) -> None:
        self._free[tenant] += nanos

    def give_back(self, tenants: Iterable[str]) -> None:
        for tenant in tenants:
            del self._free[tenant]

    def reserve(self, tenant: str, nanos: int) -> Reservation | None:
        if nanos > self._free[tenant]:
            return None
        self._free[tenant] -= nanos
        self._reserved[tenant] += nanos
        return Reservation(tenant, nanos)

    def settle(self, reservation: Reservation, nanos: int) -> int:
        """Returns the charge, which is never more than was reserved, and nothing the second time."""
        if reservation.settled:
            return 0
        reservation.settled = True
        charge = min(nanos, reservation.nanos)
        self._reserved[reservation.tenant] -= reservation.nanos
        self._free[reservation.tenant] += reservation.nanos - charge
        return charge
