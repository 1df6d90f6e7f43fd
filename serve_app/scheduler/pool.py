"""The requests that wait for one model's slots, and their order: Slotbook's own, then bookings', then spot work."""

import math
from collections import defaultdict, deque
from collections.abc import Iterator, Set
from itertools import chain

from cluster.config.gateway import GatewayConfig
from cluster.protocol.heartbeat import SlotCapacity
from cluster.protocol.reconcile import ReplicaLoad
from cluster.protocol.records import Tier
from cluster.protocol.snapshot import BookingHold, Route, RouteOutage
from serve_app.scheduler.choice import Chooser
from serve_app.scheduler.fair_queue import FairQueue, queue_full
from serve_app.scheduler.isolation import isolated
from serve_app.scheduler.lanes import SPOT, Holds, Lane, overflows, serves, streams
from serve_app.scheduler.lending import obstacle, recall
from serve_app.scheduler.member import ReplicaState
from serve_app.scheduler.members import Members
from serve_app.scheduler.prospects import hopeless
from serve_app.scheduler.request import INTERNAL_TENANT, PreemptionCause, QueueReason, ScheduledRequest
from serve_app.scheduler.seat_terms import Allowances


class Pool:
    def __init__(self, route: Route, limits: GatewayConfig, now_s: float) -> None:
        self.members = Members()
        self._own: list[ScheduledRequest] = []
        self._booked: dict[Lane, deque[ScheduledRequest]] = {}
        self._spot = FairQueue()
        self._allowances = Allowances()
        self._chooser = Chooser()
        self.update(route, limits, now_s)

    def update(self, route: Route, limits: GatewayConfig, now_s: float) -> None:
        self.route, self._limits, self._holds = route, limits, Holds(route)
        self._has_changed = True
        self._allowances.update(route.holds, route.context, now_s)
        self.members.update(route.replicas, limits.lend_after.total_seconds(), now_s)
        waiting = sorted(self._in_lanes(), key=lambda request: request.arrived_s)
        self._booked = defaultdict(deque)
        for request in waiting:
            self._spot.remove(request)
        for request in waiting:
            with isolated(request.refuse):  # the next `schedule` hands out the refusal
                self._classify(request)
            self._enqueue(request)

    # Requests

    def covers(self, request: ScheduledRequest, now_s: float) -> bool:
        """Whether it would wait for a booking's slot, rather than pay for a spot one."""
        lane = self._holds.booked_lane(request)
        return self._beyond_terms(request, lane, now_s) is None if overflows(lane) else bool(lane)

    def enter(self, request: ScheduledRequest, now_s: float) -> list[ScheduledRequest]:
        """The tickets that now have a replica or a refusal, or are paused. If this is not among them, it waits."""
        with isolated(request.refuse):
            lane = self._holds.lanes(request)[0]
            self._spot.arrive(request)
            self._classify(request)
            if (
                lane == SPOT
                and request.tenant != INTERNAL_TENANT
                and self._is_clear
                and self._place(request, set(), now_s)
            ):
                return [request]
            self._enqueue(request)
        if request.refusal:
            return [self._dequeue(request)]
        if request in (decided := self.schedule(now_s)):
            return decided
        with isolated(request.refuse):
            request.reason = self.reason(request, now_s)
            if request.reason == "slots" and streams(lane):
                request.is_owed = self._beyond_terms(request, lane, now_s) is None
        return [*decided, *self._refuse([request]), *(() if request.is_resumed else self._keep_bounds(request, lane))]

    def leave(self, request: ScheduledRequest, now_s: float) -> None:
        """From a slot or from the queue. Leaving twice does nothing."""
        member = request.replica and self.members.get(request.replica.id)
        if not (member and request in member.running):
            self._dequeue(request)
            return
        with isolated(request.refuse):
            member.release(request, now_s)
        with isolated(request.refuse):
            self._spot.ended(request)
            if request.hold and request.used:
                self._allowances.take(request.hold, request.used[0] - request.own_input, now_s)

    def pause(self, request: ScheduledRequest, cause: PreemptionCause, now_s: float) -> ScheduledRequest:
        request.preempted_for = cause
        request.used = request.used_so_far
        self.leave(request, now_s)
        return request

    def schedule(self, now_s: float) -> list[ScheduledRequest]:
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

    def reason(self, request: ScheduledRequest, now_s: float) -> QueueReason:
        """Why a ticket that is in a queue waits at this moment."""
        lane = self._holds.lanes(request)[0]
        if not (members := self.members.open_to(lane, request)):
            # A provider that is down must not cut short the wait for an engine that will load.
            awaits_engine = lane == SPOT and not self.route.problem
            replicas = (member.replica for member in self.members if serves(member, lane))
            states = {replica.state for replica in replicas if not (replica.is_provider and awaits_engine)}
            return "restarting" if states & {"ready", "restarting"} else "loading"
        if lane != SPOT:
            return (self._beyond_terms(request, lane, now_s) if streams(lane) else None) or "slots"
        found = obstacle(request, members[0], self.route, now_s)
        return found.reason if found else "slots"

    def outage(self, request: ScheduledRequest) -> RouteOutage | None:
        return self._holds.outage(request)

    def has_replica_for(self, request: ScheduledRequest) -> bool:
        return any(self.members.open_to(lane, request) for lane in self._holds.lanes(request))

    def is_booked(self, request: ScheduledRequest) -> bool:
        """On any node."""
        return bool(self._holds.booked_lane(request))

    def tier_of(self, request: ScheduledRequest) -> Tier:
        """For one that has no slots: what it waits for."""
        lane = SPOT if request.pays_per_token else self._holds.booked_lane(request)
        return "spot" if lane == SPOT else "seat" if streams(lane) else "gpu"

    def devices_for(self, request: ScheduledRequest) -> set[str]:
        """Where it could run."""
        members = (member for lane in self._holds.lanes(request) for member in self.members.open_to(lane, request))
        return {device for member in members for device in member.replica.devices}

    # For the dispatcher, and through it the ledger

    @property
    def waits_on_time(self) -> bool:
        """Room may come with no request ending: seats get ahead, and their allowances refill."""
        return bool(self.route.holds) and (bool(self._spot) or any(self._booked.values()))

    def waiting(self) -> list[ScheduledRequest]:
        return [*self._own, *self._in_lanes()]

    def trespassers(self) -> list[ScheduledRequest]:
        """Requests in a booking's room: spot work after its time, and those in their grace if their slot is needed."""
        found = []
        for member in self.members:
            found += member.beyond(member.replica.spot_preempt_above, self.route.covered)
            for lane, queue in self._booked.items():
                for hold in (hold for hold in lane if queue and hold in member.replica.holds):
                    found += member.in_the_way_of(hold, sum(request.slots for request in queue))
        return found

    def unbooked(self) -> list[ScheduledRequest]:
        """Requests that began under a booking, and run on after its end and grace."""
        tickets = (request for member in self.members for request in member.running)
        return [request for request in tickets if request.hold and request.hold.booking not in self.route.covered]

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
        wanting = (t for t in (*self._spot, *overflowed) if not t.only_replica and not self._holds.is_awaiting(t))
        return max((now_s - request.arrived_s for request in wanting), default=None)

    def loads(self, gateway: str, now_s: float) -> dict[str, ReplicaLoad]:
        return {member.replica.id: member.load(gateway, self.route.covered, now_s) for member in self.members}

    def capacities(self, now_s: float) -> dict[str, SlotCapacity]:
        waiting = {lane: sum(request.slots for request in queue) for lane, queue in self._booked.items()}
        waiting[SPOT] = sum(request.slots for request in self._spot)
        return self.members.capacities(self.route.model, waiting, now_s)

    # Granting

    def _schedule_own(self, now_s: float) -> Iterator[ScheduledRequest]:
        for request in list(self._own):  # each is for another replica, so none waits behind another
            with isolated(request.refuse):
                request.refuse(hopeless(request, self.route, self.members, self._holds))
                member = self.members.get(request.only_replica or "")
                if member and not request.refusal and member.has_room_for_own(request.slots, now_s):
                    member.take(request, None, now_s)
            if request.is_decided:
                yield self._dequeue(request)

    def _schedule_booked(self, now_s: float) -> Iterator[ScheduledRequest]:
        for lane, queue in self._booked.items():
            for request in list(queue):
                with isolated(request.refuse):
                    if not request.refusal and (free := self._booked_room(request, lane, now_s)):
                        member = self._chooser.choose(request, list(free), now_s)
                        for borrower in recall(member, free[member], request.slots, self.route, now_s):
                            yield self.pause(borrower, "lending", now_s)
                        member.take(request, free[member], now_s)
                        self._allowances.take(free[member], request.own_input, now_s)
                if request.is_decided:
                    yield self._dequeue(request)
                elif not (request.pays_per_token and overflows(lane)):  # one that overflows keeps nobody from the seat
                    break

    def _schedule_spot(self, now_s: float, besides: Set[ScheduledRequest] = frozenset()) -> Iterator[ScheduledRequest]:
        passed = set(besides)  # each ticket is decided once, so the loop ends whatever goes wrong
        while self._spot:
            kept: set[tuple[ReplicaState, bool]] = set()
            for request in (head for head in self._spot.heads() if head not in passed):
                if not request.refusal:
                    with isolated(request.refuse):
                        self._place(request, kept, now_s)
                if request.is_decided:
                    passed.add(request)
                    yield self._dequeue(request)
                    break
            else:
                return

    def _place(self, request: ScheduledRequest, kept: set[tuple[ReplicaState, bool]], now_s: float) -> bool:
        """As spot work. Otherwise it adds to `kept` where borrowers, or the others, may not overtake it."""
        members = (m for m in self.members.open_to(SPOT, request) if (m, m.can_pause(request)) not in kept)
        obstacles = {member: obstacle(request, member, self.route, now_s) for member in members}
        if free := [member for member, found in obstacles.items() if not found]:
            self._chooser.choose(request, free, now_s).take(request, None, now_s)
            self._spot.began(request)
        else:
            for member, found in obstacles.items():
                if found and found.has_right_of_way:
                    kept.update([(member, False), (member, not found.spares_borrowers)])
        return bool(free)

    def _booked_room(self, request: ScheduledRequest, lane: Lane, now_s: float) -> dict[ReplicaState, BookingHold]:
        return {
            member: hold
            for member in self.members.open_to(lane, request)
            for hold in reversed(lane)
            if hold in member.replica.holds
            and member.has_room(request.slots, hold)
            and self._allowances.covers(hold, [request.own_input], now_s)
        }

    # Waiting

    @property
    def _is_clear(self) -> bool:
        return not (self._own or self._spot or any(self._booked.values()))

    def _classify(self, request: ScheduledRequest) -> None:
        request.is_long = self.route.long_input is not None and request.input_tokens > self.route.long_input
        request.may_borrow = request.can_continue and (
            request.preemptions < self._limits.max_pauses
            # Else it would wait until it failed, beside an idle device. Its time paused is still bounded.
            or (
                request.preemptions > 0 and not any(member.spot_slots for member in self.members.open_to(SPOT, request))
            )
        )

    def _enqueue(self, request: ScheduledRequest) -> None:
        if request.tenant == INTERNAL_TENANT:
            self._own.append(request)
            return
        for lane in self._holds.lanes(request):
            if lane == SPOT:
                self._spot.add(request)
            else:
                queue = self._booked[lane]
                queue.insert(sum(other.is_resumed for other in queue) if request.is_resumed else len(queue), request)

    def _refuse(self, tickets: list[ScheduledRequest]) -> Iterator[ScheduledRequest]:
        for request in tickets:
            with isolated(request.refuse):
                request.refuse(hopeless(request, self.route, self.members, self._holds))
            if request.refusal:
                yield self._dequeue(request)

    def _keep_bounds(self, newest: ScheduledRequest, lane: Lane) -> Iterator[ScheduledRequest]:
        most, model = self._limits.queue_size, self.route.model
        if lane != SPOT and len(self._booked[lane]) > most:
            newest.refusal = queue_full(model, f"its queue of {most} is full")
            yield self._dequeue(newest)
        elif loser := self._spot.excess(newest, most, self._limits.tenant_queue_size, model):
            yield self._dequeue(loser)

    def _dequeue(self, request: ScheduledRequest) -> ScheduledRequest:
        self._spot.remove(request)
        for queue in (self._own, *self._booked.values()):
            if request in queue:
                queue.remove(request)
        return request

    def _in_lanes(self) -> list[ScheduledRequest]:
        return list(dict.fromkeys(chain(*self._booked.values(), self._spot)))

    def _beyond_terms(self, request: ScheduledRequest, lane: Lane, now_s: float) -> QueueReason | None:
        """Of its seats."""
        running = sum(member.used_under(hold) for member in self.members for hold in lane)
        wanting = [
            request,
            *(other for other in self._booked[lane] if other is not request and not other.pays_per_token),
        ]
        if running + sum(one.slots for one in wanting) > sum(streams(lane)) or request.slots > max(streams(lane)):
            return "slots"
        inputs = [one.own_input for one in wanting]
        return None if any(self._allowances.covers(hold, inputs, now_s) for hold in lane) else "seat_input"
