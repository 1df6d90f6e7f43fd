"""A replica's speed: its profile, corrected by what its streams show. Long contexts and busy neighbours slow it."""

from typing import NamedTuple

from cluster.booking.seats import step_times
from cluster.evidence import Profile
from serve_app.admission.progress import Progress

_READING_S = 0.1
"""For each stream, of steps with no prefill in them."""
_STALE_S = 5
"""Without a reading for this long, the profile counts again: else a slow spell could keep all work out for good."""
_TIMEABLE_PREFILL_S = 0.02
_RISE, _FALL = 0.6, 0.2
"""How far a correction moves toward a reading. Bad news is believed sooner."""


class _Prefill(NamedTuple):
    profiled_s: float
    sent_s: float
    due_s: float
    done_before_s: float
    """Of all the prefill that was ever sent, what was done when this was."""


class Speedometer:
    def __init__(self, profile: Profile, now_s: float) -> None:
        self.profile = profile
        self.batch = 0
        self.context_tokens = 0
        self._steps_s = step_times(profile)
        self._slowdown = self._prefill_slowdown = 1.0
        self._read_s, self._read_tokens = now_s - _STALE_S, 0
        self._seen_s = self._profiled_s = 0.0
        self._prefills: dict[Progress, _Prefill] = {}
        self._sent_s = 0.0
        """All the prefill that was ever sent, by the profile."""
        self._clear_s = now_s
        """When the last prefill ended, or will if nobody is waiting for it."""

    def step_s(self, batch: int, more_tokens: int, now_s: float) -> float:
        """With more context. What it is slower by than its profile may all be due to context, and grow with it."""
        if not self._is_fresh(now_s):
            return self._profiled_step_s(batch)
        growth = min(2, max(1, (self.context_tokens + more_tokens) / max(self._read_tokens, 1)))
        return self._profiled_step_s(batch) * (1 + (self._slowdown - 1) * growth)

    def prefill_s(self, tokens: int) -> float:
        return tokens / self.profile.prefill_tokens_per_s * self._prefill_slowdown

    def backlog_s(self, now_s: float) -> float:
        """The prefill that it has been sent, and may not have done."""
        for progress, prefill in list(self._prefills.items()):
            if now_s > prefill.due_s + 2 * (prefill.due_s - prefill.sent_s) + 1:  # a parser may keep tokens back
                self.left(progress, now_s)
        return self._pending_s() * self._prefill_slowdown + max(0, self._clear_s - now_s)

    def measured_tokens(self, now_s: float) -> int:
        """The context that it held at its last reading."""
        return self._read_tokens if self._is_fresh(now_s) else 0

    def sent(self, progress: Progress, input_tokens: int, now_s: float) -> None:
        due_s = now_s + self.backlog_s(now_s) + self.prefill_s(input_tokens)
        prefill = _Prefill(input_tokens / self.profile.prefill_tokens_per_s, now_s, due_s, self._done_s())
        self._prefills[progress] = prefill
        self._sent_s += prefill.profiled_s

    def heard(self, progress: Progress, tokens: int, now_s: float) -> None:
        """Before the progress is advanced."""
        if not progress.tokens:
            self._time_prefill(progress, now_s)
        elif not self._prefills and progress.last_s >= self._clear_s and not progress.held_s:
            self._seen_s += now_s - progress.last_s
            self._profiled_s += (tokens - progress.tokens) * self._profiled_step_s(self.batch)
            if self._seen_s >= _READING_S * self.batch:
                self._take_reading(now_s)

    def left(self, progress: Progress, now_s: float, *, refused: bool = False) -> None:
        if (prefill := self._prefills.pop(progress, None)) and not refused:  # the engine may go on with it
            self._clear_s = max(self._clear_s, prefill.due_s, now_s)

    def _take_reading(self, now_s: float) -> None:
        slowdown = max(1, self._seen_s / self._profiled_s)
        self._slowdown = _toward(self._slowdown, slowdown) if self._is_fresh(now_s) else slowdown
        self._read_s, self._read_tokens = now_s, self.context_tokens
        self._seen_s = self._profiled_s = 0

    def _time_prefill(self, progress: Progress, now_s: float) -> None:
        if not (prefill := self._prefills.pop(progress, None)):
            return
        self._clear_s = max(self._clear_s, now_s)
        # It waited for a step to end and for its own, in which any prefill sent until now may have had a part.
        if (profiled_s := self._sent_s - prefill.done_before_s) >= _TIMEABLE_PREFILL_S:
            seen_s = now_s - prefill.sent_s - 2 * self.step_s(self.batch, 0, now_s)
            # Never quicker than the profile: a prompt that was cached says nothing of the next.
            self._prefill_slowdown = _toward(self._prefill_slowdown, max(1, seen_s / profiled_s))

    def _pending_s(self) -> float:
        return sum(prefill.profiled_s for prefill in self._prefills.values())

    def _done_s(self) -> float:
        return self._sent_s - self._pending_s()

    def _profiled_step_s(self, batch: int) -> float:
        return self._steps_s[min(max(batch, 1), len(self._steps_s)) - 1]

    def _is_fresh(self, now_s: float) -> bool:
        return now_s - self._read_s < _STALE_S


def _toward(believed: float, reading: float) -> float:
    return believed + (reading - believed) * (_RISE if reading > believed else _FALL)
