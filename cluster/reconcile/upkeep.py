"""What caches and owners are to be told, apart from engines: which files to keep, and when to stay awake."""

from collections.abc import Iterator

from cluster.reconcile.state import Desired, Observed
from cluster.reconcile.steps import NoteBooking, Retain


def upkeep(desired: Desired, observed: Observed) -> Iterator[Retain | NoteBooking]:
    in_use = frozenset(
        {engine.spec.model.name for engine in observed.engines}
        | {booking.model for booking in desired.bookings}
        | {name for name, model in desired.models.items() if model.min_replicas or name in desired.waiting_s}
    )
    for node, cache in observed.caches.items():
        misheld = any(status.held != (name in in_use and status.inspected) for name, status in cache.items())
        if misheld or cache.keys() - desired.models.keys() - in_use:
            yield Retain(node, in_use, frozenset(desired.models))

    booked = {device for booking in desired.bookings for device in booking.devices}
    for status in observed.devices:
        if status.state != "unreachable" and status.booked != (status.device.id in booked):
            yield NoteBooking(status.device, not status.booked)
