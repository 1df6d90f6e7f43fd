"""Decides whether a request may start on a replica now, which replica it gets, and when it should not even wait.

Spot work may borrow the capacity of a booking that is idle. A request that may be preempted when the booking wants its
capacity back is a borrower. Two rules make sure that preempting borrowers always frees enough:

- Spot work that cannot be preempted stays within the capacity that no booking has.
- All spot work together stays within that capacity plus the idle bookings'.

The borrowers with the least context are preempted first, and they resume ahead of new spot work. The limit on waiting
prefill holds while a seat's capacity is lent too, so that the seat's first token is not late when it comes back.
"""

from collections import OrderedDict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from cluster.common.errors import Invalid, Refusal, Unavailable
from cluster.protocol.snapshot import PublishedBooking, Route
from serve_app.scheduler.queues import SPOT_QUEUE, BookingIndex, seat_streams
from serve_app.scheduler.replica_state import ReplicaSet, ReplicaState
from serve_app.scheduler.request import OPERATOR_TENANT, QueueReason, ScheduledRequest

_KV_OUTPUT_TOKENS = 512
"""A request with no max_tokens counts this many tokens of KV memory beyond what it has generated."""
_BLOCK_FOR_CAPACITY_S, _BLOCK_FOR_SPEED_S = (15, 20), (2, 4)
"""A large request could wait for ever behind small ones, so for part of each period they may not pass it.

Each pair is that part and the period, in seconds. The first is for a request that needs several slots or much KV
memory, and the second for a long prompt beside seats. Others pass for the rest of the period, since what the large one
needs may never come.
"""
_BORROWER_OUTPUT_TOKENS = 256
"""A borrower with no max_tokens is expected to generate this many."""
_BORROWING_MARGIN = 2
"""Borrowing must save this many times what it costs, since the saving is a guess and the cost is certain."""
_REMEMBERED_CONVERSATIONS = 20_000
AFFINITY_MARGIN = 0.25
"""A cached prefix is not worth a replica that is fuller than the emptiest by more than this share of its slots."""
_AVOID_FAILED_S = 5


class Obstacle(NamedTuple):
    """Says what keeps a spot request from a replica now."""

    reason: QueueReason
    blocks_others: bool
    """No later request may start on this replica, so that the capacity which this one needs can come free."""
    lets_borrowers_pass: bool = False
    """Borrowers may start all the same, since they take none of that capacity."""


