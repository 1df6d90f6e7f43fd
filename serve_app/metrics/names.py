"""Every metric, without the prefix `slotbook_`. These names and labels are part of the public surface."""

from typing import Literal, NamedTuple


class Kind(NamedTuple):
    type: Literal["counter", "gauge", "histogram"]
    labels: str
    meaning: str


OF_GATEWAYS = {
    "requests_total": Kind("counter", "model tier outcome", "Runs that have ended"),
    "request_errors_total": Kind("counter", "status", "Error statuses sent for requests to a model, known or not"),
    "tokens_total": Kind("counter", "model tier direction", "Tokens of runs that have ended"),
    "queue_wait_seconds": Kind("histogram", "model tier", "From a run's arrival until it had its slots"),
    "time_to_first_token_seconds": Kind("histogram", "model tier", "From a run's arrival until its first token"),
    "tokens_per_second": Kind("histogram", "model tier", "A run's speed, from its first token to its last"),
    "seat_requests_total": Kind("counter", "model terms", "Runs under a seat that met or missed its terms"),
    "interruptions_total": Kind("counter", "model cause", "Times that a run was paused or broken off, to go on later"),
    "repeated_prefill_tokens_total": Kind(
        "counter", "model", "Uncached input that continued runs were not charged for"
    ),
    "queue_depth": Kind("gauge", "model tier", "Requests that wait for slots"),
    "queue_oldest_seconds": Kind("gauge", "model tier", "How long the oldest of them has waited"),
    "slots": Kind("gauge", "model", "Slots of the replicas that answer"),
    "slots_in_use": Kind("gauge", "model", "Slots that are taken"),
    "usage_unshipped_runs": Kind("gauge", "", "Runs in the journal that the ledger has not booked"),
    "usage_unshipped_seconds": Kind("gauge", "", "How long the oldest of them has waited, at most"),
    "journal_writable": Kind("gauge", "", "0 while the journal's disk is full or fails"),
    "gateway_ledger_silence_seconds": Kind("gauge", "", "Since the ledger last answered this gateway's report"),
    "gateway_uptime_seconds": Kind("gauge", "", "Since the gateway started"),
    "gateway_up": Kind("gauge", "", "1 if the node's gateway gave its figures for this scrape"),
}
"""Each has the label `node` before its own."""

OF_LEDGER = {
    "ledger_up": Kind("gauge", "", "1 if the ledger gave its figures for this scrape"),
    "ledger_uptime_seconds": Kind("gauge", "", "Since the ledger started"),
    "ledger_writable": Kind("gauge", "", "0 while its last write has failed"),
    "ledger_write_seconds": Kind("histogram", "", "To make one record durable"),
    "driver_up": Kind("gauge", "", "1 if a driver has finished a round in the last 10 s"),
    "reconcile_seconds": Kind("histogram", "", "One round of the reconciler: ask, plan, act and tell"),
    "reconcile_errors_total": Kind("counter", "what", "Whole rounds, and single steps, that failed"),
    "faults": Kind("gauge", "", "How many faults /api/v1/faults lists"),
    "bookings": Kind("gauge", "model tier state", "Bookings from their changeover on"),
    "bookings_started_total": Kind("counter", "model tier start", "Bookings that became active, on time or late"),
    "bookings_failed_total": Kind("counter", "model tier", "Bookings that failed"),
    "replicas": Kind("gauge", "model state", "Engines and providers"),
    "min_replicas": Kind("gauge", "model", "The replicas that a model is to keep"),
    "engine_restarts_total": Kind("counter", "model node", "Engines started again after a crash or a stall"),
    "nodes": Kind("gauge", "state", "Nodes that were ever seen"),
    "device_state": Kind("gauge", "node device state", "1, under the state that the device is in"),
    "device_memory_bytes": Kind("gauge", "node device", "A device's memory"),
    "device_memory_used_bytes": Kind("gauge", "node device", "How much of it is used, by anyone"),
    "device_utilization_ratio": Kind("gauge", "node device", "How busy a device is, from 0 to 1"),
    "device_temperature_celsius": Kind("gauge", "node device", "A device's temperature"),
    "device_power_watts": Kind("gauge", "node device", "The power that a device draws"),
}

ALL = {name: kind._replace(labels=f"node {kind.labels}") for name, kind in OF_GATEWAYS.items()} | OF_LEDGER
