"""The requests that wait for one model's slots, and their order: Slotbook's own, then bookings', then spot work."""

import math
from collections import defaultdict, deque
from collections.abc import Iterator, Set
from itertools import chain

from cluster.config.schema import GatewayConfig
from cluster.protocol.gateway import Hold, Outage, Room, Route
from cluster.protocol.reconcile import Load
from cluster.protocol.records import Tier
from serve_app.scheduler.choice import Chooser
from serve_app.scheduler.fair_queue import FairQueue, queue_full
from serve_app.scheduler.isolation import isolated
from serve_app.scheduler.lanes import SPOT, Holds, Lane, overflows, serves, streams
from serve_app.scheduler.lending import obstacle, recall
from serve_app.scheduler.member import Member
from serve_app.scheduler.members import Members
from serve_app.scheduler.prospects import hopeless
from serve_app.scheduler.seat_terms import Allowances
from serve_app.scheduler.ticket import OWN, PauseCause, QueueReason, Ticket


class Pool:
    def __init__(self, route: Route, limits: GatewayConfig, now_s: float) -> None:
        self.members = Members()
        self._own: list[Ticket] = []
        self._booked: dict[Lane, deque[Ticket]] = {}
        self._spot = FairQueue()
        self._allowances = Allowances()
        self._chooser = Chooser()
        self.update(route, limits, now_s)

    def update(self, route: Route, limits: GatewayConfig, now_s: float) -> None:
        self.route, self._limits, self._holds = route, limits, Holds(route)
        self._has_changed = True
        self._allowances.update(route.holds, route.context, now_s)
        self.members.update(route.replicas, limits.lend_after.total_seconds(), now_s)
        waiting = sorted(self._in_lanes(), key=lambda ticket: ticket.arrived_s)
        self._booked = defaultdict(deque)
        for ticket in waiting:
            self._spot.remove(ticket)
        for ticket in waiting:
            with isolated(ticket.refuse):  # the next `schedule` hands out the refusal
                self._classify(ticket)
            self._enqueue(ticket)

    # Requests

    def covers(self, ticket: Ticket, now_s: float) -> bool:
        """Whether it would wait for a booking's slot, rather than pay for a spot one."""
        lane = self._holds.booked_lane(ticket)
        return self._beyond_terms(ticket, lane, now_s) is None if overflows(lane) else bool(lane)

    def enter(self, ticket: Ticket, now_s: float) -> list[Ticket]:
        """The tickets that now have a replica or a refusal, or are paused. If this is not among them, it waits."""
        with isolated(ticket.refuse):
            lane = self._holds.lanes(ticket)[0]
            self._spot.arrive(ticket)
            self._classify(ticket)
            if lane == SPOT and ticket.tenant != OWN and self._is_clear and self._place(ticket, set(), now_s):
                return [ticket]
            self._enqueue(ticket)
        if ticket.refusal:
            return [self._dequeue(ticket)]
        if ticket in (decided := self.schedule(now_s)):
            return decided
        with isolated(ticket.refuse):
            ticket.reason = self.reason(ticket, now_s)
            if ticket.reason == "slots" and streams(lane):
                ticket.is_owed = self._beyond_terms(ticket, lane, now_s) is None
        return [*decided, *self._refuse([ticket]), *(() if ticket.is_resumed else self._keep_bounds(ticket, lane))]

    def leave(self, ticket: Ticket, now_s: float) -> None:
        """From a slot or from the queue. Leaving twice does nothing."""
        member = ticket.replica and self.members.get(ticket.replica.id)
        if not (member and ticket in member.running):
            self._dequeue(ticket)
            return
        with isolated(ticket.refuse):
            member.release(ticket, now_s)
        with isolated(ticket.refuse):
            self._spot.ended(ticket)
            if ticket.hold and ticket.used:
                self._allowances.take(ticket.hold, ticket.used[0] - ticket.own_input, now_s)

    def pause(self, ticket: Ticket, cause: PauseCause, now_s: float) -> Ticket:
        ticket.paused = cause
        ticket.used = ticket.used_so_far
        self.leave(ticket, now_s)
        return ticket

    def schedule(self, now_s: float) -> list[Ticket]:
        """The waiting tickets that now have a replica or a refusal, and the running ones that are paused for them."""
        if self._is_clear:
            return []
        decided = list(self._schedule_own(now_s))
        if any(queue and queue[0].reason == "slots" for queue in self._booked.values()):
            # Else a seat with a backlog would never be idle for the instant in which a long prompt can start.
            decided += self._schedule_spot(now_s, besides=set(chain(*self._booked.values())))
        decided += [*self._schedule_booked(now_s), *self._schedule_spot(now_s)]
        if self._has_changed or (self.route.problem and not self.members.open_to(SPOT)):
            decided += self._refuse(self.waiting())
            decided += self._schedule_booked(now_s)
        self._has_changed = False
        return decided

    def reason(self, ticket: Ticket, now_s: float) -> QueueReason:
        """Why a ticket that is in a queue waits at this moment."""
        lane = self._holds.lanes(ticket)[0]
        if not (members := self.members.open_to(lane, ticket)):
            # A provider that is down must not cut short the wait for an engine that will load.
            awaits_engine = lane == SPOT and not self.route.problem
            replicas = (member.replica for member in self.members if serves(member, lane))
            states = {replica.state for replica in replicas if not (replica.is_provider and awaits_engine)}
            return "restarting" if states & {"ready", "restarting"} else "loading"
        if lane != SPOT:
            return (self._beyond_terms(ticket, lane, now_s) if streams(lane) else None) or "slots"
        found = obstacle(ticket, members[0], self.route, now_s)
        return found.reason if found else "slots"

    def outage(self, ticket: Ticket) -> Outage | None:
        return self._holds.outage(ticket)

    def has_replica_for(self, ticket: Ticket) -> bool:
        return any(self.members.open_to(lane, ticket) for lane in self._holds.lanes(ticket))

    def is_booked(self, ticket: Ticket) -> bool:
        """On any node."""
        return bool(self._holds.booked_lane(ticket))

    def tier_of(self, ticket: Ticket) -> Tier:
        """For one that has no slots: what it waits for."""
        lane = SPOT if ticket.pays else self._holds.booked_lane(ticket)
        return "spot" if lane == SPOT else "seat" if streams(lane) else "gpu"

    def devices_for(self, ticket: Ticket) -> set[str]:
        """Where it could run."""
        members = (member for lane in self._holds.lanes(ticket) for member in self.members.open_to(lane, ticket))
        return {device for member in members for device in member.replica.devices}

    # For the dispatcher, and through it the ledger

    @property
    def waits_on_time(self) -> bool:
        """Room may come with no request ending: seats get ahead, and their allowances refill."""
        return bool(self.route.holds) and (bool(self._spot) or any(self._booked.values()))

    def waiting(self) -> list[Ticket]:
        return [*self._own, *self._in_lanes()]

    def trespassers(self) -> list[Ticket]:
        """Requests in a booking's room: spot work after its time, and those in their grace if their slot is needed."""
        found = []
        for member in self.members:
            found += member.beyond(member.replica.spot_kept, self.route.covered)
            for lane, queue in self._booked.items():
                for hold in (hold for hold in lane if queue and hold in member.replica.holds):
                    found += member.in_the_way_of(hold, sum(ticket.slots for ticket in queue))
        return found

    def unbooked(self) -> list[Ticket]:
        """Requests that began under a booking, and run on after its end and grace."""
        tickets = (ticket for member in self.members for ticket in member.running)
        return [ticket for ticket in tickets if ticket.hold and ticket.hold.booking not in self.route.covered]

    def quiet_s(self, devices: Set[str], now_s: float) -> float | None:
        """How long this model has left these devices alone; None while it needs them."""
        members = [member for member in self.members if member.replica.devices & devices]
        awaited = [lane for lane, queue in (*self._booked.items(), (SPOT, self._spot)) if queue]
        for member in members:
            if member.running or member.replica.is_changing or any(serves(member, lane) for lane in awaited):
                return None
        return min((now_s - member.idle_since_s for member in members), default=math.inf)

    def spot_wait_s(self, now_s: float) -> float | None:
        """How long the oldest spot request has lacked an engine. One whose booking is loading needs no other."""
        overflowed = (t for member in self.members if member.replica.overflow_only for t in member.spot)
        wanting = (t for t in (*self._spot, *overflowed) if not t.only and not self._holds.is_awaiting(t))
        return max((now_s - ticket.arrived_s for ticket in wanting), default=None)

    def loads(self, gateway: str, now_s: float) -> dict[str, Load]:
        return {member.replica.id: member.load(gateway, self.route.covered, now_s) for member in self.members}

    def rooms(self, now_s: float) -> dict[str, Room]:
        waiting = {lane: sum(ticket.slots for ticket in queue) for lane, queue in self._booked.items()}
        waiting[SPOT] = sum(ticket.slots for ticket in self._spot)
        return self.members.rooms(self.route.model, waiting, now_s)

    # Granting

    def _schedule_own(self, now_s: float) -> Iterator[Ticket]:
        for ticket in list(self._own):  # each is for another replica, so none waits behind another
            with isolated(ticket.refuse):
                ticket.refuse(hopeless(ticket, self.route, self.members, self._holds))
                member = self.members.get(ticket.only or "")
                if member and not ticket.refusal and member.has_room_for_own(ticket.slots, now_s):
                    member.take(ticket, None, now_s)
            if ticket.is_decided:
                yield self._dequeue(ticket)

    def _schedule_booked(self, now_s: float) -> Iterator[Ticket]:
        for lane, queue in self._booked.items():
            for ticket in list(queue):
                with isolated(ticket.refuse):
                    if not ticket.refusal and (free := self._booked_room(ticket, lane, now_s)):
                        member = self._chooser.choose(ticket, list(free), now_s)
                        for borrower in recall(member, free[member], ticket.slots, self.route, now_s):
                            yield self.pause(borrower, "lending", now_s)
                        member.take(ticket, free[member], now_s)
                        self._allowances.take(free[member], ticket.own_input, now_s)
                if ticket.is_decided:
                    yield self._dequeue(ticket)
                elif not (ticket.pays and overflows(lane)):  # one that overflows keeps nobody from the seat
                    break

    def _schedule_spot(self, now_s: float, besides: Set[Ticket] = frozenset()) -> Iterator[Ticket]:
        passed = set(besides)  # each ticket is decided once, so the loop ends whatever goes wrong
        while self._spot:
            kept: set[tuple[Member, bool]] = set()
            for ticket in (head for head in self._spot.heads() if head not in passed):
                if not ticket.refusal:
                    with isolated(ticket.refuse):
                        self._place(ticket, kept, now_s)
                if ticket.is_decided:
                    passed.add(ticket)
                    yield self._dequeue(ticket)
                    break
            else:
                return

    def _place(self, ticket: Ticket, kept: set[tuple[Member, bool]], now_s: float) -> bool:
        """As spot work. Otherwise it adds to `kept` where borrowers, or the others, may not overtake it."""
        members = (m for m in self.members.open_to(SPOT, ticket) if (m, m.can_pause(ticket)) not in kept)
        obstacles = {member: obstacle(ticket, member, self.route, now_s) for member in members}
        if free := [member for member, found in obstacles.items() if not found]:
            self._chooser.choose(ticket, free, now_s).take(ticket, None, now_s)
            self._spot.began(ticket)
        else:
            for member, found in obstacles.items():
                if found and found.has_right_of_way:
                    kept.update([(member, False), (member, not found.spares_borrowers)])
        return bool(free)

    def _booked_room(self, ticket: Ticket, lane: Lane, now_s: float) -> dict[Member, Hold]:
        return {
            member: hold
            for member in self.members.open_to(lane, ticket)
            for hold in reversed(lane)
            if hold in member.replica.holds
            and member.has_room(ticket.slots, hold)
            and self._allowances.covers(hold, [ticket.own_input], now_s)
        }

    # Waiting

    @property
    def _is_clear(self) -> bool:
        return not (self._own or self._spot or any(self._booked.values()))

    def _classify(self, ticket: Ticket) -> None:
        ticket.is_long = self.route.long_input is not None and ticket.input_tokens > self.route.long_input
        ticket.may_borrow = ticket.can_continue and (
            ticket.pauses < self._limits.max_pauses
            # Else it would wait until it failed, beside an idle device. Its time paused is still bounded.
            or (ticket.pauses > 0 and not any(member.spot_slots for member in self.members.open_to(SPOT, ticket)))
        )

    def _enqueue(self, ticket: Ticket) -> None:
        if ticket.tenant == OWN:
            self._own.append(ticket)
            return
        for lane in self._holds.lanes(ticket):
            if lane == SPOT:
                self._spot.add(ticket)
            else:
                queue = self._booked[lane]
                queue.insert(sum(other.is_resumed for other in queue) if ticket.is_resumed else len(queue), ticket)

    def _refuse(self, tickets: list[Ticket]) -> Iterator[Ticket]:
        for ticket in tickets:
            with isolated(ticket.refuse):
                ticket.refuse(hopeless(ticket, self.route, self.members, self._holds))
            if ticket.refusal:
                yield self._dequeue(ticket)

    def _keep_bounds(self, newest: Ticket, lane: Lane) -> Iterator[Ticket]:
        most, model = self._limits.queue_size, self.route.model
        if lane != SPOT and len(self._booked[lane]) > most:
            newest.refusal = queue_full(model, f"its queue of {most} is full")
            yield self._dequeue(newest)
        elif loser := self._spot.excess(newest, most, self._limits.tenant_queue_size, model):
            yield self._dequeue(loser)

    def _dequeue(self, ticket: Ticket) -> Ticket:
        self._spot.remove(ticket)
        for queue in (self._own, *self._booked.values()):
            if ticket in queue:
                queue.remove(ticket)
        return ticket

    def _in_lanes(self) -> list[Ticket]:
        return list(dict.fromkeys(chain(*self._booked.values(), self._spot)))

    def _beyond_terms(self, ticket: Ticket, lane: Lane, now_s: float) -> QueueReason | None:
        """Of its seats."""
        running = sum(member.used_under(hold) for member in self.members for hold in lane)
        wanting = [ticket, *(other for other in self._booked[lane] if other is not ticket and not other.pays)]
        if running + sum(one.slots for one in wanting) > sum(streams(lane)) or ticket.slots > max(streams(lane)):
            return "slots"
        inputs = [one.own_input for one in wanting]
        return None if any(self._allowances.covers(hold, inputs, now_s) for hold in lane) else "seat_input"
