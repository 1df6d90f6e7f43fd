"""A statement shows what a booking promised, what became of each of its tenant's requests, and what it cost."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, Literal, get_args

from pydantic import BaseModel, Field

from cluster.booking import pricing
from cluster.booking.pricing import StatementLine, statement_lines, statement_notes
from cluster.booking.seat_demand import SeatDemand
from cluster.booking.usage import MAX_BUCKETS, SpeedHistory
from cluster.common.units import format_size
from cluster.control.bookings.gpu_use import GpuUse
from cluster.control.reports.views import CachedInputTokens
from cluster.protocol.booking import Booking, BookingKind, BookingState, OverflowReason, Seat
from cluster.protocol.records import MissReason

_EXCEEDED: dict[OverflowReason, str] = {
    "streams": "found all of its streams in use",
    "prompt_tokens": "had too long a prompt",
    "requests_per_minute": "came when its input for the minute was used up",
    "unavailable": "came while it was down",
}
_MISSED_FOR: dict[MissReason, str] = {
    "rate": "ran too slowly",
    "first_token": "had a late first token",
    "failed": "failed",
}


class Promised(BaseModel):
    start: datetime
    end: datetime
    seconds: float
    tokens_per_s: float | None
    streams: int | None
    prompt_tokens: int | None
    requests_per_minute: float | None
    input_tokens_per_s: float | None
    first_token_s: float | None


class PeriodView(BaseModel):
    """A period counts the requests that arrived in it."""

    start: datetime
    end: datetime
    requests: int
    missed_requests: int
    overflowed: int
    tokens_per_s: float | None = Field(description="The mean of a seat's requests")
    total_tokens_per_s: float | None = Field(description="Of all a whole device's streams together, while it had work")


class Delivered(BaseModel):
    start: datetime | None = Field(description="Null unless it has been active")
    end: datetime | None
    seconds: float = Field(description="Less any downtime")
    requests: int = Field(description="All that the tenant sent for it, with those that overflowed or failed")
    served_requests: int = Field(description="Those that it answered. The tokens and the means are theirs")
    input_tokens: int
    cached_input_tokens: CachedInputTokens
    output_tokens: int
    tokens_per_s: float | None = Field(
        description="The mean of a seat's requests, each from its first token to its last"
    )
    wait_s: float | None = Field(description="The mean wait for a slot")
    first_token_s: float | None = Field(description="The mean time from a request's arrival to its first token")
    missed_requests: int = Field(description="Those within the seat's terms that did not get what it promises")
    missed_by_reason: dict[MissReason, int] = Field(description="One that was both slow and late counts as `rate`")
    overflowed: int = Field(description="Those that the seat did not take")
    overflowed_by_reason: dict[OverflowReason, int] = Field(description="By the term that they exceeded")
    waited_by_reason: dict[OverflowReason, int] = Field(description="Those that exceeded a term and got the seat later")
    failed_requests: int = Field(description="Those that ended with an error, whether or not they overflowed")
    interrupted_requests: int = Field(description="Those that were broken off and tried again")
    interrupted_s: float = Field(description="The time that they lost, added up")
    periods: list[PeriodView] = Field(description=f"Over time, in at most {MAX_BUCKETS}. Idle ones are left out")


class Advice(BaseModel):
    """The terms that would have covered the tenant's requests, named as in a new booking."""

    streams: int
    prompt_tokens: int
    requests_per_minute: float
    text: str


class StatementView(BaseModel):
    id: str
    tenant: str
    kind: BookingKind
    model: str | None
    state: BookingState
    promised: Promised
    delivered: Delivered
    gpu_use: list[GpuUse] = Field(description="Of a bare booking, over time")
    summary: list[str] = Field(description="`delivered` and `gpu_use`, in sentences")
    advice: Advice | None = Field(description="What to book next time. Null unless requests exceeded the seat's terms")
    lines: list[StatementLine] = Field(description="They add up to charged_nanos")
    price_nanos: int
    credited_nanos: int = Field(description="For a late start, downtime and misses")
    charged_nanos: int
    overrun_nanos: int = Field(description="For tokens after its end and grace, charged as spot and not counted here")
    model_check: Literal["passed", "inconclusive"] | None
    capacity_version: int | None
    notes: list[str]


def statement_view(
    booking: Booking,
    state: BookingState,
    runs: Mapping[str, int],
    trace: tuple[SpeedHistory, SeatDemand],
    gpu_use: list[GpuUse],
    context: int | None,
    now: datetime,
) -> StatementView:
    """`runs` is the booking's row of `sums.DELIVERED`, and `context` is its model's, while that is served."""
    lines, seat, (history, demand) = statement_lines(booking, now), booking.seat, trace
    delivered = _delivered(booking, runs, history, now)
    return StatementView(
        **vars(booking) | {"state": state, "model": booking.model or None},
        kind=booking.kind,
        promised=Promised(
            **dict.fromkeys(Promised.model_fields)
            | (vars(seat) if seat else {})
            | {"start": booking.booked_start, "end": booking.booked_end, "seconds": booking.duration.total_seconds()}
        ),
        delivered=delivered,
        gpu_use=gpu_use,
        summary=[*_summary(seat, delivered), *_gpu_summary(gpu_use)],
        advice=_advice(seat, delivered, demand, context),
        lines=lines,
        price_nanos=pricing.full_price(booking),
        credited_nanos=-sum(line.nanos for line in lines if line.item in ("late_start", "downtime", "misses")),
        charged_nanos=pricing.charged(booking, now),
        overrun_nanos=runs["charged_nanos"],
        model_check=booking.check and booking.check.result,
        notes=statement_notes(booking),
    )


