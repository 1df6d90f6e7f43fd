"""What the scheduler knows about a pool's replicas: which requests are in their slots, and whether they are healthy."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence, Set

from cluster.protocol.booking import Seat
from cluster.protocol.heartbeat import SlotCapacity
from cluster.protocol.reconcile import ReplicaLoad
from cluster.protocol.snapshot import PublishedBooking, Replica
from serve_app.scheduler.idle_bookings import IdleBookings
from serve_app.scheduler.latency_estimator import LatencyEstimator
from serve_app.scheduler.prefix_cache import PrefixCachePredictor
from serve_app.scheduler.queues import SPOT_QUEUE, QueueId, batch_capacity_name, is_open_to
from serve_app.scheduler.request import INTERNAL_TENANT, OPERATOR_TENANT, ScheduledRequest, StallDetector

_ANY_BORROWER = ScheduledRequest("anyone", 1, 0, can_continue=True, untrusted_hosts=True)


class ReplicaState:
    """Counts one replica's slots. Wherever a method takes `lent`, those bookings count as if they were not there."""

    def __init__(self, info: Replica, now_s: float) -> None:
        self.info = info
        """The replica as the latest snapshot describes it."""
        self.running: dict[ScheduledRequest, None] = {}
        """The requests in its slots, as a set that keeps the order in which they were granted."""
        self.used_slots = 0
        self.batch: dict[ScheduledRequest, None] = {}
        """The requests of the tier `batch` are kept and counted apart, so that others are granted their room."""
        self.batch_slots = 0
        self.wanted_s = -math.inf
        """A tenant's request of another tier last left at this time."""
        self.measured_until_s = -math.inf
        """Slotbook's own measurements need the devices to themselves until this time."""
        self.idle_since_s = now_s
        self.granted_s = -math.inf
        """The replica last took a request at this time."""
        self.stall_detector = StallDetector()
        self.prefixes = PrefixCachePredictor()
        self.latency: LatencyEstimator | None = None
        """The replica's speed is followed only while it has seats, since that costs time with every token."""
        self.held: list[ScheduledRequest] = []
        """These requests have a seat's stream free here, and wait until the other streams can sit through a prompt."""
        self.delaying_since_s = math.inf
        """Since this time slow prompts have waited for a seat that seems about to ask."""
        self.idle_bookings = IdleBookings()
        self.continues_answers = True
        """No answer of this replica has turned out to be of a kind that may not be continued."""
        self.is_listed = True
        """The latest snapshot has this replica."""
        self.is_down = False
        """The replica could not be reached, and gets no requests until a probe succeeds."""
        self.is_rejected = False
        """The replica has failed its model check, and serves only the operator."""
        self.failed_s = -math.inf
        """The replica last answered a request with a failure at this time."""
        self.kv_correction = 0
        """At its last reading the replica held this many more tokens than counted here. Shared prefixes lower it."""
        self._slots_by_booking: Counter[str | None] = Counter()
        """The slots that tenants use, with spot work under None. Slotbook's own requests are left out."""
        self._inherited: Counter[str | None] = Counter()
        """This part of those slots is used by the streams of the node's earlier gateway."""
        self._busy_counted_until_s = now_s
        self.update(info, now_s)

    def update(self, info: Replica, now_s: float) -> None:
        # A provider's id is its place in a list, which may come to hold another.
        if (self.info.generation, self.info.url) != (info.generation, info.url):
            self.is_down, self.stall_detector, self.latency = False, StallDetector(), None
            self.prefixes = PrefixCachePredictor()
        if (self.info.state, self.info.bookings) != (info.state, info.bookings):
            self.idle_since_s = now_s
        self.info = info
        self._active = {booking.id: booking for booking in info.bookings if booking.active}
        self._move_to_next_bookings()
        self.idle_bookings.update(info, {booking.id for booking in info.bookings if self.used_under(booking)}, now_s)
        if not (self.kept_seats(()) and info.profile):
            self.latency = None
        elif not self.latency or self.latency.profile != info.profile:
            self.latency = LatencyEstimator(info.profile, self.prefixes)
            for request in (*self.running, *self.batch):
                self.latency.follow(request)

    @property
    def can_answer(self) -> bool:
        return self.is_listed and self.info.state == "ready" and not self.is_down

    def serves(self, queue_id: QueueId, request: ScheduledRequest | None = None) -> bool:
        return self.is_listed and is_open_to(self.info, queue_id, request)

    # These methods say who is running.

    @property
    def is_busy(self) -> bool:
        return bool(self._slots_by_booking)

    @property
    def fullness(self) -> float:
        return self.used_slots / self.info.slots

    @property
    def spot_requests(self) -> list[ScheduledRequest]:
        """The running requests that no active booking covers, including those whose booking has ended."""
        return [r for r in self.running if r.tenant != INTERNAL_TENANT and not self._is_active(r.stream_of)]

    @property
    def seat_requests(self) -> list[ScheduledRequest]:
        return [request for request in self.running if request.seat and self._is_active(request.booking)]

    @property
    def borrowers(self) -> list[ScheduledRequest]:
        """These spot requests may be preempted for an idle booking here. The cheapest to resume comes first."""
        found = (request for request in self.spot_requests if request.may_borrow) if self.idle_bookings.may_lend else ()
        return sorted(found, key=lambda request: (not request.can_continue, request.context_tokens))

    def silent_requests(self, silent_s: float, now_s: float, *, begun_only: bool) -> list[ScheduledRequest]:
        """Returns the requests that have waited at least this long for the replica's next output."""
        silent = (one for one in (*self.running, *self.batch) if self.stall_detector.waited_s(one, now_s) >= silent_s)
        return [request for request in silent if request.progress.tokens or not begun_only]

    # These methods count slots.

    def used_under(self, booking: PublishedBooking) -> int:
        return self._slots_by_booking[booking.id]

    def held_slots(self) -> Counter[str | None]:
        """Returns the slots that this gateway's own requests use under each booking."""
        return self._slots_by_booking - self._inherited

    def inherit(self, held: Mapping[str | None, int]) -> None:
        """Counts these slots as in use, in place of those that the node's earlier gateway held before."""
        own, self.used_slots = self.held_slots(), self.used_slots - self._inherited.total() + sum(held.values())
        self._inherited = Counter(held)
        self._slots_by_booking = own + self._inherited

    def kept_seats(self, lent: Collection[str]) -> list[Seat]:
        return [booking.seat for booking in self.info.bookings if booking.seat and booking.id not in lent]

    def spot_slots(self, lent: Collection[str] = ()) -> int:
        """Returns how many slots the bookings leave to spot work."""
        if not lent:
            return self.info.slots if self.info.spot_slots is None else self.info.spot_slots
        seats = self.kept_seats(lent)
        return min((seat.batch for seat in seats), default=self.info.slots) - sum(seat.streams for seat in seats)

    @property
    def spot_slots_used(self) -> int:
        return self._slots_by_booking.total() - sum(map(self.used_under, self._active.values()))

    def spot_slots_free(self, lent: Collection[str] = ()) -> int:
        return min(self._unclaimed_slots(lent), self.spot_slots(lent) - self.spot_slots_used)

    def fits_booked(self, slots: int, booking: PublishedBooking) -> bool:
        """Tells whether a request of this booking could start, if need be by preempting borrowers."""
        allowed = not booking.seat or self.used_under(booking) + slots <= booking.seat.streams
        lacking = self.used_slots + slots - self.info.slots
        return allowed and (lacking <= 0 or lacking <= sum(request.slots for request in self.borrowers))

    def fits_internal(self, slots: int, now_s: float) -> bool:
        """Slotbook's own request takes a seat's slots only if they are lent, or there is no spot work to wait for."""
        if self.spot_slots_used:
            return slots <= self._unclaimed_slots(self.idle_bookings.lent(now_s))
        return slots <= self.info.slots - self.used_slots

    def can_preempt(self, request: ScheduledRequest) -> bool:
        return request.may_borrow and self.continues_answers and self.info.weights_id is not None

    def uncached_input(self, request: ScheduledRequest) -> int:
        """Predicts how much of the request's prompt would count against a seat here."""
        return max(0, request.counted_input - self.prefixes.cached_tokens(request))

    # These methods start and end requests.

    def grant(self, request: ScheduledRequest, booking: PublishedBooking | None, now_s: float) -> None:
        if not (self.is_busy or self.batch):
            self._busy_counted_until_s = now_s
        request.replica, request.booking, request.granted_s = self.info, booking, now_s
        request.stall_detector = self.stall_detector
        # The slots are counted before anything that could fail, since `release` takes them off again.
        if request.is_batch:
            self.batch[request] = None
            self.batch_slots += request.slots
        else:
            self.running[request], request.stream_of, self.granted_s = None, booking, now_s
            self._count(request, request.slots)
            request.may_borrow = self.can_preempt(request)
            if booking:
                self.idle_bookings.note_request(booking, now_s)
        if self.latency or request.prefix_hashes:
            self.prefixes.note_sent(request, is_unreported=self.info.is_untrusted)
        if self.latency:
            self.latency.follow(request)
            if request.tenant != INTERNAL_TENANT:
                self.latency.note_sent(request, now_s)
        elif request.prefix_hashes and not request.is_batch:  # What may be preempted is relied on only once it is read.
            self.prefixes.note_read(request, request.expected_cached_tokens)

    def release(self, request: ScheduledRequest, now_s: float) -> None:
        if request.is_batch:
            del self.batch[request]
            self.batch_slots -= request.slots
            if request.progress.tokens and not self.latency:
                self.prefixes.note_read(request, request.expected_cached_tokens)
        else:
            del self.running[request]
            self._count(request, -request.slots)
        self.kv_correction = self.kv_correction if self.running else 0
        request.stall_detector.note_left(request, now_s)
        if booking := request.stream_of:
            is_idle = not self.used_under(booking)
            self.idle_bookings.note_answered(booking, request.context_tokens, now_s, is_idle=is_idle)
        if self.latency and request.latency_estimator is self.latency:
            self.latency.note_left(request, now_s)
        if request in self.prefixes.sent:
            self.prefixes.note_left(request)
        if request.seat:
            request.progress.stop(request.seat.tokens_per_s, now_s)
        if request.tenant != INTERNAL_TENANT:
            self.count_busy_time(request, now_s)
            if not request.is_batch:
                self.idle_since_s = self.wanted_s = now_s

    def count_busy_time(self, request: ScheduledRequest, now_s: float) -> None:
        """Gives the request the time that no other has been given. Only the first call does anything."""
        if not request.busy_s:
            request.busy_s, self._busy_counted_until_s = now_s - self._busy_counted_until_s, now_s

    def victims_beyond(self, spot_slots: int | None, covered: Set[str]) -> list[ScheduledRequest]:
        """Returns the newest spot requests, until the rest fit in `spot_slots`.

        Borrowers are spared, since they are preempted on demand, and so is a tenant that has booked the whole device.
        """
        if spot_slots is None:
            return []
        owners = [booking for booking in self.info.bookings if not booking.seat]
        victims, used, borrowers = [], 0, set(self.borrowers)
        # A request that cannot be continued keeps its place, whatever its age.
        for request in sorted((r for r in self.running if r not in borrowers), key=lambda r: r.can_continue):
            is_booked = request.stream_of is not None and request.stream_of.id in covered
            is_owner = any(booking.is_for(request.tenant, request.key) for booking in owners)
            if not (request.tenant == INTERNAL_TENANT or is_booked or is_owner):
                used += request.slots
                if used > spot_slots:
                    victims.append(request)
        return victims

    def victims_for(self, booking: PublishedBooking, waiting_slots: int) -> list[ScheduledRequest]:
        """Returns the newest requests of bookings that have ended, until this booking's waiting slots would fit."""
        wanted = min(waiting_slots, booking.seat.streams - self.used_under(booking)) if booking.seat else waiting_slots
        lacking, victims = self.used_slots + wanted - self.info.slots, []
        for request in self._of_ended_bookings()[::-1]:
            if lacking > 0:
                victims.append(request)
            lacking -= request.slots
        return victims

    def load(self, gateway: str, covered: Set[str], now_s: float) -> ReplicaLoad:
        """Describes the replica to the ledger, which starts a booking only once its capacity is reported clear."""
        bookings = () if self.victims_beyond(self.info.spot_slots, covered) else self.info.bookings
        return ReplicaLoad(
            generation=self.info.generation,
            running=self.used_slots,
            batch_running=self.batch_slots,
            closed=self.info.state in ("draining", "stopping"),
            down=self.is_down,
            cleared_for=frozenset(booking.id for booking in bookings),
            gateway=gateway,
            idle_s=0 if self.is_busy else now_s - self.idle_since_s,
            silent_s=self.stall_detector.silent_s(now_s),
        )

    def _is_active(self, booking: PublishedBooking | None) -> bool:
        return booking is not None and booking.id in self._active

    def _unclaimed_slots(self, lent: Collection[str]) -> int:
        """Returns the slots that are neither in use nor kept for a seat's idle streams."""
        unclaimed = self.info.slots - self.used_slots
        for booking in self._active.values():
            if booking.seat and booking.id not in lent:
                unclaimed -= booking.seat.streams - self.used_under(booking)
        return unclaimed

    def _of_ended_bookings(self) -> list[ScheduledRequest]:
        return [request for request in self.running if request.booking and not self._is_active(request.booking)]

    def _move_to_next_bookings(self) -> None:
        """A request whose booking has ended goes on under its tenant's next booking, if that has capacity."""
        for request in self._of_ended_bookings():
            self._count(request, -request.slots)
            theirs = (booking for booking in self._active.values() if booking.is_for(request.tenant, request.key))
            request.booking = request.stream_of = next(
                (booking for booking in theirs if self.fits_booked(request.slots, booking)), request.booking
            )
            self._count(request, request.slots)

    def _count(self, request: ScheduledRequest, slots: int) -> None:
        self.used_slots += slots
        if request.tenant != INTERNAL_TENANT:
            self._slots_by_booking[booking := request.stream_of.id if request.stream_of else None] += slots
            if not self._slots_by_booking[booking]:
                del self._slots_by_booking[booking]


