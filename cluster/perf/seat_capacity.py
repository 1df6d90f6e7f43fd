"""Decides, by the step model, which seats one replica can keep, what each is promised, and what share it takes.

Seats' rates do not add up, because every stream in a batch runs at the same speed. What adds up is the time that their
streams, contexts and prompts add to each step. So seats fit if, with every stream at its stated length and every seat
sending prompts at its stated rate, each is still fast enough.

A step must leave the margin free, or the time of the other streams' prompts if that is more. The two are not added,
since the scheduler can hold a prompt back when steps turn out slower than predicted.
"""

import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from cluster.perf.step_model import StepModel
from cluster.protocol.booking import Seat

Shortage = Literal["slots", "context", "kv_memory", "speed", "input", "first_token"]
"""Says which of a replica's limits a set of seats exceeds."""

SLOWEST_TOKENS_PER_S = 0.01
DEFAULT_PROMPT_TOKENS = 8000
"""Over 99% of the prompts in a production trace of chat are shorter than this."""
DEFAULT_INPUT_PER_MINUTE = 16_000
"""A stream of that chat sends about 9,000 tokens a minute, and the rest is for its bursts."""
ANSWER_TOKENS = 1000
"""An answer is expected to be no longer than this, as about 99% of those in production traces are."""
_DEFAULT_PREFILL_SHARE = 0.1
"""On an engine that reads slowly, a default stream gets no more of its time than this, so that several can be sold."""
_PROMPTS_AHEAD = 3
"""A first token is promised even behind this many other prompts. More seldom coincide while seats keep their terms."""
_LONG_PROMPT_TOKENS = 32_768
"""It is also promised behind one prompt this long, so that a seat for chat does not keep out one for an agent."""
_ROUNDING = 1e-9
"""A seat at exactly a limit fits, whichever way the arithmetic rounds."""


def stream_tokens(seat: Seat, context: int) -> int:
    """Returns the context that one of the seat's streams may hold. A seat without a size counts as a default one."""
    return min((seat.prompt_tokens or DEFAULT_PROMPT_TOKENS) + ANSWER_TOKENS, context)


def reserved_kv_tokens(seat: Seat, context: int, configured_context: int | None = None) -> int:
    """Returns the KV memory that is kept for one stream.

    A seat without a size was sold with a full context, at a time when an engine's was always the configured one.
    """
    return stream_tokens(seat, context) if seat.prompt_tokens else min(context, configured_context or context)


def prefill_share(model: StepModel, seat: Seat) -> float:
    """Returns the share of the engine's time that the seat's prompts take, if it sends all that it may."""
    tokens = seat.prompt_tokens or 1
    return (seat.input_tokens_per_s or 0) * model.prefill_s(tokens) / tokens


def longest_step_s(model: StepModel, seats: Sequence[Seat]) -> float:
    """Returns the longest step that keeps every seat's rate beside the prompts of all other streams."""
    shares = [prefill_share(model, seat) for seat in seats]
    others = [sum(shares) - share / seat.streams for seat, share in zip(seats, shares, strict=True)]
    return min(((1 - share) / seat.tokens_per_s for seat, share in zip(seats, others, strict=True)), default=math.inf)


