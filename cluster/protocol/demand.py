"""The demand for GPUs, which the ledger works out and a deployed driver turns into the size of the cluster."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from cluster.config.models import ModelConfig
from cluster.protocol.booking import Booking
from cluster.protocol.reconcile import ActualState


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


def gpu_demand(
    models: Mapping[str, ModelConfig],
    coming: Sequence[Booking],
    booked: frozenset[str],
    observed: ActualState,
    lacking: Iterable[str],
    drained: frozenset[str],
) -> GpuDemand:
    """Works out the demand of the `coming` bookings, and of the models in `lacking`, which want another replica.

    A booking needs GPUs if its own are gone, or if it will evict an engine that `min_replicas` keeps.
    """
    bookings = {booking.devices: booking for booking in coming if booking.bare or booking.model in models}
    stranded = (b for devices, b in bookings.items() if observed.out_of_service(devices) or drained & set(devices))
    lost = [gpus for booking in stranded for gpus in _by_node(booking)]
    taken = {device for devices, booking in bookings.items() if not booking.is_active for device in devices}
    staying = Counter(e.spec.model.name for e in observed.engines if taken.isdisjoint(e.spec.device_ids))
    evicted = [
        len(spec.devices)
        for spec in (engine.spec for engine in observed.engines)
        if spec.devices[0].kind != "cpu"
        and not taken.isdisjoint(spec.device_ids)
        and not ((booking := bookings.get(spec.device_ids)) and booking.seat and booking.model == spec.model.name)
        and staying[spec.model.name] < spec.model.min_replicas
    ]
    busy = {device for engine in observed.engines for device in engine.spec.device_ids} | set(observed.allocations)
    return GpuDemand(
        (*lost, *evicted),
        {name: models[name].gpus for name in lacking if name in models and models[name].gpus},
        booked,
        frozenset(busy | {status.device.id for status in observed.devices if status.state == "unreachable"}),
        drained | observed.out_of_service(status.device.id for status in observed.devices),
    )


def _by_node(booking: Booking) -> list[int]:
    """Returns the GPUs that the booking would want on each new node. An active bare booking never moves."""
    if booking.bare and booking.is_active:
        return []
    nodes = booking.bare.nodes if booking.bare else 1
    return [len(booking.devices[node::nodes]) for node in range(nodes)]
