"""Groups the bookings that are due. The calendar keeps an agenda until a booking changes or another becomes due."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from operator import attrgetter

from cluster.protocol.booking import NEVER, Booking, DeviceSet


@dataclass(frozen=True, eq=False)
class Agenda:
    bookings: tuple[Booking, ...]
    """These have taken their devices. The earliest comes first."""

    @cached_property
    def inactive(self) -> list[Booking]:
        return [booking for booking in self.bookings if booking.state != "active"]

    @cached_property
    def bare(self) -> list[Booking]:
        return [booking for booking in self.bookings if booking.bare]

    @cached_property
    def first_end(self) -> datetime:
        return min(map(attrgetter("end"), self.bookings), default=NEVER)

    @cached_property
    def by_replica(self) -> dict[tuple[str, DeviceSet], list[Booking]]:
        """Seats of one model on the same devices share a replica. A bare booking is listed under its own id."""
        groups = defaultdict(list)
        for booking in self.bookings:
            groups[booking.model or booking.id, booking.devices].append(booking)
        return dict(groups)

    @cached_property
    def places(self) -> frozenset[tuple[str, str]]:
        """Returns the model and the first device of each booking."""
        return frozenset([(booking.model, booking.devices[0]) for booking in self.bookings])

    @cached_property
    def places_to_wake(self) -> frozenset[tuple[str, str]]:
        return frozenset((booking.model, booking.devices[0]) for booking in self.bookings if booking.wakes_engine)
