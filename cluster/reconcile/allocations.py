"""Plans the steps that give devices to bare bookings, and take them back."""

from collections.abc import Iterator, Mapping

from cluster.protocol.booking import Booking
from cluster.protocol.reconcile import ActualState, TargetState
from cluster.reconcile.steps import Allocate, Deallocate, StartWorkspace


def allocation_steps(
    target: TargetState, actual: ActualState, next_bookings: Mapping[str, Booking]
) -> Iterator[Allocate | Deallocate | StartWorkspace]:
    """A device is allocated once every engine has left it. Maintenance takes none away, since it ends no booking."""
    yield from map(StartWorkspace, target.workspaces)
    due = {(booking.id, device) for booking in target.bookings if booking.bare for device in booking.devices}
    engines = (*actual.engines, *actual.asleep) if due else ()
    unusable = target.blocked.union(*(engine.spec.device_ids for engine in engines))
    for status in (status for status in actual.devices if status.state != "unreachable"):
        device, booking = status.device, next_bookings.get(status.device.id)
        if device.id in actual.workspace_devices:
            continue  # A workspace that uses no memory now may do so before its grace period is over.
        if allocation := status.allocation:
            if (allocation.booking, device.id) not in due and allocation.state != "ending":
                yield Deallocate(device, allocation.booking)
        elif booking and booking.bare and status.state == "ready" and device.id not in unusable:
            yield Allocate(device, booking)
