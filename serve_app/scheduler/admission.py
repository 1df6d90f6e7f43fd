"""Decides whether a request may start on a replica now, and when it should not even wait.

Spot work gets the slots, KV memory and step time that seats leave. A borrower, which is a request that can be preempted
and continued, may also use what seats are not using now. Two rules make sure that preempting always frees enough:

- Spot work that cannot be preempted fits beside all seats at the size that they were sold with.
- All spot work together fits beside the seats as they are now, with those that are idle left out.

The borrowers with the least context are preempted first, since they cost the least to resume. `seat_guard.py` then
decides when a prompt may be read.
"""

import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

from cluster.common.errors import Forbidden, Invalid, Refusal, Unavailable
from cluster.perf.seat_capacity import ANSWER_TOKENS, reserved_kv_tokens, stream_tokens
from cluster.perf.step_model import DECODE_MARGIN
from cluster.protocol.snapshot import PublishedBooking, Route
from serve_app.scheduler.constants import BORROWING_MARGIN, PATIENCE_S, TURN_S
from serve_app.scheduler.queues import SPOT_QUEUE, BookingIndex, seat_streams
from serve_app.scheduler.replica_state import ReplicaSet, ReplicaState
from serve_app.scheduler.request import OPERATOR_TENANT, QueueReason, ScheduledRequest
from serve_app.scheduler.seat_guard import SeatGuard


class Obstacle(NamedTuple):
    """Says what keeps a spot request from a replica now."""

    reason: QueueReason
    blocks_others: bool
    """No later request may start on this replica, so that the capacity which this one needs can come free."""
    lets_borrowers_pass: bool = False
    """Borrowers may start all the same, since they take none of that capacity."""


