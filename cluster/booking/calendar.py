"""Indexes every live claim, so that a question about one window is quick however much else is booked.

The `Calendar` has a `Timeline` for each device and for each tenant. It only finds claims: `draft` judges them.
"""

from array import array
from bisect import bisect_left, bisect_right, insort
from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from cluster.common.units import MICROSECOND
from cluster.perf.seat_capacity import reserved_kv_tokens
from cluster.protocol.agenda import Agenda, agenda_order
from cluster.protocol.booking import Booking, Claim, DeviceSet, EngineSize

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

Gaps = NDArray[np.int64]
"""An array with a column for each gap between claims, and five rows.

They are when the gap opens, the model before it, when the next claim takes the device, when that claim starts, and its
model. Times are in microseconds, and models are hashes.
"""

_NEVER = 2**62


def microseconds(at: datetime) -> int:
    """Returns the time as microseconds since 1970, which is how the arrays hold it."""
    return (at - EPOCH) // MICROSECOND


class Timeline:
    """The claims on one device, or of one tenant, and the gaps between them.

    A change drops the indexes, and each is built again when it is next needed.
    """

    def __init__(self) -> None:
        self.claims: dict[str, Claim] = {}
        self._rows: dict[str, tuple[int, ...]] = {}
        self._index: tuple[list[Claim], list[datetime], list[datetime]] | None = None
        self._table: NDArray[np.int64] | None = None
        self._gaps: dict[str | None, Gaps] = {}
        self._edges: dict[str | None, tuple[array[int], array[int]]] = {}

    def add(self, claim: Claim) -> None:
        self.claims[claim.id] = claim
        times = map(microseconds, (claim.freed_at, claim.taken_at, claim.start))
        self._rows[claim.id] = (*times, hash(claim.model), bool(claim.seat and claim.seat.streams < claim.seat.batch))
        self._drop_indexes()

    def remove(self, claim: Claim) -> None:
        del self.claims[claim.id], self._rows[claim.id]
        self._drop_indexes()

    def between(self, start: datetime, end: datetime) -> list[Claim]:
        """Returns the claims that occupy the device at some time in the window, with changeover and grace."""
        return [claim for claim in self._near(start, end) if claim.freed_at > start]

    def count(self, start: datetime, end: datetime) -> int:
        """Quickly returns an upper bound on the number of claims that `between` would give."""
        return len(self._near(start, end))

    def has_gap(self, start_us: int, end_us: int, among_seats_of: str | None) -> bool:
        """Says whether one gap spans the window. It is a quick filter that ignores changeovers and seats' speeds."""
        if (edges := self._edges.get(among_seats_of)) is None:
            opens, _, _, starts, _ = self.gaps(among_seats_of)
            edges = self._edges[among_seats_of] = array("q", opens.tobytes()), array("q", starts.tobytes())
        opens_at, closes_at = edges
        return closes_at[bisect_right(opens_at, start_us) - 1] >= end_us

    def gaps(self, among_seats_of: str | None) -> Gaps:
        """Returns the gaps. Seats of the model `among_seats_of` count as free time, unless one fills its batch."""
        if self._table is None:
            table = np.array([*self._rows.values(), (_NEVER, _NEVER, _NEVER, 0, 0)], np.int64)
            self._table = table[table[:, 2].argsort(kind="stable")].T
        if among_seats_of not in self._gaps:
            _, _, _, model, is_shareable = self._table
            end, taken, start, model, _ = self._table[:, (model != hash(among_seats_of)) | (is_shareable == 0)]
            opens, after = np.maximum.accumulate(np.append(0, end[:-1])), np.append(0, model[:-1])
            self._gaps[among_seats_of] = np.stack([opens, after, taken, start, model]).compress(opens < start, axis=1)
        return self._gaps[among_seats_of]

    def _near(self, start: datetime, end: datetime) -> list[Claim]:
        """Returns a run of claims, in order of time, that includes all those which overlap the window."""
        if self._index is None:
            claims = sorted(self.claims.values(), key=lambda claim: claim.taken_at)
            self._index = claims, [c.taken_at for c in claims], list(accumulate((c.freed_at for c in claims), max))
        claims, taken, latest_ends = self._index
        return claims[bisect_right(latest_ends, start) : bisect_left(taken, end)]

    def _drop_indexes(self) -> None:
        self._index = self._table = None
        self._gaps, self._edges = {}, {}


