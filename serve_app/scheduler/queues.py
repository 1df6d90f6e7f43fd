"""The queues in which requests wait for slots.

Requests that may use the same bookings share a queue, which is first come, first served. All spot work shares one
fair queue, in which tenants take turns.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from cluster.common.errors import Busy
from cluster.protocol.snapshot import PublishedBooking, Replica, Route, RouteOutage
from serve_app.scheduler.constants import ROUNDS_SAVED, SMOOTHING
from serve_app.scheduler.request import ScheduledRequest, SeatOverflow

QueueId = tuple[PublishedBooking, ...]
"""A queue is identified by the active bookings that its requests may use."""

SPOT_QUEUE: QueueId = ()


def seat_streams(queue_id: QueueId) -> list[int]:
    """Returns the streams of each of the queue's seats, or nothing if one of its bookings is of a whole device."""
    counts = [booking.seat.streams for booking in queue_id if booking.seat]
    return counts if len(counts) == len(queue_id) else []


def overflows_to_spot(queue_id: QueueId) -> bool:
    """Tells whether a request beyond the terms of the queue's seats pays for a spot slot instead of only waiting."""
    return bool(seat_streams(queue_id)) and any(
        booking.seat and booking.seat.overflow == "spot" for booking in queue_id
    )


def is_open_to(replica: Replica, queue_id: QueueId, request: ScheduledRequest | None = None) -> bool:
    """Tells whether the replica serves the queue. A device that is booked whole takes spot work only as a borrower."""
    if queue_id != SPOT_QUEUE:
        return any(booking in replica.bookings for booking in queue_id)
    is_batch = request is not None and request.is_batch
    if not replica.takes_batches if is_batch else replica.is_batch_only:
        return False
    if replica.spot_slots != 0:
        return True
    may_borrow = request is not None and (is_batch or request.can_continue) and replica.weights_id is not None
    shares = (booking.seat or (may_borrow and booking.lends and booking.active) for booking in replica.bookings)
    return bool(replica.bookings) and all(shares)


def batch_capacity_name(model: str) -> str:
    """A gateway reports its room for batches under this name, if that differs from its room for spot work."""
    return f"{model} batch"


def untrusted_capacity_name(name: str) -> str:
    """A gateway reports the room on untrusted hosts apart, since only some tenants can use it."""
    return f"{name} untrusted"


def queue_full(model: str, cause: str) -> Busy:
    return Busy("queue_full", f"No slot of {model} is free, and {cause}. Try again shortly.")


class BookingIndex:
    """Looks up which of a model's bookings a request may use, and so which queues it waits in."""

    def __init__(self, route: Route) -> None:
        self._route = route
        self.streams = {booking.id: booking.seat.streams for booking in route.bookings if booking.seat}
        self._by_tenant: dict[str, list[PublishedBooking]] = defaultdict(list)
        for booking in route.bookings:
            self._by_tenant[booking.tenant].append(booking)

    def booked_queue(self, request: ScheduledRequest) -> QueueId:
        """Returns the queue of the request's active bookings, which is the spot queue if it has none.

        Bookings that are down are left out, unless the request would then pay without having agreed to.
        """
        if request.tenant not in self._by_tenant:
            return SPOT_QUEUE
        active = tuple(booking for booking in self._bookings_of(request) if booking.active)
        working = tuple(booking for booking in active if not self.is_down(booking))
        return working if working or (overflows_to_spot(active) and not request.only_booking) else active

    def queues_for(self, request: ScheduledRequest) -> list[QueueId]:
        """Returns one queue, or two: a request beyond its seat's terms waits for the seat and a spot slot at once."""
        queue_id = self.booked_queue(request)
        if not (queue_id and request.pays_per_token and overflows_to_spot(queue_id)):
            return [queue_id]
        return [queue_id, SPOT_QUEUE] if request.slots <= max(seat_streams(queue_id)) else [SPOT_QUEUE]

    def upcoming(self, request: ScheduledRequest) -> list[PublishedBooking]:
        """Returns the request's bookings that are about to begin."""
        return [booking for booking in self._bookings_of(request) if not (booking.active or self.is_down(booking))]

    def is_down(self, booking: PublishedBooking) -> bool:
        """Tells whether the booking has an outage that is not worth waiting for."""
        return (outage := self._route.outages.get(booking.id)) is not None and not outage.wait_s

    def why_down(self, request: ScheduledRequest) -> list[str]:
        return [
            self._route.outages[booking.id].reason for booking in self._bookings_of(request) if self.is_down(booking)
        ]

    def outage(self, request: ScheduledRequest) -> RouteOutage | None:
        """Returns an outage if all that the request waits for has one. Of several, it picks the longest wait."""
        bookings = self.queues_for(request)[0] or self.upcoming(request)
        names = [booking.id for booking in bookings] or [self._route.model]
        outages = [self._route.outages[name] for name in names if name in self._route.outages]
        return max(outages, key=lambda outage: outage.wait_s) if len(outages) == len(names) else None

    def _bookings_of(self, request: ScheduledRequest) -> list[PublishedBooking]:
        own = (
            booking
            for booking in self._by_tenant.get(request.tenant, ())
            if booking.is_for(request.tenant, request.key) and (not request.lora or booking.takes_loras)
        )
        return [booking for booking in own if request.only_booking in (None, booking.id)]


