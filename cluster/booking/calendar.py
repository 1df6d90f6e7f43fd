"""Every live claim, indexed so that a question about a window costs little however much else is booked."""

from bisect import bisect_left, bisect_right, insort
from collections import Counter, defaultdict
from datetime import datetime

from cluster.booking.timeline import Timeline
from cluster.protocol.booking import Booking, Claim, DeviceSet


class Calendar:
    def __init__(self) -> None:
        self.timelines: dict[str, Timeline] = defaultdict(Timeline)
        self.of_tenant: dict[str, Timeline] = defaultdict(Timeline)
        self._agenda: list[Booking] = []
        self._sites: dict[str, Counter[DeviceSet]] = defaultdict(Counter)

    def replace_claim(self, old: Claim | None, new: Claim | None) -> None:
        if old:
            for device in old.devices:
                self.timelines[device].remove(old)
        if isinstance(old, Booking):
            self.of_tenant[old.tenant].remove(old)
            del self._agenda[bisect_left(self._agenda, _turn(old), key=_turn)]
            self._sites[old.model][old.devices] -= 1
        if new:
            for device in new.devices:
                self.timelines[device].add(new)
        if isinstance(new, Booking):
            self.of_tenant[new.tenant].add(new)
            insort(self._agenda, new, key=_turn)
            self._sites[new.model][new.devices] += 1

    def due(self, at: datetime) -> list[Booking]:
        """The bookings that have taken their devices by then, earliest first."""
        return self._agenda[: bisect_right(self._agenda, at, key=lambda booking: booking.taken_at)]

    def loading_for_now(self, now: datetime) -> list[Booking]:
        """Their ends will move, and may have passed."""
        return [booking for booking in self.due(now) if booking.floats and not booking.is_active]

    def sites_of(self, model: str) -> set[DeviceSet]:
        return set(+self._sites[model])

    def bookings_on(self, devices: DeviceSet) -> list[Booking]:
        claims = {claim.id: claim for device in devices for claim in self.timelines[device].claims.values()}
        return sorted((claim for claim in claims.values() if isinstance(claim, Booking)), key=lambda b: b.start)

    def bookings_between(self, start: datetime, end: datetime, devices: DeviceSet) -> list[Booking]:
        claims = (c for device in devices for c in self.timelines[device].between(start, end))
        return list({c.id: c for c in claims if isinstance(c, Booking) and c.start < end}.values())


def _turn(booking: Booking) -> tuple[datetime, str]:
    return booking.taken_at, booking.id
