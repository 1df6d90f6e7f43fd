"""Decides, by the step model, which seats one replica can keep, what each is promised, and what share it takes.

Seats' rates do not add up, because every stream in a batch runs at the same speed. What adds up is the time that their
streams, contexts and prompts add to each step. So seats fit if, with every stream at its stated length and every seat
sending prompts at its stated rate, each is still fast enough.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from cluster.perf.step_model import StepModel
from cluster.protocol.booking import Seat

Shortage = Literal["slots", "kv_memory", "speed", "input", "first_token"]
"""Says which of a replica's limits a set of seats exceeds."""

DEFAULT_PROMPT_TOKENS = 8000
"""Over 99% of the prompts in a production trace of chat are shorter than this."""
DEFAULT_INPUT_PER_MINUTE = 16_000
"""A stream of that chat sends about 9,000 tokens a minute, and the rest is for its bursts."""
ANSWER_TOKENS = 1000
"""An answer is expected to be no longer than this, as about 99% of those in production traces are."""
_PROMPTS_AHEAD = 3
"""A first token is promised even behind this many other prompts. More seldom coincide while seats keep their terms."""


def stream_tokens(seat: Seat, context: int) -> int:
    """Returns the context that one of the seat's streams may hold. A seat without a size counts as a default one."""
    return min((seat.prompt_tokens or DEFAULT_PROMPT_TOKENS) + ANSWER_TOKENS, context)


def reserved_kv_tokens(seat: Seat, context: int) -> int:
    """Returns the KV memory that is kept for one stream. A seat without a size was sold with a full context."""
    return stream_tokens(seat, context) if seat.prompt_tokens else context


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
    context: int
    kv_tokens: int | None
    """The KV cache holds this many tokens in all. It is None if there is a full context for every slot."""
    margin_percent: int
    """Seats are sold this far below the predicted speed."""

    def sized(self, seat: Seat) -> Seat:
        """Fills in the size that the tenant left out, and all that follows from it but the first-token time."""
        tokens = min(seat.prompt_tokens or DEFAULT_PROMPT_TOKENS, self.context)
        seat = replace(seat, prompt_tokens=tokens)
        per_minute = seat.requests_per_minute or self._default_requests_per_minute(seat, tokens)
        seat = replace(seat, requests_per_minute=per_minute, input_tokens_per_s=round(tokens * per_minute / 60, 2))
        allowed_s = self._less_margin(1 / seat.tokens_per_s)
        batch = bisect_left(self.model.batch_s[: self.slots], True, key=lambda step_s: step_s > allowed_s)
        return replace(seat, batch=batch, share=round(self._share(seat), 6))

    def promised(self, seat: Seat, neighbours: Sequence[Sequence[Seat]]) -> Seat:
        """Sets a sized seat's first-token time, given the other seats at each moment of its window.

        The time allows for seats like it or of the default size that are yet to be sold, so that it keeps none out.
        """
        likely = max(seat.prompt_tokens or 0, min(DEFAULT_PROMPT_TOKENS, self.context))
        unsold = Seat(seat.tokens_per_s, _PROMPTS_AHEAD, prompt_tokens=likely)
        longest_s = max(self._first_token_s(seat, [*others, unsold]) for others in ([], *neighbours))
        return replace(seat, first_token_s=math.ceil(10 * longest_s) / 10)

    def shortage(self, seats: Sequence[Seat]) -> Shortage | None:
        """Returns what the replica lacks to keep all of these seats at once, or None if they fit."""
        if sum(seat.streams for seat in seats) > self.slots:
            return "slots"
        if sum(seat.streams * reserved_kv_tokens(seat, self.context) for seat in seats) > (self.kv_tokens or math.inf):
            return "kv_memory"
        if self._step_s(seats) > self._less_margin(longest_step_s(self.model, seats)):
            return "speed"
        if sum(prefill_share(self.model, seat) for seat in seats) > self._less_margin(1):
            return "input"
        for number, seat in enumerate(seats):
            if self._first_token_s(seat, [*seats[:number], *seats[number + 1 :]]) > (seat.first_token_s or math.inf):
                return "first_token"
        return None

    def _less_margin(self, amount: float) -> float:
        return amount * (100 - self.margin_percent) / 100 + 1e-12  # A seat at exactly the limit fits.

    def _step_s(self, seats: Sequence[Seat]) -> float:
        tokens = sum(seat.streams * stream_tokens(seat, self.context) for seat in seats)
        return self.model.step_s(sum(seat.streams for seat in seats), tokens)

    def _spare(self, seat: Seat) -> float:
        """Returns the share of the time that is left for prompts while the seat's streams run alone."""
        return 1 - self._step_s([seat]) * seat.tokens_per_s

    def _default_requests_per_minute(self, seat: Seat, tokens: int) -> float:
        """On a slow engine the default is cut to half of what the seat could have, so that another can be sold."""
        wanted = seat.streams * max(1, DEFAULT_INPUT_PER_MINUTE / tokens)
        spare = self._spare(seat) - self.margin_percent / 100
        return max(0.01, math.floor(100 * min(wanted, 30 * spare / self.model.prefill_s(tokens))) / 100)

    def _share(self, seat: Seat) -> float:
        """Returns the largest of the seat's shares of the slots, the KV memory and the time that a step may grow by."""
        period_s, empty_s = self._less_margin(1 / seat.tokens_per_s), self._empty_step_s
        added_s = self._step_s([seat]) - empty_s + prefill_share(self.model, seat) * period_s
        kv_share = seat.streams * reserved_kv_tokens(seat, self.context) / (self.kv_tokens or math.inf)
        time_share = added_s / (period_s - empty_s) if period_s > empty_s else 1
        return min(1, max(seat.streams / self.slots, kv_share, time_share))

    @property
    def _empty_step_s(self) -> float:
        """This part of a step is spent whoever is in it, mostly on reading the weights."""
        times = self.model.batch_s
        return max(0, times[0] - (times[-1] - times[0]) / max(len(times) - 1, 1))

    def _first_token_s(self, seat: Seat, others: Sequence[Seat]) -> float:
        """Returns the wait of a full prompt behind the longest of other seats, and behind its own seat's other streams.

        Each of those streams must get far enough ahead of its rate to sit through the next prompt, which takes longer.
        """
        step_s, tokens = 1 / seat.tokens_per_s, seat.prompt_tokens or 0
        ahead = sorted(
            other.prompt_tokens or min(DEFAULT_PROMPT_TOKENS, self.context)
            for other in others
            for _ in range(min(other.streams, _PROMPTS_AHEAD))
        )
        own = min(seat.streams, max(1, seat.requests_per_minute or 1)) - 1
        own_s = own * self.model.prefill_s(tokens) / max(self._spare(seat), self.margin_percent / 100, 0.01)
        return step_s + own_s + sum(self.model.first_token_s(one, step_s) for one in (tokens, *ahead[-_PROMPTS_AHEAD:]))