class _SubqueueKey(NamedTuple):
    """A subqueue holds one tenant's requests that can wait for the same things, in the order in which they came.

    Only the head of each subqueue is tried, so a request that is stuck holds up only those that would be stuck too.
    """

    tenant: str
    is_long: bool
    only_replica: str | None
    avoid: frozenset[str]
    is_resumed: bool
    may_borrow: bool
    weights_id: str | None
    lora: str | None
    overflow: SeatOverflow | None
    awaited_replica: str | None


class FairQueue:
    """Holds waiting spot work. The tenant that has been served the fewest tokens, for its weight, goes next."""

    def __init__(self) -> None:
        self._subqueues: dict[_SubqueueKey, deque[ScheduledRequest]] = {}
        self._key_of: dict[ScheduledRequest, _SubqueueKey] = {}
        """Each request's key is copied when it is added, so that no change to the request can lose it in the queue."""
        self._waiting: Counter[str] = Counter()
        """The number of each tenant's waiting requests. Resumed ones have no place to lose, and are not counted."""
        self._running: dict[str, set[ScheduledRequest]] = defaultdict(set)
        self._served: dict[str, float] = defaultdict(float)
        """Each tenant has been served this many tokens, divided by its weight."""
        self._virtual_time = 0.0
        """The most that any tenant had been served when its turn came."""
        self._average_tokens = 0.0

    def __bool__(self) -> bool:
        return bool(self._subqueues)

    def __iter__(self) -> Iterator[ScheduledRequest]:
        return (request for subqueue in self._subqueues.values() for request in subqueue)

    def heads(self, streams: Mapping[str, int]) -> list[ScheduledRequest]:
        """Returns the first request of each subqueue in the order of their turns, with resumed ones first.

        Requests that overflowed a seat come next, but no more at a time than the seat has `streams`, or a small seat
        would buy all of the spot capacity.
        """

        def turn(head: ScheduledRequest) -> tuple[bool, bool, float, float]:
            ahead = sum(one.slots for one in self._running[head.tenant] if one.overflow) if head.overflow else 0
            goes_first = head.overflow is not None and ahead < streams.get(head.overflow.booking, 0)
            return not head.is_resumed, not goes_first, served.get(head.tenant, 0), head.arrived_s

        served = {name: self._served_so_far(name) for name in self._waiting} if len(self._waiting) > 1 else {}
        return sorted((subqueue[0] for subqueue in self._subqueues.values()), key=turn)

    def note_arrival(self, request: ScheduledRequest) -> None:
        """Brings the tenant's count up to date. Time away earns nothing, or it could save up and keep others out."""
        saved = 0.0
        if self._running[request.tenant] or request.tenant in self._waiting:
            saved = ROUNDS_SAVED * self._average_tokens * sum(map(len, self._running.values())) / request.weight
        self._served[request.tenant] = max(self._served[request.tenant], self._virtual_time - saved)

    def add(self, request: ScheduledRequest) -> None:
        key = self._key_of[request] = _SubqueueKey._make(getattr(request, field) for field in _SubqueueKey._fields)
        self._subqueues.setdefault(key, deque()).append(request)
        if not key.is_resumed:
            self._waiting[key.tenant] += 1

    def remove(self, request: ScheduledRequest) -> None:
        if key := self._key_of.pop(request, None):
            self._subqueues[key].remove(request)
            self._waiting -= Counter({key.tenant: not key.is_resumed})
            if not self._subqueues[key]:
                del self._subqueues[key]

    def refuse_excess(
        self, newest: ScheduledRequest, most: int, most_per_tenant: int | None, model: str
    ) -> ScheduledRequest | None:
        """Refuses and returns a request if `newest` has taken the queue past a bound.

        A full queue loses the newest request of the tenant that has the most in it, so that no tenant can fill it.
        """
        if most_per_tenant is not None and self._waiting[newest.tenant] > most_per_tenant:
            newest.refusal = queue_full(model, f"your {most_per_tenant} places in its queue are taken")
            return newest
        if self._waiting.total() <= most:
            return None
        heaviest = max(self._waiting, key=lambda tenant: (self._waiting[tenant], tenant == newest.tenant))
        tails = (queue[-1] for key, queue in self._subqueues.items() if key.tenant == heaviest and not key.is_resumed)
        dropped = newest if heaviest == newest.tenant else max(tails, key=lambda request: request.arrived_s)
        dropped.refusal = queue_full(model, f"its queue of {most} is full")
        return dropped

    def note_start(self, request: ScheduledRequest) -> None:
        """Counts the request's estimated input against its tenant. `note_end` corrects that to what it used."""
        self._virtual_time = max(self._virtual_time, self._served[request.tenant])
        self._served[request.tenant] += request.counted_input / request.weight
        self._running[request.tenant].add(request)

    def note_end(self, request: ScheduledRequest) -> None:
        if request in self._running.get(request.tenant, ()):
            self._running[request.tenant].remove(request)
            tokens = sum(request.used) if request.used else request.counted_input
            self._served[request.tenant] += (tokens - request.counted_input) / request.weight
            self._average_tokens += (tokens - self._average_tokens) * SMOOTHING

    def _served_so_far(self, tenant: str) -> float:
        return self._served[tenant] + sum(r.progress.tokens * r.slots / r.weight for r in self._running[tenant])
