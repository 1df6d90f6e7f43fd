"""Tries changes on the calendar without making them, and holds the one rule for which claims may stand together.

The rule is in `CalendarDraft.neighbours`. Claims for different engines must not overlap, counting the changeover before
each. Bookings of one model on the same devices share an engine, so they may follow each other directly, and seats on it
may overlap for as long as they fit together. A bare booking shares with nothing, and its grace period counts too.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from datetime import datetime, timedelta
from itertools import chain
from typing import NamedTuple

from cluster.booking import seats
from cluster.booking.calendar import Calendar, microseconds
from cluster.booking.offers import WAKES_AHEAD, Offer
from cluster.perf.seat_capacity import SeatCapacity
from cluster.protocol.booking import NO_MODEL, Booking, Claim, DeviceSet, Seat


class PlacementRequest(NamedTuple):
    """A window of time for a model, for which devices are sought."""

    model: str
    start: datetime
    end: datetime
    lead: timedelta
    """The changeover takes this long before `start`."""
    seat: Seat | None = None
    capacity: SeatCapacity | None = None
    """A seat and its neighbours must fit in this. It is None if the replica has no profile."""
    tail: timedelta = timedelta(0)
    """A bare booking keeps its devices for this long after `end`."""

    @classmethod
    def of(cls, booking: Booking, capacity: SeatCapacity | None) -> "PlacementRequest":
        tail = booking.freed_at - booking.end
        return cls(booking.model, booking.start, booking.end, booking.lead, booking.seat, capacity, tail)

    def at(self, start: datetime) -> "PlacementRequest":
        """Returns the same request with its window moved to that start."""
        return self._replace(start=start, end=start + (self.end - self.start))

    def without_margin(self) -> "PlacementRequest":
        """A seat that is sold may use up the margin, so that a new profile or a wider margin does not end it."""
        return self._replace(capacity=self.capacity and replace(self.capacity, margin_percent=0))

    def shares_engine(self, claim: Claim, devices: DeviceSet) -> bool:
        """Says whether the claim would run on the same engine as this request on those devices."""
        return claim.model == self.model != NO_MODEL and claim.devices == devices


class CalendarDraft:
    """The calendar with some claims hidden and others added. The calendar itself is never changed."""

    def __init__(self, calendar: Calendar, now: datetime, *, cautious: bool = False) -> None:
        """Starts from the calendar as it is, apart from bookings that were to start at once and are still loading.

        Such a booking's end moves later as it loads. The draft keeps time free for that if the booking might otherwise
        get no time at all, or in every case if it is `cautious`.
        """
        self.calendar = calendar
        self.now = now
        self._hidden: frozenset[str] = frozenset()
        self._changed_devices: frozenset[str] = frozenset()
        self._added: dict[str, tuple[Claim, ...]] = {}
        for booking in calendar.loading_for_now(now):
            ready_at = max(now, booking.start + booking.lead)
            if cautious or booking.end <= ready_at:
                self.add_claim(replace(booking, end=ready_at + booking.duration))

    @property
    def is_unchanged(self) -> bool:
        return not self._hidden

    def hide(self, claims: Iterable[Claim]) -> None:
        """Hides the calendar's versions of these claims."""
        for claim in claims:
            self._hidden |= {claim.id}
            self._changed_devices |= set(claim.devices)

    def add_claim(self, claim: Claim) -> None:
        """Adds the claim to the draft, in place of the calendar's version of it."""
        self.hide([claim])
        for device in claim.devices:
            self._added[device] = (*self._added.get(device, ()), claim)

    def remove_claim(self, claim: Claim) -> None:
        """Removes the claim, whether it is in the calendar or was added to the draft."""
        self.hide([claim])
        for device in claim.devices:
            self._added[device] = tuple(c for c in self._added.get(device, ()) if c.id != claim.id)

    def savepoint(self) -> Callable[[], None]:
        """Returns a function that undoes every change made after this call. It may be called once."""
        saved = self._hidden, self._changed_devices, dict(self._added)

        def undo() -> None:
            self._hidden, self._changed_devices, self._added = saved

        return undo

    def between(self, devices: DeviceSet, start: datetime, end: datetime) -> list[Claim]:
        """Returns the claims that occupy any of the devices during the window."""
        if len(devices) > 1:
            return list({claim.id: claim for d in devices for claim in self.between((d,), start, end)}.values())
        found = self.calendar.timelines[devices[0]].between(start, end)
        if found and self._hidden:
            found = [claim for claim in found if claim.id not in self._hidden]
        if added := self._added.get(devices[0]):
            found += [claim for claim in added if claim.taken_at < end and start < claim.freed_at]
        return found

    def neighbours(self, request: PlacementRequest, devices: DeviceSet) -> tuple[list[Claim], list[Booking]]:
        """Returns the claims that rule the devices out, and the seats that a new seat would share them with."""
        blocking, sharing = [], []
        for claim in self.between(devices, request.start - request.lead, request.end + request.tail):
            if not request.shares_engine(claim, devices):
                blocking.append(claim)  # It overlaps, or leaves no time for a changeover.
            elif claim.end <= request.start or request.end <= claim.start:
                continue
            elif claim.seat and request.seat:
                sharing.append(claim)
            else:
                blocking.append(claim)
        return blocking, sharing

    def conflicts(self, request: PlacementRequest, devices: DeviceSet) -> list[Claim]:
        """Returns the claims that keep the request off these devices. If there are none, it fits."""
        blocking, sharing = self.neighbours(request, devices)
        if request.tail:  # A bare booking would stop the sleeping engine that a later booking counts on.
            later = self.between(devices, request.end, request.end + WAKES_AHEAD)
            blocking += [c for c in later if isinstance(c, Booking) and c.wakes_engine and not c.is_active]
        return [*blocking, *sharing] if sharing and _overloaded_at(request, sharing) else blocking

    def free_until(self, request: PlacementRequest, devices: DeviceSet) -> datetime:
        """Returns the time up to which the request fits on these devices, which is at most its end."""
        blocking, sharing = self.neighbours(request, devices)
        ends = [claim.start if request.shares_engine(claim, devices) else claim.taken_at for claim in blocking]
        return min(request.end, *(end - request.tail for end in ends), _overloaded_at(request, sharing) or request.end)

    def free_device_sets(self, request: PlacementRequest, offer: Offer) -> Iterator[DeviceSet]:
        """Yields the sets of the offer's devices on which the request fits with nothing moved."""
        window = (microseconds(request.start), microseconds(request.end), request.model if request.seat else None)
        timelines, changed = self.calendar.timelines, self._changed_devices

        def is_free(devices: DeviceSet) -> bool:
            may_fit = devices[0] in changed or timelines[devices[0]].has_gap(*window)
            return may_fit and not self.conflicts(request, devices)

        if offer.device_count == 1:
            yield from filter(is_free, self.device_sets(request, offer))
            return
        yield from filter(is_free, self.known_device_sets(offer))
        free = ([device for device in node if is_free((device,))] for node in offer.nodes)
        ranked = (sorted(node, key=lambda d: (d in offer.failing, d in offer.occupied)) for node in free)
        yield from offer.device_sets_among(ranked)

    def device_sets(self, request: PlacementRequest, offer: Offer) -> Iterator[DeviceSet]:
        """Yields the sets of devices that are worth trying, whether or not they are free.

        For a model on one device that is every device. For a model on several there are too many combinations, so it
        yields the sets that the model already has, and the least booked devices of each node.
        """
        if offer.device_count == 1:
            return zip(chain.from_iterable(offer.nodes), strict=True)

        ranked = (sorted(node, key=lambda device: self.count_claims(request, (device,))) for node in offer.nodes)
        return chain(self.known_device_sets(offer), offer.device_sets_among(ranked))

    def count_claims(self, request: PlacementRequest, devices: DeviceSet) -> int:
        """Quickly estimates how many of the calendar's claims are in the request's way on these devices."""
        return sum(self.calendar.timelines[d].count(request.start - request.lead, request.end) for d in devices)

    def known_device_sets(self, offer: Offer) -> list[DeviceSet]:
        """Returns the sets of the offer's devices on which the model is already booked or running."""
        in_service = {device for node in offer.nodes for device in node}
        known = self.calendar.device_sets_of(offer.model) | offer.warm if offer.model != NO_MODEL else ()
        return sorted(ids for ids in known if len(ids) == offer.device_count and in_service.issuperset(ids))


def _overloaded_at(request: PlacementRequest, sharing: list[Booking]) -> datetime | None:
    """Returns the first time at which the requested seat would not fit beside the others, if there is one."""
    seat, moments = request.seat, seats.concurrent_seats(sharing, request.start)
    return next((at for at, others in moments if seat and not seats.fit([*others, seat], request.capacity)), None)
