"""A booking is served only while its replica is healthy, and the ledger tracks when an active one was not.

Its tenant does not pay for that time. An outage runs from the last moment at which the booking is known to have been
served.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from itertools import filterfalse
from typing import Literal, NamedTuple

from cluster.control.bookings.records import BookingInterrupted, BookingResumed
from cluster.control.common.indexes import ObservedIndex
from cluster.ledger.state import Events
from cluster.protocol.booking import Booking, Downtime
from cluster.protocol.reconcile import ReplicaLoad, TargetState

STOPPED = "Slotbook was stopped"


class ReplicaHealth(NamedTuple):
    trouble: str | None = None
    """The trouble says why no replica serves the booking, in words that its statement shows."""
    load: ReplicaLoad | None = None
    """The load is None until a gateway has reported on the replica."""
    check: Literal["passed", "inconclusive"] | None = None
    """The result of the model check is None if there has been no check, or if it failed."""
    is_allocated: bool = False
    """A bare booking has all its devices. It needs no replica and no gateway."""


def replica_health(booking: Booking, target: TargetState, observed: ObservedIndex) -> ReplicaHealth:
    """Returns how the replica of a booking's model on its devices is doing."""
    if target.draining:
        return ReplicaHealth(STOPPED)
    if not target.blocked.isdisjoint(booking.devices):
        is_unoffered = target.unoffered.intersection(booking.devices)
        return ReplicaHealth(f"its device was {'not on offer' if is_unoffered else 'under maintenance'}")
    if provider := target.provider_of(booking):
        load = target.loads.get(provider)
        if load and load.down:
            return ReplicaHealth("its provider was down")
        return ReplicaHealth(None, load, "inconclusive" if load else None)  # A provider's weights are unknown.
    if not observed.actual.in_service.issuperset(booking.devices):
        return ReplicaHealth("its device was out of service")
    if (node := observed.actual.by_id[booking.devices[0]].device.node) in observed.actual.hosts:
        if node not in observed.actual.tunnels:
            return ReplicaHealth("its host was cut off")
    elif booking.bare:
        return _bare_health(booking, observed)

    engine = observed.alone_on(booking.devices)
    engine = engine if engine and engine.spec.model.name == booking.model else None
    load = target.load_of(engine) if engine else None
    is_too_small = engine and not booking.has_its_engine and target.is_too_small(engine)
    if not engine or engine.state != "ready" or (load and load.down) or is_too_small:
        return ReplicaHealth("its engine was not running")
    check = load.checks.model_check if load else None
    return ReplicaHealth(None, load, None if check == "failed" else check)


def _bare_health(booking: Booking, observed: ObservedIndex) -> ReplicaHealth:
    """A silent owner's last report is good enough to go on with a booking for a while, but not to start one."""
    is_silent = observed.actual.is_given_up if booking.is_active else observed.silent.__contains__
    if any(map(is_silent, booking.devices)):
        return ReplicaHealth("its node did not answer")
    allocations = map(observed.actual.allocations.get, booking.devices)
    if all(one and (one.booking, one.state) == (booking.id, "ready") for one in allocations):
        return ReplicaHealth(is_allocated=True)
    return ReplicaHealth("its devices were not free")


_SILENT_FOR = timedelta(seconds=15)
"""A gateway counts as down only after this long, because one that is merely busy may miss some heartbeats."""


def interrupt(booking: Booking, since: datetime, cause: str) -> Events:
    """Records that an active booking has been down since then, unless it is down already."""
    if booking.is_active and not booking.is_down and (since := max(since, _recorded_until(booking))) < booking.end:
        yield BookingInterrupted(booking=booking.id, since=since, cause=cause)


@dataclass
class _LastServed:
    at: datetime
    by: tuple[str, int] | None = None
    """It was by this gateway and this engine generation. A change in either means a restart."""
    shared_by: Sequence[Booking] = ()
    """These bookings of one replica have had no trouble since they were last observed apart."""


