"""Explains why a model's next engine has no device."""

from collections.abc import Sequence

from cluster.common.units import format_time
from cluster.devices.placement_map import device_groups
from cluster.protocol.actual_state import ActualState
from cluster.protocol.devices import Device
from cluster.protocol.engine_choice import devices_needed
from cluster.protocol.reconcile import ServingProblem, TargetState
from cluster.reconcile.inventory import Inventory
from cluster.reconcile.search import WeightLocations


def why_taken(
    target: TargetState,
    actual: ActualState,
    inventory: Inventory,
    locations: WeightLocations,
    free: Sequence[Device],
    device_type: str | None,
) -> ServingProblem | None:
    """Explains that too few devices are free because they are booked, blocked or lost, if that is the reason."""
    if device_groups(free, devices_needed(model := locations.model)):
        return None
    usable = [d for d in actual.devices_for(model, in_service=True) if device_type in (None, d.type)]
    unblocked = [device for device in usable if device.id not in target.blocked]
    ends = [booking.end for device in unblocked if (booking := inventory.booking_of(device, model))]
    causes = target.why_blocked(device.id for device in usable)
    causes += [f"booked; the first booking ends at {format_time(min(ends))}"] if ends else []
    if not usable and locations.refusals:
        return ServingProblem(f"No device can serve {model.name}. {min(locations.refusals.values())}")
    if not usable and device_type is None:  # The devices of a lost node are not even listed.
        causes.append("out of service")
    if not causes:
        return None
    reasons = " or ".join(causes)
    return ServingProblem(f"{model.name} takes no spot requests while every device for it is {reasons}.")


def why_no_capacity(
    inventory: Inventory, locations: WeightLocations, devices: Sequence[Device]
) -> ServingProblem | None:
    """Explains that the model does not fit. It returns None if it will fit once busy engines fall idle."""
    model, metadata, placement_map = locations.model, locations.metadata, inventory.placement_map
    if placement_map.find_placement(model, metadata, devices, inventory.spare):
        return None
    if placement_map.by_shrinking(model, metadata, devices, inventory.shrinkable):
        return None
    why = placement_map.explain_no_capacity(model, metadata, devices, inventory.spare)
    return ServingProblem(" ".join([why, *sorted(locations.refusals.values())[:1]]))
