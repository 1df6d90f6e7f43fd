"""These views show a booking's statement, and reports of usage, earnings and accounts."""

from collections.abc import Iterator, Mapping
from datetime import UTC, date, datetime, timedelta
from functools import cache
from typing import Any, Literal, cast, get_args

from pydantic import BaseModel, Field
from typing_extensions import TypedDict

from cluster.booking import pricing
from cluster.booking.pricing import StatementLine, statement_lines, statement_notes
from cluster.booking.usage import MAX_BUCKETS, SpeedHistory, midnight, prorate
from cluster.common.units import MICROSECOND
from cluster.control.common import sums
from cluster.control.common.accounts import AccountKind, account_nanos
from cluster.control.devices import DEVICES
from cluster.control.keys.records import KEYS
from cluster.ledger.state import LedgerState
from cluster.protocol.booking import Booking, BookingKind, BookingState

UsageDimension = Literal["tenant", "key", "model", "tier", "day"]
EarningsDimension = Literal["node", "device", "day"]


class Promised(BaseModel):
    start: datetime
    end: datetime
    seconds: float
    tokens_per_s: float | None
    streams: int | None
    input_tokens_per_s: float | None


class PeriodView(BaseModel):
    """A period counts the requests that arrived in it."""

    start: datetime
    end: datetime
    requests: int
    missed_requests: int
    tokens_per_s: float | None = Field(description="The mean of a seat's requests")
    total_tokens_per_s: float | None = Field(description="Of all a whole device's streams together, while it had work")


class Delivered(BaseModel):
    start: datetime | None = Field(description="Null unless it has been active")
    end: datetime | None
    seconds: float = Field(description="Less any downtime")
    requests: int
    input_tokens: int
    output_tokens: int
    tokens_per_s: float | None = Field(
        description="The mean of a seat's requests, each from its first token to its last"
    )
    wait_s: float | None = Field(description="The mean wait for a slot")
    missed_requests: int = Field(description="Those that were slower than the seat, or had to wait for its slot")
    interrupted_requests: int = Field(description="Those that were broken off and tried again")
    interrupted_s: float = Field(description="The time that they lost, added up")
    periods: list[PeriodView] = Field(description=f"Over time, in at most {MAX_BUCKETS}. Idle ones are left out")


class StatementView(BaseModel):
    id: str
    tenant: str
    kind: BookingKind
    model: str
    state: BookingState
    promised: Promised
    delivered: Delivered
    lines: list[StatementLine] = Field(description="They add up to charged_nanos")
    price_nanos: int
    credited_nanos: int = Field(description="For a late start, downtime and misses")
    charged_nanos: int
    overrun_nanos: int = Field(description="For tokens after its end and grace, charged as spot and not counted here")
    model_check: Literal["passed", "inconclusive"] | None
    capacity_version: int | None
    notes: list[str]


class UsageGroup(TypedDict):
    """A group has the usage of one combination of the values in `group_by`."""

    requests: int
    input_tokens: int
    output_tokens: int
    charged_nanos: int
    group: dict[UsageDimension, str]
    key_name: str | None


class UsageView(BaseModel):
    requests: int
    input_tokens: int
    output_tokens: int
    charged_nanos: int
    balance_nanos: int | None = Field(description="Null for a metered tenant, and across tenants")
    groups: list[UsageGroup]


class Earnings(BaseModel):
    earned_nanos: int
    booking_nanos: int
    spot_nanos: int
    requests: int
    input_tokens: int
    output_tokens: int
    known_s: float = Field(description="Device time in these days, from when each device was first seen until now")
    booked_s: float = Field(description="Served under bookings; a seat counts as its share of a device")
    busy_s: float = Field(description="With a tenant's request running")
    booked_percent: float | None = Field(description="Null for a provider, whose time is not Slotbook's to count")
    busy_percent: float | None


class EarningsGroup(Earnings):
    group: dict[EarningsDimension, str]


class EarningsView(Earnings):
    groups: list[EarningsGroup]


class AccountView(BaseModel):
    tenant: str
    account: AccountKind
    nanos: int


