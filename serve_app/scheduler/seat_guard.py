"""Decides, by the step model, when a prompt may start on a replica that has seats.

Reading a prompt holds up every running stream, and an answer may end at any token. So a prompt starts only once each
seat's stream is far enough ahead of its rate to sit through it. That holds for a seat's own prompts too, which wait in
order of arrival, but only for as long as their promised first tokens allow. A constant limit on spot streams would have
to allow for the worst burst of prompts. This needs no such reserve, so the engine can be busier.
"""

import math
from collections.abc import Iterator

from cluster.protocol.booking import Seat
from cluster.protocol.snapshot import PublishedBooking
from serve_app.scheduler.constants import JITTER_S, PATIENCE_S, QUICK_S, UNSEEN_TOKENS
from serve_app.scheduler.latency_estimator import Prefill
from serve_app.scheduler.replica_state import ReplicaState
from serve_app.scheduler.request import ScheduledRequest


class SeatGuard:
    """Answers for one replica at one moment."""

    def __init__(self, replica: ReplicaState, now_s: float) -> None:
        assert replica.latency
        self._replica, self._latency, self._now_s = replica, replica.latency, now_s
        self._backlog = replica.latency.backlog(now_s)

    def admits_spot(self, request: ScheduledRequest) -> bool:
        """A slow spot prompt starts alone, and if steps are slow too, only in an empty batch.

        Beside idle seats a second may wait at the engine, so that no step goes half full. It is cheap to preempt.
        """
        replica, backlog, step_s = self._replica, self._backlog, self._latency.current_step_s(self._now_s, request)
        is_idle = not any(replica.idle_bookings.is_in_use(one, self._now_s) for one in replica.info.bookings)
        may_queue = is_idle and len(self._latency.pending) == 1 and self._can_abort(request)
        is_crowded = (backlog.seconds and not may_queue) or (replica.spot_slots_used and 4 * step_s > QUICK_S)
        if is_crowded and backlog.plus(self._expected(request)).duration_s(step_s) + step_s > QUICK_S:
            return False
        return self.admits_beyond_terms(request, None)

    def admits_beyond_terms(self, request: ScheduledRequest, own: PublishedBooking | None) -> bool:
        """Tells whether all seats keep their rates through this prompt, and the others their first-token times."""
        replica, latency, backlog, now_s = self._replica, self._latency, self._backlog, self._now_s
        if replica.held:
            return False
        # A prompt that turns out not to be cached costs all of its time, unless it can be preempted once it is overdue.
        safe = unstoppable = latency.prefill(request, 0, now_s)
        if self._can_abort(request) and not own:
            unstoppable = Prefill(latency.model.abort_s(request.input_tokens), 1)
            safe = min(safe, self._expected(request).plus(unstoppable))
        step_s, tokens = latency.current_step_s(now_s, request), request.input_tokens
        likely = Prefill(latency.model.prefill_s(tokens, latency.cached_tokens(request)), 1)
        for other in (booking for booking in replica.info.bookings if booking != own):
            # Beside an idle seat the likely cost is enough, or a long conversation could never have its next turn.
            cost = unstoppable if replica.idle_bookings.is_in_use(other, now_s) else min(unstoppable, likely)
            if other.seat and backlog.plus(cost).duration_s(step_s) > self._first_token_slack_s(other.seat, step_s):
                return False
        return self._streams_sit_through(backlog.plus(safe), step_s, JITTER_S)

    def expects_seat_request(self, request: ScheduledRequest) -> bool:
        """Tells whether a slow prompt should wait, so that a seat which is about to ask gets a quick first token.

        Call it last, since its first yes starts the bounded delay.
        """
        replica, now_s = self._replica, self._now_s
        late_s = self._expected(request).duration_s(step_s := self._latency.current_step_s(now_s)) + step_s - QUICK_S
        if late_s <= 0:
            return False
        ending = {stream.booking.id for stream in replica.seat_requests if stream.booking and _is_ending(stream)}
        if replica.idle_bookings.expects_request(ending, late_s, now_s):
            replica.delaying_since_s = min(replica.delaying_since_s, now_s)
            if now_s - max(request.arrived_s, replica.delaying_since_s) < PATIENCE_S:
                return True
        replica.delaying_since_s = math.inf
        return False

    def admits_on_seat(self, request: ScheduledRequest) -> bool:
        """Tells whether a prompt may start on one of its seat's streams with no other stream suffering."""
        step_s, backlog = self._latency.current_step_s(self._now_s, request), self._backlog
        if backlog.steps > 1 and self._latency.model.prefill_per_step:
            # The engine might read it first, and its stream would then sit through the rest of the others.
            return False
        return self._streams_sit_through(backlog.plus(self._expected(request)), step_s, 0)

    def must_start(self, request: ScheduledRequest, within_s: float) -> bool:
        """Tells whether waiting longer risks a first token later than `within_s`, if all held prompts go first.

        So a request does not wait at all for a spot prompt that it would have to preempt in the end.
        """
        now_s, step_s = self._now_s, self._latency.current_step_s(self._now_s, request)
        read_s = sum(
            max(0, prompt.expected.duration_s(step_s) - (prompt.due_s - now_s))
            for other, prompt in self._latency.pending.items()
            if self._can_abort(other) and now_s <= prompt.due_s
        )
        prefill = self._backlog.plus(*map(self._expected, {request, *self._replica.held}))
        return now_s + prefill.duration_s(step_s) - read_s + step_s + QUICK_S >= request.arrived_s + within_s

    def prompts_to_abort(self) -> Iterator[ScheduledRequest]:
        """Yields the spot requests whose prompts are in a seat's way. Preempt each before the next."""
        latency, now_s = self._latency, self._now_s
        step_s, is_seat_behind = latency.current_step_s(now_s), False
        for place, (request, prompt) in reversed(list(enumerate(latency.pending.items()))):
            is_seat_behind |= request.seat is not None
            if not self._can_abort(request):
                continue
            backlog = latency.backlog(now_s)
            is_queued = place and self._replica.held and backlog.duration_s(step_s) > QUICK_S
            is_too_slow = now_s > prompt.due_s and not self._streams_sit_through(backlog, step_s, 0)
            if is_queued or ((is_seat_behind or is_too_slow) and prompt.worst.duration_s(step_s) > QUICK_S):
                yield request

    def _can_abort(self, request: ScheduledRequest) -> bool:
        """A request that has had no token can be begun again, even if its answer could not be continued."""
        return self._latency.model.aborts_prefill and request.may_restart and not request.stream_of

    def _expected(self, request: ScheduledRequest) -> Prefill:
        return self._latency.prefill(request, self._latency.cached_tokens(request), self._now_s)

    def _first_token_slack_s(self, seat: Seat, step_s: float) -> float:
        """Returns how long the seat's longest prompt can wait and still be answered in time."""
        return (seat.first_token_s or math.inf) - self._latency.model.first_token_s(seat.prompt_tokens or 0, step_s)

    def _streams_sit_through(self, prefill: Prefill, step_s: float, spare_s: float) -> bool:
        """Tells whether each seat's stream still has its rate at the end of this prefill, with some time to spare."""
        for stream in self._replica.seat_requests:
            assert stream.seat
            rate, progress = stream.seat.tokens_per_s, stream.progress
            lost_s = prefill.duration_s(step_s) - prefill.steps / rate
            ahead_s = progress.due_in_s(rate, self._now_s) - 1 / rate
            if not progress.is_done and (ahead_s < lost_s + spare_s if lost_s > 0 else ahead_s < -1 / rate):
                return False
        return True


def _is_ending(stream: ScheduledRequest) -> bool:
    return stream.progress.is_done or stream.progress.tokens + UNSEEN_TOKENS >= (stream.max_tokens or math.inf)
