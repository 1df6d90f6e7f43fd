"""Figures as Prometheus text."""

from collections.abc import Iterable
from itertools import accumulate

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from cluster.common.metrics import HistogramValue, MetricSample
from serve_app.metrics.names import ALL

_FAMILIES = {"counter": CounterMetricFamily, "gauge": GaugeMetricFamily, "histogram": HistogramMetricFamily}


class _Collected(Collector):
    def __init__(self, figures: Iterable[MetricSample]) -> None:
        self._figures = figures

    def collect(self) -> Iterable[Metric]:
        families = {
            name: _FAMILIES[kind.type](f"slotbook_{name}", kind.meaning, labels=kind.labels.split())
            for name, kind in ALL.items()
        }
        for name, labels, value in self._figures:
            if isinstance(value, HistogramValue):
                bounds = [*map(floatToGoString, value.bounds), "+Inf"]
                families[name].add_metric(labels, list(zip(bounds, accumulate(value.counts), strict=True)), value.total)
            else:
                families[name].add_metric(labels, value)
        return families.values()


def as_text(figures: Iterable[MetricSample]) -> bytes:
    return generate_latest(_Collected(figures))
