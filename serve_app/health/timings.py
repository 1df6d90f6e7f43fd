"""Works out what an engine's steps cost from the times at which its tokens came. This module is pure."""

import math
import statistics
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from serve_app.health.canary import CanaryResult


class SharedSteps(NamedTuple):
    """The steps in which all of several streams were decoding."""

    step_s: float
    duration_s: float
    context_tokens: int
    """The streams held this much context in all, halfway through."""
    head_start: int
    """The earliest stream had this many tokens when the last began."""


def shared_steps(streams: Sequence[CanaryResult]) -> SharedSteps | None:
    """Returns None if the streams never ran together."""
    start = max(stream.counts[0][0] for stream in streams)
    end = min(stream.counts[-1][0] for stream in streams)
    windows = [[count for count in stream.counts if start <= count[0] <= end] for stream in streams]
    if end <= start or not all(len(window) > 1 and window[-1][0] > window[0][0] for window in windows):
        return None
    step_s = statistics.median((w[-1][0] - w[0][0]) / (w[-1][1] - w[0][1]) for w in windows)
    context = sum(stream.input_tokens for stream in streams) + sum(w[0][1] + w[-1][1] for w in windows) // 2
    return SharedSteps(step_s, end - start, context, max(window[0][1] for window in windows))


def steps_within(stream: CanaryResult, start_s: float, end_s: float) -> list[tuple[float, float]]:
    """Returns the time of each of the stream's steps in this period, and how much of the period it took."""
    return [
        ((to_s - from_s) / (after - before), min(to_s, end_s) - max(from_s, start_s))
        for (from_s, before), (to_s, after) in pairwise(stream.counts)
        if max(from_s, start_s) < min(to_s, end_s)
    ]


def prefill_steps(stream: CanaryResult, prompt: CanaryResult, alone_s: float) -> tuple[float, float] | None:
    """Returns in how many steps a prompt was read beside a stream, and the usual time of one.

    It is None if the stream stood still. `alone_s` is the time of the stream's steps with no prompt in them.
    """
    steps = steps_within(stream, prompt.sent_s, prompt.counts[0][0])
    if not steps or stream.counts[-1][0] < prompt.counts[0][0]:
        return None  # If the stream ended first, the prompt may have waited for its slot.
    spent = list(accumulate(spent_s for _, spent_s in sorted(steps)))
    usual_s, _ = sorted(steps)[bisect_left(spent, spent[-1] / 2)]
    # The quick steps came while the prompt was on its way. The last of the others read only what was left of it.
    *whole, (last_s, last_spent_s) = (
        step for step in steps if step[0] > min(usual_s / 3, math.sqrt(usual_s * alone_s))
    )
    count = sum(spent_s / step_s for step_s, spent_s in whole)
    count += last_spent_s / max(last_s, whole[-1][0] if whole else 0)
    return (count, usual_s) if count >= 1.5 else None
