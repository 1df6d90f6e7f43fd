"""How fast a booking's requests were over time, in periods that widen so that there are never many."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from cluster.protocol.records import UsageRecord

MAX_BUCKETS = 60


class SpeedBucket(NamedTuple):
    requests: int = 0
    output_tokens: int = 0
    busy_ms: int = 0
    timed: int = 0
    tokens_per_ks: int = 0
    """The speeds of the requests that were `timed`, added up."""
    missed: int = 0

    def plus(self, other: "SpeedBucket") -> "SpeedBucket":
        return SpeedBucket(*map(sum, zip(self, other, strict=True)))


@dataclass(frozen=True)
class SpeedHistory:
    step_s: int = 15
    periods: dict[int, SpeedBucket] = field(default_factory=dict)
    """By the number of steps from 1970 to their start."""

    def with_runs(self, runs: Iterable[UsageRecord]) -> "SpeedHistory":
        added = ((int(run.at.timestamp()) // self.step_s, _of_run(run)) for run in runs)
        step_s, periods = self.step_s, _merged([*self.periods.items(), *added])
        while len(periods) > MAX_BUCKETS:
            step_s, periods = 2 * step_s, _merged((number // 2, period) for number, period in periods.items())
        return SpeedHistory(step_s, periods)


def _of_run(run: UsageRecord) -> SpeedBucket:
    is_timed, speed = run.tokens_per_s is not None, round(1000 * (run.tokens_per_s or 0))
    return SpeedBucket(1, run.output_tokens, run.busy_ms, int(is_timed), speed, int(run.missed_ms > 0))


def _merged(numbered: Iterable[tuple[int, SpeedBucket]]) -> dict[int, SpeedBucket]:
    periods: dict[int, SpeedBucket] = {}
    for number, period in numbered:
        periods[number] = periods[number].plus(period) if number in periods else period
    return periods