class ReplicaSet:
    """Holds the state of each of a pool's replicas. A report about an earlier generation changes nothing."""

    def __init__(self) -> None:
        self._by_id: dict[str, ReplicaState] = {}

    def __iter__(self) -> Iterator[ReplicaState]:
        return iter(self._by_id.values())

    def get(self, replica_id: str) -> ReplicaState | None:
        return self._by_id.get(replica_id)

    def update(self, infos: Sequence[Replica], lend_after_s: float, now_s: float) -> None:
        listed = {info.id for info in infos}
        # A replica that is no longer listed keeps its count while its requests run, in case it comes back.
        self._by_id = {
            name: replica for name, replica in self._by_id.items() if replica.running or replica.batch or name in listed
        }
        for info in infos:
            if info.id in self._by_id:
                self._by_id[info.id].update(info, now_s)
            else:
                self._by_id[info.id] = ReplicaState(info, now_s)
        for name, replica in self._by_id.items():
            replica.is_listed, replica.idle_bookings.lend_after_s = name in listed, lend_after_s

    def open_to(self, queue_id: QueueId, request: ScheduledRequest | None = None) -> list[ReplicaState]:
        """Returns the healthy replicas that serve the queue. The operator may also look into a rejected one."""
        is_operators = request is not None and request.tenant == OPERATOR_TENANT
        return [
            replica
            for replica in self._by_id.values()
            if replica.can_answer and (is_operators or not replica.is_rejected)
            if is_open_to(replica.info, queue_id, request) and (request is None or request.may_use(replica.info))
        ]

    def apart(self) -> tuple["ReplicaSet", "ReplicaSet"]:
        """Returns the replicas that any tenant may use, and those of untrusted hosts."""
        parts = ReplicaSet(), ReplicaSet()
        for name, replica in self._by_id.items():
            parts[replica.info.is_untrusted]._by_id[name] = replica
        return parts

    def capacities(self, model: str, waiting_slots: Mapping[QueueId, int], now_s: float) -> dict[str, SlotCapacity]:
        """Returns what is free, for other gateways to route by: spot under the model's name, and each booking's."""
        capacities = {}
        if replicas := self.open_to(SPOT_QUEUE, _ANY_BORROWER):
            free = Counter[bool]()  # The key says whether the slots are only for overflow, as lent slots are.
            for replica in replicas if not waiting_slots[SPOT_QUEUE] else ():
                free[replica.info.overflow_only] += (unborrowed := max(0, replica.spot_slots_free()))
                free[True] += max(0, replica.spot_slots_free(replica.idle_bookings.lent(now_s)) - unborrowed)
            slots = sum(replica.info.slots for replica in replicas if not replica.info.overflow_only)
            capacities[model] = SlotCapacity(free[False] - waiting_slots[SPOT_QUEUE], slots, overflow=free[True])
        for replica in (replica for replica in self if replica.can_answer and not replica.is_rejected):
            for booking in replica.info.bookings:
                slots = booking.seat.streams if booking.seat else replica.info.slots
                waiting = sum(count for queue_id, count in waiting_slots.items() if booking in queue_id)
                capacities[booking.id] = SlotCapacity(slots - replica.used_under(booking) - waiting, slots)
        return capacities

    def batch_capacity(self, model: str, waiting_slots: int) -> dict[str, SlotCapacity]:
        if not (replicas := [replica for replica in self if replica.can_answer and not replica.is_rejected]):
            return {}
        free = sum(max(0, replica.info.slots - replica.used_slots - replica.batch_slots) for replica in replicas)
        slots = sum(replica.info.slots for replica in replicas)
        return {batch_capacity_name(model): SlotCapacity(-waiting_slots or free, slots)}

    def can_answer(self, info: Replica) -> bool:
        return self._by_id[info.id].can_answer

    def is_current(self, info: Replica) -> bool:
        """Tells whether a request that was granted slots on this generation of the replica may still be sent."""
        replica = self._same_generation(info)
        return replica is not None and replica.is_listed and replica.info.state in ("ready", "draining")

    def down(self) -> list[Replica]:
        return [replica.info for replica in self if replica.is_down and replica.is_listed]

    def set_down(self, info: Replica, is_down: bool) -> None:
        if replica := self._same_generation(info):
            replica.is_down = is_down

    def set_rejected(self, info: Replica, is_rejected: bool) -> None:
        """A rejection outlasts a restart, so it applies to any generation."""
        if replica := self.get(info.id):
            replica.is_rejected = is_rejected

    def note_failure(self, info: Replica, now_s: float) -> None:
        """Has the replica chosen last for a while. It stays in the pool, since the request may be what failed."""
        if replica := self._same_generation(info):
            replica.failed_s = now_s

    def note_kv_use(self, info: Replica, used_tokens: int) -> None:
        """Takes the replica's own reading of how much of its KV cache running requests hold."""
        # The reading says nothing while a prompt waits, since the engine may have read all of it or none.
        # Nor does it tell others' memory from that of batch work, which they may take.
        replica = self._same_generation(info)
        if replica and not replica.batch and all(request.progress.tokens for request in replica.running):
            replica.kv_correction = used_tokens - sum(request.context_tokens for request in replica.running)

    def note_cannot_continue(self, info: Replica) -> None:
        """Records an answer that may not be continued. The replica's other answers will be no different."""
        if replica := self._same_generation(info):
            replica.continues_answers = False

    def _same_generation(self, info: Replica) -> ReplicaState | None:
        replica = self.get(info.id)
        return replica if replica and replica.info.generation == info.generation else None
