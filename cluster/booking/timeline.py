"""The claims on one device, or of one tenant, and the gaps between them. Its indexes are made when next needed."""

from array import array
from bisect import bisect_left, bisect_right
from datetime import UTC, datetime
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from cluster.booking.periods import MICROSECOND
from cluster.protocol.booking import Claim

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)

Gaps = NDArray[np.int64]
"""A column for each gap, in five rows: when it opens, and after which model; when the next claim takes the device,
when it starts, and its model. Times are microseconds, and models are hashes."""

_NEVER = 2**62


def microseconds(at: datetime) -> int:
    return (at - EPOCH) // MICROSECOND


class Timeline:
    def __init__(self) -> None:
        self.claims: dict[str, Claim] = {}
        self._rows: dict[str, tuple[int, ...]] = {}
        self._index: tuple[list[Claim], list[datetime], list[datetime]] | None = None
        self._table: NDArray[np.int64] | None = None
        self._gaps: dict[str | None, Gaps] = {}
        self._edges: dict[str | None, tuple[array[int], array[int]]] = {}

    def add(self, claim: Claim) -> None:
        self.claims[claim.id] = claim
        times = map(microseconds, (claim.end, claim.taken_at, claim.start))
        self._rows[claim.id] = (*times, hash(claim.model), bool(claim.seat and claim.seat.streams < claim.seat.batch))
        self._changed()

    def remove(self, claim: Claim) -> None:
        del self.claims[claim.id], self._rows[claim.id]
        self._changed()

    def between(self, start: datetime, end: datetime) -> list[Claim]:
        """Those that have the device at some time in the window, their changeover included."""
        return [claim for claim in self._near(start, end) if claim.end > start]

    def count(self, start: datetime, end: datetime) -> int:
        """Roughly how many `between` would give."""
        return len(self._near(start, end))

    def has_gap(self, start_us: int, end_us: int, among_seats_of: str | None) -> bool:
        """A quick first look: it leaves out changeovers and the crowding of seats."""
        if (edges := self._edges.get(among_seats_of)) is None:
            opens, _, _, starts, _ = self.gaps(among_seats_of)
            edges = self._edges[among_seats_of] = array("q", opens.tobytes()), array("q", starts.tobytes())
        opens_at, closes_at = edges
        return closes_at[bisect_right(opens_at, start_us) - 1] >= end_us

    def gaps(self, among_seats_of: str | None) -> Gaps:
        """That model's seats count as gap, unless they leave no room for another."""
        if self._table is None:
            table = np.array([*self._rows.values(), (_NEVER, _NEVER, _NEVER, 0, 0)], np.int64)
            self._table = table[table[:, 2].argsort(kind="stable")].T
        if among_seats_of not in self._gaps:
            _, _, _, model, has_room = self._table
            end, taken, start, model, _ = self._table[:, (model != hash(among_seats_of)) | (has_room == 0)]
            opens, after = np.maximum.accumulate(np.append(0, end[:-1])), np.append(0, model[:-1])
            self._gaps[among_seats_of] = np.stack([opens, after, taken, start, model]).compress(opens < start, axis=1)
        return self._gaps[among_seats_of]

    def _near(self, start: datetime, end: datetime) -> list[Claim]:
        if self._index is None:
            claims = sorted(self.claims.values(), key=lambda claim: claim.taken_at)
            self._index = claims, [c.taken_at for c in claims], list(accumulate((c.end for c in claims), max))
        claims, taken, reach = self._index
        return claims[bisect_right(reach, start) : bisect_left(taken, end)]

    def _changed(self) -> None:
        self._index = self._table = None
        self._gaps, self._edges = {}, {}
