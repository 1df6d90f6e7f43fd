"""This module tracks when an active booking was not served, which is time that its tenant does not pay for.

An outage runs from the last moment at which the booking is known to have been served.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta

from cluster.control.bookings.health import ReplicaHealth
from cluster.control.bookings.records import BookingInterrupted, BookingResumed
from cluster.ledger.records import Events
from cluster.protocol.booking import Booking, Downtime

_SILENT_FOR = timedelta(seconds=15)
"""A gateway counts as down only after this long, because one that is merely busy may miss some heartbeats."""


def interrupt(booking: Booking, since: datetime, cause: str) -> Events:
    """Records that an active booking has been down since then, unless it is down already."""
    if booking.is_active and not booking.is_down and (since := max(since, _recorded_until(booking))) < booking.end:
        yield BookingInterrupted(booking=booking.id, since=since, cause=cause)


@dataclass
class _Observations:
    """This is what has been seen of one booking."""

    served_at: datetime
    served_by: tuple[str, int] | None = None
    """This is the gateway, and the generation of the engine. A change in either means a restart."""
    outages: list[Downtime] = field(default_factory=list)

    def down(self, cause: str) -> None:
        if not self.outages or self.outages[-1].end:
            self.outages.append(Downtime(self.served_at, None, cause))

    def unrecorded_in(self, booking: Booking) -> list[Downtime]:
        until = _recorded_until(booking)
        return [o for o in self.outages if o.end is None or o.end > until or (booking.is_down and o.end == until)]

    def up(self, now: datetime) -> None:
        if self.outages and not self.outages[-1].end:
            self.outages[-1] = replace(self.outages[-1], end=now)


class Uptime:
    """This class keeps each outage until the ledger state shows it, so that it outlasts a failed write."""

    def __init__(self) -> None:
        self._seen: dict[str, _Observations] = {}

    def forget_recorded(self, live: Mapping[str, Booking]) -> None:
        """Drops what the state shows. Never call it within a decision, whose events may yet not be written."""
        self._seen = {booking: seen for booking, seen in self._seen.items() if booking in live}
        for booking, seen in self._seen.items():
            if seen.outages:
                seen.outages = seen.unrecorded_in(live[booking])

    def observe(self, booking: Booking, health: ReplicaHealth, now: datetime) -> None:
        """Notes whether a booking is being served now."""
        seen, load = self._seen.get(booking.id) or self._seen.setdefault(booking.id, _Observations(now)), health.load
        if booking.is_down and not seen.unrecorded_in(booking):  # This happens after a restart of the ledger.
            seen.outages.append(booking.outages[-1])
        if health.trouble:
            seen.down(health.trouble)
        elif load is None:
            if now - seen.served_at > _SILENT_FOR:
                seen.down("its gateway was not running")
        elif not health.check:
            seen.down("its engine had not passed the model check")
        # After a move, a replica that is warm already must still make room for the booking.
        elif not booking.is_moving or booking.id in load.cleared_for:
            if seen.served_by not in (None, (load.gateway, load.generation)):
                seen.down("its engine or gateway restarted")
            seen.up(now)
            seen.served_at, seen.served_by = now - timedelta(seconds=load.silent_s), (load.gateway, load.generation)

    def unrecorded(self, booking: Booking) -> Events:
        """Yields the events for the outages that were seen and that the booking does not show yet."""
        if not (seen := self._seen.get(booking.id)) or not seen.outages:
            return
        until, is_down = _recorded_until(booking), booking.is_down
        for outage in seen.unrecorded_in(booking):
            if not is_down:
                yield BookingInterrupted(booking=booking.id, since=max(outage.start, until), cause=outage.cause)
            if outage.end:
                yield BookingResumed(booking=booking.id, at=outage.end)
            until, is_down = outage.end or until, outage.end is None


def _recorded_until(booking: Booking) -> datetime:
    return (booking.outages[-1].end or booking.outages[-1].start) if booking.outages else booking.start
