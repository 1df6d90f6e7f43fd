"""Works out how much of one replica nobody else wants, which is the room for the tier `batch`.

The rest of the scheduler does not count batch work, and grants others what they would get without it. Batch work is
then preempted until it costs them no slot, no KV memory, next to nothing of a first token's time and little speed.
"""

import math
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from cluster.perf.seat_capacity import ANSWER_TOKENS
from cluster.perf.step_model import DECODE_MARGIN, StepModel
from cluster.protocol.snapshot import PublishedBooking
from cluster.protocol.verification import Profile
from serve_app.scheduler import constants
from serve_app.scheduler.replica_state import ReplicaState
from serve_app.scheduler.request import INTERNAL_TENANT, ScheduledRequest
from serve_app.scheduler.seat_guard import SeatGuard

_UNPROFILED = StepModel((0,), 0, 1 / constants.UNPROFILED_PREFILL_TOKENS_PER_S, 0, aborts_prefill=True)


class _CachedPrefix(NamedTuple):
    """A request that has ended left this many tokens in the prefix cache."""

    tokens: int
    ended_s: float
    is_batch: bool


class BatchRoom:
    def __init__(self, replica: ReplicaState) -> None:
        self.replica = replica
        self.crowded_since_s = math.inf
        """Another model has had requests on the same devices since this time."""
        self._model = _UNPROFILED
        self._profile: Profile | None = None
        self._next_prompt_s = -math.inf
        self._blocks: Counter[int] = Counter()
        """This many running requests have each block of a prompt. The engine holds it only once."""
        self._block_tokens: dict[int, int] = {}
        self._shared_tokens = 0
        self._cached: OrderedDict[Hashable, _CachedPrefix] = OrderedDict()
        """What has ended since the oldest prompt that is kept cached for its tenant's next turn, in that order."""

    # These methods decide whether a request starts.

    def is_lent_to(self, request: ScheduledRequest, now_s: float) -> bool:
        """A device that another tenant has booked whole takes batch work only while that lends it."""
        whole = (one for one in self.replica.info.bookings if not (one.seat or one.is_for(request.tenant, request.key)))
        return all(booking.id in self.replica.idle_bookings.lent(now_s) for booking in whole)

    def covers(self, request: ScheduledRequest, booking: PublishedBooking) -> bool:
        """A seat makes as many requests free at a time as it has idle streams. They take nothing of its terms."""
        if booking not in self.replica.info.bookings:
            return False
        used = self.replica.used_under(booking) + sum(one.slots for one in self.replica.batch if one.booking == booking)
        return not booking.seat or used + request.slots <= booking.seat.streams

    def fits(self, request: ScheduledRequest, context: int, now_s: float) -> bool:
        """Tells whether there are slots and KV memory for the request."""
        replica, slots = self.replica, self.replica.batch_slots + request.slots
        theirs = (one for one in replica.info.bookings if not one.is_for(request.tenant, request.key))
        is_kept = any(booking.seat and not booking.lends for booking in theirs)
        if slots > (replica.spot_slots_free() if is_kept else replica.info.slots - replica.used_slots):
            return False
        if replica.info.charges:  # What is preempted there is still paid for, so others find slots without that.
            return not replica.batch or slots <= replica.info.slots // 2
        kept_tokens = self._kept_tokens(now_s)
        if not (replica.info.kv_tokens or kept_tokens) or not (replica.batch or replica.running or kept_tokens):
            return True
        shared = sum(self._block_tokens.get(block, 0) for block in request.prefix_hashes) * replica.prefixes.has_cache
        # The running answers are at all stages, so they never need the memory for all that they have yet to say.
        growth = sum(map(_tokens_to_come, (request, *replica.batch))) * constants.BATCH_GROWTH_SHARE
        needed = self._held_tokens() + kept_tokens + request.input_tokens - shared + growth
        return needed <= (replica.info.kv_tokens or replica.info.slots * context)

    def may_read(self, request: ScheduledRequest, now_s: float) -> bool:
        """Tells whether the request's prompt may start, for what it would cost those who are here or may come."""
        replica, model = self.replica, self.model
        if replica.info.charges:
            return True
        if others := self._others():
            is_due = now_s >= self._next_prompt_s and all(one.progress.tokens for one in others)
            reading_s = model.prefill_s(request.input_tokens, replica.prefixes.cached_tokens(request))
            if not is_due or reading_s > constants.BATCH_STALL_S or self._slows(others, now_s, request):
                return False
        if replica.latency and not SeatGuard(replica, now_s).admits_beyond_terms(request, None):
            return False
        ahead = [] if model.aborts_prefill else [one for one in replica.batch if not one.progress.tokens]
        unstoppable_s = sum(model.abort_s(one.input_tokens) for one in (request, *ahead))
        if unstoppable_s <= constants.BATCH_UNSTOPPABLE_S:
            return True
        quiet_s = min(constants.BATCH_QUIET_FACTOR * unstoppable_s, constants.BATCH_QUIET_S)
        return not (ahead or others) and now_s - replica.wanted_s >= quiet_s

    # These methods decide who is preempted.

    def victims(self, max_pauses: int, now_s: float) -> Iterator[ScheduledRequest]:
        """Yields the requests that are in others' way. Preempt each before taking the next.

        Prompts go first, and then the newest answers. The oldest answer is spared for mere speed once it has been
        preempted `max_pauses` times, so that one which must begin again each time is finished in the end.
        """
        replica = self.replica
        if replica.info.bookings:
            for request in list(replica.batch):
                if not self.is_lent_to(request, now_s):
                    yield request
        if not replica.running:
            return
        others = self._others()
        for request in sorted(replica.batch, key=lambda one: (bool(one.progress.tokens), -one.arrived_s)):
            if replica.used_slots + replica.batch_slots > replica.info.slots:
                yield request
            elif replica.info.charges or not others:
                return
            elif self._held_tokens() > (replica.info.kv_tokens or math.inf) or self._endangers(others, now_s):
                yield request
            elif not (self._delays(others) or self._slows(others, now_s)):
                return
            elif not request.progress.tokens:
                if self.model.aborts_prefill:  # Otherwise the engine would read it all the same.
                    yield request
            elif len(replica.batch) > 1 or request.preemptions < max_pauses:
                yield request

    # These methods follow what runs.

    def note_started(self, request: ScheduledRequest, now_s: float) -> None:
        reading_s = self.model.prefill_s(request.input_tokens, request.expected_cached_tokens)
        self._next_prompt_s = now_s + reading_s / constants.BATCH_READING_SHARE
        for block in request.prefix_hashes:
            tokens = self._block_tokens.setdefault(block, request.input_tokens // (len(request.prefix_hashes) + 1))
            self._shared_tokens += tokens * (block in self._blocks)
            self._blocks[block] += 1

    def note_left(self, request: ScheduledRequest, now_s: float) -> None:
        """Takes a request of any tier."""
        if request.is_batch:
            for block in request.prefix_hashes:
                self._blocks[block] -= 1
                if self._blocks[block]:
                    self._shared_tokens -= self._block_tokens[block]
                else:
                    del self._blocks[block], self._block_tokens[block]
            if self._cached:
                written = request.context_tokens - request.expected_cached_tokens
                self._cached[object()] = _CachedPrefix(written, now_s, is_batch=True)
        elif request.prefix_hashes and self.model.prefill_s(request.input_tokens) > constants.BATCH_UNSTOPPABLE_S:
            self._cached.pop(name := request.conversation or request.prefix_hashes[-1], None)
            self._cached[name] = _CachedPrefix(request.context_tokens, now_s, is_batch=False)
        self._forget_cached(now_s)

    @property
    def model(self) -> StepModel:
        if (profile := self.replica.info.profile) != self._profile:
            self._model, self._profile = StepModel.fit(profile) if profile else _UNPROFILED, profile
        return self._model

    def _others(self) -> list[ScheduledRequest]:
        return [request for request in self.replica.running if request.tenant != INTERNAL_TENANT]

    def _held_tokens(self) -> int:
        """Returns the KV memory that batch work holds, and that others hold or soon may."""
        replica = self.replica
        shared = self._shared_tokens * replica.prefixes.has_cache
        others = sum(request.context_tokens + _tokens_to_come(request) for request in replica.running)
        return sum(request.context_tokens for request in replica.batch) - shared + others

    def _kept_tokens(self, now_s: float) -> int:
        """Returns the memory that must be left alone, lest a conversation's next turn find its prefix evicted.

        An engine evicts what was freed first, so whatever was freed after that prefix counts too.
        """
        self._forget_cached(now_s)
        if not (self._cached and self.replica.prefixes.has_cache):
            return 0
        continued = {request.conversation for request in self.replica.running}
        return sum(cached.tokens for name, cached in self._cached.items() if name not in continued)

    def _forget_cached(self, now_s: float) -> None:
        while oldest := next(iter(self._cached.values()), None):
            if not oldest.is_batch and now_s - oldest.ended_s < constants.BATCH_KEEPS_PREFIX_S:
                return
            self._cached.popitem(last=False)

    def _step_s(self, *requests: ScheduledRequest) -> float:
        return self.model.step_s(sum(one.slots for one in requests), sum(one.context_tokens for one in requests))

    def _slows(self, others: list[ScheduledRequest], now_s: float, *added: ScheduledRequest) -> bool:
        step_s = self._step_s(*others, *self.replica.batch, *added)
        return step_s > constants.BATCH_SLOWDOWN * self._step_s(*others) or self._is_too_slow_for_seats(now_s, *added)

    def _is_too_slow_for_seats(self, now_s: float, *added: ScheduledRequest) -> bool:
        if not (latency := self.replica.latency):
            return False
        rate = max((request.seat.tokens_per_s for request in self.replica.running if request.seat), default=0)
        return latency.current_step_s(now_s, *added) * DECODE_MARGIN * rate > 1

    def _delays(self, others: list[ScheduledRequest]) -> bool:
        """Tells whether others' first tokens wait for batch prompts, or for what batch answers add to each step."""
        if not (unread := [one.input_tokens - one.expected_cached_tokens for one in others if not one.progress.tokens]):
            return False
        model, batch = self.model, self.replica.batch
        prompts = (one for one in batch if not one.progress.tokens) if model.aborts_prefill else ()
        ahead_s = sum(model.prefill_s(one.input_tokens) for one in prompts)
        # Each answer also takes the place of one of a step's prompt tokens.
        added_s = self._step_s(*others, *batch) - self._step_s(*others) + model.prefill_s(self.replica.batch_slots)
        return ahead_s + model.prefill_steps(sum(unread)) * added_s > constants.BATCH_DELAY_S

    def _endangers(self, others: list[ScheduledRequest], now_s: float) -> bool:
        """Tells whether a seat is too slow, or a first token is so late that some prediction must have been wrong."""
        unread = [request for request in others if not request.progress.tokens]
        step_s = self._step_s(*others)
        due_s = sum(self.model.first_token_s(one.input_tokens - one.expected_cached_tokens, step_s) for one in unread)
        waited_s = now_s - min((request.granted_s for request in unread), default=now_s)
        is_overdue = waited_s > due_s + constants.BATCH_UNSTOPPABLE_S and self.model.aborts_prefill
        return is_overdue or self._is_too_slow_for_seats(now_s)


def _tokens_to_come(request: ScheduledRequest) -> int:
    """Clients often allow far longer answers than they get."""
    allowed = request.max_tokens - request.progress.tokens if request.max_tokens else ANSWER_TOKENS
    return request.slots * max(0, min(allowed, ANSWER_TOKENS))
