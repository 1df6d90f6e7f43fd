"""Whether one more spot request leaves every seat on a replica its rate.

It slows them in two ways. Each step takes longer in a larger batch, so the batch is bounded. And its prefill stops all
decoding for a while, so each seat's stream must be that far ahead of its rate already: an answer may end at any token.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from cluster.protocol.booking import Seat
from serve_app.scheduler.comebacks import Comebacks
from serve_app.scheduler.request import ScheduledRequest
from serve_app.scheduler.speedometer import Speedometer, Stream

_STEP_SHARE = 0.95
"""Of the time that a seat allows for a token. With the rest it gets ahead."""
_FIRST_TOKEN_S = 0.35
"""A seat's first token waits for a step to end, for all the prefill that was sent before it, and for its own step."""
_SLOW_STEP_S = 0.1
"""With quicker steps, a smaller batch would cost much and bring the first token little sooner."""
_PREFILL_MARGIN = 1.25
_JITTER_S = 0.03
_GROWTH, _UNMEASURED_TOKENS = 1.25, 1024
"""The profile is of short contexts, so more context is let in only as its cost is seen."""
_REMEMBER_S = 60


@dataclass(frozen=True)
class _Prompt:
    cost_s: float
    at_s: float


class Headroom:
    def __init__(self, latency_estimator: Speedometer) -> None:
        self.latency_estimator = latency_estimator
        self.comebacks = Comebacks()
        self._prompts: dict[str, _Prompt] = {}
        """By booking: the longest of late."""

    def follow(self, request: ScheduledRequest) -> None:
        request.latency_estimator = self.latency_estimator
        self.latency_estimator.joined(request.progress, _stream(request))

    def note_prompt(self, request: ScheduledRequest, now_s: float) -> None:
        """A seat's prompts are never kept waiting, so the other streams must be far enough ahead for them too."""
        prefills = self.latency_estimator.prefills
        prefills.sent(request.progress, request.tenant, request.input_tokens, now_s)
        self._prompts = {name: p for name, p in self._prompts.items() if now_s - p.at_s < _REMEMBER_S}
        prompt = _Prompt(prefills.cost_s(request.tenant, request.input_tokens), now_s)
        self.comebacks.sent(request, prompt.cost_s, now_s)
        if request.hold and prompt.cost_s >= self._prompts.get(request.hold.booking, prompt).cost_s:
            self._prompts[request.hold.booking] = prompt

    def admits(
        self,
        request: ScheduledRequest,
        spot_slots: int,
        seats: Sequence[Seat],
        streams: Sequence[ScheduledRequest],
        now_s: float,
    ) -> bool:
        """`spot_slots` are in use now. The `seats` are those whose room is kept, and `streams` their requests."""
        speed = self.latency_estimator
        batch = spot_slots + request.slots + sum(seat.streams for seat in seats)
        step_s, allowed_s = speed.step_s(batch, now_s), _allowed_s(seats)
        if step_s > allowed_s:
            return False
        if spot_slots and seats:
            is_unmeasured = speed.context_tokens > _GROWTH * speed.measured_tokens(now_s) + _UNMEASURED_TOKENS
            if is_unmeasured or speed.later_step_s(batch, _stream(request)) > allowed_s:
                return False
        backlog_s, cost_s = speed.prefills.backlog_s(now_s), speed.prefills.cost_s(request.tenant, request.input_tokens)
        pause_s = (backlog_s + cost_s) * _PREFILL_MARGIN
        can_shorten = backlog_s or (spot_slots and step_s > _SLOW_STEP_S)
        if can_shorten and pause_s + 2 * step_s > _FIRST_TOKEN_S:
            return False
        return all(self._can_pause(stream, step_s, pause_s, now_s) for stream in streams)

    def awaits_a_seat(self, request: ScheduledRequest, streams: Sequence[ScheduledRequest], now_s: float) -> bool:
        cost_s = self.latency_estimator.prefills.cost_s(request.tenant, request.input_tokens)
        return self.comebacks.holds_back(request, cost_s, streams, now_s)

    def keeps_rates(self, spot_slots: int, seats: Sequence[Seat], now_s: float) -> bool:
        speed, batch = self.latency_estimator, spot_slots + sum(seat.streams for seat in seats)
        return max(speed.step_s(batch, now_s), speed.later_step_s(batch)) <= _allowed_s(seats)

    def _can_pause(self, stream: ScheduledRequest, step_s: float, pause_s: float, now_s: float) -> bool:
        assert stream.hold and stream.seat
        rate, due_in_s = stream.seat.tokens_per_s, stream.progress.due_in_s(stream.seat.tokens_per_s, now_s)
        if stream.progress.is_done or (step_s + pause_s <= 1 / rate and due_in_s >= 0):
            return True
        others = (
            prompt.cost_s
            for booking, prompt in self._prompts.items()
            if now_s - prompt.at_s < _REMEMBER_S and (booking != stream.hold.booking or stream.seat.streams > 1)
        )
        return step_s + pause_s + max(others, default=0) + _JITTER_S <= due_in_s


def _allowed_s(seats: Sequence[Seat]) -> float:
    return min((_STEP_SHARE / seat.tokens_per_s for seat in seats), default=math.inf)


def _stream(request: ScheduledRequest) -> Stream:
    return Stream(request.slots, request.input_tokens, request.max_tokens)