class SpotCapacity:
    """Works out what a replica's bookings leave to spot work, not counting those that have `lent` their capacity."""

    def __init__(
        self,
        replica: ReplicaState,
        route: Route,
        now_s: float,
        lent: Collection[str] = (),
        *,
        without_borrowers: bool = False,
    ) -> None:
        self._replica = replica
        self._route = route
        self._now_s = now_s
        self._lent = lent
        self._seats = replica.kept_seats(lent)
        self._ignored = set(replica.borrowers if without_borrowers else ())
        """These requests count as if they had been preempted."""

    def obstacle(self, request: ScheduledRequest) -> Obstacle | None:
        """Checks the long-context class, the slots, the KV memory and the seats' speed, in that order."""
        replica, seats, ignored_slots = self._replica, self._seats, sum(other.slots for other in self._ignored)
        if request.is_long and self._is_long_class_full(request):
            return Obstacle("long_context", False)
        if request.slots > replica.spot_slots_free(self._lent) + ignored_slots:
            return Obstacle("slots", request.slots <= self._slots and self._is_blocking_time(*_BLOCK_FOR_CAPACITY_S))
        if (
            replica.info.kv_tokens is not None
            and (self._running or seats)
            and self._kv_needed(request, *self._running) > self._kv_available
        ):
            could_fit = self._kv_needed(request) <= self._kv_available or not seats
            return Obstacle("kv_memory", could_fit and self._is_blocking_time(*_BLOCK_FOR_CAPACITY_S))
        if guard := replica.seat_guard:
            spot_slots = replica.spot_slots_used - ignored_slots
            if not guard.admits(request, spot_slots, seats, replica.seat_requests, self._now_s):
                return Obstacle("seat_speed", self._is_blocking_time(*_BLOCK_FOR_SPEED_S))
            if guard.expects_seat_request(request, replica.seat_requests, self._now_s):
                return Obstacle("seat_speed", False)
        return None

    def is_exceeded(self) -> bool:
        """Tells whether the running spot work takes more slots, KV memory or speed than is left to it."""
        replica, used = self._replica, self._replica.spot_slots_used
        return (
            used > self._slots
            or (replica.info.kv_tokens is not None and self._kv_needed(*self._running) > self._kv_available)
            or (replica.seat_guard is not None and not replica.seat_guard.keeps_rates(used, self._seats, self._now_s))
        )

    @property
    def _slots(self) -> int:
        return self._replica.spot_slots(self._lent)

    @property
    def _running(self) -> list[ScheduledRequest]:
        return [request for request in self._replica.spot_requests if request not in self._ignored]

    @property
    def _kv_available(self) -> int:
        return (self._replica.info.kv_tokens or 0) - self._route.context * sum(seat.streams for seat in self._seats)

    def _kv_needed(self, *requests: ScheduledRequest) -> int:
        """Returns the tokens of KV memory that these requests will hold at their ends.

        An engine that runs out sets some request aside for a while. Beside a seat that must not be risked, so there a
        request with no max_tokens counts a full context.
        """

        def at_its_end(request: ScheduledRequest) -> int:
            likely = context if self._seats else request.progress.tokens + _KV_OUTPUT_TOKENS
            return min(request.input_tokens + request.slots * (request.max_tokens or likely), request.slots * context)

        context = self._route.context
        return sum(map(at_its_end, requests))

    def _is_long_class_full(self, request: ScheduledRequest) -> bool:
        """Long requests get part of the slots and half of the KV memory, but one of them may always run."""
        long = [request, *(other for other in self._running if other.is_long)]
        if len(long) == 1:
            return False
        if sum(one.slots for one in long) > (self._route.long_slots or self._slots * 3 // 4):
            return True
        return self._replica.info.kv_tokens is not None and self._kv_needed(*long) > self._kv_available / 2

    def _is_blocking_time(self, length_s: float, every_s: float) -> bool:
        return self._now_s % every_s < length_s


def spot_obstacle(request: ScheduledRequest, replica: ReplicaState, route: Route, now_s: float) -> Obstacle | None:
    """Returns what keeps a spot request from the replica, or None if it may start, if need be on borrowed capacity."""
    found = SpotCapacity(replica, route, now_s).obstacle(request)
    if not (found and (lent := replica.idle_bookings.lent(now_s))):
        return found
    if not replica.can_preempt(request) and (
        unborrowed := SpotCapacity(replica, route, now_s, without_borrowers=True).obstacle(request)
    ):
        return unborrowed._replace(lets_borrowers_pass=True)
    if despite_lending := SpotCapacity(replica, route, now_s, lent).obstacle(request):
        return despite_lending
    return None if _borrowing_pays_off(request, replica, min(lent.values()), now_s) else found


def borrowers_to_preempt(
    replica: ReplicaState, booking: PublishedBooking, slots: int, route: Route, now_s: float
) -> Iterator[ScheduledRequest]:
    """Yields the borrowers that must make way for a request of this booking. Preempt each before taking the next."""
    was_lent = replica.idle_bookings.note_request(booking, now_s)
    if not was_lent and replica.used_slots + slots <= replica.info.slots:
        return
    capacity = SpotCapacity(replica, route, now_s, replica.idle_bookings.lent(now_s))
    for borrower in replica.borrowers:
        if replica.used_slots + slots <= replica.info.slots and not (was_lent and capacity.is_exceeded()):
            return
        yield borrower


def _borrowing_pays_off(request: ScheduledRequest, replica: ReplicaState, idle_s: float, now_s: float) -> bool:
    """Tells whether a larger batch, for the rest of the idle spell, saves more time than a repeated prefill costs.

    The spell is guessed from the seat's recent ones, so a seat that is back every few seconds lends little.
    """
    if not (replica.seat_guard and (unborrowed := replica.spot_slots())):
        return True  # Whatever the request generates is more than the replica would have generated without it.
    latency, batch = replica.seat_guard.latency, replica.spot_slots_used + request.slots
    step_s, output_tokens = latency.step_s(batch, now_s), request.max_tokens or _BORROWER_OUTPUT_TOKENS
    # The profile is used here, since what long contexts add to a step they add in any batch.
    added_s = latency.profiled_step_s(batch) - latency.profiled_step_s(batch - 1)
    saved_s, decode_s = latency.profiled_step_s(unborrowed) / unborrowed - added_s, output_tokens * step_s / batch
    prefill_s = request.input_tokens / latency.profile.prefill_tokens_per_s
    steps = idle_s * decode_s / (decode_s + prefill_s) / step_s

    # The cheapest are preempted first, so one more borrower adds the next cheapest to them.
    contexts = sorted(one.context_tokens for one in (request, *replica.borrowers))
    repeated = contexts[min(max(batch - unborrowed, 1), len(contexts)) - 1] + min(steps, output_tokens / 2)
    return steps * saved_s >= _BORROWING_MARGIN * repeated / latency.profile.prefill_tokens_per_s


class ReplicaPicker:
    """Picks one of the replicas on which a request may start.

    It prefers the replica that last saw the conversation, unless that is much fuller, and otherwise the emptiest. Last
    come replicas on which the request would borrow, `overflow_only` providers, and any that has just failed a request.
    """

    def __init__(self) -> None:
        self._last_replica: OrderedDict[int, str] = OrderedDict()

    def pick(self, request: ScheduledRequest, replicas: Sequence[ReplicaState], now_s: float) -> ReplicaState:
        if len(replicas) == 1 and request.conversation is None:
            return replicas[0]

        def drawbacks(replica: ReplicaState) -> tuple[bool, bool, bool]:
            would_borrow = replica.idle_bookings.may_lend and replica.spot_slots_free() < request.slots
            return now_s - replica.failed_s < _AVOID_FAILED_S, replica.info.overflow_only, would_borrow

        # Ties go to the first, so that under a light load the later replicas fall idle and can be unloaded.
        chosen = min(replicas, key=lambda replica: (drawbacks(replica), replica.fullness))
        if request.conversation is None:
            return chosen
        last = self._last_replica.pop(request.conversation, None)
        for replica in (replica for replica in replicas if replica.info.id == last):
            if drawbacks(replica) == drawbacks(chosen) and replica.fullness - chosen.fullness <= AFFINITY_MARGIN:
                chosen = replica
        self._last_replica[request.conversation] = chosen.info.id
        if len(self._last_replica) > _REMEMBERED_CONVERSATIONS:
            self._last_replica.popitem(last=False)
        return chosen


def refusal_if_unschedulable(
    request: ScheduledRequest, route: Route, replicas: ReplicaSet, bookings: BookingIndex
) -> Refusal | None:
    """Returns a refusal if no wait would get the request its slots."""
    if name := request.only_replica:
        replica = replicas.get(name)
        if not (replica and replica.can_answer):
            return Unavailable("model_unavailable", f"{name} is not answering.")
        is_booked = request.tenant == OPERATOR_TENANT and not replica.serves(SPOT_QUEUE)
        return Unavailable("device_booked", f"{name} is booked whole.") if is_booked else None
    queue_id = bookings.queues_for(request)[0]
    if queue_id == SPOT_QUEUE:
        expects_no_replica = bool(route.problem) and not bookings.upcoming(request)
    else:
        sizes = seat_streams(queue_id) or [replica.info.slots for replica in replicas if replica.serves(queue_id)]
        if sizes and request.slots > max(sizes):
            booked = "seat" if seat_streams(queue_id) else "booked replica"
            message = f"This request needs {request.slots} streams at once, and your {booked} has {max(sizes)}."
            return Invalid("too_many_sequences", message, param="n")
        expects_no_replica = all(map(bookings.is_down, queue_id))
    # An answer that has begun waits even for a replica that is down.
    usable = (replica for replica in replicas if request.is_resumed or (replica.can_answer and not replica.is_rejected))
    if not expects_no_replica or any(replica.serves(queue_id, request) for replica in usable):
        return None
    reasons = [*bookings.why_down(request), route.problem if queue_id == SPOT_QUEUE else None]
    return Unavailable("model_unavailable", " ".join(filter(None, reasons)))
