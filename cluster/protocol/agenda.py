"""Groups the bookings that are due by their model and devices.

Ten thousand may be due, of which few change at a time. A group that has not changed passes from each agenda to the
next with all that was worked out about it, so a question is asked of the groups and not of every booking.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from itertools import chain
from operator import attrgetter

from cluster.common.identity import added
from cluster.protocol.booking import NEVER, NO_MODEL, Booking, DeviceSet

Place = tuple[str, DeviceSet]


def agenda_order(booking: Booking) -> tuple[datetime, str]:
    return booking.taken_at, booking.id


class BookingGroup(tuple[Booking, ...]):
    """The due bookings of one model on the same devices. The earliest comes first."""

    @cached_property
    def place(self) -> Place:
        return self[0].model, self[0].devices

    @cached_property
    def order(self) -> tuple[datetime, str]:
        return agenda_order(self[0])

    @cached_property
    def first_active(self) -> Booking | None:
        return next((booking for booking in self if booking.is_active), None)

    @cached_property
    def first_end(self) -> datetime:
        return min(booking.end for booking in self)

    @cached_property
    def inactive(self) -> list[Booking]:
        return [booking for booking in self if not booking.is_active]

    @cached_property
    def is_served(self) -> bool:
        return all(booking.is_active and not booking.is_down for booking in self)

    @cached_property
    def has_its_engine(self) -> bool:
        return any(booking.has_its_engine for booking in self)

    @cached_property
    def has_only_seats(self) -> bool:
        return all(booking.seat for booking in self)

    @cached_property
    def wakes_engine(self) -> bool:
        return any(booking.wakes_engine for booking in self)


class Agenda(tuple[Booking, ...]):
    """The bookings that have taken their devices."""

    def __reduce__(self) -> tuple[type, tuple[list[Booking]]]:
        """Travels as a plain tuple, which is all that 0.4 can read."""
        return tuple, (list(self),)

    @classmethod
    def of(cls, groups: Mapping[Place, BookingGroup]) -> "Agenda":
        agenda = cls(chain.from_iterable(groups.values()))
        agenda.by_place = groups
        return agenda

    def followed_by(self, bookings: Iterable[Booking]) -> "Agenda":
        """Returns the agenda of these bookings. They are in `agenda_order`, as this one's are."""
        later, groups = Agenda(bookings), dict(self.by_place)
        gone, changed = added(self, later), defaultdict[Place, list[Booking]](list)
        for booking in added(later, self):
            changed[booking.model, booking.devices].append(booking)
        identities = set(map(id, gone))
        for place in changed.keys() | {(booking.model, booking.devices) for booking in gone}:
            if kept := [one for one in groups.pop(place, ()) if id(one) not in identities] + changed[place]:
                groups[place] = BookingGroup(sorted(kept, key=agenda_order))
        later.by_place = {group.place: group for group in sorted(groups.values(), key=attrgetter("order"))}
        return later

    @cached_property
    def by_place(self) -> Mapping[Place, BookingGroup]:
        groups = defaultdict(list)
        for booking in self:
            groups[booking.model, booking.devices].append(booking)
        return {place: BookingGroup(group) for place, group in groups.items()}

    @cached_property
    def by_replica(self) -> Mapping[Place, Sequence[Booking]]:
        """Seats of one model on the same devices share a replica. A bare booking is listed under its own id."""
        served = {place: group for place, group in self.by_place.items() if place[0] != NO_MODEL}
        return served | {(booking.id, booking.devices): (booking,) for booking in self.bare}

    @cached_property
    def inactive(self) -> list[Booking]:
        return in_order(map(attrgetter("inactive"), self.by_place.values()))

    @cached_property
    def bare(self) -> list[Booking]:
        return in_order([group for (model, _), group in self.by_place.items() if model == NO_MODEL])

    @cached_property
    def first_end(self) -> datetime:
        return min(map(attrgetter("first_end"), self.by_place.values()), default=NEVER)

    @cached_property
    def places(self) -> frozenset[tuple[str, str]]:
        """Returns the model and the first device of each booking."""
        return frozenset([(model, devices[0]) for model, devices in self.by_place])

    @cached_property
    def places_to_wake(self) -> frozenset[tuple[str, str]]:
        return frozenset([(model, devices[0]) for (model, devices), one in self.by_place.items() if one.wakes_engine])


def in_order(groups: Iterable[Iterable[Booking]]) -> list[Booking]:
    return sorted(chain.from_iterable(groups), key=agenda_order)
