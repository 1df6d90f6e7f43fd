"""Holds the requests that wait for bookings' slots, and starts each when its booking's terms and other seats allow."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from cluster.protocol.booking import OverflowReason
from cluster.protocol.snapshot import PublishedBooking, Route
from serve_app.scheduler.admission import fits_own_stream
from serve_app.scheduler.affinity import ReplicaPicker
from serve_app.scheduler.queues import QueueId, overflows_to_spot, seat_streams
from serve_app.scheduler.replica_state import ReplicaSet, ReplicaState
from serve_app.scheduler.request import ScheduledRequest, isolated
from serve_app.scheduler.seat_guard import SeatGuard
from serve_app.scheduler.seat_terms import InputBudgets, is_too_long


class BookedQueues:
    def __init__(self, replicas: ReplicaSet, picker: ReplicaPicker) -> None:
        self._replicas, self._picker = replicas, picker
        self.queues: dict[QueueId, list[ScheduledRequest]] = defaultdict(list)
        self.budgets = InputBudgets()

    def reset(self, route: Route, queue_timeout_s: float, now_s: float) -> None:
        """Takes a new route and empties the queues. No request is held for more than half of the time that it has."""
        self._route, self._longest_hold_s = route, queue_timeout_s / 2
        self.queues.clear()
        self.budgets.update(route.bookings, route.context, now_s)

    def beyond_terms(self, request: ScheduledRequest, queue_id: QueueId, now_s: float) -> OverflowReason | None:
        """Tells which of its seats' terms the request exceeds, together with those that wait."""
        if not (streams := seat_streams(queue_id)):
            return None
        if all(is_too_long(request, booking) for booking in queue_id):
            return "prompt_tokens"
        running = sum(replica.used_under(booking) for replica in self._replicas for booking in queue_id)
        wanting = {request, *(other for other in self.queues[queue_id] if not other.pays_per_token)}
        if running + sum(one.slots for one in wanting) > sum(streams) or request.slots > max(streams):
            return "streams"
        replicas = self._replicas.open_to(queue_id, request)
        inputs = {one: min((r.uncached_input(one) for r in replicas), default=one.counted_input) for one in wanting}
        return None if any(self.budgets.covers(one, inputs, now_s) for one in queue_id) else "requests_per_minute"

    def has_turn_for_backlog(self) -> bool:
        """Tells whether a slot has come free for a request that waited for one of its booking's."""
        heads = ((queue[0], queue_id) for queue_id, queue in self.queues.items() if queue)
        return any(one.reason == "slots" and any(self._with_slots(one, queue_id, one.slots)) for one, queue_id in heads)

    def schedule(self, now_s: float) -> Iterator[ScheduledRequest]:
        """Yields the requests that it decides, in the order in which they came. Those beyond their terms come last."""
        waiting = [(request, queue_id) for queue_id, queue in self.queues.items() for request in queue]
        waiting.sort(key=lambda pair: (not pair[0].is_resumed, pair[0].overflow is not None, pair[0].arrived_s))
        stuck, held_slots = set[QueueId](), Counter[QueueId]()
        held: dict[ReplicaState, list[ScheduledRequest]] = defaultdict(list)
        for request, queue_id in (pair for pair in waiting if pair[1] not in stuck and not pair[0].replica):
            with isolated(request.refuse):
                free = {} if request.refusal else self._free(request, queue_id, held_slots[queue_id], now_s)
                if ready := [one for one in free if self._may_start(request, one, free[one], not held[one], now_s)]:
                    replica = self._picker.pick(request, ready, now_s)
                    self.budgets.charge(request, free[replica], replica.uncached_input(request), now_s)
                    replica.grant(request, free[replica], now_s)
                elif free and not is_too_long(request, free[replica := next(iter(free))]):
                    held[replica].append(request)
                    held_slots[queue_id] += request.slots
                elif not (request.refusal or (request.pays_per_token and overflows_to_spot(queue_id))):
                    stuck.add(queue_id)  # A queue keeps its order, but a request that overflows holds nobody up.
            if request.is_decided:
                yield request
        for replica in self._replicas:
            replica.held = held[replica]

    def start_on_own_stream(self, request: ScheduledRequest, queue_id: QueueId, now_s: float) -> bool:
        """Lets a request that overflowed use its seat's idle stream where spot work has no room. It still pays."""
        for replica, booking in self._with_slots(request, queue_id, request.slots):
            if booking.seat and fits_own_stream(request, replica, booking, self._route, now_s):
                replica.grant(request, booking, now_s)
                request.booking = None
                return True
        return False

    def _with_slots(
        self, request: ScheduledRequest, queue_id: QueueId, slots: int
    ) -> Iterator[tuple[ReplicaState, PublishedBooking]]:
        for replica in self._replicas.open_to(queue_id, request):
            here = (booking for booking in reversed(queue_id) if booking in replica.info.bookings)
            yield from ((replica, booking) for booking in here if replica.fits_booked(slots, booking))

    def _free(
        self, request: ScheduledRequest, queue_id: QueueId, held_slots: int, now_s: float
    ) -> dict[ReplicaState, PublishedBooking]:
        """Returns the replicas on which a booking would take the request now, each with the first such booking."""
        return {
            replica: booking
            for replica, booking in self._with_slots(request, queue_id, request.slots + held_slots)
            if self.budgets.covers(booking, {request: replica.uncached_input(request)}, now_s)
            and not (is_too_long(request, booking) and (request.pays_per_token or not request.overflow))
        }

    def _may_start(
        self, request: ScheduledRequest, replica: ReplicaState, booking: PublishedBooking, is_first: bool, now_s: float
    ) -> bool:
        """Tells whether a request with a free stream starts now, or is held for the sake of other seats' streams."""
        if not (replica.latency and booking.seat and booking.seat.first_token_s) or request.is_resumed:
            return True
        if is_too_long(request, booking):
            return fits_own_stream(request, replica, booking, self._route, now_s)
        within_s = self._longest_hold_s if request.overflow else min(self._longest_hold_s, booking.seat.first_token_s)
        guard = SeatGuard(replica, now_s)
        return (is_first and guard.admits_on_seat(request)) or guard.must_start(request, within_s)
