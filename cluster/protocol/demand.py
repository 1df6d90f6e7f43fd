"""The demand for GPUs, which the ledger works out for Ray's autoscaler and for renting hosts."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from cluster.config.models import ModelConfig
from cluster.protocol.actual_state import ActualState
from cluster.protocol.booking import Booking


@dataclass(frozen=True)
class GpuDemand:
    """What the ledger knows that bears on the cluster's size. Each count of GPUs is wanted together on one node."""

    for_bookings: tuple[int, ...] = ()
    for_queues: Mapping[str, int] = field(default_factory=dict)
    """This maps each model that has no capacity for another replica to the GPUs that one replica takes."""
    booked: frozenset[str] = frozenset()
    """These devices have a booking, however far ahead it is."""
    busy: frozenset[str] = frozenset()
    """These devices run an engine or a bare booking, or may do so because their owner does not answer."""
    unusable: frozenset[str] = frozenset()
    """These devices are drained or quarantined."""


@dataclass(frozen=True)
class GpuNeed:
    """GPUs that are wanted together on one node, and what for."""

    key: str
    """It stays the same for as long as the need lasts."""
    why: str
    model: str
    gpus: int
    tenant: str | None = None
    """It is None if the GPUs are for whoever uses the model."""
    until: datetime | None = None
    sold_type: str | None = None
    """Only this type of device will do."""
    is_queue: bool = False


class Spells:
    """Remembers since when each of some things has been so, so that a brief spell resizes nothing."""

    def __init__(self) -> None:
        self._since: dict[str, datetime] = {}

    def note(self, names: Iterable[str], now: datetime) -> dict[str, timedelta]:
        """Takes all the things that are so now, and returns for how long each has been without a break."""
        self._since = {name: self._since.get(name, now) for name in names}
        return {name: now - since for name, since in self._since.items()}


def gpu_demand(
    models: Mapping[str, ModelConfig],
    coming: Sequence[Booking],
    booked: frozenset[str],
    observed: ActualState,
    lacking: Iterable[str],
    drained: frozenset[str],
) -> GpuDemand:
    """Works out the demand of the `coming` bookings, and of the models in `lacking`, which want another replica."""
    busy = {device for engine in observed.engines for device in engine.spec.device_ids} | set(observed.allocations)
    return GpuDemand(
        tuple(need.gpus for need in booking_needs(models, coming, observed, drained)),
        {need.model: need.gpus for need in queue_needs(models, lacking)},
        booked,
        frozenset(busy | {status.device.id for status in observed.devices if status.state == "unreachable"}),
        drained | observed.out_of_service(status.device.id for status in observed.devices),
    )


def booking_needs(
    models: Mapping[str, ModelConfig], coming: Sequence[Booking], observed: ActualState, drained: frozenset[str]
) -> Iterator[GpuNeed]:
    """A booking needs GPUs if its own are gone, or if it will evict an engine that `min_replicas` keeps."""
    bookings = {booking.devices: booking for booking in coming if booking.bare or booking.model in models}
    for devices, b in bookings.items():
        for gpus in _by_node(b) if observed.out_of_service(devices) or drained & set(devices) else ():
            yield GpuNeed(b.id, f"booking {b.id} lost its devices", b.model, gpus, b.tenant, until=b.end)
    taken = {device for devices, booking in bookings.items() if not booking.is_active for device in devices}
    staying = Counter(e.spec.model.name for e in observed.engines if taken.isdisjoint(e.spec.device_ids))
    for spec in (engine.spec for engine in observed.engines):
        name, booking = spec.model.name, bookings.get(spec.device_ids)
        if (
            spec.devices[0].kind != "cpu"
            and not taken.isdisjoint(spec.device_ids)
            and not (booking and booking.seat and booking.model == name)
            and staying[name] < spec.model.min_replicas
        ):
            yield GpuNeed(name, f"a booking will evict {name}", name, len(spec.devices))


def queue_needs(models: Mapping[str, ModelConfig], lacking: Iterable[str]) -> Iterator[GpuNeed]:
    for name in lacking:
        if name in models and models[name].gpus:
            yield GpuNeed(name, f"{name} needs another engine", name, models[name].gpus, is_queue=True)


def _by_node(booking: Booking) -> list[int]:
    """Returns the GPUs that the booking would want on each new node. An active bare booking never moves."""
    if booking.bare and booking.is_active:
        return []
    nodes = booking.bare.nodes if booking.bare else 1
    return [len(booking.devices[node::nodes]) for node in range(nodes)]
