"""Decides whether one more spot request leaves every seat on a replica its promised speed.

Spot work slows a seat in two ways. Each step takes longer in a larger batch, so the batch is bounded. And a prefill
stops all decoding for a while, so each seat's stream must be that far ahead of its rate already, since an answer may
end at any token. A spot request therefore starts only if all of these hold:

1. The batch, with every seat's streams counted as running, keeps the fastest seat's rate.
2. The replica holds at most a quarter more context than at its last speed reading.
3. The batch will still keep that rate once the running answers are as long as recent ones. This must be foreseen,
   because a running request is preempted only for a seat that was idle.
4. The waiting prefill and two steps take less than 0.35 s, so that a seat's first token is quick. This is waived if the
   prompt is the only one and a smaller batch would hardly help.
5. Every running seat request is ahead of its rate by more than the waiting prefill, this request's included.
6. If its prompt is slow, no seat is expected to send its next request during the prefill.

A constant limit on spot streams would have to allow for the worst burst of prompts. Admitting each prompt by how far
the seats are ahead needs no such reserve, so the engine can be busier than at the best constant limit.
"""

import math
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from cluster.protocol.booking import Seat
from serve_app.scheduler.latency_estimator import LatencyEstimator
from serve_app.scheduler.request import ScheduledRequest

_STEP_SHARE = 0.95
"""A step may take this share of the time that a seat allows for a token. With the rest, the seat gets ahead."""
_FIRST_TOKEN_S = 0.35
"""A seat's first token waits for a step to end, for all the prefill that was sent before it, and for its own step."""
_SLOW_STEP_S = 0.1
"""With quicker steps than this, a smaller batch would cost much and bring the first token little sooner."""
_PREFILL_MARGIN = 1.25
_JITTER_S = 0.03
_CONTEXT_GROWTH, _UNMEASURED_TOKENS = 1.25, 1024
"""The profile is of short contexts, so more context is let in only as its cost is seen."""
_REMEMBER_S = 60
"""A seat's prompts and the gaps between its requests are forgotten after this long."""

_SLOW_PREFILL_S = 0.25
"""Behind more prefill than this, a seat's first token is late."""
_UNSEEN_TOKENS = 3
"""This many tokens may come before a new prompt is read: one on its way, one being made, and one begun meanwhile."""
_OVERDUE_S = 1
"""A seat's next request is still expected for this long after it was due."""
_LONGEST_DELAY_S = 10
"""Beside a seat that leaves no safe moment, one slow prompt in this time starts all the same."""


@dataclass(frozen=True)
class _RecentPrompt:
    cost_s: float
    at_s: float


class SeatGuard:
    """Applies the module's rules to one replica that has seats and a profile."""

    def __init__(self, latency: LatencyEstimator) -> None:
        self.latency = latency
        self.arrivals = ArrivalEstimator()
        self._longest_prompts: dict[str, _RecentPrompt] = {}
        """Each booking's longest recent prompt."""

    def note_prompt(self, request: ScheduledRequest, now_s: float) -> None:
        """Records a prompt that was admitted.

        A seat's prompts are never kept waiting, so the other seats' streams must be far enough ahead for them too.
        """
        prefills = self.latency.prefills
        prefills.note_sent(request.progress, request.tenant, request.input_tokens, now_s)
        self._longest_prompts = {name: p for name, p in self._longest_prompts.items() if now_s - p.at_s < _REMEMBER_S}
        prompt = _RecentPrompt(prefills.cost_s(request.tenant, request.input_tokens), now_s)
        self.arrivals.note_sent(request, prompt.cost_s, now_s)
        if request.booking and prompt.cost_s >= self._longest_prompts.get(request.booking.id, prompt).cost_s:
            self._longest_prompts[request.booking.id] = prompt

    def admits(
        self,
        request: ScheduledRequest,
        spot_slots: int,
        seats: Sequence[Seat],
        seat_requests: Sequence[ScheduledRequest],
        now_s: float,
    ) -> bool:
        """Applies rules 1 to 5. `spot_slots` are in use now, and `seats` are those whose capacity is not lent."""
        latency, prefills = self.latency, self.latency.prefills
        batch = spot_slots + request.slots + sum(seat.streams for seat in seats)
        step_s, allowed_s = latency.step_s(batch, now_s), _allowed_step_s(seats)
        if step_s > allowed_s:
            return False
        if spot_slots and seats:
            most_context = _CONTEXT_GROWTH * latency.measured_tokens(now_s) + _UNMEASURED_TOKENS
            if latency.context_tokens > most_context or latency.later_step_s(batch, request) > allowed_s:
                return False
        backlog_s, cost_s = prefills.backlog_s(now_s), prefills.cost_s(request.tenant, request.input_tokens)
        stall_s = (backlog_s + cost_s) * _PREFILL_MARGIN
        waiting_would_help = backlog_s or (spot_slots and step_s > _SLOW_STEP_S)
        if waiting_would_help and stall_s + 2 * step_s > _FIRST_TOKEN_S:
            return False
        return all(self._is_far_enough_ahead(stream, step_s, stall_s, now_s) for stream in seat_requests)

    def expects_seat_request(
        self, request: ScheduledRequest, seat_requests: Sequence[ScheduledRequest], now_s: float
    ) -> bool:
        """Applies rule 6: it tells whether a seat's next request is expected during this one's prefill."""
        cost_s = self.latency.prefills.cost_s(request.tenant, request.input_tokens)
        return self.arrivals.should_delay(request, cost_s, seat_requests, now_s)

    def keeps_rates(self, spot_slots: int, seats: Sequence[Seat], now_s: float) -> bool:
        """Tells whether the seats keep their rates beside this much spot work, now and once its answers have grown."""
        batch = spot_slots + sum(seat.streams for seat in seats)
        return max(self.latency.step_s(batch, now_s), self.latency.later_step_s(batch)) <= _allowed_step_s(seats)

    def _is_far_enough_ahead(self, stream: ScheduledRequest, step_s: float, stall_s: float, now_s: float) -> bool:
        """Tells whether a seat's request keeps its rate through this stall, and a prompt of another seat stream."""
        assert stream.booking and stream.seat
        rate, due_in_s = stream.seat.tokens_per_s, stream.progress.due_in_s(stream.seat.tokens_per_s, now_s)
        if stream.progress.is_done or (step_s + stall_s <= 1 / rate and due_in_s >= 0):
            return True
        others = (
            prompt.cost_s
            for booking, prompt in self._longest_prompts.items()
            if now_s - prompt.at_s < _REMEMBER_S and (booking != stream.booking.id or stream.seat.streams > 1)
        )
        return step_s + stall_s + max(others, default=0) + _JITTER_S <= due_in_s


