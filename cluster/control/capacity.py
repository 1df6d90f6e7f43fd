"""The capacity profile holds the operator's limits on bookings. Each change to it makes a new version.

Every sale is checked here against those limits, and against its tenant's money.
"""

from collections.abc import Callable, Mapping
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any, Literal

from pydantic import Field

from cluster.booking.pricing import full_price
from cluster.booking.usage import engine_starts_quota, usage_change
from cluster.common.errors import Conflict, Invalid, NotFound, OutOfFunds
from cluster.common.ids import stable_hash
from cluster.common.units import HOUR_US, LARGEST_NANOS, LONGEST_DURATION, format_duration, format_nanos, format_time
from cluster.config.schema import CapacityConfig
from cluster.control.common.accounts import QUOTA_USAGE, TENANT_BOOKING_LIMITS, TENANTS
from cluster.control.common.service import Service
from cluster.control.keys.records import funds_left, toward_parents
from cluster.ledger.schema import AuditedValues, Feature
from cluster.ledger.state import Events, LedgerState, Stamped, TableSpec
from cluster.protocol.booking import Booking, Seat
from cluster.protocol.callers import ChangeContext, QuotaKey
from cluster.protocol.records import Stored

Leased = Callable[[QuotaKey], int]
"""A function of this type returns how much of a balance or budget the gateways hold on lease."""

# Records


class CapacitySet(Stored):
    type: Literal["capacity_set"] = "capacity_set"
    version: int
    limits: dict[str, Any]
    in_file: str
    """The hash stands for what the configuration file said at the time."""


CAPACITIES = TableSpec("capacities", int, Stamped[CapacitySet])
"""Every version is kept, from 1 up, because a booking keeps the terms under which it was made."""


def _audited_values(event: CapacitySet) -> AuditedValues:
    defaults = CapacityConfig().model_dump(mode="json")
    if event.limits.get("seat_margin_percent") == 10:  # Older logs began with this default, which nobody had set.
        defaults["seat_margin_percent"] = 10
    return AuditedValues("capacity", event.limits, defaults)


FEATURE = Feature(
    CapacitySet,
    lambda state, event, at, author: state[CAPACITIES].put(event.version, Stamped(at, author, event)),
    [CAPACITIES],
    lambda event, *_: ("capacity", f"Set version {event.version} of the limits on bookings"),
    audited_values=_audited_values,
)


def capacity_version(state: LedgerState) -> int | None:
    return len(state[CAPACITIES]) or None


def capacity_at(state: LedgerState, version: int | None) -> CapacityConfig:
    return CapacityConfig.model_validate(state[CAPACITIES][version].value.limits if version else {})


def current_capacity(state: LedgerState) -> CapacityConfig:
    return capacity_at(state, capacity_version(state))


def limits_of(state: LedgerState, tenant: str) -> CapacityConfig:
    """Returns the limits on one tenant's bookings. Its own settings take the place of the profile's."""
    own = {
        name: value for name in TENANT_BOOKING_LIMITS if (value := getattr(state[TENANTS][tenant], name)) is not None
    }
    return current_capacity(state).model_copy(update=own)


# Decisions


def adopt_file(state: LedgerState, written: CapacityConfig) -> Events:
    """Takes the limits in the configuration file if they have changed.

    An operator's command holds only for as long as the file says what it said then, so editing the file always works.
    """
    if not state[CAPACITIES] or state[CAPACITIES][len(state[CAPACITIES])].value.in_file != _hash(written):
        yield _next_version(state, written, written)


def change_limits(state: LedgerState, written: CapacityConfig, changes: Mapping[str, Any]) -> Events:
    capacity = CapacityConfig.model_validate(dict(current_capacity(state)) | dict(changes))
    try:
        capacity.require_consistent()
    except ValueError as contradiction:
        raise Invalid("invalid_value", f"With these limits {contradiction}.") from None
    if capacity != current_capacity(state):
        yield _next_version(state, written, capacity)


def require_window(state: LedgerState, tenant: str, start: datetime, duration: timedelta, now: datetime) -> None:
    """Refuses a booking that starts too far ahead or lasts too long."""
    capacity = limits_of(state, tenant)
    if start - now > capacity.furthest_start:
        furthest = format_duration(capacity.furthest_start)
        problem = f"A booking may start at most {furthest} from now, and {format_time(start)} is later"
        raise Invalid("limit_exceeded", limit_refusal(state, "furthest_start", problem, tenant), param="start")
    if duration > (longest := capacity.longest_booking or LONGEST_DURATION):
        problem = f"A booking may last at most {format_duration(longest)}, not {format_duration(duration)}"
        raise Invalid("limit_exceeded", limit_refusal(state, "longest_booking", problem, tenant), param="duration")


