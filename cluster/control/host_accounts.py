"""The ledger state keeps what each host's devices were paid, by day, so that statements outlast single runs.

Only whole amounts are added up. A host's share is worked out from a day's sum, so it does not depend on how usage was
split into records. What other devices were paid is added up too, so that `ledger verify` can check the whole.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from datetime import date, datetime
from itertools import pairwise
from typing import Literal, NamedTuple

from cluster.booking import pricing
from cluster.booking.usage import midnight, prorate
from cluster.common.units import MICROSECOND, Instant
from cluster.control.devices import DEVICES, EARLIER_HOSTS
from cluster.ledger.state import LedgerState, TableSpec
from cluster.protocol.booking import Booking, DeviceSet
from cluster.protocol.records import Stored, UsageRecord

PaidItem = Literal["booking", "cancellation", "spot", "batch", "credit"]


class Payment(Stored):
    """Tenants paid this much for the work of one replica's devices, on the day and under the share of that time."""

    devices: DeviceSet
    at: Instant
    item: PaidItem
    nanos: int


@dataclass(frozen=True)
class Share:
    """From this time on, the host with this id had the name, and earned this part of what was paid."""

    since: datetime
    host: str
    percent: int
    is_removed: bool = False


@dataclass(frozen=True)
class HostAccount:
    id: str
    name: str
    added_at: datetime
    removed_at: datetime | None = None
    earned_nanos: int = 0
    paid_out_nanos: int = 0


class HostDayKey(NamedTuple):
    host: str
    day: date
    share_percent: int


@dataclass(frozen=True)
class HostDay:
    key: HostDayKey
    by_item: dict[PaidItem, int] = field(default_factory=dict)
    by_devices: tuple[tuple[DeviceSet, int], ...] = ()

    @property
    def paid_nanos(self) -> int:
        return sum(self.by_item.values())

    @property
    def earned_nanos(self) -> int:
        return self.paid_nanos * self.key.share_percent // 100

    def plus(self, devices: DeviceSet, item: PaidItem, nanos: int) -> "HostDay":
        (by_devices := Counter(dict(self.by_devices)))[devices] += nanos
        by_item = self.by_item | {item: self.by_item.get(item, 0) + nanos}
        return HostDay(self.key, by_item, tuple(sorted(by_devices.items())))

    def earned_by_devices(self) -> Iterator[tuple[DeviceSet, int]]:
        """Yields parts that add up exactly to `earned_nanos`."""
        paid = given = 0
        for devices, nanos in self.by_devices:
            due = (paid := paid + nanos) * self.key.share_percent // 100
            yield devices, due - given
            given = due


class DaysByHost(defaultdict[str, dict[HostDayKey, HostDay]]):
    def __init__(self) -> None:
        super().__init__(dict)

    def __bool__(self) -> bool:
        return True

    def replace_claim(self, old: HostDay | None, new: HostDay | None) -> None:
        if old:
            del self[old.key.host][old.key]
        if new:
            self[new.key.host][new.key] = new


SHARES = TableSpec("host_shares", str, tuple[Share, ...], in_snapshot=False)
"""Each name that a host has had keeps all of its shares, in order of time."""
HOST_ACCOUNTS = TableSpec("host_accounts", str, HostAccount, in_snapshot=False)
"""An account is kept under its host's id, and outlasts the host."""
HOST_DAYS = TableSpec("host_days", HostDayKey, HostDay, index=DaysByHost, key_label="Day", in_snapshot=False)
PAID_ELSEWHERE = TableSpec("paid_elsewhere", str, int, in_snapshot=False)
"""Its one row, under the empty name, is what was paid for work that no host did."""


def count_payments(state: LedgerState, payments: Iterable[Payment]) -> None:
    days, accounts = state[HOST_DAYS], state[HOST_ACCOUNTS]
    for payment in payments:
        if key := _key_of(state, payment.devices, payment.at):
            old, account = days.get(key) or HostDay(key), accounts[key.host]
            days.put(key, new := old.plus(payment.devices, payment.item, payment.nanos))
            earned_nanos = account.earned_nanos + new.earned_nanos - old.earned_nanos
            accounts.put(key.host, replace(account, earned_nanos=earned_nanos))
        else:
            count_elsewhere(state, payment.nanos)


