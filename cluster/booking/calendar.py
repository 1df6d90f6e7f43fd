"""Which devices a new booking gets, or when to ask again."""

from collections.abc import Collection
from datetime import datetime

from cluster.booking.booking import Booking
from cluster.config import ModelConfig
from cluster.devices.device import Device
from cluster.engines.choice import devices_needed, serves_everyone
from cluster.errors import Conflict, Invalid, Unavailable
from cluster.reconcile.floor import Floor, equal_sets
from cluster.reconcile.state import Observed


def choose_devices(model: ModelConfig, observed: Observed, live: Collection[Booking], now: datetime) -> list[Device]:
    floor = Floor(observed.devices)
    needed = devices_needed(model)
    # A booking that is still loading keeps its whole duration ahead of it.
    free_at = {
        device: booking.end if booking.is_active else now + (booking.end - booking.start)
        for booking in live
        for device in booking.devices
    }

    def disturbance(device: Device) -> tuple[bool, bool]:
        running = {engine.spec.model.name for engine in floor.engines_on(device)}
        # An empty device disturbs nobody. But one engine of a set runs on all of them, so keep that whole.
        return bool(running) and (needed == 1 or model.name not in running), model.name not in running

    suitable = sorted(_suitable(model, observed, floor), key=disturbance)
    if sets := equal_sets((device for device in suitable if device.id not in free_at), needed):
        best = min(sets, key=lambda devices: disturbance(devices[-1]))
        return sorted(best, key=lambda device: device.id)

    by_time = sorted(suitable, key=lambda device: free_at.get(device.id, now))
    next_available = min(free_at.get(devices[-1].id, now) for devices in equal_sets(by_time, needed))
    raise Conflict(
        "no_capacity",
        f"Every device that can serve {model.name} is booked. Ask again at "
        f"{next_available.isoformat(timespec='seconds')}.",
        next_available=next_available,
    )


def _suitable(model: ModelConfig, observed: Observed, floor: Floor) -> list[Device]:
    """Devices that could serve the model if nobody had booked them; enough for at least one set."""
    needed = devices_needed(model)
    bookable = [
        d for d in observed.devices_for(model, in_service=False) if d.bookable and not serves_everyone(model, d)
    ]
    if not equal_sets(bookable, needed):
        why = "no bookable device can run it" if model.runs_engines else "providers serve it"
        raise Invalid("not_bookable", f"Model {model.name} cannot be booked: {why}.", param="model")

    in_service = {status.device for status in observed.devices if status.state == "ready"}
    usable = [device for device in bookable if device in in_service]
    if not equal_sets(usable, needed):
        raise Unavailable("no_device_in_service", f"No device that can serve {model.name} is in service now.")

    def fits(device: Device) -> bool:
        cached = observed.cached(device.node, model)
        return not cached.inspected or floor.fits_alone(model, cached.facts, device)

    fitting = list(filter(fits, usable))
    if not equal_sets(fitting, needed):
        facts = observed.cached(usable[0].node, model).facts
        raise Conflict("does_not_fit", floor.why_not(model, facts, usable, observed.engines), param="model")
    return fitting
