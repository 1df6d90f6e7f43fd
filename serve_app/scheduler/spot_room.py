"""What keeps a spot request from a replica now, and whether those behind it must wait too."""

from collections.abc import Collection
from typing import NamedTuple

from cluster.protocol.snapshot import Route
from serve_app.scheduler.member import ReplicaState
from serve_app.scheduler.request import QueueReason, ScheduledRequest

_LIKELY_OUTPUT_TOKENS = 512
_TURN_FOR_ROOM_S, _TURN_FOR_SPEED_S = (15, 20), (2, 4)
"""Waiting requests have the right of way for so many seconds in so many, since what they need may never come."""


class Obstacle(NamedTuple):
    reason: QueueReason
    has_right_of_way: bool
    """Nothing may overtake it on this replica, so that the room which it needs can come free."""
    spares_borrowers: bool = False
    """They take none of that room."""


class SpotRoom:
    """What a replica's bookings leave, other than those that have `lent` theirs."""

    def __init__(
        self, member: ReplicaState, route: Route, now_s: float, lent: Collection[str] = (), *, firm_only: bool = False
    ) -> None:
        """With `firm_only`, as if the borrowers had been paused."""
        self._member = member
        self._route = route
        self._now_s = now_s
        self._lent = lent
        self._seats = member.kept_seats(lent)
        self._left_out = set(member.borrowers if firm_only else ())

    def obstacle(self, request: ScheduledRequest) -> Obstacle | None:
        member, seats, away = self._member, self._seats, sum(other.slots for other in self._left_out)
        if request.is_long and self._is_class_full(request):
            return Obstacle("long_context", False)
        if request.slots > member.spot_slots_free(self._lent) + away:
            return Obstacle("slots", request.slots <= self._slots and self._is_turn(*_TURN_FOR_ROOM_S))
        if (
            member.replica.kv_tokens is not None
            and (self._spot or seats)
            and self._kv_tokens(request, *self._spot) > self._kv_room
        ):
            could_fit = self._kv_tokens(request) <= self._kv_room or not seats
            return Obstacle("kv_memory", could_fit and self._is_turn(*_TURN_FOR_ROOM_S))
        if member.headroom and not member.headroom.admits(
            request, member.spot_slots_used - away, seats, member.seated, self._now_s
        ):
            return Obstacle("seat_speed", self._is_turn(*_TURN_FOR_SPEED_S))
        if member.headroom and member.headroom.awaits_a_seat(request, member.seated, self._now_s):
            return Obstacle("seat_speed", False)
        return None

    def is_overdrawn(self) -> bool:
        member, used = self._member, self._member.spot_slots_used
        return (
            used > self._slots
            or (member.replica.kv_tokens is not None and self._kv_tokens(*self._spot) > self._kv_room)
            or (member.headroom is not None and not member.headroom.keeps_rates(used, self._seats, self._now_s))
        )

    @property
    def _slots(self) -> int:
        return self._member.spot_slots_beside(self._lent)

    @property
    def _spot(self) -> list[ScheduledRequest]:
        return [request for request in self._member.spot if request not in self._left_out]

    @property
    def _kv_room(self) -> int:
        return (self._member.replica.kv_tokens or 0) - self._route.context * sum(seat.streams for seat in self._seats)

    def _kv_tokens(self, *tickets: ScheduledRequest) -> int:
        """An engine that runs out sets some request aside for a while. Beside a seat, that must not be risked."""

        def at_its_end(request: ScheduledRequest) -> int:
            likely = context if self._seats else request.progress.tokens + _LIKELY_OUTPUT_TOKENS
            return min(request.input_tokens + request.slots * (request.max_tokens or likely), request.slots * context)

        context = self._route.context
        return sum(map(at_its_end, tickets))

    def _is_class_full(self, request: ScheduledRequest) -> bool:
        """Long requests get part of the slots and half of the KV memory, and one of them always has room."""
        long = [request, *(other for other in self._spot if other.is_long)]
        if len(long) == 1:
            return False
        if sum(one.slots for one in long) > (self._route.long_slots or self._slots * 3 // 4):
            return True
        return self._member.replica.kv_tokens is not None and self._kv_tokens(*long) > self._kv_room / 2

    def _is_turn(self, length_s: float, every_s: float) -> bool:
        return self._now_s % every_s < length_s