def require_size(state: LedgerState, duration: timedelta, seat: Seat | None) -> None:
    """Refuses a booking that is too short, or a seat that is too slow."""
    capacity = current_capacity(state)
    if capacity.shortest_booking and duration < capacity.shortest_booking:
        problem = f"A booking must last at least {format_duration(capacity.shortest_booking)}"
        raise Invalid("limit_exceeded", limit_refusal(state, "shortest_booking", problem), param="duration")
    if seat and capacity.slowest_seat and Decimal(str(seat.tokens_per_s)) < capacity.slowest_seat:
        problem = f"A seat must be of at least {capacity.slowest_seat} tokens/s"
        raise Invalid("limit_exceeded", limit_refusal(state, "slowest_seat", problem), param="tokens_per_s")


def require_allowed(state: LedgerState, old: Booking | None, new: Booking, leased: Leased) -> None:
    """Refuses a new or extended booking that would break a limit, a balance or a budget.

    Only what it adds is judged, so a limit that was lowered stands in the way of nothing else.
    """
    weekly = limits_of(state, new.tenant).gpu_hours_per_week
    growth = +usage_change(old, new)
    growth += toward_parents(state, growth)
    for quota, added in growth.items():
        total = state[QUOTA_USAGE].get(quota, 0) + added
        if quota.kind == "gpu_time" and weekly is not None and total > weekly * HOUR_US:
            problem = (
                f"{new.tenant} would have {total / HOUR_US:.6g} GPU-hours in the week from Monday {quota.period}, "
                f"and may have {weekly}"
            )
            raise Conflict("limit_exceeded", limit_refusal(state, "gpu_hours_per_week", problem, new.tenant))
        if quota.kind == "engine_starts" and (refusal := starts_refusal(state, new.start)):
            raise Conflict("limit_exceeded", refusal)
    price = full_price(new) - (full_price(old) if old else 0)
    require_funds(state, QuotaKey("balance", new.tenant), price, leased)
    for quota in (quota for quota in growth if quota.kind == "spend"):
        require_funds(state, quota, growth[quota], leased)


def require_funds(state: LedgerState, quota: QuotaKey, nanos: int, leased: Leased) -> None:
    """Refuses a cost that a balance or budget does not cover. Money that gateways hold on lease is not free."""
    if nanos > LARGEST_NANOS:
        raise Invalid("invalid_duration", "That booking would cost more than can be counted.", param="duration")
    if nanos and (left := funds_left(state, quota)) is not None and nanos > (free := left - leased(quota)):
        raise OutOfFunds(
            "insufficient_quota",
            f"This costs {format_nanos(nanos)}, and {quota.describe()} has {format_nanos(max(free, 0))} left. "
            "Book for less time, or ask the operator for more.",
        )


def starts_refusal(state: LedgerState, at: datetime, loading: int = 0) -> str | None:
    """Returns why one more engine may not start in that hour, or None if it may."""
    most, quota = current_capacity(state).engine_starts_per_hour, engine_starts_quota(at)
    if most is None or state[QUOTA_USAGE].get(quota, 0) + loading < most:
        return None
    problem = f"That needs an engine to start, and the hour from {quota.period} UTC has its {most} starts already"
    return limit_refusal(state, "engine_starts_per_hour", problem)


def limit_refusal(state: LedgerState, limit: str, problem: str, tenant: str | None = None) -> str:
    """Completes a refusal by saying where its limit was set."""
    if tenant and getattr(state[TENANTS][tenant], limit) is not None:
        return f"{problem} (the limit {limit}, in the settings of {tenant})."
    return f"{problem} (the limit {limit}, in version {capacity_version(state)} of the capacity profile)."


def _next_version(state: LedgerState, written: CapacityConfig, capacity: CapacityConfig) -> CapacitySet:
    version = len(state[CAPACITIES]) + 1
    return CapacitySet(version=version, limits=capacity.model_dump(mode="json"), in_file=_hash(written))


def _hash(written: CapacityConfig) -> str:
    return stable_hash(written.model_dump(mode="json", exclude_unset=True))


# Views


class CapacityView(CapacityConfig):
    version: int
    set_at: datetime
    set_by: str = Field(description="The id of a key, or `ledger` for the configuration file")


# Service


class CapacityService(Service):
    async def get(self, version: int | None = None) -> CapacityView:
        if not (stamp := self.state[CAPACITIES].get(version := version or len(self.state[CAPACITIES]))):
            raise NotFound("capacity_not_found", f"The capacity profile has no version {version}.")
        limits = capacity_at(self.state, version)
        return CapacityView(**dict(limits), version=version, set_at=stamp.at, set_by=stamp.actor)

    async def change(self, origin: ChangeContext, changes: Mapping[str, Any]) -> CapacityView:
        await self.context.change(
            origin, "capacity", lambda state, now: change_limits(state, self.context.config.capacity, changes)
        )
        return await self.get()
