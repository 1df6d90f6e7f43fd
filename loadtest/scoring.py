"""What a client heard, and whether it was what a seat promises."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

FIRST_TOKEN_WITHIN_S = 0.5


@dataclass
class Heard:
    sent_s: float
    first_s: float = 0
    last_s: float = 0
    ended_s: float = 0
    tokens: int = 0
    input_tokens: int = 0
    tier: str | None = None
    error: str | None = None
    texts: list[str] = field(default_factory=list)
    was_paused: bool = False
    longest_gap_s: float = 0

    @property
    def wait_s(self) -> float:
        """For the first token, or else for as long as the client waited."""
        return (self.first_s or self.ended_s) - self.sent_s

    @property
    def tokens_per_s(self) -> float:
        """From the first token to the last. A broken answer has no speed."""
        if self.error or not self.tokens:
            return 0
        return (self.tokens - 1) / (self.last_s - self.first_s) if self.last_s > self.first_s else math.inf

    def kept(self, rate: float) -> bool:
        return self.wait_s <= FIRST_TOKEN_WITHIN_S and self.tokens_per_s >= rate


@dataclass(frozen=True)
class Outcome:
    """Of one flood. But for `warm_up` and `errors`, all is from after the warm-up."""

    seat: Sequence[Heard]
    warm_up: Sequence[Heard]
    tokens_per_s: float
    errors: Counter[str]

    def kept_share(self, rate: float) -> float:
        return sum(heard.kept(rate) for heard in self.seat) / len(self.seat)


def too_slow(seat: Iterable[Heard], rate: float, planned: int) -> bool:
    """Whether 99% of the planned requests can no longer reach the rate."""
    return sum(heard.tokens_per_s < rate for heard in seat) > planned // 100


def percentile(values: Iterable[float], percent: int) -> float:
    """By nearest rank, so that it is a value that was seen."""
    ordered = sorted(values)
    return ordered[max(0, math.ceil(len(ordered) * percent / 100) - 1)]
