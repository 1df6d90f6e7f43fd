"""Finds what the bare engine can do for the same clients, on the fake clock."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from loadtest.traces.engines import EngineChoice
from loadtest.traces.on_fake_clock import on_bare_engine
from loadtest.traces.outcome import Outcome, pooled
from loadtest.traces.workloads import SEATS, SPOT_STREAMS, Workload

_FAILURES_IN_A_ROW = 2
"""A share does not fall evenly as streams are added, so a search goes on past the first number that fails."""


class ConstantLimit(NamedTuple):
    spot_streams: int
    outcome: Outcome


class References:
    """Runs each case once, since the searches for several rows go through the same ones."""

    def __init__(self, workload: Workload, duration_s: float) -> None:
        self.workload, self.duration_s = workload, duration_s
        self._known: dict[object, Outcome] = {}

    def outcome(self, choice: EngineChoice, seeds: Sequence[int], seats: int, spot_streams: int) -> Outcome:
        if choice.mode == "silent-provider":
            choice = replace(choice, mode="provider")
        cases = [(choice, seed, self.duration_s, seats, spot_streams) for seed in seeds]
        self._known |= {case: on_bare_engine(self.workload, *case) for case in cases if case not in self._known}
        return pooled([self._known[case] for case in cases])

    def seats_kept_alone(self, choice: EngineChoice, seeds: Sequence[int]) -> int:
        """Returns the most seats that keep the workload's share with no spot work."""
        least = self.workload.kept_share
        return next((n for n in range(SEATS, 0, -1) if self.outcome(choice, seeds, n, 0).kept_share >= least), 0)

    def best_limit(self, choice: EngineChoice, seeds: Sequence[int], seats: int, share: float) -> ConstantLimit | None:
        """Returns the number of spot streams with the most output among those that keep the share, if any does."""
        passed: list[ConstantLimit] = []
        for streams in range(SPOT_STREAMS + 1):
            if streams - (passed[-1].spot_streams if passed else -1) > _FAILURES_IN_A_ROW:
                break
            if (outcome := self.outcome(choice, seeds, seats, streams)).kept_share >= share:
                passed.append(ConstantLimit(streams, outcome))
        return max(passed, key=lambda limit: limit.outcome.output_per_s, default=None)
