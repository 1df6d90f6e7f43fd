"""Bookings, replicas, devices and nodes, as /metrics shows them.

Every count is given even while it is zero, since Prometheus sees no increase in a series that begins at one.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from datetime import datetime, timedelta
from itertools import product
from typing import get_args

from cluster.common.metrics import MetricSample
from cluster.ledger import records
from cluster.ledger.state import LedgerState
from cluster.ledger.views.fleet import Fleet
from cluster.ledger.views.nodes import NodeState, node_views
from cluster.protocol.booking import Booking, BookingKind
from cluster.protocol.engines import DeviceStatus, EngineState
from cluster.protocol.reconcile import ActualState

_TIERS = get_args(BookingKind)
_STANDINGS = ("preparing", "late", "served", "down")

Counts = Counter[tuple[str, ...]]


class Happenings:
    """Since this ledger started. Each count's first label is a model."""

    def __init__(self) -> None:
        self._started: Counts = Counter()
        self._failed: Counts = Counter()
        self._restarts: Counts = Counter()

    def note_changes(self, books: LedgerState, changes: Iterable[records.Change]) -> None:
        """Once they are in the books."""
        for event in (event for change in changes for event in change.events):
            if isinstance(event, records.BookingStarted) and (booking := _find(books, event.booking)):
                is_late = booking.lost_at_start > timedelta(0)
                self._started[booking.model, booking.kind, "late" if is_late else "on_time"] += 1
            elif isinstance(event, records.BookingEnded) and (booking := _find(books, event.booking)):
                self._failed[booking.model, booking.kind] += event.state == "failed"

    def note_engines(self, earlier: ActualState, observed: ActualState) -> None:
        known = {(engine.spec.id, engine.created_at): engine.generation for engine in earlier.engines}
        for engine in observed.engines:
            has_restarted = 0 < known.get((engine.spec.id, engine.created_at), 0) < engine.generation
            self._restarts[engine.spec.model.name, engine.spec.devices[0].node] += has_restarted

    def forget_all_but(self, models: Collection[str], nodes: Collection[str]) -> None:
        for counts in (self._started, self._failed):
            for labels in [labels for labels in counts if labels[0] not in models]:
                del counts[labels]
        for model, node in [labels for labels in self._restarts if labels[0] not in models or labels[1] not in nodes]:
            del self._restarts[model, node]

    def figures(self, models: Collection[str]) -> Iterator[MetricSample]:
        yield from _each("bookings_started_total", self._started, models, _TIERS, ("on_time", "late"))
        yield from _each("bookings_failed_total", self._failed, models, _TIERS)
        yield from (MetricSample("engine_restarts_total", labels, count) for labels, count in self._restarts.items())


def of_fleet(fleet: Fleet, now: datetime, *, nodes_come_and_go: bool) -> Iterator[MetricSample]:
    models = fleet.desired.models
    bookings: Counts = Counter((b.model, b.kind, _standing(b, now)) for b in fleet.desired.bookings)
    yield from _each("bookings", bookings, models, _TIERS, _STANDINGS)
    yield from _each("replicas", Counter(_replicas(fleet)), models, get_args(EngineState))
    yield from (MetricSample("min_replicas", (name,), model.min_replicas) for name, model in models.items())
    nodes: Counts = Counter(
        (node.state,) for node in node_views(fleet.books, fleet.observed, come_and_go=nodes_come_and_go)
    )
    yield from _each("nodes", nodes, get_args(NodeState))
    for status in fleet.observed.devices:
        yield from _of_device(status)


def _replicas(fleet: Fleet) -> Iterator[tuple[str, str]]:
    for engine in fleet.observed.engines:
        yield engine.spec.model.name, "failed" if fleet.desired.failure_of(engine) else engine.state
    for model, route in fleet.routes.items():
        for replica in (replica for replica in route.replicas if replica.is_provider):
            yield model, "failed" if replica.id in fleet.provider_faults else "ready"


def _of_device(status: DeviceStatus) -> Iterator[MetricSample]:
    labels, reading = (status.device.node, status.device.id), status.reading
    yield MetricSample("device_state", (*labels, status.state), 1)
    readings: Mapping[str, float | None] = {
        "device_memory_bytes": status.device.memory_bytes,
        "device_memory_used_bytes": reading.used_bytes,
        "device_utilization_ratio": reading.utilization_percent and reading.utilization_percent / 100,
        "device_temperature_celsius": reading.temperature_c,
        "device_power_watts": reading.power_w,
    }
    if status.state not in ("unreachable", "lost"):  # their last readings would pass for new ones
        yield from (MetricSample(name, labels, value) for name, value in readings.items() if value is not None)


def _standing(booking: Booking, now: datetime) -> str:
    if booking.is_active:
        return "down" if booking.is_down else "served"
    return "late" if booking.is_late(now) and not booking.floats else "preparing"


def _find(books: LedgerState, booking: str) -> Booking | None:
    return books.ended[booking].value if booking in books.ended else books.live.get(booking)


def _each(name: str, counts: Counts, *labels: Iterable[str]) -> Iterator[MetricSample]:
    return (MetricSample(name, values, counts[values]) for values in product(*labels))
