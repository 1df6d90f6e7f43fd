"""Predicts how long one step of an engine takes.

An engine advances all its sequences in steps. A step takes the time of its batch size, plus a time for each token of
context that its sequences hold, plus the time of the uncached prompt tokens that it reads. A prompt token costs more
the further into its prompt it is, since it attends to all those before it.
"""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # tests/gpu/step_probe.py uses this module on machines that have only PyTorch.
    from cluster.protocol.verification import Profile, PromptSample

PREFILL_MARGIN = 1.3
"""A prompt is allowed this multiple of its predicted time. docs/benchmarks.md has the errors that it must cover."""
DECODE_MARGIN = 1.05
"""A step is allowed this multiple of its predicted time. It can be small, because live streams correct the model."""


@dataclass(frozen=True)
class StepModel:
    """The costs of one kind of replica, in seconds."""

    batch_s: tuple[float, ...]
    """The time of a step with 1 sequence, with 2, and so on, if they held no context."""
    context_token_s: float
    prompt_token_s: float
    position_s: float
    """A prompt token costs this much more for each token before it."""
    prefill_per_step: int | None = None
    """The engine reads at most this many prompt tokens in a step. With None it reads a whole prompt at once."""
    aborts_prefill: bool = False
    """The engine stops reading a prompt at the next step once its connection is closed."""

    @classmethod
    def fit(cls, profile: "Profile") -> "StepModel":
        """Fits the costs to a profile. One that has no long contexts or prompts makes them cost nothing extra."""
        batch_s, chunk = _batch_times(profile.decode_tokens_per_s), profile.prefill_per_step
        model = cls(batch_s, 0, 1 / profile.prefill_tokens_per_s, 0, chunk, profile.aborts_prefill)
        if steps := profile.long_steps:
            excess_s = sum(step.context_tokens * (step.seconds - model.step_s(step.sequences)) for step in steps)
            model = replace(model, context_token_s=max(0, excess_s) / sum(step.context_tokens**2 for step in steps))
        return model._with_prompt_costs(profile.prompts)

    def step_s(self, sequences: int, context_tokens: float = 0) -> float:
        """Returns the time of a step that reads no prompt. `context_tokens` is the total of all its sequences."""
        return self.batch_s[min(max(sequences, 1), len(self.batch_s)) - 1] + self.context_token_s * context_tokens

    def prefill_s(self, tokens: float, cached: float = 0) -> float:
        """Returns the time that a prompt adds to the steps which read it, if its first `cached` tokens are cached."""
        return (tokens - cached) * (self.prompt_token_s + self.position_s * (tokens + cached) / 2)

    def prefill_steps(self, uncached_tokens: float) -> int:
        return max(1, math.ceil(uncached_tokens / (self.prefill_per_step or math.inf)))

    def first_token_s(self, tokens: float, step_s: float) -> float:
        """Returns how long an uncached prompt takes to read, with its margin, in steps that otherwise take `step_s`."""
        return PREFILL_MARGIN * self.prefill_s(tokens) + self.prefill_steps(tokens) * step_s

    def abort_s(self, tokens: float) -> float:
        """Returns the most that a prompt can still cost once it is preempted."""
        unstoppable = min(tokens, self.prefill_per_step or tokens) if self.aborts_prefill else tokens
        return self.prefill_s(tokens, tokens - unstoppable)

    def _with_prompt_costs(self, samples: Sequence["PromptSample"]) -> "StepModel":
        """Fits each prompt's time for a token to its length. The short ones count least, being mostly noise."""
        points = [
            (tokens / 2, max(1e-9, seconds - self.prefill_steps(tokens) * self.step_s(1)) / tokens, tokens**2)
            for tokens, seconds in samples
        ]
        if not points:
            return self
        token_s, position_s = _rising_line(points)
        return replace(self, prompt_token_s=token_s, position_s=position_s)


def _batch_times(speeds: Mapping[int, float]) -> tuple[float, ...]:
    """Interpolates between the measured batch sizes, since a CPU's or a nearly full GPU's times bend."""
    measured = sorted(speeds)

    def step_s(batch: int) -> float:
        above = bisect_left(measured, batch)
        low, high = measured[max(above - 1, 0)], measured[above]
        low_s, high_s = (1 / max(speeds[size], 1e-9) for size in (low, high))
        return high_s if high == low else low_s + (high_s - low_s) * (batch - low) / (high - low)

    # A larger batch that measured faster than a smaller one was noise.
    return tuple(accumulate(map(step_s, range(1, measured[-1] + 1)), max))


def _rising_line(points: Sequence[tuple[float, float, float]]) -> tuple[float, float]:
    """Fits an intercept and a slope, neither negative, to points of x, y and a weight, by least squares."""
    total = sum(weight for _, _, weight in points)
    mean_x, mean_y = (sum(point[axis] * point[2] for point in points) / total for axis in (0, 1))
    spread = sum(weight * (x - mean_x) ** 2 for x, _, weight in points) if len(points) > 1 else 0
    slope = sum(weight * (x - mean_x) * (y - mean_y) for x, y, weight in points) / spread if spread else 0
    slope = min(max(slope, 0), mean_y / mean_x)
    return mean_y - slope * mean_x, slope
