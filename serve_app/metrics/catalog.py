"""Lists every metric, and writes samples of them as Prometheus text.

The names, which get the prefix `slotbook_`, and their labels are part of the public surface.
"""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import accumulate
from types import SimpleNamespace
from typing import Any, NamedTuple

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.utils import floatToGoString

from cluster.common.metrics import HistogramValue, MetricSample


class _Spec(NamedTuple):
    family: Callable[..., Any]
    """The prometheus_client class for the metric's type."""
    labels: str
    """The labels' names are separated by spaces, in the order in which a sample gives their values."""
    help: str


_counter = partial(_Spec, CounterMetricFamily)
_gauge = partial(_Spec, GaugeMetricFamily)
_histogram = partial(_Spec, HistogramMetricFamily)

GATEWAY_METRICS = {
    "requests_total": _counter("model tier outcome", "Runs that have ended"),
    "request_errors_total": _counter("status", "Error statuses sent for requests to a model, known or not"),
    "tokens_total": _counter("model tier direction", "Tokens of runs that have ended"),
    "cached_input_tokens_total": _counter("model tier", "Their input tokens that a tenant's own prefix cache held"),
    "queue_wait_seconds": _histogram("model tier", "From a run's arrival until it had its slots"),
    "time_to_first_token_seconds": _histogram("model tier", "From a run's arrival until its first token"),
    "tokens_per_second": _histogram("model tier", "A run's speed, from its first token to its last"),
    "seat_requests_total": _counter("model terms", "Runs under a seat that met or missed its terms"),
    "seat_overflows_total": _counter("model reason", "Runs that their tenant's seat did not take"),
    "interruptions_total": _counter("model cause", "Times that a run was paused or broken off, to go on later"),
    "fallbacks_total": _counter("model reason", "Times that a run left this model for another"),
    "repeated_prefill_tokens_total": _counter("model", "Uncached input that continued runs were not charged for"),
    "queue_depth": _gauge("model tier", "Requests that wait for slots"),
    "queue_oldest_seconds": _gauge("model tier", "How long the oldest of them has waited"),
    "slots": _gauge("model", "Slots of the replicas that answer"),
    "slots_in_use": _gauge("model", "Slots that are taken"),
    "usage_unshipped_runs": _gauge("", "Runs in the journal that the ledger has not recorded"),
    "usage_unshipped_seconds": _gauge("", "How long the oldest of them has waited, at most"),
    "journal_writable": _gauge("", "0 while the journal's disk is full or fails"),
    "gateway_ledger_silence_seconds": _gauge("", "Since the ledger last answered this gateway's report"),
    "gateway_uptime_seconds": _gauge("", "Since the gateway started"),
    "gateway_up": _gauge("", "1 if the node's gateway gave its figures for this scrape"),
}
"""Every gateway gives these. Each has the label `node` before its own labels."""

LEDGER_METRICS = {
    "ledger_up": _gauge("", "1 if the ledger gave its figures for this scrape"),
    "ledger_uptime_seconds": _gauge("", "Since the ledger started"),
    "ledger_writable": _gauge("", "0 while its last write has failed"),
    "ledger_write_seconds": _histogram("", "To make one record durable"),
    "ledger_history_loaded": _gauge("", "0 while a new head has yet to load what reports need"),
    "ledger_compacting": _gauge("", "0 while compaction, or the loading of history, fails"),
    "ledger_loose_records": _gauge("", "Records that still have a file of their own"),
    "ledger_records_since_checkpoint": _gauge("", "What a new head would replay before it serves"),
    "driver_up": _gauge("", "1 if a driver has finished a round in the last 10 s"),
    "reconcile_seconds": _histogram("", "One round of the reconciler: ask, plan, act and tell"),
    "reconcile_errors_total": _counter("what", "Whole rounds, and single steps, that failed"),
    "faults": _gauge("", "How many faults /api/v1/faults lists"),
    "bookings": _gauge("model tier state", "Bookings from their changeover on"),
    "bookings_started_total": _counter("model tier start", "Bookings that became active, on time or late"),
    "bookings_failed_total": _counter("model tier", "Bookings that failed"),
    "replicas": _gauge("model state", "Engines and providers"),
    "min_replicas": _gauge("model", "The replicas that a model is to keep"),
    "engine_restarts_total": _counter("model node", "Engines started again after a crash or a stall"),
    "nodes": _gauge("state", "Nodes that were ever seen"),
    "hosts": _gauge("state", "Hosts that the operator has added"),
    "rentals": _gauge("state", "Rented machines that are not known to have stopped"),
    "rent_per_hour": _gauge("", "What an hour of them costs"),
    "rent_committed": _gauge("", "What counts against rent.max_spend"),
    "rent_max_spend": _gauge("", "The cap on rent"),
    "device_state": _gauge("node device state", "1, under the state that the device is in"),
    "device_memory_bytes": _gauge("node device", "A device's memory"),
    "device_memory_used_bytes": _gauge("node device", "How much of it is used, by anyone"),
    "device_utilization_ratio": _gauge("node device", "How busy a device is, from 0 to 1"),
    "device_temperature_celsius": _gauge("node device", "A device's temperature"),
    "device_power_watts": _gauge("node device", "The power that a device draws"),
}

ALL_METRICS = {name: s._replace(labels=f"node {s.labels}") for name, s in GATEWAY_METRICS.items()} | LEDGER_METRICS


def as_text(samples: Iterable[MetricSample]) -> bytes:
    families = {
        name: spec.family(f"slotbook_{name}", spec.help, labels=spec.labels.split())
        for name, spec in ALL_METRICS.items()
    }
    for name, labels, value in samples:
        if isinstance(value, HistogramValue):
            bounds = [*map(floatToGoString, value.bounds), "+Inf"]
            families[name].add_metric(labels, list(zip(bounds, accumulate(value.counts), strict=True)), value.total)
        else:
            families[name].add_metric(labels, value)
    return generate_latest(SimpleNamespace(collect=families.values))  # It takes any object that can `collect`.