def count_elsewhere(state: LedgerState, nanos: int) -> None:
    if nanos:
        state[PAID_ELSEWHERE].put("", state[PAID_ELSEWHERE].get("", 0) + nanos)


def count_runs(state: LedgerState, runs: Iterable[UsageRecord]) -> None:
    """A run earns the share of the time when it was admitted, however late its usage arrives."""
    alike: dict[tuple[DeviceSet, PaidItem, HostDayKey], list[tuple[datetime, int]]] = defaultdict(list)
    elsewhere = 0
    for run in runs:
        for devices, nanos in run.nanos_by_devices() if run.nanos else ():
            if key := _key_of(state, devices, run.at):
                alike[devices, "batch" if run.tier == "batch" else "spot", key].append((run.at, nanos))
            else:
                elsewhere += nanos
    count_elsewhere(state, elsewhere)
    for (devices, item, _), parts in alike.items():
        count_payments(state, [Payment(devices=devices, at=parts[0][0], item=item, nanos=sum(n for _, n in parts))])


def settlement(state: LedgerState, old: Booking | None, new: Booking) -> list[Payment]:
    """Returns what is paid, or taken back, when a booking ends or its final charge changes."""
    change: Counter[tuple[DeviceSet, datetime, PaidItem]] = Counter()
    for sign, booking in ((1, new), (-1, old)):
        for devices, at, item, nanos in _paid(state, booking, booking.end) if booking and not booking.is_live else ():
            change[devices, at, item] += sign * nanos
    return [Payment(devices=d, at=at, item=item, nanos=nanos) for (d, at, item), nanos in change.items() if nanos]


def accruing(state: LedgerState, bookings: Iterable[Booking], now: datetime) -> list[HostDay]:
    """Returns what these live bookings would add to hosts' days if they ended now."""
    days: dict[HostDayKey, HostDay] = {}
    for booking in bookings if state[SHARES] else ():
        for devices, at, item, nanos in _paid(state, booking, now):
            if nanos and (key := _key_of(state, devices, at)):
                days[key] = days.get(key, HostDay(key)).plus(devices, item, nanos)
    return list(days.values())


def _paid(state: LedgerState, booking: Booking, now: datetime) -> Iterator[tuple[DeviceSet, datetime, PaidItem, int]]:
    """Divides a booking's charge at each move, change of share and midnight, by the time that was served."""
    for part in pricing.charge_by_assignment(booking, now):
        devices, start, end = part.assignment.devices, part.assignment.start, part.assignment.end
        if not (shares := _shares_of(state, devices)):
            yield devices, start, "booking", part.nanos
            continue
        yield devices, end, "cancellation", part.fee_nanos
        cuts = [start, *(share.since for share in shares if start < share.since < end), end]
        served_us = [pricing.delivered_until(booking, at) // MICROSECOND for at in cuts]
        amounts: dict[PaidItem, int] = {"booking": part.time_nanos, "credit": part.credit_nanos}
        for item, nanos in amounts.items():
            due = [nanos * (so_far - served_us[0]) // max(served_us[-1] - served_us[0], 1) for so_far in served_us[:-1]]
            for (since, before), (until, after) in pairwise(zip(cuts, [*due, nanos], strict=True)):
                for day, of_day in prorate(after - before, since, until, "day"):
                    yield devices, max(since, midnight(day)), item, of_day


def _shares_of(state: LedgerState, devices: DeviceSet) -> tuple[Share, ...]:
    """A replica's devices are all on one node, and only bare bookings span several, which no host serves.

    A host that takes over a GPU, or claims to, earns nothing of what it did before.
    """
    seen = state[DEVICES].get(devices[0])
    shares = state[SHARES].get(seen.value.node, ()) if seen else ()
    for host, until in reversed(state[EARLIER_HOSTS].get(devices[0], ())):
        before = (share for share in state[SHARES].get(host, ()) if share.since <= until)
        shares = (*before, *(replace(share, since=max(share.since, until)) for share in shares))
    return shares


def _key_of(state: LedgerState, devices: DeviceSet, at: datetime) -> HostDayKey | None:
    """A run may have been admitted before the host that served it was added."""
    if not (shares := _shares_of(state, devices)):
        return None
    share = next((share for share in reversed(shares) if share.since <= at), shares[0])
    return None if share.is_removed else HostDayKey(share.host, at.date(), share.percent)
