"""Step 4: sends a request to the replica that it was given, and passes the answer on to the client.

Most runs need one attempt. If one is preempted or breaks off, this module decides whether another follows.
"""

import asyncio
import time
from dataclasses import dataclass, field
from functools import partial

from cluster.common.errors import Busy, Invalid, OutOfFunds, Refusal, ReplicaFailed
from cluster.protocol.snapshot import Replica
from serve_app.common.refused_fields import refused_field
from serve_app.common.replica_errors import CONNECTION_ERRORS, FORMAT_ERRORS, UNSENT_ERRORS, ReplicaNotReady, broken_off
from serve_app.common.upstream_response import UpstreamResponse
from serve_app.pipeline.authorise import poisoned
from serve_app.pipeline.context import RunContext
from serve_app.pipeline.handler import Attempt
from serve_app.pipeline.reserve import Reservation
from serve_app.pipeline.schedule import RunScheduler
from serve_app.pipeline.settle import Meter, overflow_header
from serve_app.routing.router import SlotLease
from serve_app.scheduler.request import ScheduledRequest

_MOST_UNANSWERED = 3
"""The most failed attempts of a request that has produced nothing."""
_MOST_CRASHES = 4
"""A stream gets one more, so that it outlasts another prompt that crashes its engine. An engine restarts five times."""
_MOST_BATCH_CRASHES = 2
"""A batch's requests all meet the same crashes, so its runner soon tries each alone to find the cause."""
_BRIEF_S = 10
_MOST_FAILURES = 10
_MOST_REVISIONS = 6
_UNTOUCHED_S = 1
"""A connection that fails this soon may have been closed before the request came."""
_BACK_OFF_S, _LONGEST_BACK_OFF_S = 0.5, 4
"""The wait grows with each failure in a row, since a dying engine answers with failures for a few seconds."""


class RetryBudget:
    """Bounds how often a run is tried again, since the run may itself be what crashes the engines."""

    def __init__(self, *, is_batch: bool = False) -> None:
        self._is_batch = is_batch
        self._failures = 0
        self._crashed: set[tuple[str, int]] = set()
        self._has_answered = False

    def note_failure(self, crashed: Replica | None, *, answered: bool) -> None:
        self._failures += 1
        self._has_answered |= answered
        if crashed and not crashed.is_untrusted:  # By feigning crashes, a host could have a request refused everywhere.
            self._crashed.add((crashed.id, crashed.generation))

    def renew(self) -> None:
        """Gives a fallback its own attempts. The engines that crashed still count against the request."""
        self._failures, self._has_answered = 0, False

    @property
    def is_poison(self) -> bool:
        """So many engines crashed under the request that it is taken to be the cause."""
        most = _MOST_CRASHES if self._has_answered else _MOST_UNANSWERED
        return len(self._crashed) >= (_MOST_BATCH_CRASHES if self._is_batch else most)

    @property
    def is_used_up(self) -> bool:
        return self.is_poison or self._failures >= (_MOST_FAILURES if self._has_answered else _MOST_UNANSWERED)


