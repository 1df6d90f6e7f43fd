"""What keeps a spot request from a replica now, and whether those behind it must wait too."""

from typing import NamedTuple

from cluster.ledger.messages import Route
from serve_app.admission.member import Member
from serve_app.admission.ticket import QueueReason, Ticket

_LIKELY_OUTPUT_TOKENS = 512
_TURN_FOR_ROOM_S, _TURN_FOR_SPEED_S = (15, 20), (2, 4)
"""Waiting requests have the right of way for so many seconds in so many, since what they need may never come."""


class Obstacle(NamedTuple):
    reason: QueueReason
    has_right_of_way: bool
    """Nothing may overtake it on this replica, so that the room which it needs can come free."""


def obstacle(ticket: Ticket, member: Member, route: Route, now_s: float) -> Obstacle | None:
    replica = member.replica
    if ticket.is_long and _is_class_full(ticket, member, route):
        return Obstacle("long_context", False)
    if ticket.slots > member.spot_slots_free():
        return Obstacle("slots", ticket.slots <= member.spot_slots and _is_turn(*_TURN_FOR_ROOM_S, now_s))
    if replica.kv_tokens is not None and (member.spot or member.seats):
        room, needed = _kv_room(member, route), _kv_tokens(ticket, member, route)
        if needed + sum(_kv_tokens(other, member, route) for other in member.spot) > room:
            return Obstacle("kv_memory", (needed <= room or not member.seats) and _is_turn(*_TURN_FOR_ROOM_S, now_s))
    if (headroom := member.headroom) and not headroom.admits(
        ticket, member.spot_slots_used, member.seats, member.seated, now_s
    ):
        return Obstacle("seat_speed", _is_turn(*_TURN_FOR_SPEED_S, now_s))
    return None


def _is_turn(length_s: float, every_s: float, now_s: float) -> bool:
    return now_s % every_s < length_s


def _is_class_full(ticket: Ticket, member: Member, route: Route) -> bool:
    """Long requests get part of the slots and half of the KV memory, and one of them always has room."""
    long = [ticket, *(other for other in member.spot if other.is_long)]
    if len(long) == 1:
        return False
    if sum(one.slots for one in long) > (route.long_slots or member.spot_slots * 3 // 4):
        return True
    is_bounded = member.replica.kv_tokens is not None
    return is_bounded and sum(_kv_tokens(one, member, route) for one in long) > _kv_room(member, route) / 2


def _kv_room(member: Member, route: Route) -> int:
    return (member.replica.kv_tokens or 0) - route.context * sum(seat.streams for seat in member.seats)


def _kv_tokens(ticket: Ticket, member: Member, route: Route) -> int:
    """An engine that runs out sets some request aside for a while. Beside a seat, that must not be risked."""
    likely = route.context if member.seats else ticket.progress.tokens + _LIKELY_OUTPUT_TOKENS
    return min(ticket.input_tokens + ticket.slots * (ticket.max_tokens or likely), ticket.slots * route.context)
