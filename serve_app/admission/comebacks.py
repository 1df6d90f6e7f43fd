"""Keeps slow spot prompts out of the moment after a seat's answer, when its client most likely asks again."""

import math
from collections.abc import Iterable

from serve_app.admission.ticket import Ticket

_SLOW_S = 0.25
"""Behind a prompt that takes longer to read, a seat's first token is late."""
_AWAITED_S = 1
_PATIENCE_S = 10
"""Beside a seat that asks without a break, one slow prompt in this time starts all the same."""


class Comebacks:
    def __init__(self) -> None:
        self._answered_s: dict[str, float] = {}
        """By booking, until it asks again."""
        self._held_since_s = math.inf

    def answered(self, booking: str, now_s: float) -> None:
        recent = {name: at_s for name, at_s in self._answered_s.items() if now_s - at_s < _AWAITED_S}
        self._answered_s = recent | {booking: now_s}

    def sent(self, ticket: Ticket, prefill_s: float, now_s: float) -> None:
        if ticket.hold:
            self._answered_s.pop(ticket.hold.booking, None)
        elif prefill_s > _SLOW_S:
            self._held_since_s = math.inf

    def holds_back(self, ticket: Ticket, prefill_s: float, streams: Iterable[Ticket], now_s: float) -> bool:
        """Ask last, since the first yes starts the wait that is bounded. `streams` are the seats' requests."""
        is_awaited = any(now_s - at_s < _AWAITED_S for at_s in self._answered_s.values())
        if prefill_s <= _SLOW_S or not (is_awaited or any(map(_is_ending, streams))):
            return False
        self._held_since_s = min(self._held_since_s, now_s)
        return now_s - max(ticket.arrived_s, self._held_since_s) < _PATIENCE_S


def _is_ending(stream: Ticket) -> bool:
    """The step that is under way would end it before a new prompt is read."""
    return stream.progress.is_done or stream.progress.tokens + 1 >= (stream.max_tokens or math.inf)
