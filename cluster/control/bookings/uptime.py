"""When an active booking was not served. An outage runs from the last moment at which it is known to have been."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta

from cluster.control.bookings.standing import Standing
from cluster.ledger.records import BookingInterrupted, BookingResumed, Event
from cluster.protocol.booking import Booking, Downtime

_SILENT_FOR = timedelta(seconds=15)
"""A gateway that is merely busy may miss some reports."""


def interrupt(booking: Booking, since: datetime, cause: str) -> Iterator[Event]:
    if booking.is_active and not booking.is_down and (since := max(since, _recorded_until(booking))) < booking.end:
        yield BookingInterrupted(booking=booking.id, since=since, cause=cause)


@dataclass
class _Seen:
    served_at: datetime
    served_by: tuple[str, int] | None = None
    """The gateway, and the engine's generation."""
    outages: list[Downtime] = field(default_factory=list)

    def down(self, cause: str) -> None:
        if not self.outages or self.outages[-1].end:
            self.outages.append(Downtime(self.served_at, None, cause))

    def lacking_in(self, booking: Booking) -> list[Downtime]:
        until = _recorded_until(booking)
        return [o for o in self.outages if o.end is None or o.end > until or (booking.is_down and o.end == until)]

    def up(self, now: datetime) -> None:
        if self.outages and not self.outages[-1].end:
            self.outages[-1] = replace(self.outages[-1], end=now)


class Uptime:
    """It keeps what it has seen until the books show it, so an outage outlasts a write that fails."""

    def __init__(self) -> None:
        self._seen: dict[str, _Seen] = {}

    def forget_recorded(self, live: Mapping[str, Booking]) -> None:
        """Never from within a decision, whose books show what may not be written."""
        self._seen = {booking: seen for booking, seen in self._seen.items() if booking in live}
        for booking, seen in self._seen.items():
            if seen.outages:
                seen.outages = seen.lacking_in(live[booking])

    def look(self, booking: Booking, standing: Standing, now: datetime) -> None:
        seen, load = self._seen.get(booking.id) or self._seen.setdefault(booking.id, _Seen(now)), standing.load
        if booking.is_down and not seen.lacking_in(booking):  # as after a restart
            seen.outages.append(booking.outages[-1])
        if standing.trouble:
            seen.down(standing.trouble)
        elif load is None:
            if now - seen.served_at > _SILENT_FOR:
                seen.down("its gateway was not running")
        elif not standing.check:
            seen.down("its engine had not passed the model check")
        elif not booking.is_moving or booking.id in load.cleared_for:  # a warm replica must first make room for it
            if seen.served_by not in (None, (load.gateway, load.generation)):
                seen.down("its engine or gateway restarted")
            seen.up(now)
            seen.served_at, seen.served_by = now - timedelta(seconds=load.silent_s), (load.gateway, load.generation)

    def unrecorded(self, booking: Booking) -> Iterator[Event]:
        if not (seen := self._seen.get(booking.id)) or not seen.outages:
            return
        until, is_down = _recorded_until(booking), booking.is_down
        for outage in seen.lacking_in(booking):
            if not is_down:
                yield BookingInterrupted(booking=booking.id, since=max(outage.start, until), cause=outage.cause)
            if outage.end:
                yield BookingResumed(booking=booking.id, at=outage.end)
            until, is_down = outage.end or until, outage.end is None


def _recorded_until(booking: Booking) -> datetime:
    return (booking.outages[-1].end or booking.outages[-1].start) if booking.outages else booking.start