@dataclass(frozen=True)
class SeatCapacity:
    """What one kind of replica has to sell."""

    model: StepModel
    slots: int
    """The replica runs this many streams. Those beyond the largest batch that was measured are not sold."""
    context: int
    kv_tokens: int | None
    """The KV cache holds this many tokens in all. It is None if there is a full context for every slot."""
    margin_percent: int
    """Seats are sold this far below the predicted speed."""
    configured_context: int | None = None
    """The context that the model's configuration gives, or its default of 4,096."""

    def sized(self, seat: Seat) -> Seat:
        """Fills in the size that the tenant left out, and all that follows from it but the first-token time."""
        tokens = seat.prompt_tokens or min(DEFAULT_PROMPT_TOKENS, self.context)
        seat = replace(seat, prompt_tokens=tokens)
        per_minute = seat.requests_per_minute or self._default_requests_per_minute(seat, tokens)
        per_s = max(0.01, round(tokens * per_minute / 60, 2))
        seat = replace(seat, requests_per_minute=per_minute, input_tokens_per_s=per_s)
        allowed_s = self._less_margin(1 / seat.tokens_per_s)
        batch = bisect_left(self.model.batch_s[: self.slots], True, key=lambda step_s: step_s > allowed_s)
        return replace(seat, batch=batch, share=round(self._share(seat), 6))

    def promised(self, seat: Seat, neighbours: Iterable[Sequence[Seat]]) -> Seat:
        """Sets a sized seat's first-token time, given the other seats at each moment of its window.

        The time also allows for seats that are yet to be sold: several like it or of the default size, or a long one.
        """
        likely = [max(seat.prompt_tokens or 0, min(DEFAULT_PROMPT_TOKENS, self.context))] * _PROMPTS_AHEAD
        queues = [[*likely, *self._prompts(others)] for others in ([], *neighbours)]
        queues.append([min(_LONG_PROMPT_TOKENS, self.context)])
        longest_s = max(self._first_token_s(seat, ahead) for ahead in queues)
        return replace(seat, first_token_s=math.ceil(10 * longest_s) / 10)

    def shortage(self, seats: Sequence[Seat]) -> Shortage | None:
        """Returns what the replica lacks to keep all of these seats at once, or None if they fit."""
        streams = sum(seat.streams for seat in seats)
        if streams > min(self.slots, len(self.model.batch_s)):
            return "slots"
        if any((seat.prompt_tokens or 0) > self.context for seat in seats):
            return "context"
        if sum(map(self._reserved_tokens, seats)) > (self.kv_tokens or math.inf):
            return "kv_memory"
        if streams > min(seat.batch for seat in seats):
            return "speed"
        period_s = 1 / max(seat.tokens_per_s for seat in seats)
        if not any(seat.prompt_tokens for seat in seats):  # These were sold by the speed with short contexts alone.
            return "speed" if self.model.step_s(streams) > self._less_margin(period_s) else None
        if (step_s := self._step_s(seats)) > self._less_margin(period_s):
            return "speed"
        reading = sum(prefill_share(self.model, seat) for seat in seats)
        if step_s > longest_step_s(self.model, seats) + _ROUNDING or reading > self._less_margin(1):
            return "input"
        longest = sorted(seats, key=self._prompt_tokens)[-_PROMPTS_AHEAD - 1 :]
        for seat in (seat for seat in seats if seat.first_token_s):
            others = list(longest)
            others.remove(seat if seat in others else others[0])
            if self._first_token_s(seat, self._prompts(others)) > (seat.first_token_s or 0) + _ROUNDING:
                return "first_token"
        return None

    def fastest(self, others: Sequence[Seat]) -> float:
        """Returns the highest rate of a default seat of one stream beside the others, or 0 if none fits."""
        slowest = self.sized(Seat(SLOWEST_TOKENS_PER_S))
        if self.shortage(seats := [*others, slowest]):
            return 0
        taken = max(self.margin_percent / 100, sum(prefill_share(self.model, seat) for seat in others))
        return math.floor(100 * (1 - taken) / self._step_s(seats) + _ROUNDING) / 100

    def _less_margin(self, amount: float) -> float:
        return amount * (100 - self.margin_percent) / 100 + _ROUNDING

    def _step_s(self, seats: Sequence[Seat]) -> float:
        tokens = sum(seat.streams * stream_tokens(seat, self.context) for seat in seats)
        return self.model.step_s(sum(seat.streams for seat in seats), tokens)

    def _spare(self, seat: Seat) -> float:
        """Returns the share of the time that is left for prompts while the seat's streams run alone."""
        return 1 - self._step_s([seat]) * seat.tokens_per_s

    def _default_requests_per_minute(self, seat: Seat, tokens: int) -> float:
        """A seat's streams stop for each other's prompts, so by default those take at most half its spare time."""
        share = _DEFAULT_PREFILL_SHARE
        if seat.streams > 1:
            share = min(share, self._spare(seat) / 2 / (seat.streams - 1))
        each = min(max(1, DEFAULT_INPUT_PER_MINUTE / tokens), 60 * share / self.model.prefill_s(tokens))
        return max(0.01, math.floor(100 * seat.streams * each) / 100)

    def _reserved_tokens(self, seat: Seat) -> int:
        return seat.streams * reserved_kv_tokens(seat, self.context, self.configured_context)

    def _share(self, seat: Seat) -> float:
        """Returns the largest of the seat's shares of the slots, the KV memory and the time that a step may grow by."""
        period_s, empty_s = self._less_margin(1 / seat.tokens_per_s), self._empty_step_s
        added_s = self._step_s([seat]) - empty_s + prefill_share(self.model, seat) * period_s
        kv_share = self._reserved_tokens(seat) / (self.kv_tokens or math.inf)
        time_share = added_s / (period_s - empty_s) if period_s > empty_s else 1
        return min(1, max(seat.streams / self.slots, kv_share, time_share))

    @property
    def _empty_step_s(self) -> float:
        """This part of a step is spent whoever is in it, mostly on reading the weights."""
        times = self.model.batch_s
        return max(0, times[0] - (times[-1] - times[0]) / max(len(times) - 1, 1))

    def _prompt_tokens(self, seat: Seat) -> int:
        return seat.prompt_tokens or min(DEFAULT_PROMPT_TOKENS, self.context)

    def _prompts(self, seats: Iterable[Seat]) -> list[int]:
        """Returns the lengths of the prompts that these seats could have waiting at once."""
        return [self._prompt_tokens(seat) for seat in seats for _ in range(min(seat.streams, _PROMPTS_AHEAD))]

    def _first_token_s(self, seat: Seat, ahead: Sequence[int]) -> float:
        """Returns the wait of a full prompt behind the longest of those `ahead`, and behind its seat's other streams.

        Each of those streams must get far enough ahead of its rate to sit through the next prompt, which takes longer.
        """
        step_s, tokens = 1 / seat.tokens_per_s, self._prompt_tokens(seat)
        own = min(seat.streams, max(1, seat.requests_per_minute or 1)) - 1
        own_s = own * self.model.prefill_s(tokens) / max(self._spare(seat), 0.01)
        prompts = (tokens, *sorted(ahead)[-_PROMPTS_AHEAD:])
        return step_s + own_s + sum(self.model.first_token_s(prompt, step_s) for prompt in prompts)
