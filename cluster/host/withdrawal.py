"""Decides when a host takes a device back for its owner, whatever the cluster says or fails to say."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from cluster.protocol.host_offer import HostBooking, HostOffer

IDLE_WHILE_CUT = timedelta(seconds=60)
"""An engine without a booking is kept for this long after a cut, since most cuts are shorter than a load."""


@dataclass(frozen=True)
class Circumstances:
    """All its times are by the host's own clock, so that the cluster's cannot move the owner's hours."""

    offer: HostOffer
    bookings: tuple[HostBooking, ...] = ()
    """These were live when the cluster was last heard."""
    cut_at: datetime | None = None
    paused_at: datetime | None = None
    """A host that is paused or leaving serves its bookings until this time at the latest."""
    is_stopping: bool = False

    def due(self, device_id: str, now: datetime) -> list[HostBooking]:
        return [b for b in self.bookings if device_id in b.devices and b.start <= now < b.end]

    def why_withdrawn(self, device_id: str, now: datetime) -> str | None:
        """Says why nothing may run on the device, in words that can follow "because", or returns None."""
        is_booked = bool(self.due(device_id, now))
        if self.is_stopping:
            return "`slotbook join` is stopping"
        if self.offer.hours and not self.offer.hours.is_open(now):
            return "it is outside the hours on offer"
        if self.paused_at and (now >= self.paused_at or not is_booked):
            return f"the host is {self.offer.state}"
        if self.cut_at and not is_booked:
            if any(device_id in booking.devices and booking.end <= now for booking in self.bookings):
                return "its booking has ended, and the cluster cannot be reached"
            if now - self.cut_at >= IDLE_WHILE_CUT:
                return "the cluster cannot be reached"
        return None

    def bookings_end(self, now: datetime) -> datetime:
        """Returns the end of the last booking that has begun. A pause waits for no later one, and no extension."""
        return max([now, *(booking.end for booking in self.bookings if booking.start <= now)])
