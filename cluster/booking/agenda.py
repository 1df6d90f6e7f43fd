"""Groups the bookings that are due. The calendar keeps an agenda until a booking changes or another becomes due."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from operator import attrgetter

from cluster.protocol.booking import NEVER, NO_MODEL, Booking, DeviceSet, by_place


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
    def by_replica(self) -> Mapping[tuple[str, DeviceSet], Sequence[Booking]]:
        """Seats of one model on the same devices share a replica. A bare booking is listed under its own id."""
        served = {place: group for place, group in by_place(self.bookings).items() if place[0] != NO_MODEL}
        return served | {(booking.id, booking.devices): [booking] for booking in self.bare}

    @cached_property
    def places(self) -> frozenset[tuple[str, str]]:
        """Returns the model and the first device of each booking."""
        return frozenset([(model, devices[0]) for model, devices in by_place(self.bookings)])

    @cached_property
    def places_to_wake(self) -> frozenset[tuple[str, str]]:
        return frozenset([(booking.model, booking.devices[0]) for booking in self.bookings if booking.wakes_engine])
