"""Plans the steps that change no engine: which weights each cache keeps, and which owners keep their node awake."""

from collections import defaultdict
from collections.abc import Iterator

from cluster.protocol.actual_state import ActualState
from cluster.protocol.models import cache_key
from cluster.protocol.reconcile import TargetState
from cluster.reconcile.steps import NoteBooking, Retain
from cluster.reconcile.untrusted import TrustDivision


def housekeeping_steps(target: TargetState, actual: ActualState) -> Iterator[Retain | NoteBooking]:
    """Yields a step for each cache or owner whose report differs from what it should have been told."""
    if not actual.hosts:
        yield from _steps(target, actual)
        return
    division = TrustDivision(target, actual)
    yield from _steps(division.trusted_target, division.trusted_actual)
    for step in _steps(division.untrusted_target({}), division.untrusted_actual):
        if isinstance(step, NoteBooking) or step.node in division.hosts:
            yield step


def _steps(target: TargetState, actual: ActualState) -> Iterator[Retain | NoteBooking]:
    yield from _retain(target, actual, target.agenda.places | target.upcoming)
    booked = {device for _, device_set in target.bookings_at for device in device_set}
    for status in actual.devices:
        if status.state != "unreachable" and status.booked != (status.device.id in booked):
            yield NoteBooking(status.device, not status.booked)


def _retain(target: TargetState, actual: ActualState, booked: frozenset[tuple[str, str]]) -> Iterator[Retain]:
    """Has each node keep the weights of what runs or is booked there, and of the models that still need a device."""
    keys = {name: cache_key(model) for name, model in target.models.items()}
    nodes = {status.device.id: status.device.node for status in actual.devices if status.state == "ready"}
    used: dict[str | None, set[str]] = defaultdict(set)
    running: dict[str, int] = defaultdict(int)
    for engine in actual.engines:
        used[engine.spec.devices[0].node].add(key := engine.spec.cache_key)
        running[key] += engine.state == "ready"
    for name, device in booked:
        if name in keys:
            # A booking whose device is away may move to any node, so it is filed under None.
            used[nodes.get(device)].add(keys[name])
    short = {name for name, model in target.models.items() if running[keys[name]] < model.min_replicas}
    wanted = short | target.waiting_s.keys() | target.to_profile.keys()
    known, anywhere = frozenset(keys.values()), frozenset(used[None] | {keys[name] for name in wanted & keys.keys()})
    for node, cache in actual.caches.items():
        in_use = anywhere | used[node]
        wrongly_held = [key for key, status in cache.items() if status.held != (key in in_use and status.inspected)]
        if wrongly_held or cache.keys() - known - in_use:
            yield Retain(node, in_use, known)
