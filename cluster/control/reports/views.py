"""These views show reports of usage, earnings and accounts."""

from collections.abc import Iterable, Iterator, Mapping
from datetime import date, datetime, timedelta
from functools import cache
from typing import Annotated, Any, Literal, cast, get_args

from pydantic import BaseModel, Field
from typing_extensions import TypedDict

from cluster.booking.usage import midnight, prorate
from cluster.common.units import MICROSECOND
from cluster.control.common import sums
from cluster.control.common.accounts import AccountKind, account_nanos
from cluster.control.devices import DEVICES, FORMER_HOSTS
from cluster.control.host_accounts import HostDay
from cluster.control.keys.records import KEYS
from cluster.ledger.state import LedgerState
from cluster.protocol.verification import PROVIDER_PREFIX

UsageDimension = Literal["tenant", "member", "key", "model", "tier", "day", "user", "tag", "tags"]
EarningsDimension = Literal["node", "device", "day"]
CachedInputTokens = Annotated[int, Field(description="The part of input_tokens that a tenant's own cache held")]
EARNINGS_MEASURES = (*sums.EARNINGS.measures, "known_us", "provider_charged_nanos", "rent_nanos", "host_share_nanos")


class UsageGroup(TypedDict):
    """A group has the usage of one combination of the values in `group_by`."""

    requests: int
    input_tokens: int
    output_tokens: int
    charged_nanos: int
    cached_input_tokens: int
    group: dict[UsageDimension, str]
    key_name: str | None


class UsageView(BaseModel):
    requests: int
    input_tokens: int
    output_tokens: int
    charged_nanos: int
    cached_input_tokens: CachedInputTokens
    balance_nanos: int | None = Field(description="Null for a metered tenant, for a member, and across tenants")
    groups: list[UsageGroup]


class Earnings(BaseModel):
    earned_nanos: int = Field(description="By devices, as are the next two. A provider earns nothing")
    booking_nanos: int
    spot_nanos: int
    requests: int
    input_tokens: int
    output_tokens: int
    known_s: float = Field(description="Device time in these days, from when each was first seen until any removal")
    booked_s: float = Field(description="Served under bookings; a seat counts as its share of a device")
    busy_s: float = Field(description="With a tenant's request running, or by a bare GPU's measured utilization")
    booked_percent: float | None = Field(description="Null for a provider, whose time is not Slotbook's to count")
    busy_percent: float | None
    cached_input_tokens: CachedInputTokens
    provider_charged_nanos: int = Field(description="What tenants were charged for bookings and tokens on providers")
    provider_cost_nanos: int = Field(description="What providers charge for every attempt, at their `cost` prices")
    rent_nanos: int = Field(description="What rented machines have cost so far. It belongs to a node, and to no device")
    host_share_nanos: int = Field(description="The part of earned_nanos that is owed to hosts, and so a cost")


class EarningsGroup(Earnings):
    group: dict[EarningsDimension, str]


class EarningsView(Earnings):
    groups: list[EarningsGroup]


class AccountView(BaseModel):
    tenant: str
    account: AccountKind
    nanos: int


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
    counted = {name: value for name, value in measures.items() if seen or not name.endswith("_us")}
    if device.startswith(PROVIDER_PREFIX):
        counted["provider_charged_nanos"] = counted.pop("booking_nanos", 0) + counted.pop("spot_nanos", 0)
    return tuple(map(named.__getitem__, query.by)), counted


def rent_part(query: sums.ReportQuery, part: sums.Part) -> sums.Part | None:
    """Does the same for a part of the rent, which is by day and node."""
    (day, node), measures = part
    named = {"day": day, "device": "", "node": node}
    return (tuple(map(named.__getitem__, query.by)), measures) if query.only.items() <= named.items() else None


def earnings_group(query: sums.ReportQuery, part: sums.Part) -> EarningsGroup:
    values, measures = part
    return EarningsGroup.model_validate(earnings(measures) | {"group": dict(zip(query.by, values, strict=True))})


def account_views(state: LedgerState, tenant: str) -> list[AccountView]:
    kinds = get_args(AccountKind)
    return [AccountView(tenant=tenant, account=kind, nanos=account_nanos(state, tenant, kind)) for kind in kinds]


def host_shares(query: sums.ReportQuery, days: Iterable[HostDay]) -> Iterator[sums.Part]:
    """Yields what hosts earn through each device within the query's days."""
    first, last = query.days
    for day in days:
        if first <= (name := str(day.key.day)) <= last:
            for devices, nanos in day.earned_by_devices():
                for device, part in sums.divide({"host_share_nanos": nanos}, devices):
                    yield (device, name) if "day" in query.by else (device,), part


def known_time(state: LedgerState, query: sums.ReportQuery, used: set[str], now: datetime) -> Iterator[sums.Part]:
    """Yields for how long each device has existed within the query's days.

    It leaves out a CPU that is not for sale and did no work, which would only thin out the totals.
    """
    last = min(now, midnight(min(query.last_day or date.max, now.date())) + timedelta(days=1))

    @cache  # Most devices were seen before the first day, and so share a start.
    def between(start: datetime, end: datetime) -> sums.Totals:
        time_us = (end - start) // MICROSECOND
        if "day" not in query.by:
            return {(): {"known_us": time_us}}
        return {(str(day),): {"known_us": its_us} for day, its_us in prorate(time_us, start, end, "day")}

    for device, seen in list(state[DEVICES].items()):  # More devices may be seen while this is read.
        start = max(seen.at, midnight(query.first_day or seen.at.date()))
        end = min(last, state[FORMER_HOSTS].get(seen.value.node, last))
        if start < end and (seen.value.bookable or device in used):
            yield from (((device, *day), known) for day, known in between(start, end).items())


def earnings(measures: Mapping[str, int]) -> dict[str, Any]:
    """Returns the fields of `Earnings` for these sums."""

    def percent(name: str) -> float | None:
        return min(100, round(100 * measures[name] / measures["known_us"], 2)) if measures["known_us"] else None

    return {
        **{name: measures[name] for name in EARNINGS_MEASURES if not name.endswith("_us")},
        **{f"{name}_s": measures[f"{name}_us"] / 1e6 for name in ("known", "booked", "busy")},
        **{f"{name}_percent": percent(f"{name}_us") for name in ("booked", "busy")},
        "earned_nanos": measures["booking_nanos"] + measures["spot_nanos"],
    }
