"""Corrects a replica's step model by what its streams show, and tracks the prompts that it has yet to read.

The correction only ever tightens the profile, as when a neighbour slows the device.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from cluster.perf.step_model import PREFILL_MARGIN, StepModel
from cluster.protocol.verification import Profile
from serve_app.scheduler.constants import JITTER_S, PATIENCE_S, SMOOTHING
from serve_app.scheduler.prefix_cache import PrefixCachePredictor
from serve_app.scheduler.request import ScheduledRequest

_TIMEABLE_S = 10 * JITTER_S


class Prefill(NamedTuple):
    """Reading some prompts adds this time, with its margin, to this many steps."""

    seconds: float = 0
    steps: int = 0

    def plus(self, *others: "Prefill") -> "Prefill":
        return Prefill(self.seconds + sum(one.seconds for one in others), self.steps + sum(one.steps for one in others))

    def duration_s(self, step_s: float) -> float:
        return self.seconds + self.steps * step_s


@dataclass
class PendingPrompt:
    """A prompt that was sent to the replica, and has had no token yet."""

    expected: Prefill
    worst: Prefill
    """This is the work if nothing is cached."""
    sent_s: float
    ahead_s: float
    """The prompts that were sent before it were expected to take this long."""
    due_s: float


class Slowdown:
    """A ratio of real to predicted time. A slower reading is believed at once, and a faster one by degrees."""

    def __init__(self) -> None:
        self._ratio, self._read_s = 1.0, -math.inf

    def at(self, now_s: float) -> float:
        """An old reading counts for nothing, or one slow spell could keep out all the work that would correct it."""
        return self._ratio if now_s - self._read_s < PATIENCE_S else 1

    def note(self, reading: float, now_s: float) -> None:
        ratio = self.at(now_s)
        self._ratio, self._read_s = max(1, reading, ratio + (reading - ratio) * SMOOTHING), now_s


class LatencyEstimator:
    """Estimates one replica's steps and prefills as they are now. It sees every token of the requests it `follow`s."""

    def __init__(self, profile: Profile, prefixes: PrefixCachePredictor) -> None:
        self.profile, self.model, self.prefixes = profile, StepModel.fit(profile), prefixes
        self.pending: dict[ScheduledRequest, PendingPrompt] = {}
        self._decode, self._prefill = Slowdown(), Slowdown()
        self._sequences = self._context_tokens = 0
        self._clear_s = -math.inf
        """The last prefill ended at this time, or will end then if its request has left."""
        self._seen_s = self._predicted_s = 0.0
        """The real and the predicted time of the tokens since the last reading."""

    def step_s(self, sequences: int, context_tokens: float, now_s: float) -> float:
        return self.model.step_s(sequences, context_tokens) * self._decode.at(now_s)

    def current_step_s(self, now_s: float, *added: ScheduledRequest) -> float:
        tokens = self._context_tokens + sum(request.input_tokens for request in added)
        return self.step_s(self._sequences + sum(request.slots for request in added), tokens, now_s)

    def cached_tokens(self, request: ScheduledRequest) -> int:
        return self.prefixes.cached_tokens(request)

    def prefill(self, request: ScheduledRequest, cached_tokens: int, now_s: float) -> Prefill:
        """Returns the work of a prompt that is as long as its count allows."""
        tokens, cached = (count * (1 + request.input_error) for count in (request.input_tokens, cached_tokens))
        seconds = PREFILL_MARGIN * self._prefill.at(now_s) * self.model.prefill_s(tokens, cached)
        return Prefill(seconds, self.model.prefill_steps(tokens - cached))

    def backlog(self, now_s: float) -> Prefill:
        """Returns the work that the replica has been sent. A prompt that is overdue seems not to have been cached."""
        step_s = self.current_step_s(now_s)
        for request, prompt in list(self.pending.items()):
            # One that is long overdue even so counts as read, since the engine's parser may be keeping its tokens back.
            if now_s > prompt.due_s + prompt.worst.duration_s(step_s) + PATIENCE_S:
                del self.pending[request]
        prefills = (prompt.worst if now_s > prompt.due_s else prompt.expected for prompt in self.pending.values())
        return Prefill(max(0, self._clear_s - now_s)).plus(*prefills)

    def follow(self, request: ScheduledRequest) -> None:
        request.latency_estimator = self
        self._sequences += request.slots
        self._context_tokens += request.context_tokens

    def note_sent(self, request: ScheduledRequest, now_s: float) -> None:
        step_s = self.current_step_s(now_s)
        expected, worst = (self.prefill(request, cached, now_s) for cached in (request.expected_cached_tokens, 0))
        ahead_s = self.backlog(now_s).duration_s(step_s)
        due_s = now_s + ahead_s + step_s + expected.duration_s(step_s) + JITTER_S
        self.pending[request] = PendingPrompt(expected, worst, now_s, ahead_s, due_s)

    def note_output(self, request: ScheduledRequest, tokens: int, now_s: float) -> None:
        """Times a request's new tokens. It must be called before they are added to its progress."""
        progress = request.progress
        self._context_tokens += request.slots * (tokens - progress.tokens)
        if prompt := self.pending.pop(request, None):
            self._clear_s = now_s
            self._note_first_token(request, prompt, now_s)
        elif not (self.pending or progress.held_s) and progress.tokens and progress.last_s >= self._clear_s:
            self._seen_s += now_s - progress.last_s
            self._predicted_s += (tokens - progress.tokens) * self.model.step_s(self._sequences, self._context_tokens)
            if self._seen_s >= _TIMEABLE_S * self._sequences:
                self._decode.note(self._seen_s / self._predicted_s, now_s)
                self._seen_s = self._predicted_s = 0

    def note_left(self, request: ScheduledRequest, now_s: float) -> None:
        """Forgets a request. Unless the engine refused its prompt, the engine may go on reading it."""
        self._sequences -= request.slots
        self._context_tokens -= request.context_tokens
        if (prompt := self.pending.pop(request, None)) and (request.preempted_for or request.used != (0, 0)):
            if now_s > prompt.due_s:
                self.prefixes.note_outcome(self.prefixes.sent[request], 0)
            aborted_s = now_s + self.model.abort_s(request.input_tokens)
            self._clear_s = max(self._clear_s, min(prompt.due_s, aborted_s) if now_s < prompt.due_s else aborted_s)

    def _note_first_token(self, request: ScheduledRequest, prompt: PendingPrompt, now_s: float) -> None:
        """Learns the prefill's speed, and whether the prefix was cached, which a replica says only later if at all."""
        model, tokens, step_s = self.model, request.input_tokens, self.current_step_s(now_s)
        waited_s, match = now_s - prompt.sent_s - step_s, self.prefixes.sent[request]
        hit_s, miss_s = (
            model.prefill_s(tokens, count) + model.prefill_steps(tokens - count) * step_s for count in (match.tokens, 0)
        )
        between_s = (hit_s + miss_s) / 2
        if miss_s - hit_s > _TIMEABLE_S and not between_s <= waited_s <= between_s + prompt.ahead_s:
            request.expected_cached_tokens = match.tokens if waited_s < between_s else 0
            self.prefixes.note_outcome(match, request.expected_cached_tokens)
        self.prefixes.note_read(request, cached := request.expected_cached_tokens)
        # Only a prompt that had the replica to itself shows the speed. An error in its count is allowed for already.
        if not (prompt.ahead_s or self.pending) and waited_s > _TIMEABLE_S and cached < tokens / 2:
            reading_s = waited_s - model.prefill_steps(tokens - cached) * step_s
            self._prefill.note(reading_s / model.prefill_s(tokens * (1 + request.input_error), cached), now_s)