@dataclass
class Relay:
    """Makes the attempts of one run."""

    _run: RunContext
    _reservation: Reservation
    _scheduler: RunScheduler
    _meter: Meter

    retries: RetryBudget = field(default_factory=RetryBudget)
    _answered: ScheduledRequest | None = None
    """The request of the last attempt that got a status from its replica."""
    _gave_way_on: tuple[Replica, ...] = ()
    """A batch's request was preempted soon after it reached these engines, and so would not have seen them crash."""
    _failures_in_a_row = 0
    _pause: asyncio.Task[None] | None = None
    """The task tells the client of a pause, and is kept for as long as that lasts."""
    _paused_since_s = 0.0

    async def attempt(self, lease: SlotLease) -> bool:
        """Returns True if the answer is whole, and False if another attempt is to follow. Otherwise it raises."""
        if self._gave_way_on:
            self._count_unseen_crashes()
        if not lease.is_current:
            await self._after_lost_connection(lease, was_sent=False)
            return False
        cap = None if lease.request.booking else self._reservation.token_cap(self._meter.free_output_tokens)
        try:
            await self._relay_with_revisions(lease, cap)
        except CONNECTION_ERRORS as error:
            await self._after_lost_connection(lease, was_sent=not isinstance(error, UNSENT_ERRORS))
        except Invalid as refusal:
            if lease.request.weights_id:  # It is the continuation that was refused, not what the client sent.
                raise broken_off() from refusal
            raise
        except (ReplicaFailed, Busy) as failure:
            await self._after_failure(lease, failure)
        except FORMAT_ERRORS as error:
            malformed = ReplicaFailed("replica_failed", "The replica's answer is not in OpenAI's form.")
            if self._run.handler.count():  # Nobody can say how much of the answer went out.
                raise malformed from error
            await self._after_failure(lease, malformed)
        else:
            if cap and lease.request.is_batch and (count := self._run.handler.count()) and count.output_tokens >= cap:
                # Nobody watches a batch, so an answer that money cut short would pass for the model's own.
                raise OutOfFunds("insufficient_quota", "Too little is left for the next answer to be whole.")
            return True
        return False

    async def fall_back(self, refusal: Refusal) -> None:
        """Begins the run again with the next model that takes the request, or raises why there is none."""
        run, scheduler = self._run, self._scheduler
        if not (fallbacks := scheduler.fallbacks):
            raise refusal
        route = fallbacks.after(refusal, scheduler.request)
        overflow_header(run, scheduler.request)  # A seat's statement counts what overflowed, whichever model answers.
        await scheduler.release_early()
        scheduler.record_attempt()
        self.end_pause()
        self.retries.renew()
        self._failures_in_a_row = 0
        self._meter.discard(scheduler.request)
        self._reservation.release_balance()
        run.route, run.last_replica = route, None
        run.handler.begin_again(fallbacks.name_for(route), route)
        try:
            await scheduler.begin_again()
        except Refusal as unsuitable:
            await self.fall_back(unsuitable)

    def headers(self) -> dict[str, str]:
        """Returns what is known so far of how the request runs. One that waits has no tier or replica yet."""
        run, request = self._run, self._scheduler.request
        known = {
            "x-slotbook-queue-reason": self._scheduler.queue_reason,
            "x-slotbook-gateway": run.gateway.directory.here,
            **run.limit_headers,
        }
        if not request.replica:
            return known
        place = {"x-slotbook-tier": request.tier, "x-slotbook-replica": request.replica.id}
        if run.fallback_reason:
            place["x-slotbook-fallback"] = run.fallback_reason
        return known | place | overflow_header(run, request)

    def end_pause(self) -> None:
        """Ends the time for which the answer is paused, because tokens have come or the run is over."""
        if self._pause:
            self._pause.cancel()
            self._pause = None
            self._meter.paused_s += time.monotonic() - self._paused_since_s

    async def _relay_with_revisions(self, lease: SlotLease, cap: int | None) -> None:
        """Sends the request again, in the same slots, for as long as the handler can cure what the replica refuses."""
        handler = self._run.handler
        path, body = handler.upstream_request(lease.request, cap)
        earlier, replica, upstreams = handler.count(), lease.request.granted_replica, self._run.gateway.upstreams
        if replica.is_provider:
            for known in upstreams.refusals.get(replica.address, {}).values():
                body = await handler.revise(body, known) or body
        for _ in range(_MOST_REVISIONS):
            try:
                return await self._relay(lease, path, body)
            except Invalid as refusal:
                if handler.count() != earlier or not (revised := await handler.revise(body, refusal)):
                    raise
                body = revised
                # The message alone is not believed, since it may quote a tenant's request.
                if refusal.param and refusal.param == refused_field(refusal):
                    upstreams.note_refusal(replica, refusal.param, refusal)
        return await self._relay(lease, path, body)

    async def _relay(self, lease: SlotLease, path: str, body: bytes) -> None:
        run, request = self._run, lease.request
        run.last_replica = request.granted_replica.id
        async with lease.post(path, body) as answer:
            self._answered = request
            if answer.status != 200:  # A refusal is a sign of life too.
                request.stall_detector.note_output(request, time.monotonic())
            after_write = partial(self._after_write, request, answer)
            attempt = Attempt(request, self.headers(), run.route.pace_seats, after_write, lease.note_cannot_continue)
            try:
                await run.handler.relay(answer, attempt)
            finally:
                if answer.status == 200 and request.granted_replica.cost:
                    self._meter.add_cost(request.granted_replica, run.handler.attempt_count())

    def _after_write(self, request: ScheduledRequest, answer: UpstreamResponse) -> None:
        self.end_pause()
        self._run.gateway.batch_reads(request, answer)

    async def _after_lost_connection(self, lease: SlotLease, *, was_sent: bool) -> None:
        """The cause is a crash or a preemption. The gateway that holds the replica says which when the lease ends."""
        run, request, replica = self._run, lease.request, lease.request.granted_replica
        is_untouched = request is not self._answered and (
            not was_sent or time.monotonic() - request.granted_s < _UNTOUCHED_S
        )
        if is_untouched or not replica.is_provider:
            lease.note_unreachable()
        was_drained = not is_untouched and run.gateway.router.is_draining(run.route.model, replica)
        await self._scheduler.release_early()
        if was_drained:  # The replica's time was up, which is no crash.
            request.preempted_for = request.preempted_for or "drain"
        if not request.preempted_for:
            crashed = replica if was_sent and not replica.is_provider else None
            self.retries.note_failure(crashed, answered=run.handler.count() is not None)
        elif request.preempted_for == "batch" and was_sent and time.monotonic() - request.granted_s < _BRIEF_S:
            self._gave_way_on = (*(one for one in self._gave_way_on if one.id != replica.id), replica)
        is_resumed = bool(request.preempted_for or request.is_resumed or not is_untouched)
        self._retry(request, broken_off(), is_resumed=is_resumed)

    def _count_unseen_crashes(self) -> None:
        """The check of a restarted engine preempts batch work, so a request could else crash it again for ever."""
        run, earlier = self._run, self._gave_way_on
        route = run.gateway.router.routes.get(run.route.model, run.route)
        generations = {replica.id: replica.generation for replica in route.replicas}
        restarted = [one for one in earlier if generations.get(one.id, one.generation) != one.generation]
        self._gave_way_on = tuple(one for one in earlier if one not in restarted)
        for replica in restarted:
            self.retries.note_failure(replica, answered=run.handler.count() is not None)
        if self.retries.is_poison:
            raise poisoned()

    async def _after_failure(self, lease: SlotLease, failure: Refusal) -> None:
        """The replica reported an error, so it is alive, or was a moment ago."""
        run, router, request = self._run, self._run.gateway.router, lease.request
        awaits_continuation = request.is_resumed and not request.progress.tokens
        lease.note_failure()
        # A 503 or 429 while a request waits to be continued uses up no attempt. Only the time bounds those.
        if not (awaits_continuation and isinstance(failure, ReplicaNotReady | Busy)):
            self.retries.note_failure(None, answered=run.handler.count() is not None)
        await self._scheduler.release_early()
        if awaits_continuation or (request.is_preemptible and run.handler.count()):
            self._retry(request, failure, is_resumed=True)
            self._failures_in_a_row = self._failures_in_a_row + 1 if awaits_continuation else 0
            await asyncio.sleep(min(_BACK_OFF_S * self._failures_in_a_row, _LONGEST_BACK_OFF_S))
            self._scheduler.require_time_left()
        elif self._scheduler.has_changed_replica or not router.has_another_replica(run.route.model, request):
            raise failure  # A request moves to another replica only once, since it may be what breaks them.
        else:
            is_resumed = request.is_resumed or request.progress.tokens > 0
            self._retry(request, failure, is_resumed=is_resumed, avoid_replica=True)

    def _is_fallback_better(self, failed: ScheduledRequest) -> bool:
        """A model with room is a better hope than the replica that has just failed, if there is no other."""
        fallbacks, run = self._scheduler.fallbacks, self._run
        if failed.preempted_for or not (fallbacks and fallbacks.has_room_for(failed)):
            return False
        return not run.gateway.router.has_another_replica(run.route.model, failed)

    def _retry(
        self, request: ScheduledRequest, failure: Refusal, *, is_resumed: bool, avoid_replica: bool = False
    ) -> None:
        """Prepares the next attempt, or raises `failure` if there can be none."""
        run = self._run
        if self.retries.is_used_up:
            raise poisoned() if self.retries.is_poison else failure
        if self._is_fallback_better(request) or not run.handler.rewind(request):
            raise failure
        self._meter.add_attempt(request, count := run.handler.count())
        if is_resumed and (request.preempted_for or not self._pause):
            run.gateway.metrics.note_interruption(run.route.model, request.preempted_for or "failure")
        if is_resumed and not self._pause:
            self._paused_since_s = request.progress.last_s if count and request.progress.tokens else request.granted_s
            self._pause = asyncio.create_task(run.handler.reply.note_pause())
        self._scheduler.prepare_next_attempt(count, is_resumed=is_resumed, avoid_replica=avoid_replica)