def _allowed_step_s(seats: Sequence[Seat]) -> float:
    return min((_STEP_SHARE / seat.tokens_per_s for seat in seats), default=math.inf)


@dataclass
class _ArrivalHistory:
    answered_s: float = -math.inf
    is_between_requests: bool = False
    gaps_s: deque[float] = field(default_factory=lambda: deque([0], maxlen=8))
    """The last gaps from an answer's end to the next request. A new seat is taken to ask again at once."""

    def is_due(self, idle_s: float, within_s: float) -> bool:
        return any(-_OVERDUE_S < gap_s - idle_s < within_s for gap_s in self.gaps_s)


class ArrivalEstimator:
    """Predicts each seat's next request from its recent gaps, and keeps slow spot prompts out of that moment.

    Quicker prompts pass the ones that it delays.
    """

    def __init__(self) -> None:
        self._by_booking: dict[str, _ArrivalHistory] = {}
        self._delaying_since_s = math.inf

    def note_answered(self, booking: str, now_s: float) -> None:
        self._by_booking = {name: h for name, h in self._by_booking.items() if now_s - h.answered_s < _REMEMBER_S}
        history = self._by_booking.setdefault(booking, _ArrivalHistory())
        history.answered_s, history.is_between_requests = now_s, True

    def note_sent(self, request: ScheduledRequest, prefill_s: float, now_s: float) -> None:
        if not request.booking:
            if prefill_s > _SLOW_PREFILL_S:
                self._delaying_since_s = math.inf
        elif (history := self._by_booking.get(request.booking.id)) and history.is_between_requests:
            history.gaps_s.append(now_s - history.answered_s)
            history.is_between_requests = False

    def should_delay(
        self, request: ScheduledRequest, prefill_s: float, seat_requests: Iterable[ScheduledRequest], now_s: float
    ) -> bool:
        """Tells whether to keep a slow prompt waiting. Call it last, since its first yes starts the bounded delay."""
        if prefill_s <= _SLOW_PREFILL_S:
            return False
        idle_s = {name: now_s - h.answered_s for name, h in self._by_booking.items() if h.is_between_requests}
        idle_s |= {stream.booking.id: 0 for stream in seat_requests if stream.booking and _is_ending(stream)}
        within_s = prefill_s - _SLOW_PREFILL_S
        if not any(self._by_booking.get(name, _ArrivalHistory()).is_due(s, within_s) for name, s in idle_s.items()):
            return False
        self._delaying_since_s = min(self._delaying_since_s, now_s)
        return now_s - max(request.arrived_s, self._delaying_since_s) < _LONGEST_DELAY_S


def _is_ending(stream: ScheduledRequest) -> bool:
    return stream.progress.is_done or stream.progress.tokens + _UNSEEN_TOKENS >= (stream.max_tokens or math.inf)
