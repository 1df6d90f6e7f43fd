"""One model's replicas, their slots, and the requests that wait for them.

Each tenant with an active booking has a lane of its own, to its own replicas. Everyone else shares the
spot lane. A lane is first come, first served.
"""

import math
from collections import defaultdict, deque
from collections.abc import Set
from dataclasses import dataclass, field
from typing import Literal

from cluster.errors import Busy, Refusal, Unavailable
from cluster.ledger.messages import Replica, Route
from cluster.reconcile.state import Load
from serve_app.admission.pulse import Pulse

QueueReason = Literal["none", "slots", "loading", "restarting"]
Lane = str | None

SPOT: Lane = None
OWN = ""
"""The tenant of Slotbook's own requests. They go to one replica, ahead of every lane."""


@dataclass(eq=False)
class Ticket:
    """One request's claim, from when it enters until it leaves."""

    tenant: str
    slots: int
    arrived_s: float
    only: str | None = None
    """The replica that one of Slotbook's own requests is for."""
    reason: QueueReason = "none"
    replica: Replica | None = None
    """As it was when the slots were granted."""
    refusal: Refusal | None = None
    pulse: Pulse = field(default_factory=Pulse)
    """Its replica's, once it has one."""


@dataclass
class _Member:
    replica: Replica
    idle_since_s: float
    running: set[Ticket] = field(default_factory=set)
    pulse: Pulse = field(default_factory=Pulse)
    used: int = 0
    listed: bool = True
    down: bool = False
    rejected: bool = False

    def serves(self, lane: Lane) -> bool:
        hold = self.replica.hold
        return self.listed and (lane is SPOT if hold is None else hold.active and hold.tenant == lane)

    @property
    def can_answer(self) -> bool:
        return self.listed and self.replica.state == "ready" and not self.down

    @property
    def tenants(self) -> frozenset[str]:
        return frozenset(ticket.tenant for ticket in self.running) - {OWN}


