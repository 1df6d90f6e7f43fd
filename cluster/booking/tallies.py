"""The running totals that budgets and limits are held against."""

from collections import Counter
from collections.abc import Iterable
from datetime import date, datetime

from cluster.booking.periods import MICROSECOND, prorate
from cluster.booking.pricing import billing_window, full_price
from cluster.protocol.booking import Booking
from cluster.protocol.callers import QuotaKey, spend_quotas
from cluster.protocol.records import UsageRecord


def engine_starts_quota(at: datetime) -> QuotaKey:
    return QuotaKey("engine_starts", period=f"{at:%Y-%m-%d %H:00}")


def spend_of_runs(runs: Iterable[UsageRecord]) -> Counter[QuotaKey]:
    by_day: Counter[tuple[str, str, date]] = Counter()
    for run in runs:
        by_day[run.tenant, run.key, run.day] += run.nanos
    counts: Counter[QuotaKey] = Counter()
    for (tenant, key, day), nanos in by_day.items():
        counts.update(dict.fromkeys(spend_quotas(tenant, key, f"{day:%Y-%m}"), nanos))
    return counts


def debits_of_runs(runs: Iterable[UsageRecord]) -> Counter[QuotaKey]:
    """What they take from budgets, and from balances too."""
    counts = spend_of_runs(runs)
    for tally, nanos in list(counts.items()):
        counts[QuotaKey("balance", tally.tenant)] += 0 if tally.key else nanos
    return counts


def usage_change(old: Booking | None, new: Booking) -> Counter[QuotaKey]:
    counts = _of_booking(new)
    counts.subtract(_of_booking(old) if old else {})
    return counts


def _of_booking(booking: Booking) -> Counter[QuotaKey]:
    """What it counts for: its whole price and time while it is live, and afterwards what it came to."""
    counts: Counter[QuotaKey] = Counter()
    nanos = full_price(booking) if booking.settled_nanos is None else booking.settled_nanos
    for month, part in prorate(nanos, *billing_window(booking, booking.end), "month"):
        counts.update(dict.fromkeys(spend_quotas(booking.tenant, booking.made_by, f"{month:%Y-%m}"), part))
    gpu_time_us = int((booking.end - booking.start) // MICROSECOND * booking.share * len(booking.devices))
    for monday, part in prorate(gpu_time_us, booking.start, booking.end, "week"):
        counts[QuotaKey("gpu_time", booking.tenant, period=str(monday))] = part
    # Once it has loaded the engine itself counts. A load that was given up halfway was a start all the same.
    if booking.starts_engine and not booking.check and (booking.is_live or booking.is_prepared):
        counts[engine_starts_quota(booking.start)] = 1
    return counts
