"""What caches and owners are to be told, apart from engines: which files to keep, and when to stay awake."""

from collections.abc import Iterator

from cluster.models.weights import cache_key
from cluster.reconcile.state import Desired, Observed
from cluster.reconcile.steps import NoteBooking, Retain


def upkeep(desired: Desired, observed: Observed) -> Iterator[Retain | NoteBooking]:
    booked_models = {b.model for b in desired.bookings} | {m for m, _ in desired.upcoming} | desired.to_profile.keys()
    keys = {name: cache_key(model) for name, model in desired.models.items()}
    wanted = booked_models | desired.waiting_s.keys() | {name for name, m in desired.models.items() if m.min_replicas}
    running = {cache_key(engine.spec.model) for engine in observed.engines}
    known, in_use = frozenset(keys.values()), frozenset(running | {keys[name] for name in wanted & keys.keys()})
    for node, cache in observed.caches.items():
        misheld = any(status.held != (name in in_use and status.inspected) for name, status in cache.items())
        if misheld or cache.keys() - known - in_use:
            yield Retain(node, in_use, known)

    booked = {device for booking in desired.bookings for device in booking.devices}
    for status in observed.devices:
        if status.state != "unreachable" and status.booked != (status.device.id in booked):
            yield NoteBooking(status.device, not status.booked)
