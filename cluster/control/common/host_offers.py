"""What hosts' owners do not offer is on the calendar as blocks, so that nothing is sold there.

The tables are here because bookings must read them. `hosts/` decides and applies the event.
"""

from bisect import bisect_right
from collections.abc import Iterator
from datetime import datetime, timedelta
from operator import itemgetter
from typing import Literal

from cluster.booking.calendar import Calendar
from cluster.common.units import Instant
from cluster.ledger.state import LedgerState, Stamped, TableSpec
from cluster.protocol.booking import NEVER, Booking, DeviceBlock
from cluster.protocol.hours import Hours
from cluster.protocol.records import Stored

HOURS_AHEAD = timedelta(days=35)
"""A host that has hours is sold at most this far ahead, since each of its closed times is a block."""


class OwnerBlock(DeviceBlock):
    """A host's owner does not offer these devices at this time."""


class HostOffered(Stored):
    """The event holds all of a host's offer that bears on the calendar, and replaces the last such event."""

    type: Literal["host_offered"] = "host_offered"
    host: str
    devices: tuple[str, ...] = ()
    withheld: tuple[str, ...] = ()
    """These of the devices are drained, because the owner keeps them, has paused or is leaving."""
    hours: Hours | None = None
    closed: tuple[tuple[Instant, Instant], ...] = ()
    """These are the times outside the hours, in order. The last begins where they were no longer worked out."""

    def blocks(self, at: datetime) -> Iterator[OwnerBlock]:
        if self.withheld:
            yield OwnerBlock(f"withheld by {self.host}", self.withheld, at, NEVER)
        for number, (start, end) in enumerate(self.closed):
            yield OwnerBlock(f"hours {number} of {self.host}", self.devices, start, end)

    def is_closed(self, now: datetime) -> bool:
        begun = bisect_right(self.closed, now, key=itemgetter(0))
        return begun > 0 and now < self.closed[begun - 1][1]


HOST_OFFERS = TableSpec("host_offers", str, Stamped[HostOffered])
"""A host that has always offered all its devices at all hours has no row."""
OWNER_BLOCKS = TableSpec("owner_blocks", str, OwnerBlock, index=Calendar)


def withheld_devices(state: LedgerState) -> frozenset[str]:
    return frozenset(device for stamp in state[HOST_OFFERS].values() for device in stamp.value.withheld)


def closed_devices(state: LedgerState, now: datetime) -> frozenset[str]:
    """Returns the devices whose hosts are outside their hours."""
    offers = (stamp.value for stamp in state[HOST_OFFERS].values())
    return frozenset(device for offer in offers if offer.is_closed(now) for device in offer.devices)


def outside_hours(state: LedgerState) -> Iterator[Booking]:
    """Yields the bookings that were sold for a time which their host no longer offers."""
    calendar = state[Calendar]
    for offer in (stamp.value for stamp in state[HOST_OFFERS].values() if stamp.value.closed):
        for booking in calendar.bookings_on(offer.devices):
            claims = calendar.timelines[booking.devices[0]].between(booking.taken_at, booking.end)
            if any(isinstance(claim, OwnerBlock) for claim in claims):
                yield booking
