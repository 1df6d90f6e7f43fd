"""A replica's speed: its profile, corrected by what its streams show. Long contexts and busy neighbours slow it."""

import math
from typing import NamedTuple

from cluster.booking.seats import step_times
from cluster.protocol.verification import Profile
from serve_app.scheduler.prefills import Prefills
from serve_app.scheduler.progress import TokenProgress

_READING_S = 0.1
"""For each stream, of steps with no prefill in them."""
_STALE_S = 5
"""Without a reading for this long, the profile counts again: else a slow spell could keep all work out for good."""
_RISE, _FALL = 0.6, 0.2
"""How far the slowdown moves toward a reading. Bad news is believed sooner."""
_FADING = 0.99
_TELLING_TOKENS = 4000
"""Readings with much less context than this say little of its cost."""


class Stream(NamedTuple):
    slots: int
    input_tokens: int
    max_tokens: int | None


class Speedometer:
    def __init__(self, profile: Profile, now_s: float) -> None:
        self.profile = profile
        self.prefills = Prefills(profile.prefill_tokens_per_s, now_s)
        self._steps_s = step_times(profile)
        self._streams: dict[TokenProgress, Stream] = {}
        self._batch = 0
        self._longest_answer = 0.0
        """Of those that have ended lately."""
        self._seen_s = self._profiled_s = 0.0
        """Toward the next reading."""
        self._slowdown, self._read_s, self._read_tokens = 1.0, -math.inf, 0
        self._excess_by_tokens = self._tokens_squared = 0.0
        """For a least-squares line through the readings: the time beyond the profile, against the context."""

    @property
    def context_tokens(self) -> int:
        return sum(stream.input_tokens + stream.slots * progress.tokens for progress, stream in self._streams.items())

    def measured_tokens(self, now_s: float) -> int:
        """The context that it held at its last reading."""
        return self._read_tokens if self._is_fresh(now_s) else 0

    def step_s(self, batch: int, now_s: float) -> float:
        return self.profiled_step_s(batch) * (self._slowdown if self._is_fresh(now_s) else 1)

    def later_step_s(self, batch: int, *added: Stream) -> float:
        """Once the answers have grown as long as others have, if all that it was seen to lose is due to context."""
        likely = max([self._longest_answer, *(progress.tokens for progress in self._streams)])
        tokens = sum(
            s.input_tokens + s.slots * min(likely, s.max_tokens or likely) for s in (*added, *self._streams.values())
        )
        token_s = self._excess_by_tokens / (self._tokens_squared + _TELLING_TOKENS**2)
        return self.profiled_step_s(batch) + token_s * tokens

    def joined(self, progress: TokenProgress, stream: Stream) -> None:
        self._streams[progress] = stream
        self._batch += stream.slots

    def note_output(self, progress: TokenProgress, tokens: int, now_s: float) -> None:
        """Before the progress is advanced."""
        if not progress.tokens:
            self.prefills.done(progress, self.step_s(self._batch, now_s), now_s)
        elif self.prefills.is_clear_since(progress.last_s) and not progress.held_s:
            self._seen_s += now_s - progress.last_s
            self._profiled_s += (tokens - progress.tokens) * self.profiled_step_s(self._batch)
            if self._seen_s >= _READING_S * self._batch:
                self._take_reading(now_s)

    def left(self, progress: TokenProgress, now_s: float, *, refused: bool) -> None:
        self._batch -= self._streams.pop(progress).slots
        self._longest_answer = max(progress.tokens, self._longest_answer * _FADING)
        self.prefills.left(progress, now_s, refused=refused)

    def _take_reading(self, now_s: float) -> None:
        ratio, tokens = self._seen_s / self._profiled_s, self.context_tokens
        weight = 1 if not self._is_fresh(now_s) else _RISE if ratio > self._slowdown else _FALL
        self._slowdown += (max(1, ratio) - self._slowdown) * weight
        excess_s = (ratio - 1) * self.profiled_step_s(self._batch)
        self._excess_by_tokens = self._excess_by_tokens * _FADING + excess_s * tokens
        self._tokens_squared = self._tokens_squared * _FADING + tokens**2
        self._read_s, self._read_tokens = now_s, tokens
        self._seen_s = self._profiled_s = 0

    def profiled_step_s(self, batch: int) -> float:
        return self._steps_s[min(max(batch, 1), len(self._steps_s)) - 1]

    def _is_fresh(self, now_s: float) -> bool:
        return now_s - self._read_s < _STALE_S
