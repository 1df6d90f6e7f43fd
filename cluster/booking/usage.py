"""Adds runs and bookings up over time: into the totals that quotas limit, and into a booking's history of speed.

Days, weeks and months are all in UTC, and weeks begin on Monday.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta
from typing import Literal, NamedTuple

from cluster.booking.pricing import billing_window, full_price
from cluster.common.units import MICROSECOND
from cluster.protocol.booking import Booking
from cluster.protocol.callers import QuotaKey, spend_quotas
from cluster.protocol.records import UsageRecord

Period = Literal["day", "week", "month"]

MAX_BUCKETS = 60
"""A `SpeedHistory` never has more buckets than this."""


def first_day(period: Period, at: datetime) -> date:
    """Returns the first day of the period that contains that time."""
    day = at.astimezone(UTC).date()
    return day - timedelta(days={"day": 0, "week": day.weekday(), "month": day.day - 1}[period])


def midnight(day: date) -> datetime:
    return datetime.combine(day, time(), UTC)


def prorate(amount: int, start: datetime, end: datetime, period: Period) -> Iterator[tuple[date, int]]:
    """Divides an amount among the periods that a window touches, in proportion to time.

    It yields each period's first day with its part. The parts add up exactly.
    """
    day, given = first_day(period, start), 0
    while (boundary := _next_period_start(period, day)) < end:
        due = amount * ((boundary - start) // MICROSECOND) // ((end - start) // MICROSECOND)
        yield day, due - given
        day, given = boundary.date(), due
    yield day, amount - given


def _next_period_start(period: Period, first: date) -> datetime:
    later = midnight(first) + timedelta(days={"day": 1, "week": 7, "month": 31}[period])
    return midnight(first_day(period, later))


def engine_starts_quota(at: datetime) -> QuotaKey:
    """Returns the total that counts the whole cluster's engine starts in that hour."""
    return QuotaKey("engine_starts", period=f"{at:%Y-%m-%d %H:00}")


def spend_of_runs(runs: Iterable[UsageRecord]) -> Counter[QuotaKey]:
    """Returns what the runs add to their tenants' and keys' monthly spending."""
    by_day: Counter[tuple[str, str, date]] = Counter()
    for run in runs:
        by_day[run.tenant, run.key, run.day] += run.nanos
    totals: Counter[QuotaKey] = Counter()
    for (tenant, key, day), nanos in by_day.items():
        totals.update(dict.fromkeys(spend_quotas(tenant, key, f"{day:%Y-%m}"), nanos))
    return totals


def debits_of_runs(runs: Iterable[UsageRecord]) -> Counter[QuotaKey]:
    """Returns what the runs take from budgets, and also from their tenants' balances."""
    totals = spend_of_runs(runs)
    for quota, nanos in list(totals.items()):
        totals[QuotaKey("balance", quota.tenant)] += 0 if quota.key else nanos
    return totals


def usage_change(old: Booking | None, new: Booking) -> Counter[QuotaKey]:
    """Returns how much each total changes when a booking changes from `old` to `new`."""
    totals = _booking_usage(new)
    totals.subtract(_booking_usage(old) if old else {})
    return totals


def _booking_usage(booking: Booking) -> Counter[QuotaKey]:
    """Returns what a booking counts for: its whole price and time while it is live, and then what it came to."""
    totals: Counter[QuotaKey] = Counter()
    nanos = full_price(booking) if booking.settled_nanos is None else booking.settled_nanos
    for month, part in prorate(nanos, *billing_window(booking, booking.end), "month"):
        totals.update(dict.fromkeys(spend_quotas(booking.tenant, booking.made_by, f"{month:%Y-%m}"), part))
    gpu_time_us = int((booking.end - booking.start) // MICROSECOND * booking.share * len(booking.devices))
    for monday, part in prorate(gpu_time_us, booking.start, booking.end, "week"):
        totals[QuotaKey("gpu_time", booking.tenant, period=str(monday))] = part
    # Once the engine has loaded, its own start is counted instead. A load that was abandoned halfway still counts.
    if booking.starts_engine and not booking.check and (booking.is_live or booking.is_prepared):
        totals[engine_starts_quota(booking.start)] = 1
    return totals


class SpeedBucket(NamedTuple):
    """The sums over a booking's requests in one interval of time."""

    requests: int = 0
    output_tokens: int = 0
    busy_ms: int = 0
    timed: int = 0
    """The number of requests that had a measured speed."""
    tokens_per_ks: int = 0
    """The sum of those speeds, in tokens per 1,000 seconds so that it is an integer."""
    missed: int = 0
    overflowed: int = 0

    def plus(self, other: "SpeedBucket") -> "SpeedBucket":
        return SpeedBucket(*map(sum, zip(self, other, strict=True)))


@dataclass(frozen=True)
class SpeedHistory:
    """Shows how fast a booking's requests were over time. The ledger's projection saves it by field name.

    Whenever there would be too many buckets, their width doubles.
    """

    step_s: int = 15
    """Each bucket is this many seconds wide."""
    periods: dict[int, SpeedBucket] = field(default_factory=dict)
    """The key of each bucket is the number of steps from 1970 to its start."""

    def with_runs(self, runs: Iterable[UsageRecord]) -> "SpeedHistory":
        added = ((int(run.at.timestamp()) // self.step_s, _bucket_of(run)) for run in runs)
        step_s, periods = self.step_s, _merge_buckets([*self.periods.items(), *added])
        while len(periods) > MAX_BUCKETS:
            step_s, periods = 2 * step_s, _merge_buckets((number // 2, bucket) for number, bucket in periods.items())
        return SpeedHistory(step_s, periods)


def _bucket_of(run: UsageRecord) -> SpeedBucket:
    if run.overflow:
        return SpeedBucket(run.requests, overflowed=run.requests)
    is_timed, speed = run.tokens_per_s is not None, round(1000 * (run.tokens_per_s or 0))
    return SpeedBucket(run.requests, run.output_tokens, run.busy_ms, int(is_timed), speed, run.missed_requests)


def _merge_buckets(numbered: Iterable[tuple[int, SpeedBucket]]) -> dict[int, SpeedBucket]:
    buckets: dict[int, SpeedBucket] = {}
    for number, bucket in numbered:
        buckets[number] = buckets[number].plus(bucket) if number in buckets else bucket
    return buckets