class SpotCapacity:
    """Works out what a replica's bookings leave to spot work, not counting those that have `lent` their capacity.

    With `at_full_size`, every seat's streams are as long as they may be, and all borrowers have been preempted.
    """

    def __init__(
        self,
        replica: ReplicaState,
        route: Route,
        now_s: float,
        lent: Collection[str] = (),
        *,
        at_full_size: bool = False,
    ) -> None:
        self._replica, self._route, self._now_s = replica, route, now_s
        self._lent, self._at_full_size = lent, at_full_size
        self._seats = {one: one.seat for one in replica.info.bookings if one.seat and one.id not in lent}
        self._ignored = set(replica.borrowers if at_full_size else ())

    def obstacle(self, request: ScheduledRequest) -> Obstacle | None:
        """Checks the long-context class, the slots, the KV memory and the seats' speed, in that order."""
        replica, ignored_slots = self._replica, sum(other.slots for other in self._ignored) if self._ignored else 0
        if request.is_long and self._is_long_class_full(request):
            return Obstacle("long_context", False)
        if request.slots > replica.spot_slots_free(self._lent) + ignored_slots:
            return Obstacle("slots", request.slots <= self._slots and _is_turn_to_block(PATIENCE_S, self._now_s))
        if replica.info.kv_tokens and (self._running or self._seats) and not self._fits_kv(request, *self._running):
            could_fit = self._fits_kv(request) or not self._seats
            return Obstacle("kv_memory", could_fit and _is_turn_to_block(PATIENCE_S, self._now_s))
        if self._seats and not self._keeps_rates(request, *self._running):
            return Obstacle("seat_speed", self._keeps_rates(request) and _is_turn_to_block(PATIENCE_S, self._now_s))
        return None

    def is_exceeded(self) -> bool:
        """Tells whether the running spot work takes more slots, KV memory or speed than is left to it."""
        running = self._running
        is_overfull = self._replica.spot_slots_used > self._slots or not self._fits_kv(*running, has_margin=False)
        return is_overfull or not self._keeps_rates(*running, has_margin=False)

    @property
    def _slots(self) -> int:
        return self._replica.spot_slots(self._lent)

    @property
    def _running(self) -> list[ScheduledRequest]:
        return [request for request in self._replica.spot_requests if request not in self._ignored]

    def _seat_tokens(self, booking: PublishedBooking, *, idle: int, least: int) -> int:
        """Returns the context of a seat's streams, if an idle one holds `idle` tokens and any one at least `least`."""
        on_seat = (request for request in self._replica.running if request.stream_of == booking)
        idle_streams = self._seats[booking].streams - self._replica.used_under(booking)
        return idle * idle_streams + sum(max(one.context_tokens, least * one.slots) for one in on_seat)

    def _likely_tokens(self, request: ScheduledRequest) -> int:
        """Returns the context that the request may soon hold. Clients often allow far longer answers than they get."""
        answer = min(request.max_tokens or self._route.context, request.progress.tokens + ANSWER_TOKENS)
        return min(request.input_tokens + request.slots * answer, max(request.slots, 1) * self._route.context)

    @property
    def _spot_kv_tokens(self) -> float:
        contexts = self._route.context, self._route.configured_context
        reserved = {booking: reserved_kv_tokens(seat, *contexts) for booking, seat in self._seats.items()}
        kept = sum(self._seat_tokens(booking, idle=tokens, least=tokens) for booking, tokens in reserved.items())
        return (self._replica.info.kv_tokens or math.inf) - kept

    def _fits_kv(self, *requests: ScheduledRequest, has_margin: bool = True) -> bool:
        needed = sum(self._likely_tokens(one) if has_margin else one.context_tokens for one in requests)
        return needed + (self._replica.kv_correction if self._replica.running else 0) <= self._spot_kv_tokens

    def _keeps_rates(self, *requests: ScheduledRequest, has_margin: bool = True) -> bool:
        if not ((latency := self._replica.latency) and self._seats):
            return True
        tokens = sum(self._likely_tokens(one) if self._at_full_size else one.context_tokens for one in requests)
        for booking, seat in self._seats.items():
            least = stream_tokens(seat, self._route.context) if self._at_full_size else 0
            idle = least or self._replica.idle_bookings.recent_context_tokens(booking)
            tokens += self._seat_tokens(booking, idle=idle, least=least)
        sequences = sum(one.slots for one in requests) + sum(seat.streams for seat in self._seats.values())
        margin = DECODE_MARGIN if has_margin and not self._at_full_size else 1
        fastest = max(seat.tokens_per_s for seat in self._seats.values())
        return latency.step_s(sequences, tokens, self._now_s) * margin <= 1 / fastest

    def _is_long_class_full(self, request: ScheduledRequest) -> bool:
        """Long requests get part of the slots and half of the KV memory, but one of them may always run."""
        long = [request, *(other for other in self._running if other.is_long)]
        if len(long) == 1:
            return False
        is_beyond_slots = sum(one.slots for one in long) > (self._route.long_slots or self._slots * 3 // 4)
        return is_beyond_slots or sum(map(self._likely_tokens, long)) > self._spot_kv_tokens / 2


def _is_turn_to_block(turn_s: float, now_s: float) -> bool:
    """A large request could wait for ever behind small ones, so they may not pass it for `turn_s` at a time.

    They pass in between, since what the large one needs may never come.
    """
    return now_s % (turn_s + TURN_S) < turn_s


def spot_obstacle(request: ScheduledRequest, replica: ReplicaState, route: Route, now_s: float) -> Obstacle | None:
    """Returns what keeps a spot request from the replica, or None if it may start, if need be on borrowed capacity."""
    if not replica.info.bookings:
        return SpotCapacity(replica, route, now_s).obstacle(request)
    may_borrow, lent = (
        replica.idle_bookings.may_lend and replica.can_preempt(request),
        replica.idle_bookings.lent(now_s),
    )
    if not may_borrow and (found := SpotCapacity(replica, route, now_s, at_full_size=True).obstacle(request)):
        return found._replace(lets_borrowers_pass=True)
    if (found := SpotCapacity(replica, route, now_s).obstacle(request)) and lent:
        despite_lending = SpotCapacity(replica, route, now_s, lent).obstacle(request)
        found = despite_lending or (None if _borrowing_pays_off(request, replica, min(lent.values()), now_s) else found)
    if found or not replica.latency:
        return found
    if not (guard := SeatGuard(replica, now_s)).admits_spot(request):
        return Obstacle("seat_speed", _is_turn_to_block(PATIENCE_S if request.overflow else TURN_S, now_s))
    return Obstacle("seat_speed", False) if guard.expects_seat_request(request) else None


def fits_own_stream(
    request: ScheduledRequest, replica: ReplicaState, booking: PublishedBooking, route: Route, now_s: float
) -> bool:
    """Tells whether a request beyond its seat's terms can use the seat's idle stream with no other seat suffering."""
    assert booking.seat
    excess = request.input_tokens - (booking.seat.prompt_tokens or request.input_tokens)
    capacity = SpotCapacity(replica, route, now_s, at_full_size=True)
    if excess > 0 and capacity.obstacle(request.fresh_copy(slots=0, input_tokens=excess)):
        return False
    return not replica.latency or SeatGuard(replica, now_s).admits_beyond_terms(request, booking)


def requests_to_preempt(replica: ReplicaState, route: Route, now_s: float) -> Iterator[ScheduledRequest]:
    """Yields the spot requests that bookings cannot now afford. Preempt each before taking the next."""
    if replica.latency:
        yield from SeatGuard(replica, now_s).prompts_to_abort()
    capacity = SpotCapacity(replica, route, now_s, replica.idle_bookings.lent(now_s))
    for borrower in replica.borrowers:
        if replica.used_slots <= replica.info.slots and not capacity.is_exceeded():
            return
        yield borrower


def _borrowing_pays_off(request: ScheduledRequest, replica: ReplicaState, idle_s: float, now_s: float) -> bool:
    """Tells whether a larger batch, for the rest of the idle spell, saves more time than a repeated prefill costs.

    The spell is guessed from the seat's recent ones, so a seat that is back every few seconds lends little.
    """
    if not (replica.latency and (others := replica.spot_slots_used)):
        return True  # Whatever the request generates is more than the replica would have generated without it.
    model, batch = replica.latency.model, others + request.slots
    step_s, prefill_s = replica.latency.current_step_s(now_s, request), model.prefill_s(request.input_tokens)
    decode_s = min(request.max_tokens or ANSWER_TOKENS, ANSWER_TOKENS) * step_s / batch
    steps = idle_s * decode_s / (decode_s + prefill_s) / step_s  # For the rest of the time the engine reads prompts.
    unborrowed = max(1, min(others, replica.spot_slots()))
    saved_s = model.step_s(unborrowed) / unborrowed - (model.step_s(batch) - model.step_s(batch - 1))
    return steps * saved_s >= BORROWING_MARGIN * model.prefill_s(
        request.input_tokens + min(steps, decode_s / step_s * batch / 2)
    )


def refusal_if_unschedulable(
    request: ScheduledRequest, route: Route, replicas: ReplicaSet, bookings: BookingIndex
) -> Refusal | None:
    """Returns a refusal if no wait would get the request its slots."""
    if request.lora:
        lora = next((lora for lora in route.loras.values() if lora.key == request.lora), None)
        if problem := lora.problem if lora else "The adapter was removed or replaced during this request.":
            return Unavailable("model_unavailable", problem)
    if name := request.only_replica:
        if request.lora and (replica := replicas.get(name)) and not request.may_use(replica.info):
            return Unavailable("model_unavailable", f"{name} has not loaded that adapter.")
        replica = replicas.get(name)
        if not (replica and replica.can_answer):
            return Unavailable("model_unavailable", f"{name} is not answering.")
        if request.tenant == OPERATOR_TENANT and replica.info.is_untrusted:
            message = f"{name} is on an untrusted host, which gets only the prompts of tenants that have opted in."
            return Forbidden("untrusted_host", message, param="x-slotbook-replica")
        is_booked = request.tenant == OPERATOR_TENANT and not replica.serves(SPOT_QUEUE)
        return Unavailable("device_booked", f"{name} is booked whole.") if is_booked else None
    queue_id, problem = bookings.queues_for(request)[0], route.problem_for(opted_in=request.is_opted_in)
    if queue_id == SPOT_QUEUE:
        expects_no_replica = bool(problem) and not bookings.upcoming(request)
    else:
        sizes = seat_streams(queue_id) or [replica.info.slots for replica in replicas if replica.serves(queue_id)]
        if sizes and request.slots > max(sizes):
            booked = "seat" if seat_streams(queue_id) else "booked replica"
            message = f"This request needs {request.slots} streams at once, and your {booked} has {max(sizes)}."
            return Invalid("too_many_sequences", message, param="n")
        expects_no_replica = all(map(bookings.is_down, queue_id))
    # An answer that has begun waits even for a replica that is down.
    usable = (replica for replica in replicas if request.is_resumed or (replica.can_answer and not replica.is_rejected))
    if request.is_batch or not expects_no_replica:  # A batch has hours in which a replica may come.
        return None
    if any(r.serves(queue_id, request) and request.may_reach(r.info) for r in usable):
        return None
    reasons = [*bookings.why_down(request), problem if queue_id == SPOT_QUEUE else None]
    return Unavailable("model_unavailable", " ".join(filter(None, reasons)))
