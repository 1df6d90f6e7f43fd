"""Estimates how long a replica's decode steps and prefills take now.

The estimate starts from the replica's profile, and is corrected by what its streams show, since long contexts and busy
neighbours slow it. The correction only ever tightens the profile. Within about a second of a slowdown no more spot work
is admitted, but what is running finishes.
"""

import math
from typing import NamedTuple

from cluster.perf.step_model import StepModel
from cluster.protocol.verification import Profile
from serve_app.scheduler.request import ScheduledRequest, TokenProgress

_TIMEABLE_S = 0.02
"""A prefill that is quicker than this cannot be timed."""
_UNTIMED_FACTOR = 2.0
"""A tenant has this factor until its prompts have been timed. Some text has several times its estimated tokens."""
_LARGEST_FACTOR = 8
"""One stall must not make a tenant's prompts seem too long ever to be admitted, and so timed, again."""
_FACTOR_RISE, _FACTOR_FALL = 0.8, 0.2
"""A tenant's factor moves this part of the way toward a reading that is above it, or below it."""

_READING_S = 0.1
"""A reading takes this much time of each stream, in steps that had no prefill in them."""
_STALE_S = 5
"""After this long without a reading the profile counts again, or a slow spell could keep all work out for good."""
_SLOWDOWN_RISE, _SLOWDOWN_FALL = 0.6, 0.2
"""The slowdown moves this part of the way toward a reading. A slower reading is believed sooner."""
_DECAY = 0.99
"""What is remembered of earlier readings or answers keeps this share of its weight with each new one."""
_SIGNIFICANT_TOKENS = 4000
"""Readings with much less context than this say little about the cost of context."""


class _Prefill(NamedTuple):
    tenant: str
    cost_s: float
    sent_s: float
    due_s: float
    done_before_s: float
    """When this prompt was sent, the replica had finished this much of all the prefill that it was ever sent."""


class PrefillTracker:
    """Tracks the prompts that a replica has been sent and has not yet answered, and how long each will hold it up."""

    def __init__(self, tokens_per_s: float, now_s: float) -> None:
        self._tokens_per_s = tokens_per_s
        self._factors: dict[str, float] = {}
        """Each tenant's prompts take this many times as long as their estimated tokens and the profile suggest."""
        self._pending: dict[TokenProgress, _Prefill] = {}
        self._total_sent_s = 0.0
        self._clear_s = now_s
        """The last prefill ended at this time, or will end then if its request has left."""

    def cost_s(self, tenant: str, tokens: int) -> float:
        return tokens / self._tokens_per_s * self._factor(tenant)

    def backlog_s(self, now_s: float) -> float:
        """Returns how much prefill the replica still has to do."""
        for progress, prefill in list(self._pending.items()):
            # A prompt that is long overdue counts as done, since the engine's parser may be keeping its tokens back.
            if now_s > prefill.due_s + 2 * (prefill.due_s - prefill.sent_s) + 1:
                self.note_left(progress, now_s, refused=False)
        return self._pending_s() + max(0, self._clear_s - now_s)

    def is_clear_since(self, since_s: float) -> bool:
        return not self._pending and since_s >= self._clear_s

    def note_sent(self, progress: TokenProgress, tenant: str, tokens: int, now_s: float) -> None:
        cost_s = self.cost_s(tenant, tokens)
        due_s = now_s + self.backlog_s(now_s) + cost_s
        self._pending[progress] = _Prefill(tenant, cost_s, now_s, due_s, self._total_sent_s - self._pending_s())
        self._total_sent_s += cost_s

    def note_first_token(self, progress: TokenProgress, step_s: float, now_s: float) -> None:
        """Ends a prefill, and learns from its duration if it was a large enough part of what was waited for."""
        if not (prefill := self._pending.pop(progress, None)):
            return
        self._clear_s = max(self._clear_s, now_s)
        # It waited for a step to end and for its own, in which any prompt sent until now may have had a part.
        expected_s, seen_s = self._total_sent_s - prefill.done_before_s, now_s - prefill.sent_s - 2 * step_s
        if prefill.cost_s >= max(_TIMEABLE_S, expected_s / 4):
            factor = self._factor(prefill.tenant)
            reading = max(1, factor * seen_s / expected_s)  # A prompt that was cached says nothing of the next.
            weight = _FACTOR_RISE if reading > factor else _FACTOR_FALL
            self._factors[prefill.tenant] = factor + (reading - factor) * weight

    def note_left(self, progress: TokenProgress, now_s: float, *, refused: bool) -> None:
        """Forgets a request. Unless the engine refused its prompt, the engine may go on prefilling it."""
        if (prefill := self._pending.pop(progress, None)) and not refused:
            self._clear_s = max(self._clear_s, prefill.due_s, now_s)

    def _factor(self, tenant: str) -> float:
        return min(self._factors.get(tenant, _UNTIMED_FACTOR), _LARGEST_FACTOR)

    def _pending_s(self) -> float:
        return sum(prefill.cost_s for prefill in self._pending.values())


