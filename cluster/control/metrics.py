"""The metrics service tells /metrics of bookings, replicas, devices and nodes.

Every count is given even while it is zero, since Prometheus sees no increase in a series that begins at one.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from itertools import product
from typing import get_args

from cluster.common.metrics import MetricSample
from cluster.control.bookings.records import BookingEnded, BookingStarted, recent_booking
from cluster.control.common.service import Service, ServiceContext
from cluster.control.devices import DEVICES
from cluster.control.hosts.views import HostState, host_state
from cluster.control.nodes import NodeState, node_views
from cluster.ledger.records import Change
from cluster.protocol.actual_state import ActualState
from cluster.protocol.booking import NO_MODEL, Booking, ModelBookingKind
from cluster.protocol.engines import DeviceStatus, EngineState
from cluster.protocol.reconcile import TargetState

_TIERS = get_args(ModelBookingKind)
_PHASES = ("preparing", "late", "served", "down")
_Counts = Counter[tuple[str, ...]]


class MetricsService(Service):
    """The counters run from the start of this ledger, and the first label of each is a model."""

    def __init__(self, context: ServiceContext) -> None:
        super().__init__(context)
        self.of_driver: Sequence[MetricSample] = ()
        self._started: _Counts = Counter()
        self._failed: _Counts = Counter()
        self._restarts: _Counts = Counter()

    def count_changes(self, changes: Iterable[Change]) -> None:
        """Counts the bookings that started or failed in these changes, which must have been applied."""
        for event in (event for change in changes for event in change.events):
            if isinstance(event, BookingStarted) and (booking := recent_booking(self.state, event.booking)):
                is_late = booking.lost_at_start > timedelta(0)
                self._started[booking.model, booking.kind, "late" if is_late else "on_time"] += 1
            elif isinstance(event, BookingEnded) and (booking := recent_booking(self.state, event.booking)):
                self._failed[booking.model, booking.kind] += event.state == "failed"

    def count_restarts(self, earlier: ActualState, actual: ActualState) -> None:
        """Counts the engines that have restarted between two observations."""
        replaced = earlier.changed_since(actual).engines
        known = {(engine.spec.id, engine.created_at): engine.generation for engine in replaced}
        for engine in actual.changed_since(earlier).engines:
            has_restarted = 0 < known.get((engine.spec.id, engine.created_at), 0) < engine.generation
            self._restarts[engine.spec.model.name, engine.spec.devices[0].node] += has_restarted

    def collect(self) -> Iterator[MetricSample]:
        target = self.context.target_state()
        yield MetricSample("faults", (), len(target.faults))
        yield from self.of_driver
        if actual := self.context.cluster.actual:
            self._forget_all_but(target.models, actual.caches)
            yield from self._gauges(target, actual)
        yield from _of_bookings("bookings_started_total", self._started, target.models, ("on_time", "late"))
        yield from _of_bookings("bookings_failed_total", self._failed, target.models)
        yield from (MetricSample("engine_restarts_total", labels, count) for labels, count in self._restarts.items())

    def _forget_all_but(self, models: Collection[str], nodes: Collection[str]) -> None:
        """Drops the counters of models and nodes that are gone, so that the number of series stays bounded."""
        for counts in (self._started, self._failed):
            for labels in [labels for labels in counts if labels[0] not in (*models, NO_MODEL)]:
                del counts[labels]
        for model, node in [labels for labels in self._restarts if labels[0] not in models or labels[1] not in nodes]:
            del self._restarts[model, node]

    def _gauges(self, target: TargetState, actual: ActualState) -> Iterator[MetricSample]:
        models, now = target.models, self.context.clock()
        bookings: _Counts = Counter((b.model, b.kind, _phase(b, now)) for b in target.bookings)
        yield from _of_bookings("bookings", bookings, models, _PHASES)
        yield from _each("replicas", Counter(self._replicas(target, actual)), models, get_args(EngineState))
        yield from (MetricSample("min_replicas", (name,), model.min_replicas) for name, model in models.items())
        views = node_views(self.state, actual, autoscales=target.autoscales)
        yield from _each("nodes", Counter((n.state,) for n in views if not n.is_host), get_args(NodeState))
        joined = {seen.value.node for seen in self.state[DEVICES].values()}
        hosts: _Counts = Counter((host_state(name, actual, has_joined=name in joined),) for name in target.hosts)
        yield from _each("hosts", hosts, get_args(HostState))
        for status in actual.devices:
            yield from _of_device(status)

    def _replicas(self, target: TargetState, actual: ActualState) -> Iterator[tuple[str, str]]:
        for engine in (*actual.engines, *actual.asleep):
            yield engine.spec.model.name, "failed" if target.failure_of(engine) else engine.state
        faults = self.context.gateways.provider_faults(self.context.clock())
        for model, route in self.context.snapshot.routes.items():
            for replica in (replica for replica in route.replicas if replica.is_provider):
                yield model, "failed" if replica.id in faults else "ready"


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
    if status.state not in ("unreachable", "lost"):  # Their last readings would pass for new ones.
        yield from (MetricSample(name, labels, value) for name, value in readings.items() if value is not None)


def _phase(booking: Booking, now: datetime) -> str:
    if booking.is_active:
        return "down" if booking.is_down else "served"
    return "late" if booking.is_late(now) and not booking.floats else "preparing"


def _of_bookings(name: str, counts: _Counts, models: Iterable[str], *labels: Iterable[str]) -> Iterator[MetricSample]:
    yield from _each(name, counts, models, _TIERS, *labels)
    yield from _each(name, counts, [NO_MODEL], ["bare"], *labels)


def _each(name: str, counts: _Counts, *labels: Iterable[str]) -> Iterator[MetricSample]:
    """Yields a sample for every combination of the labels, including those whose count is zero."""
    return (MetricSample(name, values, counts[values]) for values in product(*labels))
