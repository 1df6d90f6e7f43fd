"""Scores what the clients of a replay saw."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from loadtest.scoring import StreamResult
from loadtest.traces.workloads import RATE


class SeatRequest(NamedTuple):
    """A request of a seat's tenant, on whichever tier it was served, and the seat's time to the first token."""

    result: StreamResult
    promised_s: float | None

    @property
    def kept_rate(self) -> bool:
        return self.result.tokens_per_s >= RATE

    @property
    def is_on_seat(self) -> bool:
        return self.result.tier == "seat" and not self.result.error

    @property
    def is_within_terms(self) -> bool:
        """A request that got no answer did not say that it overflowed, so it counts against the promise."""
        return self.promised_s is not None and self.result.tier != "spot"

    @property
    def began_in_time(self) -> bool:
        return self.result.tokens > 0 and self.result.wait_s <= (self.promised_s or math.inf)


@dataclass(frozen=True)
class Outcome:
    """The result of one replay, or of several with different seeds."""

    seats: int
    requests: Sequence[SeatRequest]
    spot: Sequence[StreamResult]
    duration_s: float
    input_tokens: int
    output_tokens: int

    @property
    def kept_share(self) -> float:
        return share(self.requests, lambda request: request.kept_rate)

    @property
    def input_per_s(self) -> float:
        return self.input_tokens / self.duration_s

    @property
    def output_per_s(self) -> float:
        return self.output_tokens / self.duration_s


def pooled(outcomes: Sequence[Outcome]) -> Outcome:
    return Outcome(
        min(one.seats for one in outcomes),
        [request for one in outcomes for request in one.requests],
        [result for one in outcomes for result in one.spot],
        sum(one.duration_s for one in outcomes),
        sum(one.input_tokens for one in outcomes),
        sum(one.output_tokens for one in outcomes),
    )


def share(requests: Sequence[SeatRequest], is_good: Callable[[SeatRequest], bool]) -> float:
    return sum(map(is_good, requests)) / len(requests) if requests else 0
