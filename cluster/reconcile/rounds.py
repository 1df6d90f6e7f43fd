"""How the reconciler's own work goes, from the start of its driver."""

from cluster.common.metrics import WORK_BOUNDS_S, Figure, Histogram


class Rounds:
    def __init__(self) -> None:
        self.times = Histogram(WORK_BOUNDS_S)
        self.failed = 0
        self.failed_steps = 0

    def figures(self) -> list[Figure]:
        return [
            Figure("reconcile_seconds", (), self.times.spread()),
            Figure("reconcile_errors_total", ("round",), self.failed),
            Figure("reconcile_errors_total", ("step",), self.failed_steps),
        ]