def statement_view(
    booking: Booking, state: BookingState, runs: Mapping[str, int], history: SpeedHistory, now: datetime
) -> StatementView:
    """Shows what a booking promised, delivered and cost. `runs` is its row of `sums.DELIVERED`."""
    lines, seat, until = statement_lines(booking, now), booking.seat, pricing.paid_until(booking, now)
    began = booking.is_active or until > booking.start
    return StatementView(
        **vars(booking) | {"state": state},
        kind=booking.kind,
        promised=Promised(
            start=booking.booked_start,
            end=booking.booked_end,
            seconds=booking.duration.total_seconds(),
            tokens_per_s=seat and seat.tokens_per_s,
            streams=seat and seat.streams,
            input_tokens_per_s=seat and seat.input_tokens_per_s,
        ),
        delivered=Delivered(
            start=booking.start if began else None,
            end=until if began else None,
            seconds=pricing.delivered(booking, now).total_seconds(),
            requests=runs["requests"],
            input_tokens=runs["input_tokens"],
            output_tokens=runs["output_tokens"],
            tokens_per_s=round(runs["tokens_per_ks"] / runs["timed"] / 1000, 2) if runs["timed"] else None,
            wait_s=round(runs["wait_ms"] / runs["requests"] / 1000, 3) if runs["requests"] else None,
            missed_requests=runs["missed"],
            interrupted_requests=runs["interrupted"],
            interrupted_s=runs["paused_ms"] / 1000,
            periods=list(_periods(history, booking.kind)),
        ),
        lines=lines,
        price_nanos=pricing.full_price(booking),
        credited_nanos=-sum(line.nanos for line in lines if line.item in ("late_start", "downtime", "misses")),
        charged_nanos=pricing.charged(booking, now),
        overrun_nanos=runs["charged_nanos"],
        model_check=booking.check and booking.check.result,
        notes=statement_notes(booking),
    )


def usage_group(state: LedgerState, query: sums.ReportQuery, part: sums.Part) -> UsageGroup:
    """Returns one group as a plain dictionary, since a month by key and day has tens of thousands."""
    values, measures = part
    group = dict(zip(query.by, values, strict=True))
    key = state[KEYS].get(group.get("key", ""))
    # An operator's key books for a tenant and makes no requests. It may since have been replaced, and so be unknown.
    name = key.name if key and key.tenant else "the operator" if "key" in group and not measures["requests"] else None
    return cast(UsageGroup, {**measures, "group": group, "key_name": name})


def earnings_part(state: LedgerState, query: sums.ReportQuery, part: sums.Part) -> sums.Part | None:
    """Regroups a part that is by device, and perhaps by day, as the query asks. It is None if the query excludes it."""
    (device, *day), measures = part
    seen = state[DEVICES].get(device)
    named = {"day": "".join(day), "device": device, "node": seen.value.node if seen else ""}
    if not query.only.items() <= named.items():
        return None
    counted = measures if seen else {name: value for name, value in measures.items() if not name.endswith("_us")}
    return tuple(map(named.__getitem__, query.by)), counted


def earnings_group(query: sums.ReportQuery, part: sums.Part) -> EarningsGroup:
    values, measures = part
    return EarningsGroup.model_validate(earnings(measures) | {"group": dict(zip(query.by, values, strict=True))})


def account_views(state: LedgerState, tenant: str) -> list[AccountView]:
    kinds = get_args(AccountKind)
    return [AccountView(tenant=tenant, account=kind, nanos=account_nanos(state, tenant, kind)) for kind in kinds]


def _periods(history: SpeedHistory, kind: BookingKind) -> Iterator[PeriodView]:
    for number, period in sorted(history.periods.items()):
        was_busy = kind == "gpu" and period.busy_ms
        yield PeriodView(
            start=datetime.fromtimestamp(number * history.step_s, UTC),
            end=datetime.fromtimestamp((number + 1) * history.step_s, UTC),
            requests=period.requests,
            missed_requests=period.missed,
            tokens_per_s=round(period.tokens_per_ks / period.timed / 1000, 2) if period.timed else None,
            total_tokens_per_s=round(1000 * period.output_tokens / period.busy_ms, 2) if was_busy else None,
        )


def known_time(state: LedgerState, query: sums.ReportQuery, used: set[str], now: datetime) -> Iterator[sums.Part]:
    """Yields for how long each device has existed within the query's days.

    It leaves out a CPU that is not for sale and did no work, which would only thin out the totals.
    """
    end = min(now, midnight(min(query.last_day or date.max, now.date())) + timedelta(days=1))

    @cache  # Most devices were seen before the first day, and so share a start.
    def since(start: datetime) -> sums.Totals:
        time_us = (end - start) // MICROSECOND
        if "day" not in query.by:
            return {(): {"known_us": time_us}}
        return {(str(day),): {"known_us": its_us} for day, its_us in prorate(time_us, start, end, "day")}

    for device, seen in list(state[DEVICES].items()):  # More devices may be seen while this is read.
        start = max(seen.at, midnight(query.first_day or seen.at.date()))
        if start < end and (seen.value.bookable or device in used):
            yield from (((device, *day), known) for day, known in since(start).items())


def earnings(measures: Mapping[str, int]) -> dict[str, Any]:
    """Returns the fields of `Earnings` for these sums."""

    def percent(name: str) -> float | None:
        return min(100, round(100 * measures[name] / measures["known_us"], 2)) if measures["known_us"] else None

    return {
        **{name: measures[name] for name in sums.EARNINGS.measures if not name.endswith("_us")},
        **{f"{name}_s": measures[f"{name}_us"] / 1e6 for name in ("known", "booked", "busy")},
        **{f"{name}_percent": percent(f"{name}_us") for name in ("booked", "busy")},
        "earned_nanos": measures["booking_nanos"] + measures["spot_nanos"],
    }
