"""Tells the owner what its host does, in whole lines that read as well in a journal as on a terminal."""

from collections.abc import Iterator
from datetime import datetime, timedelta

from cluster.common.units import format_nanos, format_size
from cluster.host.withdrawal import Circumstances
from cluster.protocol.earnings import HostStatement
from cluster.protocol.engines import DeviceStatus
from cluster.protocol.hosts import HostReport, TunnelNews

_MOST_BOOKINGS = 8
_STEP_PERCENT = 20
_TWO_WEEKS = timedelta(weeks=2)


def describe(report: HostReport, circumstances: Circumstances, news: TunnelNews | None, now: datetime) -> Iterator[str]:
    """A line changes only when there is news, since `join` logs each one that is new."""
    yield _offer(circumstances, now)
    if news and news.terms.fault:
        yield f"The host is out of the pool until the cluster's operator reinstates it. {news.terms.fault}"
    offered = [status for status in report.devices if report.offer.offers(status.device.id)]
    if not report.offer.has_vllm and any(status.device.kind == "gpu" for status in offered):
        yield "Without vLLM, the GPUs serve only GGUF models. Run `pip install '.[vllm]'`, and start `join` again."
    busy = {device for one in report.devices for engine in one.engines for device in engine.spec.device_ids[1:]}
    for status in offered:
        if status.device.id not in busy:
            yield from _device(status)
    for cached in report.cache.values():
        if cached.error:
            yield f"{cached.model.name} was not fetched. {cached.error}"
        elif progress := cached.progress:
            percent = 100 * progress.done_bytes // max(progress.total_bytes, 1) // _STEP_PERCENT * _STEP_PERCENT
            size = format_size(progress.total_bytes)
            yield f"{progress.step.capitalize()} {progress.file} of {cached.model.name}: {percent}% of {size}."
    for booking in [booking for booking in circumstances.bookings if now < booking.end][:_MOST_BOOKINGS]:
        since = "" if booking.start <= now else f"from {_local(booking.start)} "
        yield f"{', '.join(booking.devices)} is booked for {booking.model} {since}until {_local(booking.end)}."


def describe_earnings(statement: HostStatement | None) -> Iterator[str]:
    """The amounts are cut to cents, or a busy host would log a line for every statement."""
    if statement:
        amounts = statement.earned_nanos + statement.accruing_nanos, statement.owed_nanos
        earned, owed = (format_nanos(nanos - nanos % 10**7) for nanos in amounts)
        yield f"The host has lately earned {earned}, and is owed {owed}. `slotbook hosting statement` has the days."


def _offer(circumstances: Circumstances, now: datetime) -> str:
    offer = circumstances.offer
    if circumstances.is_stopping:
        return "The host is stopping."
    if circumstances.paused_at and now < circumstances.paused_at:
        return f"The host is {offer.state}. It serves its bookings until {_local(circumstances.paused_at)} at most."
    if circumstances.paused_at:
        return f"The host is {offer.state}."
    match offer.closed_between(now, now + _TWO_WEEKS):
        case []:
            return "The host is on offer at all hours."
        case [(start, end), *_] if start <= now:
            return f"The host is next on offer on {_local(end)}."
        case closed:
            return f"The host is on offer until {_local(closed[0][0])}."


def _device(status: DeviceStatus) -> Iterator[str]:
    device, engines = status.device, (*status.engines, *status.asleep)
    name = f"{device.id} ({device.type}, {format_size(device.memory_bytes)})"
    if status.cause:
        yield f"{name} is out of service. {status.cause}"
    elif not engines:
        yield f"{name} is free."
    for engine in engines:
        spec = engine.spec
        yield f"{spec.model.name} is {engine.state} on {', '.join(spec.device_ids)}, with the engine {spec.engine}."


def _local(at: datetime) -> str:
    return f"{at.astimezone():%a %Y-%m-%d %H:%M %Z}"