class LatencyEstimator:
    """Estimates one replica's step time for a batch size. It sees every token of the requests that it `follow`s."""

    def __init__(self, profile: Profile, now_s: float) -> None:
        self.profile = profile
        self.prefills = PrefillTracker(profile.prefill_tokens_per_s, now_s)
        self._steps_s = list(StepModel.fit(profile).batch_s)
        self._running: dict[TokenProgress, ScheduledRequest] = {}
        self._batch = 0
        self._longest_answer = 0.0
        """The length of the longest answer that has ended lately. It decays with each that ends."""
        self._seen_s = self._profiled_s = 0.0
        """The real and the profiled time of the steps since the last reading."""
        self._slowdown, self._read_s, self._read_tokens = 1.0, -math.inf, 0
        self._excess_by_tokens = self._tokens_squared = 0.0
        """These sums fit a least-squares line to the readings: the time beyond the profile, against the context."""

    @property
    def context_tokens(self) -> int:
        return sum(request.context_tokens for request in self._running.values())

    def measured_tokens(self, now_s: float) -> int:
        """Returns the context that the replica held at its last reading, if that is recent."""
        return self._read_tokens if self._is_fresh(now_s) else 0

    def profiled_step_s(self, batch: int) -> float:
        return self._steps_s[min(max(batch, 1), len(self._steps_s)) - 1]

    def step_s(self, batch: int, now_s: float) -> float:
        return self.profiled_step_s(batch) * (self._slowdown if self._is_fresh(now_s) else 1)

    def later_step_s(self, batch: int, *added: ScheduledRequest) -> float:
        """Predicts the step time once the running answers, and those added, have grown as long as others have.

        It assumes that all the time that the replica was seen to lose is due to context.
        """
        likely = max([self._longest_answer, *(progress.tokens for progress in self._running)])
        tokens = sum(
            r.input_tokens + r.slots * min(likely, r.max_tokens or likely) for r in (*added, *self._running.values())
        )
        token_s = self._excess_by_tokens / (self._tokens_squared + _SIGNIFICANT_TOKENS**2)
        return self.profiled_step_s(batch) + token_s * tokens

    def follow(self, request: ScheduledRequest) -> None:
        request.latency_estimator = self
        self._running[request.progress] = request
        self._batch += request.slots

    def note_output(self, progress: TokenProgress, tokens: int, now_s: float) -> None:
        """Times a request's new tokens. It must be called before they are added to the progress."""
        if not progress.tokens:
            self.prefills.note_first_token(progress, self.step_s(self._batch, now_s), now_s)
        elif self.prefills.is_clear_since(progress.last_s) and not progress.held_s:
            self._seen_s += now_s - progress.last_s
            self._profiled_s += (tokens - progress.tokens) * self.profiled_step_s(self._batch)
            if self._seen_s >= _READING_S * self._batch:
                self._take_reading(now_s)

    def note_left(self, progress: TokenProgress, now_s: float, *, refused: bool) -> None:
        self._batch -= self._running.pop(progress).slots
        self._longest_answer = max(progress.tokens, self._longest_answer * _DECAY)
        self.prefills.note_left(progress, now_s, refused=refused)

    def _take_reading(self, now_s: float) -> None:
        ratio, tokens = self._seen_s / self._profiled_s, self.context_tokens
        weight = 1 if not self._is_fresh(now_s) else _SLOWDOWN_RISE if ratio > self._slowdown else _SLOWDOWN_FALL
        self._slowdown += (max(1, ratio) - self._slowdown) * weight
        excess_s = (ratio - 1) * self.profiled_step_s(self._batch)
        self._excess_by_tokens = self._excess_by_tokens * _DECAY + excess_s * tokens
        self._tokens_squared = self._tokens_squared * _DECAY + tokens**2
        self._read_s, self._read_tokens = now_s, tokens
        self._seen_s = self._profiled_s = 0

    def _is_fresh(self, now_s: float) -> bool:
        return now_s - self._read_s < _STALE_S
