"""Holds metrics as plain values, which can travel from any process to the gateway that serves /metrics.

`serve_app.metrics` names and describes each metric.
"""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

WORK_BOUNDS_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
"""The histogram buckets for the duration of internal work, such as a write to the ledger."""


class HistogramValue(NamedTuple):
    """The state of a histogram at one moment."""

    bounds: Sequence[float]
    counts: Sequence[int]
    """The counts are per bucket, not cumulative. The last one counts the values above the highest bound."""
    total: float
    """The sum of all the values observed."""


class MetricSample(NamedTuple):
    """The value of one metric for one combination of label values."""

    name: str
    labels: Sequence[str]
    value: float | HistogramValue


class Histogram:
    """Counts values in buckets. Unlike prometheus_client's histogram, it takes no lock and joins no registry."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self._total = 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self._total += value

    def value(self) -> HistogramValue:
        return HistogramValue(self._bounds, tuple(self._counts), self._total)
