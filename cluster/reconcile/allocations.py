"""Plans the steps that give devices to bare bookings, and take them back."""

from collections.abc import Iterator, Mapping

from cluster.protocol.actual_state import ActualState
from cluster.protocol.booking import Booking
from cluster.protocol.reconcile import TargetState
from cluster.reconcile.steps import Allocate, Deallocate, StartWorkspace


def allocation_steps(
    target: TargetState, actual: ActualState, next_bookings: Mapping[str, Booking]
) -> Iterator[Allocate | Deallocate | StartWorkspace]:
    """A device is allocated once every engine has left it. Maintenance takes none away, since it ends no booking."""
    yield from map(StartWorkspace, target.workspaces)
    if not (target.agenda.bare or actual.allocations):
        return
    due = {(booking.id, device) for booking in target.agenda.bare for device in booking.devices}
    engines = (*actual.engines, *actual.asleep) if due else ()
    unusable = target.blocked.union(actual.workspace_devices, *(engine.spec.device_ids for engine in engines))
    for status in (status for status in actual.devices if status.state != "unreachable"):
        device, booking = status.device, next_bookings.get(status.device.id)
        if allocation := status.allocation:
            has_workspace = device.id in actual.workspace_devices
            is_news = allocation.state != "ending" or (allocation.has_workspace and not has_workspace)
            if is_news and (allocation.booking, device.id) not in due:
                yield Deallocate(device, allocation.booking, has_workspace)
        elif booking and booking.bare and status.state == "ready" and device.id not in unusable:
            yield Allocate(device, booking)
