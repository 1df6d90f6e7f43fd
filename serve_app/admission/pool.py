"""One model's replicas, and the requests that wait for their slots.

Requests under the same bookings have a lane of their own. Everyone else shares the spot lane, and a request beyond
its seat's streams waits in both. A lane is first come, first served.
"""

import math
from collections import defaultdict, deque
from collections.abc import Set

from cluster.errors import Busy, Invalid, Refusal, Unavailable
from cluster.ledger.messages import Hold, Replica, Route
from cluster.reconcile.state import Load
from serve_app.admission.member import OWN, Member, QueueReason, Ticket

Lane = tuple[Hold, ...]
"""The active bookings that its requests may use."""

SPOT: Lane = ()


class Pool:
    def __init__(self, route: Route, queue_size: int, now_s: float) -> None:
        self._members: dict[str, Member] = {}
        self._lanes: dict[Lane, deque[Ticket]] = {}
        self._own: list[Ticket] = []
        self.update(route, queue_size, now_s)

    def update(self, route: Route, queue_size: int, now_s: float) -> None:
        self.route = route
        self._queue_size = queue_size
        self._holds: dict[str, list[Hold]] = {}
        for hold in route.holds:
            self._holds.setdefault(hold.tenant, []).append(hold)
        listed = {replica.id for replica in route.replicas}
        # One that is no longer listed keeps its count while its requests run, in case it comes back.
        self._members = {name: member for name, member in self._members.items() if member.running or name in listed}
        for replica in route.replicas:
            self._members.setdefault(replica.id, Member(replica, now_s)).update(replica, now_s)
        for name, member in self._members.items():
            member.listed = name in listed
        waiting = sorted(self._in_lanes(), key=lambda ticket: ticket.arrived_s)
        self._lanes = defaultdict(deque)
        for ticket in waiting:
            for lane in self._lanes_of(ticket):
                self._lanes[lane].append(ticket)

    def set_down(self, replica: Replica, down: bool) -> None:
        member = self._members.get(replica.id)
        if member and member.replica.generation == replica.generation:
            member.down = down

    def set_rejected(self, replica: Replica, rejected: bool) -> None:
        if member := self._members.get(replica.id):
            member.rejected = rejected

    def can_answer(self, replica: Replica) -> bool:
        return self._members[replica.id].can_answer

    def covers(self, ticket: Ticket) -> bool:
        """Whether it would wait for a booking's slot, rather than pay for a spot one."""
        if not _overflows(lane := self._booked_lane(ticket)):
            return bool(lane)
        running = sum(member.used_under(hold) for member in self._members.values() for hold in lane)
        waiting = sum(other.slots for other in self._lanes[lane])
        return running + waiting + ticket.slots <= sum(_streams(lane)) and ticket.slots <= max(_streams(lane))

    def devices_for(self, ticket: Ticket) -> set[str]:
        """Where it could run."""
        members = (member for lane in self._lanes_of(ticket) for member in self._open(lane))
        return {device for member in members for device in member.replica.devices}

    def quiet_s(self, devices: Set[str], now_s: float) -> float | None:
        """How long this model has left these devices alone; None while it needs them."""
        members = [member for member in self._members.values() if member.replica.devices & devices]
        for member in members:
            is_awaited = any(_serves(member, lane) for lane, queue in self._lanes.items() if queue)
            if member.running or member.replica.is_changing or is_awaited:
                return None
        return min((now_s - member.idle_since_s for member in members), default=math.inf)

    def enter(self, ticket: Ticket, now_s: float) -> None:
        """Grants its slots or queues it, or else raises."""
        if ticket.tenant == OWN:
            return self._enter_own(ticket, now_s)
        lanes = self._lanes_of(ticket)
        if any(not self._lanes[lane] and self._grant(ticket, lane, now_s) for lane in lanes):
            return None
        if refusal := self._hopeless(ticket):
            raise refusal
        ticket.reason = self._reason(lanes[0])
        if any(len(self._lanes[lane]) >= self._queue_size for lane in lanes):
            raise Busy(
                "queue_full",
                f"No slot of {self.route.model} is free, and its queue of {self._queue_size} is full. "
                "Try again shortly.",
            )
        for lane in lanes:
            self._lanes[lane].append(ticket)
        return None

    def leave(self, ticket: Ticket, now_s: float) -> None:
        """From a slot or from the queue. Leaving twice does nothing."""
        member = ticket.replica and self._members.get(ticket.replica.id)
        if member and ticket in member.running:
            member.release(ticket, now_s)
        else:
            self._dequeue(ticket)

    def schedule(self, now_s: float) -> list[Ticket]:
        """The waiting tickets that now have a replica or a refusal."""
        decided = []
        for ticket in list(self._own):  # each is for another replica, so none waits behind another
            ticket.refusal = self._hopeless(ticket)
            if ticket.refusal or self._grant_own(ticket, now_s):
                decided.append(self._dequeue(ticket))
        for lane in sorted(self._lanes, key=lambda lane: lane == SPOT):
            queue = self._lanes[lane]
            while queue and self._grant(queue[0], lane, now_s):
                decided.append(self._dequeue(queue[0]))
            for ticket in list(queue) if self.route.problem and not self._open(lane) else ():
                ticket.refusal = self._hopeless(ticket)
                decided += [self._dequeue(ticket)] if ticket.refusal else []
        return decided

    def waiting(self) -> list[Ticket]:
        return [*self._own, *self._in_lanes()]

    def trespassers(self) -> list[Ticket]:
        """Requests in a booking's room: spot work after its time, and those in their grace if their slot is needed."""
        found = []
        for member in self._members.values():
            found += member.beyond(member.replica.spot_kept, self.route.covered)
            for lane, queue in self._lanes.items():
                for hold in (hold for hold in lane if queue and hold in member.replica.holds):
                    found += member.in_the_way_of(hold, sum(ticket.slots for ticket in queue))
        return found

    def unbooked(self) -> list[Ticket]:
        """Requests that began under a booking, and run on after its end and grace."""
        tickets = (ticket for member in self._members.values() for ticket in member.running)
        return [ticket for ticket in tickets if ticket.hold and ticket.hold.booking not in self.route.covered]

    def down(self) -> list[Replica]:
        return [member.replica for member in self._members.values() if member.down and member.listed]

    def spot_wait_s(self, now_s: float) -> float | None:
        """How long the oldest spot request has waited. One whose booking is loading needs no other engine."""
        waiting = (t for t in self._lanes[SPOT] if all(hold.active for hold in self._holds_of(t)))
        return next((now_s - ticket.arrived_s for ticket in waiting), None)

    def loads(self, gateway: str, now_s: float) -> dict[str, Load]:
        return {name: member.load(gateway, self.route.covered, now_s) for name, member in self._members.items()}

    def _holds_of(self, ticket: Ticket) -> list[Hold]:
        return [hold for hold in self._holds.get(ticket.tenant, ()) if hold.is_for(ticket.tenant, ticket.key)]

    def _booked_lane(self, ticket: Ticket) -> Lane:
        return tuple(hold for hold in self._holds_of(ticket) if hold.active)

    def _lanes_of(self, ticket: Ticket) -> list[Lane]:
        lane = self._booked_lane(ticket)
        if not (ticket.pays and _overflows(lane)):
            return [lane]
        return [lane, SPOT] if ticket.slots <= max(_streams(lane)) else [SPOT]

    def _in_lanes(self) -> list[Ticket]:
        return list(dict.fromkeys(ticket for queue in self._lanes.values() for ticket in queue))

    def _dequeue(self, ticket: Ticket) -> Ticket:
        for queue in (self._own, *self._lanes.values()):
            if ticket in queue:
                queue.remove(ticket)
        return ticket

    def _open(self, lane: Lane) -> list[Member]:
        return [m for m in self._members.values() if m.can_answer and not m.rejected and _serves(m, lane)]

    def _grant(self, ticket: Ticket, lane: Lane, now_s: float) -> bool:
        free = [
            (member, hold)
            for member in self._open(lane)
            for hold in (lane or [None])
            if (hold is None or hold in member.replica.holds) and member.has_room(ticket.slots, hold)
        ]
        if free:
            # Ties go to the first, so that under a light load the later replicas fall idle and can be unloaded.
            member, hold = min(free, key=lambda option: option[0].used / option[0].replica.slots)
            member.take(ticket, hold, now_s)
        return bool(free)

    def _enter_own(self, ticket: Ticket, now_s: float) -> None:
        if refusal := self._hopeless(ticket):
            raise refusal
        if not self._grant_own(ticket, now_s):
            ticket.reason = "slots"
            self._own.append(ticket)

    def _grant_own(self, ticket: Ticket, now_s: float) -> bool:
        member = self._members[ticket.only or ""]
        if has_room := member.used + ticket.slots <= member.replica.slots:
            member.take(ticket, None, now_s)
        return has_room

    def _hopeless(self, ticket: Ticket) -> Refusal | None:
        if ticket.tenant == OWN:
            answers = ticket.only in self._members and self._members[ticket.only].can_answer
            return None if answers else Unavailable("model_unavailable", f"{ticket.only} has stopped answering.")
        lane = self._lanes_of(ticket)[0]
        if (streams := _streams(lane)) and ticket.slots > max(streams):
            message = f"This request needs {ticket.slots} streams at once, and your seat has {max(streams)}."
            return Invalid("too_many_sequences", message, param="n")
        is_awaiting = any(not hold.active for hold in self._holds_of(ticket))
        if self.route.problem and lane == SPOT and not is_awaiting and not self._open(SPOT):
            return Unavailable("model_unavailable", self.route.problem)
        return None

    def _reason(self, lane: Lane) -> QueueReason:
        if self._open(lane):
            return "slots"
        states = {member.replica.state for member in self._members.values() if _serves(member, lane)}
        return "restarting" if states & {"ready", "restarting"} else "loading"


def _serves(member: Member, lane: Lane) -> bool:
    replica = member.replica
    if lane != SPOT:
        return member.listed and any(hold in replica.holds for hold in lane)
    is_taken = replica.spot_slots == 0 and not (replica.holds and all(hold.seat for hold in replica.holds))
    return member.listed and not is_taken


def _streams(lane: Lane) -> list[int]:
    """Of each of its seats; none if it has a whole device too."""
    streams = [hold.seat.streams for hold in lane if hold.seat]
    return streams if len(streams) == len(lane) else []


def _overflows(lane: Lane) -> bool:
    return bool(_streams(lane)) and any(hold.seat and hold.seat.overflow == "spot" for hold in lane)
