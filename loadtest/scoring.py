"""Records what a client received, and judges whether that was what a seat promises."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

FIRST_TOKEN_WITHIN_S = 0.5


@dataclass
class StreamResult:
    """What a client saw of one streamed request. The times are readings of `time.perf_counter`."""

    sent_s: float
    first_s: float = 0
    last_s: float = 0
    ended_s: float = 0
    tokens: int = 0
    input_tokens: int = 0
    tier: str | None = None
    overflow: str | None = None
    error: str | None = None
    texts: list[str] = field(default_factory=list)
    was_paused: bool = False
    longest_gap_s: float = 0
    on_chunk: Callable[[dict[str, Any]], None] | None = None

    @property
    def wait_s(self) -> float:
        """The time to the first token, or to the end of the request if no token came."""
        return (self.first_s or self.ended_s) - self.sent_s

    @property
    def tokens_per_s(self) -> float:
        """The speed from the first token to the last. A broken answer has a speed of 0."""
        if self.error or not self.tokens:
            return 0
        return (self.tokens - 1) / (self.last_s - self.first_s) if self.last_s > self.first_s else math.inf

    def meets_promise(self, rate: float) -> bool:
        """Tells whether the first token came in time and the rest came at `rate` or faster."""
        return self.wait_s <= FIRST_TOKEN_WITHIN_S and self.tokens_per_s >= rate


@dataclass(frozen=True)
class FloodOutcome:
    """The result of one flood. Apart from `warm_up` and `errors`, it covers only the time after the warm-up."""

    seat: Sequence[StreamResult]
    warm_up: Sequence[StreamResult]
    tokens_per_s: float
    """The output of all tenants together."""
    errors: Counter[str]

    def kept_share(self, rate: float) -> float:
        return sum(result.meets_promise(rate) for result in self.seat) / len(self.seat)


def too_slow(seat: Iterable[StreamResult], rate: float, planned: int) -> bool:
    """Tells whether so many requests were slow that 99% of the planned ones cannot reach the rate any more."""
    return sum(result.tokens_per_s < rate for result in seat) > planned // 100


def percentile(values: Iterable[float], percent: int) -> float:
    """Returns the percentile by nearest rank, so that it is a value that was really seen."""
    ordered = sorted(values)
    return ordered[max(0, math.ceil(len(ordered) * percent / 100) - 1)]
