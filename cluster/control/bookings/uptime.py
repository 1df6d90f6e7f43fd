"""This module works out whether a booking's replica can serve it, and tracks when an active booking was not served.

Its tenant does not pay for that time. An outage runs from the last moment at which the booking is known to have been
served.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from typing import Literal

from cluster.control.bookings.records import BookingInterrupted, BookingResumed
from cluster.ledger.state import Events
from cluster.protocol.booking import Booking, DeviceSet, Downtime
from cluster.protocol.engine_choice import is_cpu_embedder
from cluster.protocol.engines import EngineStatus
from cluster.protocol.reconcile import ActualState, ReplicaLoad, TargetState

STOPPED = "Slotbook was stopped"


@dataclass(frozen=True)
class ReplicaHealth:
    trouble: str | None = None
    """This says why there is no replica to serve the booking, in words that its statement shows."""
    load: ReplicaLoad | None = None
    """This is None until a gateway has reported on the replica."""
    check: Literal["passed", "inconclusive"] | None = None
    """This is the result of the model check. It is None if there has been none, or if it failed."""


class HealthIndex:
    """The index answers for many bookings from one observation."""

    def __init__(self, target: TargetState, actual: ActualState) -> None:
        self._desired = target
        self._observed = actual
        self._engines: dict[str, list[EngineStatus]] = defaultdict(list)
        self._known: dict[tuple[str, DeviceSet], ReplicaHealth] = {}
        for engine in actual.engines:
            if not is_cpu_embedder(engine.spec.model, engine.spec.devices[0]):
                for device in engine.spec.device_ids:
                    self._engines[device].append(engine)

    def of(self, booking: Booking) -> ReplicaHealth:
        if (devices := (booking.model, booking.devices)) not in self._known:  # Seats share a replica.
            self._known[devices] = self._look_up(booking)
        return self._known[devices]

    def _look_up(self, booking: Booking) -> ReplicaHealth:
        if self._desired.draining:
            return ReplicaHealth(STOPPED)
        if self._desired.blocked.intersection(booking.devices):
            return ReplicaHealth("its device was under maintenance")
        if provider := self._desired.provider_of(booking):
            load = self._desired.loads.get(provider)
            if load and load.down:
                return ReplicaHealth("its provider was down")
            return ReplicaHealth(None, load, "inconclusive" if load else None)  # A provider's weights are unknown.
        if self._observed.out_of_service(booking.devices):
            return ReplicaHealth("its device was out of service")

        engine = self._only_engine(booking)
        load = self._desired.load_of(engine) if engine else None
        if not engine or engine.state != "ready" or (load and load.down):
            return ReplicaHealth("its engine was not running")
        check = load.checks.model_check if load else None
        return ReplicaHealth(None, load, None if check == "failed" else check)

    def _only_engine(self, booking: Booking) -> EngineStatus | None:
        """Returns the booking's own engine, provided that no other engine is on its devices."""
        engines = [engine for device in booking.devices for engine in self._engines[device]]
        for engine in engines:
            if engine.spec.model.name != booking.model or engine.spec.device_ids != booking.devices:
                return None
        return engines[0] if engines else None


_SILENT_FOR = timedelta(seconds=15)
"""A gateway counts as down only after this long, because one that is merely busy may miss some heartbeats."""


def interrupt(booking: Booking, since: datetime, cause: str) -> Events:
    """Records that an active booking has been down since then, unless it is down already."""
    if booking.is_active and not booking.is_down and (since := max(since, _recorded_until(booking))) < booking.end:
        yield BookingInterrupted(booking=booking.id, since=since, cause=cause)


@dataclass
class _Observations:
    """This is what has been seen of one booking."""

    served_at: datetime
    served_by: tuple[str, int] | None = None
    """This is the gateway, and the generation of the engine. A change in either means a restart."""
    outages: list[Downtime] = field(default_factory=list)

    def down(self, cause: str) -> None:
        if not self.outages or self.outages[-1].end:
            self.outages.append(Downtime(self.served_at, None, cause))

    def unrecorded_in(self, booking: Booking) -> list[Downtime]:
        until = _recorded_until(booking)
        return [o for o in self.outages if o.end is None or o.end > until or (booking.is_down and o.end == until)]

    def up(self, now: datetime) -> None:
        if self.outages and not self.outages[-1].end:
            self.outages[-1] = replace(self.outages[-1], end=now)


class Uptime:
    """This class keeps each outage until the ledger state shows it, so that it outlasts a failed write."""

    def __init__(self) -> None:
        self._seen: dict[str, _Observations] = {}

    def forget_recorded(self, live: Mapping[str, Booking]) -> None:
        """Drops the outages that are recorded. Never call it within a decision, whose write may yet fail."""
        self._seen = {booking: seen for booking, seen in self._seen.items() if booking in live}
        for booking, seen in self._seen.items():
            if seen.outages:
                seen.outages = seen.unrecorded_in(live[booking])

    def observe(self, booking: Booking, health: ReplicaHealth, now: datetime) -> None:
        """Notes whether a booking is being served now."""
        seen, load = self._seen.get(booking.id) or self._seen.setdefault(booking.id, _Observations(now)), health.load
        if booking.is_down and not seen.unrecorded_in(booking):  # This happens after a restart of the ledger.
            seen.outages.append(booking.outages[-1])
        if health.trouble:
            seen.down(health.trouble)
        elif load is None:
            if now - seen.served_at > _SILENT_FOR:
                seen.down("its gateway was not running")
        elif not health.check:
            seen.down("its engine had not passed the model check")
        # After a move, a replica that is warm already must still free capacity for the booking.
        elif not booking.is_moving or booking.id in load.cleared_for:
            if seen.served_by not in (None, (load.gateway, load.generation)):
                seen.down("its engine or gateway restarted")
            seen.up(now)
            seen.served_at, seen.served_by = now - timedelta(seconds=load.silent_s), (load.gateway, load.generation)

    def unrecorded(self, booking: Booking) -> Events:
        """Yields the events for the outages that were seen and that the booking does not show yet."""
        if not (seen := self._seen.get(booking.id)) or not seen.outages:
            return
        until, is_down = _recorded_until(booking), booking.is_down
        for outage in seen.unrecorded_in(booking):
            if not is_down:
                yield BookingInterrupted(booking=booking.id, since=max(outage.start, until), cause=outage.cause)
            if outage.end:
                yield BookingResumed(booking=booking.id, at=outage.end)
            until, is_down = outage.end or until, outage.end is None


def _recorded_until(booking: Booking) -> datetime:
    return (booking.outages[-1].end or booking.outages[-1].start) if booking.outages else booking.start