@dataclass
class _Observations:
    """The observations of one booking say when it was last served, and which outages it has had."""

    served: _LastServed
    outages: list[Downtime] = field(default_factory=list)

    def down(self, cause: str) -> None:
        if not self.outages or self.outages[-1].end:
            self.outages.append(Downtime(self.served.at, None, cause))

    def unrecorded_in(self, booking: Booking) -> list[Downtime]:
        until = _recorded_until(booking)
        return [o for o in self.outages if o.end is None or o.end > until or (booking.is_down and o.end == until)]

    def is_shown_by(self, booking: Booking) -> bool:
        """Says whether there is nothing to record, since there is no outage but one that the booking shows as open."""
        return not self.outages or (self.outages[0].end is None and booking.is_down)

    def up(self, now: datetime) -> None:
        if self.outages and not self.outages[-1].end:
            self.outages[-1] = replace(self.outages[-1], end=now)


class Uptime:
    """Uptime keeps each outage in memory until the ledger state shows it, so that it outlasts a failed write."""

    def __init__(self) -> None:
        self._seen: dict[str, _Observations] = {}
        self.with_outages: set[str] = set()
        """Only these bookings may have outages that are not recorded."""

    def forget_recorded(self, live: Mapping[str, Booking]) -> None:
        """Drops the outages that are recorded. Never call it within a decision, whose write may yet fail."""
        for ended in list(filterfalse(live.__contains__, self._seen)):
            del self._seen[ended]
        for booking in self.with_outages & self._seen.keys():
            if not (seen := self._seen[booking]).is_shown_by(live[booking]):
                seen.outages = seen.unrecorded_in(live[booking])
        self.with_outages = {name for name in self.with_outages & self._seen.keys() if self._seen[name].outages}

    def observe_steady(self, bookings: Sequence[Booking], health: ReplicaHealth, now: datetime) -> bool:
        """Observes all of a replica's bookings at once, and returns True, if it simply goes on serving them."""
        load, first = health.load, self._seen.get(bookings[0].id)
        if health.trouble or not (health.check and load and first):
            return False
        served = first.served
        if served.by != (load.gateway, load.generation):
            return False
        if served.shared_by != bookings:
            seen = [self._seen.get(booking.id) for booking in bookings if booking.is_active and not booking.is_down]
            steady = [one for one in seen if one and not one.outages and one.served.by == served.by]
            if len(steady) < len(bookings):
                return False
            served = _LastServed(now, served.by, bookings)
            for one in steady:
                one.served.shared_by, one.served = (), served
        served.at = now - timedelta(seconds=load.silent_s)
        return True

    def observe(self, booking: Booking, health: ReplicaHealth, now: datetime) -> None:
        """Notes whether a booking is being served now."""
        if booking.id not in self._seen:
            self._seen[booking.id] = _Observations(_LastServed(now))
        seen, load = self._seen[booking.id], health.load
        seen.served.shared_by = ()
        is_known = seen.outages and (seen.outages[-1].end is None or seen.unrecorded_in(booking))
        if booking.is_down and not is_known:  # This happens after a restart of the ledger.
            seen.outages.append(booking.outages[-1])
        if health.trouble:
            seen.down(health.trouble)
        elif health.is_allocated:
            seen.up(now)
            seen.served = _LastServed(now, seen.served.by)
        elif load is None:
            if now - seen.served.at > _SILENT_FOR:
                seen.down("its gateway was not running")
        elif not health.check:
            seen.down("its engine had not passed the model check")
        # After a move, a replica that is warm already must still free capacity for the booking.
        elif not booking.is_moving or booking.id in load.cleared_for:
            if seen.served.by not in (None, (load.gateway, load.generation)):
                seen.down("its engine or gateway restarted")
            seen.up(now)
            seen.served = _LastServed(now - timedelta(seconds=load.silent_s), (load.gateway, load.generation))
        if seen.outages:
            self.with_outages.add(booking.id)

    def unrecorded(self, booking: Booking) -> Events:
        """Yields the events for the outages that were seen and that the booking does not show yet."""
        if not (seen := self._seen.get(booking.id)) or seen.is_shown_by(booking):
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
