"""Readings for /metrics, as values that travel between processes. `serve_app/metrics/names.py` lists them."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

WORK_BOUNDS_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)


class HistogramValue(NamedTuple):
    bounds: Sequence[float]
    counts: Sequence[int]
    """Up to each bound from the one before it, and then beyond the last."""
    total: float


class MetricSample(NamedTuple):
    name: str
    labels: Sequence[str]
    value: float | HistogramValue


class Histogram:
    """Unlike prometheus_client's it takes no lock, and is part of no registry."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self._total = 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self._total += value

    def value(self) -> HistogramValue:
        return HistogramValue(self._bounds, tuple(self._counts), self._total)
