"""What the server reported at one moment, and the log lines that tell how it differs from the moment before."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from cluster.cli.status import device_state
from cluster.cli.top.traffic import ModelTraffic


@dataclass(frozen=True)
class TopSnapshot:
    """Everything that `top` shows, as the API gave it in one poll. A tenant gets only its bookings and usage."""

    at: datetime
    bookings: Sequence[Any]
    """The bookings that are under way or that start soon."""
    has_more_bookings: bool
    today: Any
    """Today's earnings by device, or for a tenant its usage by model and tier."""
    is_tenant: bool = False
    devices: Sequence[Any] = ()
    models: Sequence[Any] = ()
    traffic: Mapping[str, ModelTraffic] = field(default_factory=dict)
    """The queue and speed of each model, by its name."""
    faults: Sequence[str] = ()


@dataclass(frozen=True)
class LogLine:
    """A line of the log pane."""

    at: datetime
    text: str
    is_problem: bool = False


def booking_state(booking: Any) -> str:
    """Returns the state to show for a booking, which is "down" if it is active but not being served."""
    return "down" if booking["state"] == "active" and booking["waiting_for"] else str(booking["state"])


def is_problem(state: str) -> bool:
    return state in ("restart_required", "lost", "unreachable", "restarting", "failed", "down", "unavailable")


def changes(before: TopSnapshot | None, after: TopSnapshot, ended: Sequence[Any] = ()) -> Iterator[LogLine]:
    """Yields a line for each device, engine, booking and fault that has changed between two snapshots.

    With no earlier snapshot it yields only the problems. `ended` has the bookings that are in `before` and not in
    `after`.
    """
    earlier, later = _states(before) if before else {}, _states(after, ended)
    for subject, (state, detail) in later.items():
        if earlier.get(subject) != (state, detail) and (before or is_problem(state)):
            yield LogLine(after.at, f"{subject} is {state.replace('_', ' ')}. {detail}".strip(), is_problem(state))
    for subject in earlier:
        if subject not in later and not subject.startswith("Booking"):
            yield LogLine(after.at, f"{subject} is gone.")
    faults_before, faults_now = _faults(before) if before else [], _faults(after)
    yield from (LogLine(after.at, fault, is_problem=True) for fault in faults_now if fault not in faults_before)
    yield from (LogLine(after.at, f"Over: {fault}") for fault in faults_before if fault not in faults_now)


def _states(snapshot: TopSnapshot, ended: Sequence[Any] = ()) -> dict[str, tuple[str, str]]:
    """Maps the name of each device, engine and booking to its state and an explanation."""
    states = {f"Device {d['id']}": (device_state(d), d["cause"] or "") for d in snapshot.devices}
    for engine in (engine for model in snapshot.models for engine in model["engines"]):
        # With the generation, a restart shows even if it began and ended between two polls.
        generation = f"Generation {engine['generation']}." if engine["state"] == "ready" else ""
        states[f"Engine {engine['id']}"] = engine["state"], engine["error"] or generation
    for booking in (*snapshot.bookings, *ended):
        state = booking_state(booking)
        why = booking["waiting_for"] if state == "down" else booking["reason"]
        states[f"Booking {booking['id']} of {booking['tenant']}"] = state, why or ""
    return states


def _faults(snapshot: TopSnapshot) -> list[str]:
    warnings = (f"{device['id']}: {warning}" for device in snapshot.devices for warning in device["warnings"])
    return [*snapshot.faults, *warnings]
