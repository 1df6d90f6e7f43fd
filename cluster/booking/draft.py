"""The calendar with changes pencilled in, and the one rule for what may stand beside what."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import datetime, timedelta
from itertools import chain
from typing import NamedTuple

from cluster.booking import seats
from cluster.booking.calendar import Calendar
from cluster.booking.offers import Offer
from cluster.booking.seats import Speeds
from cluster.booking.timeline import microseconds
from cluster.protocol.booking import Booking, Claim, DeviceSet, Seat


class PlacementRequest(NamedTuple):
    """A window that is looking for a site."""

    model: str
    start: datetime
    end: datetime
    lead: timedelta
    seat: Seat | None = None
    speeds: Speeds | None = None
    """For a seat that is being sold, rather than kept."""

    @classmethod
    def of(cls, booking: Booking, speeds: Speeds | None = None) -> "PlacementRequest":
        return cls(booking.model, booking.start, booking.end, booking.lead, booking.seat, speeds)

    def at(self, start: datetime) -> "PlacementRequest":
        return self._replace(start=start, end=start + (self.end - self.start))

    def shares_engine(self, claim: Claim, site: DeviceSet) -> bool:
        return claim.model == self.model and claim.devices == site


class CalendarDraft:
    def __init__(self, calendar: Calendar, now: datetime, *, cautious: bool = False) -> None:
        """A booking for now that is still loading keeps room for its end to move, if it might otherwise get no time
        at all; if `cautious`, always.
        """
        self.calendar = calendar
        self.now = now
        self._hidden: frozenset[str] = frozenset()
        self._changed_devices: frozenset[str] = frozenset()
        self._pencilled: dict[str, tuple[Claim, ...]] = {}
        for booking in calendar.loading_for_now(now):
            ready_at = max(now, booking.start + booking.lead)
            if cautious or booking.end <= ready_at:
                self.put(replace(booking, end=ready_at + booking.duration))

    @property
    def is_unchanged(self) -> bool:
        return not self._hidden

    def hide(self, claims: Iterable[Claim]) -> None:
        for claim in claims:
            self._hidden |= {claim.id}
            self._changed_devices |= set(claim.devices)

    def put(self, claim: Claim) -> None:
        self.hide([claim])
        for device in claim.devices:
            self._pencilled[device] = (*self._pencilled.get(device, ()), claim)

    def remove_claim(self, claim: Claim) -> None:
        self.hide([claim])
        for device in claim.devices:
            self._pencilled[device] = tuple(c for c in self._pencilled.get(device, ()) if c.id != claim.id)

    def adopt(self, other: "CalendarDraft") -> None:
        self._hidden, self._changed_devices = other._hidden, other._changed_devices
        self._pencilled = dict(other._pencilled)

    def copy(self) -> "CalendarDraft":
        twin = object.__new__(CalendarDraft)
        twin.calendar, twin.now = self.calendar, self.now
        twin.adopt(self)
        return twin

    def between(self, site: DeviceSet, start: datetime, end: datetime) -> list[Claim]:
        if len(site) > 1:
            return list({claim.id: claim for d in site for claim in self.between((d,), start, end)}.values())
        found = self.calendar.timelines[site[0]].between(start, end)
        if found and self._hidden:
            found = [claim for claim in found if claim.id not in self._hidden]
        if pencilled := self._pencilled.get(site[0]):
            found += [claim for claim in pencilled if claim.taken_at < end and start < claim.end]
        return found

    def neighbours(self, want: PlacementRequest, site: DeviceSet) -> tuple[list[Claim], list[Booking]]:
        """The claims that rule the site out, and the seats that a seat would share it with."""
        blocking, sharing = [], []
        for claim in self.between(site, want.start - want.lead, want.end):
            if not want.shares_engine(claim, site):
                blocking.append(claim)  # too near for a changeover
            elif claim.end <= want.start or want.end <= claim.start:
                continue
            elif claim.seat and want.seat:
                sharing.append(claim)
            else:
                blocking.append(claim)
        return blocking, sharing

    def conflicts(self, want: PlacementRequest, site: DeviceSet) -> list[Claim]:
        blocking, sharing = self.neighbours(want, site)
        return [*blocking, *sharing] if sharing and _crowded_at(want, sharing) else blocking

    def free_until(self, want: PlacementRequest, site: DeviceSet) -> datetime:
        """How much of the window there is room for, from its start."""
        blocking, sharing = self.neighbours(want, site)
        ends = [claim.start if want.shares_engine(claim, site) else claim.taken_at for claim in blocking]
        return min(want.end, *ends, _crowded_at(want, sharing) or want.end)

    def free_device_sets(self, want: PlacementRequest, offer: Offer) -> Iterator[DeviceSet]:
        window = (microseconds(want.start), microseconds(want.end), want.model if want.seat else None)
        timelines, changed = self.calendar.timelines, self._changed_devices

        def is_free(site: DeviceSet) -> bool:
            return (site[0] in changed or timelines[site[0]].has_gap(*window)) and not self.conflicts(want, site)

        if offer.needed == 1:
            yield from filter(is_free, self.sites(want, offer))
            return
        yield from filter(is_free, self.known_device_sets(offer))
        for node in offer.nodes:
            if len(free := [device for device in node if is_free((device,))]) >= offer.needed:
                yield tuple(sorted(sorted(free, key=offer.occupied.__contains__)[: offer.needed]))

    def sites(self, want: PlacementRequest, offer: Offer) -> Iterator[DeviceSet]:
        """Each device. For a model on several, the sets that it already has, and each node's freest."""
        if offer.needed == 1:
            return zip(chain.from_iterable(offer.nodes), strict=True)

        def crowding(device: str) -> int:
            return self.calendar.timelines[device].count(want.start - want.lead, want.end)

        freest = (tuple(sorted(sorted(node, key=crowding)[: offer.needed])) for node in offer.nodes)
        return chain(self.known_device_sets(offer), freest)

    def known_device_sets(self, offer: Offer) -> list[DeviceSet]:
        devices = {device for node in offer.nodes for device in node}
        known = self.calendar.sites_of(offer.model) | offer.warm
        return sorted(site for site in known if len(site) == offer.needed and devices.issuperset(site))


def _crowded_at(want: PlacementRequest, sharing: list[Booking]) -> datetime | None:
    crowds = seats.concurrent_seats(sharing, want.start)
    return next((at for at, crowd in crowds if want.seat and not seats.fit([*crowd, want.seat], want.speeds)), None)