def _delivered(booking: Booking, runs: Mapping[str, int], history: SpeedHistory, now: datetime) -> Delivered:
    def mean(thousandths: str, count: str, digits: int) -> float | None:
        return round(runs[thousandths] / runs[count] / 1000, digits) if runs[count] else None

    until = pricing.paid_until(booking, now)
    began = booking.is_active or until > booking.start
    overflowed = {reason: runs[f"overflowed_{reason}"] for reason in get_args(OverflowReason)}
    return Delivered(
        start=booking.start if began else None,
        end=until if began else None,
        seconds=pricing.delivered(booking, now).total_seconds(),
        requests=runs["requests"],
        served_requests=runs["served"],
        input_tokens=runs["input_tokens"],
        cached_input_tokens=runs["cached_input_tokens"],
        output_tokens=runs["output_tokens"],
        tokens_per_s=mean("tokens_per_ks", "timed", 2),
        wait_s=mean("wait_ms", "served", 3),
        first_token_s=mean("first_token_ms", "first_tokens", 3),
        missed_requests=runs["missed"],
        missed_by_reason={reason: runs[f"missed_{reason}"] for reason in get_args(MissReason)},
        overflowed=sum(overflowed.values()),
        overflowed_by_reason=overflowed,
        waited_by_reason={reason: runs[f"waited_{reason}"] for reason in get_args(OverflowReason)},
        failed_requests=runs["failed"],
        interrupted_requests=runs["interrupted"],
        interrupted_s=runs["paused_ms"] / 1000,
        periods=list(_periods(history, booking.kind)),
    )


def _periods(history: SpeedHistory, kind: BookingKind) -> Iterator[PeriodView]:
    for number, period in sorted(history.periods.items()):
        was_busy = kind == "gpu" and period.busy_ms
        yield PeriodView(
            start=datetime.fromtimestamp(number * history.step_s, UTC),
            end=datetime.fromtimestamp((number + 1) * history.step_s, UTC),
            requests=period.requests,
            missed_requests=period.missed,
            overflowed=period.overflowed,
            tokens_per_s=round(period.tokens_per_ks / period.timed / 1000, 2) if period.timed else None,
            total_tokens_per_s=round(1000 * period.output_tokens / period.busy_ms, 2) if was_busy else None,
        )


def _advice(seat: Seat | None, delivered: Delivered, demand: SeatDemand, context: int | None) -> Advice | None:
    exceeded = Counter(delivered.overflowed_by_reason) + Counter(delivered.waited_by_reason)
    if not seat or exceeded.keys() <= {"unavailable"}:
        return None
    larger = demand.covering(seat, context, lacked_streams="streams" in exceeded)
    text = (
        f"A seat of {_counted(larger.streams, 'stream')} for prompts of {larger.prompt_tokens:,} tokens, "
        f"{larger.requests_per_minute:g} a minute, would have covered these requests."
    )
    return Advice(**vars(larger), text=text)


def _summary(seat: Seat | None, delivered: Delivered) -> Iterator[str]:
    """Yields the sentences that the command line, the CSV form and the console all show."""
    if not delivered.requests:
        return
    served, overflowed = f"{delivered.served_requests} served", f"{delivered.overflowed} overflowed"
    unanswered = delivered.requests - delivered.served_requests - delivered.overflowed
    parts = [f"{served} on the seat", overflowed] if seat else [served]
    parts += [f"{unanswered} not answered"] if unanswered else []
    yield f"{_counted(delivered.requests, 'request')} in all: {', '.join(parts)}."
    if delivered.overflowed:
        yield f"The seat did not take {delivered.overflowed}: {_listed(delivered.overflowed_by_reason, _EXCEEDED)}."
    if waited := sum(delivered.waited_by_reason.values()):
        yield f"It took {waited} with no promised first token: {_listed(delivered.waited_by_reason, _EXCEEDED)}."
    if seat and (taken := delivered.requests - delivered.overflowed):
        causes, which = _listed(delivered.missed_by_reason, _MISSED_FOR), "on it" if waited else "within its terms"
        missed = f"{delivered.missed_requests} of the {taken} {which} missed the promise"
        yield f"{missed}: {causes}." if causes else f"{missed}."
    if seat and delivered.tokens_per_s is not None:
        yield f"They ran at {delivered.tokens_per_s:g} tokens/s on average, for {seat.tokens_per_s:g} promised."
    if seat and seat.first_token_s and delivered.first_token_s is not None:
        yield f"A first token took {delivered.first_token_s:g} s on average, for {seat.first_token_s:g} s promised."
    if cached := delivered.cached_input_tokens:
        yield f"{cached:,} of the {delivered.input_tokens:,} input tokens were cached."
    if delivered.failed_requests:
        yield f"{delivered.failed_requests} of {_counted(delivered.requests, 'request')} ended with an error."
    if delivered.interrupted_requests:
        broken_off = _counted(delivered.interrupted_requests, "answer")
        yield f"{broken_off} broke off and went on later, and lost {delivered.interrupted_s:g} s in all."


def _gpu_summary(periods: Sequence[GpuUse]) -> Iterator[str]:
    if measured := [
        (one.end - one.start, percent) for one in periods if (percent := one.utilization_percent) is not None
    ]:
        whole = sum((length for length, _ in measured), timedelta(0))
        yield f"Its GPUs were busy {sum(length / whole * percent for length, percent in measured):.0f}% of the time."
    elif periods:
        yield "Its GPUs do not report how busy they are."
    if most := max((one.memory_bytes or 0 for one in periods), default=0):
        yield f"The fullest had {format_size(most)} of memory in use."


def _listed(counts: Mapping[Any, int], words: Mapping[Any, str]) -> str:
    return ", ".join(f"{count} {words[reason]}" for reason, count in counts.items() if count)


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