class Pool:
    def __init__(self, route: Route, queue_size: int, now_s: float) -> None:
        self._members: dict[str, _Member] = {}
        self._lanes: dict[Lane, deque[Ticket]] = {}
        self.update(route, queue_size, now_s)

    def update(self, route: Route, queue_size: int, now_s: float) -> None:
        self.route = route
        self._queue_size = queue_size
        # One that is no longer listed keeps its count while its requests run, in case it comes back.
        self._members = {name: member for name, member in self._members.items() if member.running} | {
            replica.id: self._updated(replica, now_s) for replica in route.replicas
        }
        listed = {replica.id for replica in route.replicas}
        for name, member in self._members.items():
            member.listed = name in listed
        waiting = sorted(self.waiting(), key=lambda ticket: ticket.arrived_s)
        self._lanes = defaultdict(deque, {OWN: deque()})
        for ticket in waiting:
            self._lanes[self._lane_of(ticket.tenant)].append(ticket)

    def set_down(self, replica: Replica, down: bool) -> None:
        member = self._members.get(replica.id)
        if member and member.replica.generation == replica.generation:
            member.down = down

    def set_rejected(self, replica: Replica, rejected: bool) -> None:
        if member := self._members.get(replica.id):
            member.rejected = rejected

    def can_answer(self, replica: Replica) -> bool:
        return self._members[replica.id].can_answer

    def devices_for(self, tenant: str) -> set[str]:
        """Where a request of this tenant's could run."""
        return {device for member in self._open(self._lane_of(tenant)) for device in member.replica.devices}

    def quiet_s(self, devices: Set[str], now_s: float) -> float | None:
        """How long this model has left these devices alone; None while it needs them."""
        members = [member for member in self._members.values() if member.replica.devices & devices]
        for member in members:
            changing = member.replica.state in ("loading", "restarting") or (
                member.replica.hold and not member.replica.hold.active
            )
            if member.running or changing or any(member.serves(lane) for lane, queue in self._lanes.items() if queue):
                return None
        return min((now_s - member.idle_since_s for member in members), default=math.inf)

    def enter(self, ticket: Ticket) -> None:
        """Grants its slots or queues it, or else raises."""
        lane = self._lane_of(ticket.tenant)
        queue = self._lanes[lane]
        if (not queue or lane == OWN) and self._grant(ticket, lane):
            return
        if refusal := self._hopeless(ticket, lane):
            raise refusal
        ticket.reason = self._reason(lane)
        if len(queue) >= self._queue_size and lane != OWN:
            raise Busy(
                "queue_full",
                f"No slot of {self.route.model} is free, and its queue of {self._queue_size} is full. "
                "Try again shortly.",
            )
        queue.append(ticket)

    def leave(self, ticket: Ticket, now_s: float) -> None:
        """From a slot or from the queue. Leaving twice does nothing."""
        member = ticket.replica and self._members.get(ticket.replica.id)
        if member and ticket in member.running:
            member.running.remove(ticket)
            member.used -= ticket.slots
            ticket.pulse.gave_up(ticket, now_s)
            if ticket.tenant != OWN:
                member.idle_since_s = now_s
        elif ticket in (queue := self._lanes[self._lane_of(ticket.tenant)]):
            queue.remove(ticket)

    def schedule(self) -> list[Ticket]:
        """The waiting tickets that now have a replica or a refusal."""
        decided = []
        for lane, queue in self._lanes.items():
            while queue and self._grant(queue[0], lane):
                decided.append(queue.popleft())
            # Slotbook's own requests are each for another replica, so none waits behind another.
            if queue and (lane == OWN or (self.route.problem and not self._open(lane))):
                for ticket in list(queue):
                    ticket.refusal = self._hopeless(ticket, lane)
                    if ticket.refusal or (lane == OWN and self._grant(ticket, lane)):
                        queue.remove(ticket)
                        decided.append(ticket)
        return decided

    def waiting(self) -> list[Ticket]:
        return [ticket for queue in self._lanes.values() for ticket in queue]

    def trespassers(self) -> list[Ticket]:
        """Other tenants' requests that still run on a booked replica after their grace."""
        return [
            ticket
            for member in self._members.values()
            if (hold := member.replica.hold) and hold.evict
            for ticket in member.running
            if ticket.tenant not in (hold.tenant, OWN)
        ]

    def unbooked(self) -> list[Ticket]:
        """Requests that began under a booking, and run on after its end."""
        return [
            ticket
            for member in self._members.values()
            for ticket in member.running
            if ticket.replica and ticket.replica.hold and not member.serves(ticket.tenant)
        ]

    def down(self) -> list[Replica]:
        return [member.replica for member in self._members.values() if member.down and member.listed]

    def spot_wait_s(self, now_s: float) -> float | None:
        """How long the oldest spot request has waited. One whose booking is loading needs no other engine."""
        waiting = (ticket for ticket in self._lanes[SPOT] if ticket.tenant not in self.route.bookers)
        return next((now_s - ticket.arrived_s for ticket in waiting), None)

    def loads(self, now_s: float) -> dict[str, Load]:
        return {name: _load(member, now_s) for name, member in self._members.items()}

    def _updated(self, replica: Replica, now_s: float) -> _Member:
        member = self._members.get(replica.id) or _Member(replica, now_s)
        if member.replica.generation != replica.generation:
            member.down, member.pulse = False, Pulse()
        if (member.replica.state, member.replica.hold) != (replica.state, replica.hold):
            member.idle_since_s = now_s
        member.replica = replica
        return member

    def _lane_of(self, tenant: str) -> Lane:
        return tenant if tenant == OWN or self.route.bookers.get(tenant) else SPOT

    def _open(self, lane: Lane) -> list[_Member]:
        return [
            member
            for member in self._members.values()
            if member.can_answer and not member.rejected and member.serves(lane)
        ]

    def _grant(self, ticket: Ticket, lane: Lane) -> bool:
        members = self._target(ticket) if lane == OWN else self._open(lane)
        free = [member for member in members if member.used + ticket.slots <= member.replica.slots]
        if not free:
            return False
        # Ties go to the first, so that under a light load the later replicas fall idle and can be unloaded.
        member = min(free, key=lambda member: member.used / member.replica.slots)
        member.running.add(ticket)
        member.used += ticket.slots
        ticket.replica, ticket.pulse = member.replica, member.pulse
        return True

    def _target(self, ticket: Ticket) -> list[_Member]:
        return [member for member in self._members.values() if member.replica.id == ticket.only and member.can_answer]

    def _hopeless(self, ticket: Ticket, lane: Lane) -> Refusal | None:
        if lane == OWN and not self._target(ticket):
            return Unavailable("model_unavailable", f"{ticket.only} has stopped answering.")
        if self.route.problem and lane is SPOT and ticket.tenant not in self.route.bookers and not self._open(lane):
            return Unavailable("model_unavailable", self.route.problem)
        return None

    def _reason(self, lane: Lane) -> QueueReason:
        if self._open(lane):
            return "slots"
        states = {member.replica.state for member in self._members.values() if member.serves(lane)}
        return "restarting" if states & {"ready", "restarting"} else "loading"


def _load(member: _Member, now_s: float) -> Load:
    replica = member.replica
    return Load(
        generation=replica.generation,
        running=member.used,
        tenants=member.tenants,
        closed=replica.state in ("draining", "stopping"),
        booking=replica.hold.booking if replica.hold else None,
        idle_s=0 if member.tenants else now_s - member.idle_since_s,
        silent_s=member.pulse.silent_s(now_s),
    )
