"""The running totals that budgets and limits are held against."""

from collections import Counter
from collections.abc import Iterable
from datetime import date, datetime
from typing import Literal, NamedTuple

from cluster.booking.periods import MICROSECOND, first_day, spread
from cluster.booking.pricing import dated, full_price
from cluster.protocol.booking import Booking
from cluster.protocol.records import UsageRecord


class Tally(NamedTuple):
    kind: Literal["balance", "spend", "gpu_time", "engine_starts"]
    tenant: str = ""
    key: str = ""
    """For what one key has spent."""
    period: str = ""
    """The month of spending, the Monday of GPU time, or the hour of engine starts."""

    def describe(self) -> str:
        """For a balance or a budget."""
        if self.kind == "balance":
            return f"the balance of {self.tenant}"
        return f"the budget of {f'key {self.key}' if self.key else self.tenant} for {self.period}"


def month_of(at: datetime) -> str:
    return first_day("month", at).isoformat()[:7]


def spending(tenant: str, key: str, month: str) -> tuple[Tally, Tally]:
    return Tally("spend", tenant, "", month), Tally("spend", tenant, key, month)


def engine_starts(at: datetime) -> Tally:
    return Tally("engine_starts", period=f"{at:%Y-%m-%d %H:00}")


def of_runs(runs: Iterable[UsageRecord]) -> Counter[Tally]:
    by_day: Counter[tuple[str, str, date]] = Counter()
    for run in runs:
        by_day[run.tenant, run.key, run.day] += run.nanos
    counts: Counter[Tally] = Counter()
    for (tenant, key, day), nanos in by_day.items():
        counts.update(dict.fromkeys(spending(tenant, key, f"{day:%Y-%m}"), nanos))
    return counts


def paid_from(runs: Iterable[UsageRecord]) -> Counter[Tally]:
    """What they take from budgets, and from balances too."""
    counts = of_runs(runs)
    for tally, nanos in list(counts.items()):
        counts[Tally("balance", tally.tenant)] += 0 if tally.key else nanos
    return counts


def difference(old: Booking | None, new: Booking) -> Counter[Tally]:
    counts = _of_booking(new)
    counts.subtract(_of_booking(old) if old else {})
    return counts


def _of_booking(booking: Booking) -> Counter[Tally]:
    """What it counts for: its whole price and time while it is live, and afterwards what it came to."""
    counts: Counter[Tally] = Counter()
    nanos = full_price(booking) if booking.settled_nanos is None else booking.settled_nanos
    for month, part in spread(nanos, *dated(booking, booking.end), "month"):
        counts.update(dict.fromkeys(spending(booking.tenant, booking.made_by, f"{month:%Y-%m}"), part))
    gpu_time_us = int((booking.end - booking.start) // MICROSECOND * booking.share * len(booking.devices))
    for monday, part in spread(gpu_time_us, booking.start, booking.end, "week"):
        counts[Tally("gpu_time", booking.tenant, period=str(monday))] = part
    # Once it has loaded the engine itself counts. A load that was given up halfway was a start all the same.
    if booking.starts_engine and not booking.check and (booking.is_live or booking.is_prepared):
        counts[engine_starts(booking.start)] = 1
    return counts
