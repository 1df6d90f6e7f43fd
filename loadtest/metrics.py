"""Measures what metrics cost: the counting that each request does, and rendering a large cluster's scrape.

Run it with `python -m loadtest.metrics`. It starts no server.
"""

import time
import timeit
from types import SimpleNamespace
from typing import Any

from cluster.common.logs import REQUEST_ID
from cluster.common.metrics import MetricSample
from cluster.protocol.snapshot import Replica, Route
from serve_app.common.streams import TokenCount
from serve_app.metrics.catalog import as_text
from serve_app.metrics.request_metrics import RequestMetrics
from serve_app.pipeline.settle import note_ending
from serve_app.scheduler.request import ScheduledRequest

_CALLS = 20_000
_MODELS = [f"model-{number}" for number in range(10)]


def main() -> None:
    request = ScheduledRequest("tenant", 1, 1.0, granted_s=1.2, replica=Replica("replica", 1, "vllm", "model"))
    request.progress.advance(1, 1.5)
    request.progress.advance(100, 3.5)
    count, metrics = TokenCount(10, 100, estimated=False, delivered=True), RequestMetrics()
    run: Any = SimpleNamespace(outcome="completed", gateway=SimpleNamespace(metrics=metrics))
    run.route = Route(_MODELS[0], 1, 1)

    def count_request() -> None:
        REQUEST_ID.set("id")
        metrics.note_seat(_MODELS[0], missed=False)
        note_ending(run, count, request)

    print(f"A request: {1e6 * min(timeit.repeat(count_request, number=_CALLS, repeat=9)) / _CALLS:.1f} µs")

    for model in _MODELS:
        metrics.note_run(model, "spot", "completed", request, count)
    own = list(metrics.samples(_MODELS))
    for nodes in (3, 60):
        samples = [
            MetricSample(name, (str(node), *labels), value) for node in range(nodes) for name, labels, value in own
        ]
        began_s = time.process_time()
        lines = as_text(samples).count(b"\n")
        print(f"{nodes} gateways' counts: {lines} lines in {1000 * (time.process_time() - began_s):.0f} ms")


if __name__ == "__main__":
    main()
