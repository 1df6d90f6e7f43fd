"""Schedules the tier `batch`, after a pool has served everyone else. A pool has this only while it has such work."""

import math
from collections.abc import Callable, Iterator, Set
from itertools import chain

from cluster.protocol.snapshot import Replica
from serve_app.scheduler.batch_room import BatchRoom
from serve_app.scheduler.constants import BATCH_CROWDED_S, BATCH_KEEPS_PREFIX_S, BATCH_URGENT_S
from serve_app.scheduler.queues import SPOT_QUEUE, BookingIndex, FairQueue
from serve_app.scheduler.replica_state import ReplicaSet, ReplicaState
from serve_app.scheduler.request import ScheduledRequest, isolated


class BatchQueue:
    """Tenants take turns by their weights, apart from their shares of spot work. What is soon due goes first."""

    def __init__(self, replicas: ReplicaSet, has_busy_neighbour: Callable[[Replica], bool]) -> None:
        self.waiting = FairQueue()
        self._replicas, self._has_busy_neighbour = replicas, has_busy_neighbour
        self._rooms: dict[ReplicaState, BatchRoom] = {}
        self._backlog_since_s = math.inf
        self._left_s = -math.inf

    @property
    def running(self) -> list[ScheduledRequest]:
        return [request for replica in self._replicas for request in replica.batch]

    @property
    def needs_timer(self) -> bool:
        """Room comes and goes with first tokens, and with other models' requests, of which a pool is not told."""
        return any(replica.batch or (self.waiting and replica.can_answer) for replica in self._replicas)

    def is_spent(self, now_s: float) -> bool:
        return now_s - self._left_s > BATCH_KEEPS_PREFIX_S and not (self.waiting or self.running)

    def backlog_s(self, bookings: BookingIndex, now_s: float, only_opted_in: bool) -> float | None:
        """Returns for how long requests have waited without a break, if there are any for an engine with no booking."""
        requests = (one for one in chain(self.waiting, self.running) if one.is_opted_in or not only_opted_in)
        is_wanted = any(SPOT_QUEUE in bookings.queues_for(request) for request in requests)
        return max(0, now_s - self._backlog_since_s) if is_wanted else None

    def add(self, request: ScheduledRequest, now_s: float) -> None:
        self._backlog_since_s = min(self._backlog_since_s, now_s)
        self.waiting.note_arrival(request)
        self.waiting.add(request)

    def remove(self, request: ScheduledRequest) -> None:
        self.waiting.remove(request)
        if not self.waiting:
            self._backlog_since_s = math.inf

    def note_left(self, request: ScheduledRequest, replica: ReplicaState, now_s: float) -> None:
        """Takes a request of any tier that has left its slots."""
        self._room(replica).note_left(request, now_s)
        if request.is_batch:
            self.waiting.note_end(request)
            self._left_s = now_s

    def victims(self, awaited: Set[ReplicaState], max_pauses: int, now_s: float) -> Iterator[ScheduledRequest]:
        """Yields the requests to preempt, each before the next. Others wait for the `awaited` replicas."""
        self._rooms = {replica: self._room(replica) for replica in self._replicas}
        for replica, room in self._rooms.items():
            is_crowded = self._has_busy_neighbour(replica.info)
            room.crowded_since_s = min(room.crowded_since_s, now_s) if is_crowded else math.inf
            if replica.batch and not replica.can_answer:  # The longest backlog gets the device, and must be another's.
                self._backlog_since_s = max(self._backlog_since_s, now_s)
            if replica in awaited or _is_closed(replica, now_s) or now_s - room.crowded_since_s >= BATCH_CROWDED_S:
                yield from list(replica.batch)
            elif replica.batch:
                yield from [one for one in replica.batch if one.booking and one.booking not in replica.info.bookings]
                yield from room.victims(max_pauses, now_s)

    def schedule(
        self, awaited: Set[ReplicaState], bookings: BookingIndex, context: int, now_s: float
    ) -> Iterator[ScheduledRequest]:
        """Yields the waiting requests that it decides. Call `victims` first, and remove each before the next."""
        rooms = {
            replica: room
            for replica, room in self._rooms.items()
            if not (replica in awaited or _is_closed(replica, now_s) or room.crowded_since_s <= now_s)
        }
        while rooms := {r: room for r, room in rooms.items() if r.used_slots + r.batch_slots < r.info.slots}:
            for request in self._in_turn(now_s):
                with isolated(request.refuse):
                    self._start(request, rooms, bookings, context, now_s)
                if request.is_decided:
                    yield request
                    break
            else:
                return

    def _in_turn(self, now_s: float) -> list[ScheduledRequest]:
        """A request that was preempted stays ahead of others with the same deadline, since it came before them."""
        urgent = (one for one in self.waiting if (one.deadline_s or 0) - now_s < BATCH_URGENT_S)
        first = {one.tenant: one for one in sorted(urgent, key=_urgency, reverse=True)}
        return sorted(first.values(), key=_urgency) + self.waiting.heads({})

    def _start(
        self,
        request: ScheduledRequest,
        rooms: dict[ReplicaState, BatchRoom],
        bookings: BookingIndex,
        context: int,
        now_s: float,
    ) -> None:
        """Grants the request slots if it can. Where it lacks only what other batch work holds, none may pass it."""
        for queue_id in bookings.queues_for(request):  # Its own bookings come first, since they are free.
            replicas = (replica for replica in self._replicas.open_to(queue_id, request) if replica in rooms)
            for replica in sorted(replicas, key=lambda one: (one.is_busy, one.batch_slots / one.info.slots)):
                room = rooms[replica]
                booking = next((booking for booking in queue_id if room.covers(request, booking)), None)
                if (queue_id and not booking) or not room.is_lent_to(request, now_s):
                    continue
                if not room.fits(request, context, now_s):
                    if replica.batch and not (replica.running or replica.info.bookings):
                        del rooms[replica]
                elif room.may_read(request, now_s):
                    replica.grant(request, booking, now_s)
                    room.note_started(request, now_s)
                    self.waiting.note_start(request)
                    return

    def _room(self, replica: ReplicaState) -> BatchRoom:
        return self._rooms.get(replica) or self._rooms.setdefault(replica, BatchRoom(replica))


def _urgency(request: ScheduledRequest) -> tuple[float, float]:
    return round(request.deadline_s or 0), request.arrived_s


def _is_closed(replica: ReplicaState, now_s: float) -> bool:
    """The replica is going, is being cleared for a booking, or is being measured."""
    info = replica.info
    is_going = not replica.can_answer or (info.spot_slots == 0 and not info.bookings)
    return is_going or info.is_changing or now_s < replica.measured_until_s
