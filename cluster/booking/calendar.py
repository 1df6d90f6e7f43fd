"""Every live claim, indexed so that a question about a window costs little however much else is booked."""

from bisect import bisect_left, bisect_right, insort
from collections import Counter, defaultdict
from datetime import UTC, datetime
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cluster.booking.booking import Booking, Claim, Site
from cluster.booking.periods import MICROSECOND

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def microseconds(at: datetime) -> int:
    return (at - EPOCH) // MICROSECOND


class Columns(NamedTuple):
    """One device's claims, for searching them all at once. Times are microseconds."""

    taken: NDArray[np.int64]
    start: NDArray[np.int64]
    end: NDArray[np.int64]
    replica: NDArray[np.int64]
    """The hash of its model and site."""
    is_seat: NDArray[np.int64]


class Timeline:
    """One device's claims. Its indexes are made when they are next needed."""

    def __init__(self) -> None:
        self.claims: dict[str, Claim] = {}
        self._index: tuple[list[Claim], list[datetime], list[datetime]] | None = None
        self._columns: Columns | None = None

    def changed(self) -> None:
        self._index = self._columns = None

    def between(self, start: datetime, end: datetime) -> list[Claim]:
        """Those that have the device at some time in the window, their changeover included."""
        if self._index is None:
            claims = sorted(self.claims.values(), key=lambda claim: (claim.taken_at, claim.id))
            self._index = claims, [c.taken_at for c in claims], list(accumulate((c.end for c in claims), max))
        claims, taken, reach = self._index
        return [claim for claim in claims[bisect_right(reach, start) : bisect_left(taken, end)] if claim.end > start]

    def columns(self) -> Columns:
        if self._columns is None:
            rows = [
                (*map(microseconds, (c.taken_at, c.start, c.end)), hash((c.model, c.devices)), c.seat is not None)
                for c in self.claims.values()
            ]
            self._columns = Columns(*np.array(rows, np.int64).reshape(-1, 5).T.copy())
        return self._columns


class Calendar:
    def __init__(self) -> None:
        self.timelines: dict[str, Timeline] = defaultdict(Timeline)
        self._bookings: dict[str, Booking] = {}
        self._agenda: list[tuple[datetime, str]] = []
        self._sites: dict[str, Counter[Site]] = defaultdict(Counter)

    def exchange(self, old: Claim | None, new: Claim | None) -> None:
        if old:
            for device in old.devices:
                del self.timelines[device].claims[old.id]
                self.timelines[device].changed()
        if isinstance(old, Booking):
            del self._bookings[old.id]
            del self._agenda[bisect_left(self._agenda, (old.taken_at, old.id))]
            self._sites[old.model][old.devices] -= 1
        if new:
            for device in new.devices:
                self.timelines[device].claims[new.id] = new
                self.timelines[device].changed()
        if isinstance(new, Booking):
            self._bookings[new.id] = new
            insort(self._agenda, (new.taken_at, new.id))
            self._sites[new.model][new.devices] += 1

    def due(self, at: datetime) -> list[Booking]:
        """The bookings that have taken their devices by then, earliest first."""
        count = bisect_right(self._agenda, at, key=lambda entry: entry[0])
        return [self._bookings[booking] for _, booking in self._agenda[:count]]

    def sites_of(self, model: str) -> set[Site]:
        return set(+self._sites[model])

    def bookings_on(self, devices: Site) -> list[Booking]:
        claims = {claim.id: claim for device in devices for claim in self.timelines[device].claims.values()}
        return sorted((claim for claim in claims.values() if isinstance(claim, Booking)), key=lambda b: b.start)

    def bookings_between(self, start: datetime, end: datetime, devices: Site | None = None) -> list[Booking]:
        claims = (c for device in devices or self.timelines for c in self.timelines[device].between(start, end))
        return list({c.id: c for c in claims if isinstance(c, Booking) and c.start < end}.values())
