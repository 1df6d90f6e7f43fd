"""How the reconciler's own work goes, from the start of its driver."""

from cluster.common.metrics import WORK_BOUNDS_S, Histogram, MetricSample


class ReconcilerMetrics:
    def __init__(self) -> None:
        self.times = Histogram(WORK_BOUNDS_S)
        self.failed = 0
        self.failed_steps = 0

    def samples(self) -> list[MetricSample]:
        return [
            MetricSample("reconcile_seconds", (), self.times.value()),
            MetricSample("reconcile_errors_total", ("round",), self.failed),
            MetricSample("reconcile_errors_total", ("step",), self.failed_steps),
        ]