class Calendar:
    """Every live booking and block, indexed by device, by tenant, by model and by time."""

    def __init__(self) -> None:
        self.timelines: dict[str, Timeline] = defaultdict(Timeline)
        self.of_tenant: dict[str, Timeline] = defaultdict(Timeline)
        self._in_order: list[Booking] = []
        self._agendas: dict[int, Agenda] = {}
        """The last few agendas are kept, by the number of their bookings."""
        self._earlier = [Agenda()]
        """A new agenda follows the likest of these."""
        self._device_sets: dict[str, Counter[DeviceSet]] = defaultdict(Counter)
        self._sold: dict[tuple[str, DeviceSet], EngineSize] = {}
        self._resold: dict[tuple[str, DeviceSet], None] = {}
        """The bookings here have changed, and the size is worked out when it is next needed."""

    def replace_claim(self, old: Claim | None, new: Claim | None) -> None:
        """Updates the indexes. `old` is None for a new claim, and `new` is None for one that has ended."""
        self._agendas = {}
        for claim in (old, new):
            if isinstance(claim, Booking) and not claim.bare:
                self._resold[claim.model, claim.devices] = None
        if old:
            for device in old.devices:
                self.timelines[device].remove(old)
        if isinstance(old, Booking):
            self.of_tenant[old.tenant].remove(old)
            del self._in_order[bisect_left(self._in_order, agenda_order(old), key=agenda_order)]
            self._device_sets[old.model][old.devices] -= 1
        if new:
            for device in new.devices:
                self.timelines[device].add(new)
        if isinstance(new, Booking):
            self.of_tenant[new.tenant].add(new)
            insort(self._in_order, new, key=agenda_order)
            self._device_sets[new.model][new.devices] += 1

    def due(self, at: datetime) -> list[Booking]:
        """Returns the bookings that have taken their devices by that time, earliest first."""
        return self._in_order[: bisect_right(self._in_order, at, key=lambda booking: booking.taken_at)]

    def agenda(self, at: datetime) -> Agenda:
        """Returns the bookings that are `due`, in the same object as before if they are the same."""
        if (count := bisect_right(self._in_order, at, key=lambda booking: booking.taken_at)) not in self._agendas:
            likest = min(self._earlier, key=lambda one: abs(len(one) - count))
            agenda = likest.followed_by(self._in_order[:count])
            self._agendas = dict(list(self._agendas.items())[-2:]) | {count: agenda}
            self._earlier = [agenda, *self._earlier[:3]]
        return self._agendas[count]

    def loading_for_now(self, now: datetime) -> list[Booking]:
        """Returns the bookings that were to start at once and are not yet active.

        Their ends will still move, and may already have passed.
        """
        return [booking for booking in self.due(now) if booking.floats and not booking.is_active]

    def device_sets_of(self, model: str) -> set[DeviceSet]:
        """Returns the sets of devices on which the model has live bookings."""
        return set(+self._device_sets[model])

    def sold(self) -> dict[tuple[str, DeviceSet], EngineSize]:
        """Returns, for a model and its devices, the least engine that keeps the terms of every booking there."""
        if self._resold:
            sizes = {(m, ds): _size_for([b for b in self.bookings_on(ds) if b.model == m]) for m, ds in self._resold}
            self._sold, self._resold = {place: size for place, size in (self._sold | sizes).items() if size}, {}
        return self._sold

    def bookings_on(self, devices: DeviceSet) -> list[Booking]:
        """Returns the bookings that use any of the devices, in order of their starts."""
        claims = {claim.id: claim for device in devices for claim in self.timelines[device].claims.values()}
        return sorted((claim for claim in claims.values() if isinstance(claim, Booking)), key=lambda b: b.start)

    def bookings_between(self, start: datetime, end: datetime, devices: DeviceSet) -> list[Booking]:
        """Returns the bookings on any of the devices whose paid time overlaps the window."""
        claims = (c for device in devices for c in self.timelines[device].between(start, end))
        return list({c.id: c for c in claims if isinstance(c, Booking) and c.start < end and start < c.end}.values())


def _size_for(bookings: Sequence[Booking]) -> EngineSize | None:
    """A seat that has neither a size nor a context counts as needing more KV memory than any engine has."""
    if not bookings:
        return None
    changes = []
    for booking in bookings:
        seat = booking.seat
        tokens = seat.streams * reserved_kv_tokens(seat, booking.context or 1 << 32) if seat else 0
        changes += [(booking.start, tokens), (booking.end, -tokens)]
    kv_tokens = max(accumulate(tokens for _, tokens in sorted(changes)))
    return EngineSize(max(b.context or 0 for b in bookings), max(b.slots or 0 for b in bookings), kv_tokens)
