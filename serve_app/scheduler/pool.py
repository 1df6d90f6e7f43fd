"""Schedules one model's requests onto the replicas that this gateway holds.

Slotbook's own requests go first, then those of bookings, then spot work, and then batches. The caller adds a request
with `enter`, removes it with `leave`, and calls `schedule` whenever capacity may have come free. `enter` and `schedule`
return the requests that they have decided: each has been granted slots, refused or preempted, and the caller must tell
its run.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Set
from itertools import chain

from cluster.config.schema import GatewayConfig
from cluster.protocol.heartbeat import SlotCapacity
from cluster.protocol.reconcile import ReplicaLoad
from cluster.protocol.records import Tier
from cluster.protocol.snapshot import Replica, Route
from serve_app.scheduler.admission import refusal_if_unschedulable, requests_to_preempt, spot_obstacle
from serve_app.scheduler.affinity import ReplicaPicker
from serve_app.scheduler.batch_queue import BatchQueue
from serve_app.scheduler.booked_queues import BookedQueues
from serve_app.scheduler.constants import (
    BATCH_RESCHEDULE_EVERY_S,
    REFUSAL_WAITS_S,
    REPORTED_CONVERSATIONS,
    RESCHEDULE_EVERY_S,
)
from serve_app.scheduler.queues import (
    SPOT_QUEUE,
    BookingIndex,
    FairQueue,
    QueueId,
    overflows_to_spot,
    queue_full,
    seat_streams,
    untrusted_capacity_name,
)
from serve_app.scheduler.replica_state import ReplicaSet, ReplicaState
from serve_app.scheduler.request import (
    INTERNAL_TENANT,
    PreemptionCause,
    QueueReason,
    ScheduledRequest,
    SeatOverflow,
    isolated,
)

_Blocked = set[tuple[ReplicaState, bool]]
"""The replicas that an earlier request blocks. True means blocked to borrowers, and False to all other requests."""


class Pool:
    """Holds one model's replicas and waiting requests. A bug that one request meets refuses only that request."""

    def __init__(self, route: Route, config: GatewayConfig, now_s: float) -> None:
        self.replicas = ReplicaSet()
        self._internal: list[ScheduledRequest] = []
        self._picker = ReplicaPicker()
        self._booked = BookedQueues(self.replicas, self._picker)
        self._spot = FairQueue()
        self._refused_s: dict[bool, float] = {}
        """A request that a rented machine might have served last came at this time. The key is its opt-in."""
        self.batch: BatchQueue | None = None
        self.has_busy_neighbour: Callable[[Replica], bool] = lambda replica: False
        """Tells whether another model has requests on the replica's devices. The dispatcher sets this."""
        self._has_passed_up = False
        """A waiting request has passed up a free slot for the replica with its prefix, and may yet change its mind."""
        self.update(route, config, now_s)

    def update(self, route: Route, config: GatewayConfig, now_s: float) -> None:
        """Takes a new snapshot's replicas, bookings and limits, and sorts the waiting requests into queues anew."""
        self.route, self._config, self.bookings = route, config, BookingIndex(route)
        self._has_new_route, self._picker.surplus, self._picker.rented = True, route.surplus, route.rented
        self.replicas.update(route.replicas, config.lend_after.total_seconds(), now_s)
        if self._refused_s and (usable := self.replicas.open_to(SPOT_QUEUE)):
            # Refused requests that could now be served must not have a second machine rented.
            self._refused_s.pop(True, None)
            if not all(replica.info.is_untrusted for replica in usable):
                self._refused_s.clear()
        waiting = sorted(self._waiting_for_tenants(), key=lambda request: request.arrived_s)
        self._booked.reset(route, config.queue_timeout.total_seconds(), now_s)
        for request in waiting:
            self._spot.remove(request)
        for request in waiting:
            with isolated(request.refuse):  # The next `schedule` hands out the refusal.
                self._classify(request)
            self._enqueue(request)

    def enter(self, request: ScheduledRequest, now_s: float) -> list[ScheduledRequest]:
        """Adds a request, and returns those that are decided as a result. If it is not among them, it waits."""
        if request.is_batch:
            return self._enter_batch(request, now_s)
        with isolated(request.refuse):
            queue_id = self.bookings.queues_for(request)[0]
            self._spot.note_arrival(request)
            self._classify(request)
            is_spot = queue_id == SPOT_QUEUE and request.tenant != INTERNAL_TENANT
            if is_spot and request.prefix_hashes:
                replicas = self.replicas.open_to(SPOT_QUEUE, request)
                request.awaited = self._picker.worth_waiting_for(request, replicas, self._spot, now_s)
            if is_spot and self._is_nobody_waiting and self._start_as_spot(request, set(), now_s):
                return [request, *self._schedule_batch(now_s)] if self.batch else [request]
            self._enqueue(request)
        if request.refusal:
            return [self._dequeue(request)]
        if request in (decided := self.schedule(now_s)):
            return decided
        with isolated(request.refuse):
            request.reason = self.reason(request, now_s)
        decided += self._refuse_unschedulable([request])
        return decided if request.is_resumed else [*decided, *self._refuse_excess(request, queue_id)]

    def leave(self, request: ScheduledRequest, now_s: float) -> None:
        """Takes a request out of its slots or its queue. Leaving twice does nothing."""
        replica = request.replica and self.replicas.get(request.replica.id)
        if not (replica and (request in replica.running or request in replica.batch)):
            self._dequeue(request)
            return
        with isolated(request.refuse):
            replica.release(request, now_s)
        with isolated(request.refuse):
            self._spot.note_end(request)
            if self.batch:
                self.batch.note_left(request, replica, now_s)
            if request.booking and not request.is_batch:
                self._booked.budgets.settle(request, request.booking, now_s)

    def preempt(self, request: ScheduledRequest, cause: PreemptionCause, now_s: float) -> ScheduledRequest:
        """Frees a running request's slots at once, so that another can be granted them in the same decision."""
        request.preempted_for = cause
        request.used = request.used_so_far
        self.leave(request, now_s)
        return request

    def schedule(self, now_s: float) -> list[ScheduledRequest]:
        """Returns the waiting requests that now have slots or a refusal, and the running ones preempted for them."""
        decided = self._schedule_above_batch(now_s)
        return [*decided, *self._schedule_batch(now_s)] if self.batch else decided

    def _schedule_above_batch(self, now_s: float) -> list[ScheduledRequest]:
        decided, self._has_passed_up = list(self._preempt_for_bookings(now_s)), False
        if self._is_nobody_waiting:
            return decided
        decided += self._schedule_internal(now_s)
        if self._booked.has_turn_for_backlog():
            # Otherwise a seat with a backlog would never be idle for the instant in which a long prompt can start.
            decided += self._schedule_spot(now_s, skip=set(chain(*self._booked.queues.values())))
        decided += [*self._schedule_booked(now_s), *self._schedule_spot(now_s)]
        if self._has_new_route or (self.route.problem and not self.replicas.open_to(SPOT_QUEUE)):
            decided += self._refuse_unschedulable([*self._internal, *self._waiting_for_tenants()])
            decided += self._schedule_booked(now_s)
        self._has_new_route = False
        return decided

    # These methods answer questions about one request.

    def covers(self, request: ScheduledRequest, now_s: float) -> bool:
        """Tells whether the request would wait for a booking's slot, rather than pay for a spot one.

        It also notes on the request which of its seat's terms it exceeds.
        """
        if not (queue_id := self.bookings.booked_queue(request)):
            return False
        reason = self._booked.beyond_terms(request, queue_id, now_s)
        if not request.is_resumed:
            request.overflow = reason and SeatOverflow(queue_id[0].id, reason)
        return not (reason and overflows_to_spot(queue_id))

    def reason(self, request: ScheduledRequest, now_s: float) -> QueueReason:
        """Returns why a request that is in a queue waits at this moment."""
        queue_id = self.bookings.queues_for(request)[0]
        if not (replicas := self.replicas.open_to(queue_id, request)):
            # A provider that is down must not cut short the wait for an engine that will load.
            awaits_engine = queue_id == SPOT_QUEUE and not self.route.problem_for(opted_in=request.is_opted_in)
            serving = (replica.info for replica in self.replicas if replica.serves(queue_id))
            infos = (info for info in serving if request.is_opted_in or not info.is_untrusted)
            states = {info.state for info in infos if not (info.is_provider and awaits_engine)}
            return "restarting" if states & {"ready", "restarting"} else "loading"
        if request.is_batch:
            return "slots"
        if queue_id != SPOT_QUEUE:
            if any(request in replica.held for replica in replicas):
                return "seat_speed"
            return "slots" if self._booked.beyond_terms(request, queue_id, now_s) in (None, "streams") else "seat_input"
        obstacle = spot_obstacle(request, replicas[0], self.route, now_s)
        return obstacle.reason if obstacle else "slots"

    def replicas_for(self, request: ScheduledRequest) -> list[ReplicaState]:
        """Returns the healthy replicas on which the request could run, whether or not they have capacity now."""
        queue_ids = self.bookings.queues_for(request)
        return [replica for queue_id in queue_ids for replica in self.replicas.open_to(queue_id, request)]

    def tier_of(self, request: ScheduledRequest) -> Tier:
        """Returns the tier that a request without slots waits for."""
        if request.is_batch:
            return "batch"
        queue_id = SPOT_QUEUE if request.pays_per_token else self.bookings.booked_queue(request)
        return "spot" if queue_id == SPOT_QUEUE else "seat" if seat_streams(queue_id) else "gpu"

    # These methods describe the whole pool to the dispatcher, and through it to the ledger.

    @property
    def needs_timer(self) -> bool:
        """Time alone changes things beside bookings: streams get ahead, budgets refill, and spot contexts grow."""
        if not self.route.bookings:
            return self._has_passed_up
        is_shared = any(replica.spot_slots_used and replica.seat_requests for replica in self.replicas)
        return is_shared or bool(self._spot) or any(self._booked.queues.values())

    @property
    def timer_s(self) -> float | None:
        """`schedule` is to be called again after this long, if time alone can change anything."""
        if self.needs_timer:
            return RESCHEDULE_EVERY_S
        return BATCH_RESCHEDULE_EVERY_S if self.batch and self.batch.needs_timer else None

    def waiting(self) -> list[ScheduledRequest]:
        return [*self._internal, *self._waiting_for_tenants(), *(self.batch.waiting if self.batch else ())]

    def victims(self) -> list[ScheduledRequest]:
        """Returns the requests that must make way for a booking.

        They are spot work that has had its time to finish, and requests in the grace after their own booking's end
        whose slots the next booking needs.
        """
        victims = []
        for replica in self.replicas:
            victims += replica.victims_beyond(replica.info.spot_preempt_above, self.route.covered)
            for queue_id, queue in self._booked.queues.items():
                for booking in (booking for booking in queue_id if queue and booking in replica.info.bookings):
                    victims += replica.victims_for(booking, sum(request.slots for request in queue))
        return victims

    def past_their_booking(self) -> list[ScheduledRequest]:
        """Returns the requests that began under a booking, and run on after its end and grace."""
        running = (request for replica in self.replicas for request in replica.running)
        return [request for request in running if request.booking and request.booking.id not in self.route.covered]

    def idle_s(self, devices: Set[str], now_s: float) -> float | None:
        """Returns how long this model has left these devices alone, or None while it needs them."""
        replicas = [replica for replica in self.replicas if replica.info.devices & devices]
        awaited = [queue_id for queue_id, queue in (*self._booked.queues.items(), (SPOT_QUEUE, self._spot)) if queue]
        if any(r.used_slots or r.info.is_changing or any(map(r.serves, awaited)) for r in replicas):
            return None
        return min((now_s - replica.idle_since_s for replica in replicas), default=math.inf)

    def spot_wait_s(self, now_s: float, only_opted_in: bool = False) -> float | None:
        """Returns how long the oldest spot request has lacked an engine, which is the demand for another one.

        A request on an `overflow_only` provider counts. One whose own booking is about to begin does not.
        """
        overflowed = (r for replica in self.replicas if replica.info.overflow_only for r in replica.spot_requests)
        wanting = (r for r in (*self._spot, *overflowed) if not r.only_replica and not self.bookings.upcoming(r))
        waits = [(r.is_opted_in, now_s - r.arrived_s) for r in wanting]
        waits += [(is_opted_in, 0) for is_opted_in, at_s in self._refused_s.items() if now_s - at_s < REFUSAL_WAITS_S]
        return max((wait_s for is_opted_in, wait_s in waits if is_opted_in or not only_opted_in), default=None)

    def batch_backlog_s(self, now_s: float, only_opted_in: bool = False) -> float | None:
        return self.batch.backlog_s(self.bookings, now_s, only_opted_in) if self.batch else None

    def loads(self, gateway: str, now_s: float) -> dict[str, ReplicaLoad]:
        return {replica.info.id: replica.load(gateway, self.route.covered, now_s) for replica in self.replicas}

    def new_conversations(self, node: str) -> list[int]:
        """Returns the latest conversations to run on this node although gateways took another for their home."""
        moved = (one for replica in self.replicas for one in replica.running if one.home_node not in (None, node))
        latest = sorted(moved, key=lambda request: request.granted_s)[-REPORTED_CONVERSATIONS:]
        return [request.conversation for request in latest if request.conversation is not None]

    def capacities(self, now_s: float) -> dict[str, SlotCapacity]:
        model = self.route.model
        if not any(replica.host for replica in self.route.replicas):
            return self._capacities(self.replicas, model, now_s)
        trusted, untrusted = self.replicas.apart()
        capacities = self._capacities(trusted, model, now_s)
        return capacities | self._capacities(untrusted, untrusted_capacity_name(model), now_s, only_opted_in=True)

    def _capacities(
        self, replicas: ReplicaSet, name: str, now_s: float, only_opted_in: bool = False
    ) -> dict[str, SlotCapacity]:
        def slots_of(queue: Iterable[ScheduledRequest]) -> int:
            return sum(request.slots for request in queue if request.is_opted_in or not only_opted_in)

        waiting_slots = {queue_id: slots_of(queue) for queue_id, queue in self._booked.queues.items()}
        capacities = replicas.capacities(name, waiting_slots | {SPOT_QUEUE: slots_of(self._spot)}, now_s)
        if self.batch or any(replica.is_batch_only for replica in self.route.replicas):
            capacities |= replicas.batch_capacity(name, slots_of(self.batch.waiting) if self.batch else 0)
        return capacities

    # These methods grant slots.

    def _schedule_internal(self, now_s: float) -> Iterator[ScheduledRequest]:
        for request in list(self._internal):  # Each is for a different replica, so none waits behind another.
            with isolated(request.refuse):
                request.refuse(refusal_if_unschedulable(request, self.route, self.replicas, self.bookings))
                replica = self.replicas.get(request.only_replica or "")
                if replica and not request.refusal and replica.fits_internal(request.slots, now_s):
                    replica.grant(request, None, now_s)
            if request.is_decided:
                yield self._dequeue(request)

    def _schedule_booked(self, now_s: float) -> Iterator[ScheduledRequest]:
        for request in self._booked.schedule(now_s):
            yield self._dequeue(request)
            yield from self._preempt_for_bookings(now_s)

    def _preempt_for_bookings(self, now_s: float) -> Iterator[ScheduledRequest]:
        for replica in self.replicas if self.route.bookings else ():
            is_wanted = replica.held or replica.used_slots > replica.spot_slots_used
            if replica.info.bookings and replica.spot_slots_used and is_wanted:
                for request in requests_to_preempt(replica, self.route, now_s):
                    yield self.preempt(request, "lending", now_s)

    def _schedule_spot(self, now_s: float, skip: Set[ScheduledRequest] = frozenset()) -> Iterator[ScheduledRequest]:
        done = set(skip)  # Each request is decided once, so the loop ends whatever goes wrong.
        while self._spot:
            blocked: _Blocked = set()
            for request in (head for head in self._spot.heads(self.bookings.streams) if head not in done):
                if not request.refusal:
                    with isolated(request.refuse):
                        self._start_as_spot(request, blocked, now_s)
                if request.is_decided:
                    done.add(request)
                    yield self._dequeue(request)
                    break
            else:
                return

    def _start_as_spot(self, request: ScheduledRequest, blocked: _Blocked, now_s: float) -> bool:
        """Grants the request spot slots if it can. Otherwise it adds to `blocked` where others may not pass it."""
        free, obstacles = [], {}
        for replica in self.replicas.open_to(SPOT_QUEUE, request):
            if blocked and (replica, replica.can_preempt(request)) in blocked:
                continue
            if obstacle := spot_obstacle(request, replica, self.route, now_s):
                obstacles[replica] = obstacle
            else:
                free.append(replica)
        if free and (awaited := self._still_awaited(request, free, now_s)):
            self._has_passed_up |= awaited not in free
            free = [awaited] if awaited in free else []
        if free:
            chosen = self._picker.pick(request, free, now_s) if len(self.route.replicas) > 1 else free[0]
            chosen.grant(request, None, now_s)
        elif not (
            request.overflow and self._booked.start_on_own_stream(request, self.bookings.booked_queue(request), now_s)
        ):
            for replica, obstacle in obstacles.items():
                if obstacle.blocks_others:
                    blocked.update([(replica, False), (replica, not obstacle.lets_borrowers_pass)])
            return False
        self._spot.note_start(request)
        return True

    def _still_awaited(self, request: ScheduledRequest, free: list[ReplicaState], now_s: float) -> ReplicaState | None:
        """A request waits for the replica with its prefix while that takes others, but for half its time at most."""
        if not (awaited := request.awaited) or not (replica := self.replicas.get(awaited.replica or "")):
            return None
        is_worth_it = now_s - max(request.arrived_s, replica.granted_s) < awaited.worth_s(
            min(r.used_slots for r in free)
        )
        has_time = now_s - request.arrived_s < self._config.queue_timeout.total_seconds() / 2
        is_open = replica in self.replicas.open_to(SPOT_QUEUE, request)
        return replica if replica in free or (is_open and is_worth_it and has_time) else None

    def _enter_batch(self, request: ScheduledRequest, now_s: float) -> list[ScheduledRequest]:
        self.batch = self.batch or BatchQueue(self.replicas, self.has_busy_neighbour)
        self.batch.add(request, now_s)
        decided = [*self._refuse_unschedulable([request]), *self._schedule_batch(now_s)]
        if not request.is_decided:
            request.reason = self.reason(request, now_s)
        return decided

    def _schedule_batch(self, now_s: float) -> Iterator[ScheduledRequest]:
        """Preempts the batch work that is in others' way, and starts more in the room that is left."""
        assert self.batch
        booked = (queue[0] for queue in self._booked.queues.values() if queue)
        awaited = {replica for one in (*booked, *self._spot.heads({})) for replica in self.replicas_for(one)}
        for request in self.batch.victims(awaited, self._config.max_pauses, now_s):
            yield self.preempt(request, "batch", now_s)
        for request in self.batch.schedule(awaited, self.bookings, self.route.context, now_s):
            yield self._dequeue(request)
        if self.batch.is_spent(now_s):
            self.batch = None

    # These methods keep the queues.

    @property
    def _is_nobody_waiting(self) -> bool:
        return not (self._internal or self._spot or any(self._booked.queues.values()))

    def _waiting_for_tenants(self) -> list[ScheduledRequest]:
        return list(dict.fromkeys(chain(*self._booked.queues.values(), self._spot)))

    def _classify(self, request: ScheduledRequest) -> None:
        """Decides whether the request is in the long-context class, and whether it may borrow."""
        request.is_long = self.route.long_input is not None and request.input_tokens > self.route.long_input
        request.may_restart = request.preemptions < self._config.max_pauses and not request.only_replica
        request.may_borrow = request.can_continue and (
            request.preemptions < self._config.max_pauses
            # With nothing but borrowed capacity to be had, it would otherwise wait until it failed, beside an idle
            # device. The time for which it is preempted is still bounded.
            or (request.preemptions > 0 and not any(r.spot_slots() for r in self.replicas.open_to(SPOT_QUEUE, request)))
        )

    def _enqueue(self, request: ScheduledRequest) -> None:
        if request.tenant == INTERNAL_TENANT:
            self._internal.append(request)
            return
        for queue_id in self.bookings.queues_for(request):
            if queue_id == SPOT_QUEUE:
                self._spot.add(request)
            else:
                self._booked.queues[queue_id].append(request)

    def _dequeue(self, request: ScheduledRequest) -> ScheduledRequest:
        self._spot.remove(request)
        if self.batch:
            self.batch.remove(request)
        for queue in (self._internal, *self._booked.queues.values(), *(replica.held for replica in self.replicas)):
            if request in queue:
                queue.remove(request)
        return request

    def _refuse_unschedulable(self, requests: list[ScheduledRequest]) -> Iterator[ScheduledRequest]:
        for request in requests:
            with isolated(request.refuse):
                request.refuse(refusal_if_unschedulable(request, self.route, self.replicas, self.bookings))
            if request.refusal:
                if self.route.may_rent and not (request.only_replica or request.lora):
                    self._refused_s[request.is_opted_in] = request.arrived_s
                yield self._dequeue(request)

    def _refuse_excess(self, newest: ScheduledRequest, queue_id: QueueId) -> Iterator[ScheduledRequest]:
        most, model = self._config.queue_size, self.route.model
        if queue_id != SPOT_QUEUE and len(self._booked.queues[queue_id]) > most:
            newest.refusal = queue_full(model, f"its queue of {most} is full")
            yield self._dequeue(newest)
        elif dropped := self._spot.refuse_excess(newest, most, self._config.tenant_queue_size, model):
            yield self._dequeue(dropped)
