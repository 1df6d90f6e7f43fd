"""What the server said at one moment, and how that differs from what it said before."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from cluster.cli.top.traffic import Flow


@dataclass(frozen=True)
class Sight:
    at: datetime
    bookings: Sequence[Any]
    """Those under way, and those that start soon."""
    has_more_bookings: bool
    today: Any
    """Earnings by device, or for a tenant its usage by model and tier."""
    is_tenant: bool = False
    devices: Sequence[Any] = ()
    models: Sequence[Any] = ()
    flows: Mapping[str, Flow] = field(default_factory=dict)
    faults: Sequence[str] = ()


@dataclass(frozen=True)
class Entry:
    """A line of the log."""

    at: datetime
    text: str
    is_trouble: bool = False


def device_state(device: Any) -> str:
    return "drained" if device["drained"] else "maintenance" if device["maintenance"] else str(device["state"])


def booking_state(booking: Any) -> str:
    return "down" if booking["state"] == "active" and booking["waiting_for"] else str(booking["state"])


def is_trouble(state: str) -> bool:
    return state in ("restart_required", "lost", "unreachable", "restarting", "failed", "down", "unavailable")


def changes(before: Sight | None, after: Sight, ended: Sequence[Any] = ()) -> Iterator[Entry]:
    """Of a first sight, only its troubles. `ended` are bookings that were in `before` and are not in `after`."""
    earlier, later = _states(before) if before else {}, _states(after, ended)
    for subject, (state, detail) in later.items():
        if earlier.get(subject) != (state, detail) and (before or is_trouble(state)):
            yield Entry(after.at, f"{subject} is {state.replace('_', ' ')}. {detail}".strip(), is_trouble(state))
    for subject in earlier:
        if subject not in later and not subject.startswith("Booking"):
            yield Entry(after.at, f"{subject} is gone.")
    faults_before, faults_now = _faults(before) if before else [], _faults(after)
    yield from (Entry(after.at, fault, is_trouble=True) for fault in faults_now if fault not in faults_before)
    yield from (Entry(after.at, f"Over: {fault}") for fault in faults_before if fault not in faults_now)


def _states(sight: Sight, ended: Sequence[Any] = ()) -> dict[str, tuple[str, str]]:
    states = {f"Device {d['id']}": (device_state(d), d["cause"] or "") for d in sight.devices}
    for engine in (engine for model in sight.models for engine in model["engines"]):
        # With the generation, a restart shows even if it began and ended between two looks.
        again = f"Generation {engine['generation']}." if engine["state"] == "ready" else ""
        states[f"Engine {engine['id']}"] = engine["state"], engine["error"] or again
    for booking in (*sight.bookings, *ended):
        state = booking_state(booking)
        why = booking["waiting_for"] if state == "down" else booking["reason"]
        states[f"Booking {booking['id']} of {booking['tenant']}"] = state, why or ""
    return states


def _faults(sight: Sight) -> list[str]:
    warnings = (f"{device['id']}: {warning}" for device in sight.devices for warning in device["warnings"])
    return [*sight.faults, *warnings]
