"""The capacity profile, and holding a booking to it and to its tenant's money."""

from collections import Counter
from collections.abc import Callable, Iterator
from datetime import datetime, timedelta
from decimal import Decimal

from cluster.booking.pricing import full_price
from cluster.booking.usage import engine_starts_quota, usage_change
from cluster.common.errors import Conflict, Invalid, OutOfFunds
from cluster.common.ids import stable_hash
from cluster.common.units import HOUR_US, LARGEST_NANOS, LONGEST_DURATION, format_duration, format_nanos, format_time
from cluster.config.booking import CapacityConfig
from cluster.ledger.records import CapacitySet, Event
from cluster.ledger.state import LedgerState
from cluster.protocol.booking import Booking, Seat
from cluster.protocol.callers import QuotaKey

Leased = Callable[[QuotaKey], int]


def adopt_file(books: LedgerState, written: CapacityConfig) -> Iterator[Event]:
    """A command holds for as long as the file says what it said then. So editing the file always works."""
    if not books.capacities or books.capacities[len(books.capacities)].value.in_file != _hash(written):
        yield _next_version(books, written, written)


def change(books: LedgerState, written: CapacityConfig, capacity: CapacityConfig) -> Iterator[Event]:
    try:
        capacity.require_consistent()
    except ValueError as contradiction:
        raise Invalid("invalid_value", f"With these limits {contradiction}.") from None
    if capacity != books.current_capacity:
        yield _next_version(books, written, capacity)


def require_window(books: LedgerState, start: datetime, duration: timedelta, now: datetime) -> None:
    capacity = books.current_capacity
    if start - now > capacity.furthest_start:
        furthest = format_duration(capacity.furthest_start)
        problem = f"A booking may start at most {furthest} from now, and {format_time(start)} is later"
        raise Invalid("limit_exceeded", _refusal(books, "furthest_start", problem), param="start")
    if duration > (longest := capacity.longest_booking or LONGEST_DURATION):
        problem = f"A booking may last at most {format_duration(longest)}, not {format_duration(duration)}"
        raise Invalid("limit_exceeded", _refusal(books, "longest_booking", problem), param="duration")


def require_size(books: LedgerState, duration: timedelta, seat: Seat | None) -> None:
    capacity = books.current_capacity
    if capacity.shortest_booking and duration < capacity.shortest_booking:
        problem = f"A booking must last at least {format_duration(capacity.shortest_booking)}"
        raise Invalid("limit_exceeded", _refusal(books, "shortest_booking", problem), param="duration")
    if seat and capacity.slowest_seat and Decimal(str(seat.tokens_per_s)) < capacity.slowest_seat:
        problem = f"A seat must be of at least {capacity.slowest_seat} tokens/s"
        raise Invalid("limit_exceeded", _refusal(books, "slowest_seat", problem), param="tokens_per_s")


def require_allowed(books: LedgerState, old: Booking | None, new: Booking, leased: Leased) -> None:
    """Only what it adds is judged, so a limit that was lowered stands in the way of nothing else."""
    capacity = books.current_capacity
    if capacity.gpus_at_once is not None:
        _require_gpus(books, new, old.end if old else new.start, capacity.gpus_at_once)
    growth = +usage_change(old, new)
    growth += books.toward_makers(growth)
    for tally, added in growth.items():
        total = books.tallies.get(tally, 0) + added
        weekly = capacity.gpu_hours_per_week
        if tally.kind == "gpu_time" and weekly is not None and total > weekly * HOUR_US:
            problem = (
                f"{new.tenant} would have {total / HOUR_US:.6g} GPU-hours in the week from Monday {tally.period}, "
                f"and may have {weekly}"
            )
            raise Conflict("limit_exceeded", _refusal(books, "gpu_hours_per_week", problem))
        if tally.kind == "engine_starts" and (refusal := starts_refusal(books, new.start)):
            raise Conflict("limit_exceeded", refusal)
    price = full_price(new) - (full_price(old) if old else 0)
    require_funds(books, QuotaKey("balance", new.tenant), price, leased)
    for tally in (tally for tally in growth if tally.kind == "spend"):
        require_funds(books, tally, growth[tally], leased)


def require_funds(books: LedgerState, tally: QuotaKey, nanos: int, leased: Leased) -> None:
    if nanos > LARGEST_NANOS:
        raise Invalid("invalid_duration", "That booking would cost more than can be counted.", param="duration")
    if nanos and (left := books.left(tally)) is not None and nanos > (free := left - leased(tally)):
        raise OutOfFunds(
            "insufficient_quota",
            f"This costs {format_nanos(nanos)}, and {tally.describe()} has {format_nanos(max(free, 0))} left. "
            "Book for less time, or ask the operator for more.",
        )


def starts_refusal(books: LedgerState, at: datetime, loading: int = 0) -> str | None:
    """Why one more engine may not start in that hour."""
    most, tally = books.current_capacity.engine_starts_per_hour, engine_starts_quota(at)
    if most is None or books.tallies.get(tally, 0) + loading < most:
        return None
    problem = f"That needs an engine to start, and the hour from {tally.period} UTC has its {most} starts already"
    return _refusal(books, "engine_starts_per_hour", problem)


def _require_gpus(books: LedgerState, new: Booking, since: datetime, most: int) -> None:
    """A device counts once however many seats the tenant has on it, since even one keeps other models off."""
    near = books.calendar.of_tenant[new.tenant].between(since, new.end)
    others = [booking for booking in near if booking.id != new.id and booking.start < new.end]
    edges = [(max(since, b.start), 1, b.devices) for b in others] + [(b.end, -1, b.devices) for b in others]
    in_use = Counter(new.devices)
    for at, change, devices in [(since, 0, ()), *sorted(edges)]:
        for device in devices:
            in_use[device] += change
            if not in_use[device]:
                del in_use[device]
        if len(in_use) > most:
            problem = f"{new.tenant} may have {most} GPUs at once, and would have more at {format_time(at)}"
            raise Conflict("limit_exceeded", _refusal(books, "gpus_at_once", problem))


def _refusal(books: LedgerState, limit: str, problem: str) -> str:
    return f"{problem} (the limit {limit}, in version {books.capacity_version} of the capacity profile)."


def _next_version(books: LedgerState, written: CapacityConfig, capacity: CapacityConfig) -> CapacitySet:
    return CapacitySet(
        version=len(books.capacities) + 1, limits=capacity.model_dump(mode="json"), in_file=_hash(written)
    )


def _hash(written: CapacityConfig) -> str:
    return stable_hash(written.model_dump(mode="json", exclude_unset=True))
