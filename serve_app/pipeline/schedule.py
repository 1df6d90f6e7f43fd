"""Step 3: gets slots on a replica for each attempt of a run, and gives them back.

The decisions are made in `serve_app/scheduler`, by the gateway that holds the replica, which may be a peer. This module
asks the right gateways in turn, and waits.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from cluster.common.errors import Moved, Refusal, Unavailable
from cluster.perf.seat_capacity import ANSWER_TOKENS
from cluster.protocol.snapshot import ANY_WEIGHTS
from serve_app.common.prompts import PromptCount
from serve_app.common.request_record import AttemptRecord, RequestRecord
from serve_app.common.streams import TokenCount
from serve_app.pipeline.context import RunContext
from serve_app.pipeline.fallback import Fallbacks
from serve_app.pipeline.reserve import Reservation
from serve_app.pipeline.settle import Meter
from serve_app.routing.dispatcher import device_booked, resume_timeout
from serve_app.routing.request_handle import Interrupt
from serve_app.routing.router import SlotLease
from serve_app.scheduler.queues import SPOT_QUEUE, is_open_to
from serve_app.scheduler.request import OPERATOR_TENANT, QueueReason, ScheduledRequest

_MOST_RECORDED_ATTEMPTS = 16
"""A record keeps the first attempts, and the last."""


@dataclass
class RunScheduler:
    """Keeps one run's place in a queue, or its lease on slots."""

    _run: RunContext
    _reservation: Reservation
    _meter: Meter
    _interrupt: Interrupt
    _on_queued: Callable[[], None] | None

    _lease: SlotLease | None = None
    _prompt = PromptCount(0, 1)
    _earlier_reason: QueueReason = "none"
    _earlier_output_tokens = 0
    _was_preempted_by_booking = False

    def __post_init__(self) -> None:
        run = self._run
        self.request = self._first_request(time.monotonic())
        """The scheduler's view of the present attempt. Each attempt has its own."""
        may_fall_back = run.route.fallbacks and not (
            run.options.replica or run.options.booking or run.demand.has_token_ids
        )
        self.fallbacks = Fallbacks(run, run.route) if may_fall_back else None
        run.options.record._so_far = self._record_so_far

    def _first_request(self, arrived_s: float) -> ScheduledRequest:
        caller, demand, options = self._run.caller, self._run.demand, self._run.options
        deadline, latest = options.batch_deadline, self._run.gateway.dispatcher.latest(caller)
        return ScheduledRequest(
            caller.tenant or OPERATOR_TENANT,
            demand.slots,
            arrived_s,
            caller.key,
            weight=caller.weight,
            input_tokens=demand.input_tokens,
            max_tokens=demand.max_tokens,
            input_error=1,
            prefix_hashes=demand.prefix_hashes,
            conversation=None if deadline else demand.conversation,  # A batch goes wherever there is room.
            cache_key=None if deadline else demand.cache_key,
            only_replica=options.replica,
            only_booking=options.booking,
            avoid=frozenset() if options.replica else demand.unsuitable,
            can_continue=demand.can_continue and options.may_continue and not options.replica,
            lora=lora.key if (lora := self._run.route.lora) else None,
            keep_in_cluster=latest.keep_in_cluster,
            untrusted_hosts=self._run.gateway.dispatcher.has_opted_in(caller.key),
            deadline_s=arrived_s + (deadline - self._run.admitted_at).total_seconds() if deadline else None,
        )

    @property
    def is_booked(self) -> bool:
        """A booking may cover the request. Only the gateway that holds the booked replica can say for sure."""
        return bool(self.request.only_booking) or self._run.gateway.router.is_booked(
            self._run.route.model, self.request
        )

    @property
    def queue_reason(self) -> QueueReason:
        """The latest reason for which the run had to wait."""
        if self.request.reason != "none":
            return self.request.reason
        return "balance" if self._reservation.has_waited else self._earlier_reason

    @property
    def has_changed_replica(self) -> bool:
        """A replica has failed the run, which was then sent to another."""
        return bool(self.request.avoid - self._run.demand.unsuitable)

    async def count_prompt(self) -> None:
        """Counts the prompt's tokens. The request has already arrived, so any wait for that counts as its own."""
        run = self._run
        run.demand, self._prompt = await run.handler.count_prompt(run.gateway, run.route)
        self.request.input_tokens, self.request.input_error = self._prompt
        too_short = self._replicas_too_short() if len(run.route.replicas) > 1 else None
        if too_short and not (run.options.replica or self.is_booked):
            run.demand = run.demand._replace(unsuitable=run.demand.unsuitable | too_short)
            self.request.avoid |= too_short

    def _replicas_too_short(self) -> frozenset[str]:
        """Returns the engines that may lack the context for the prompt and an answer, if another replica has more."""
        run, request = self._run, self.request
        answer = min(request.max_tokens or ANSWER_TOKENS, ANSWER_TOKENS)
        needed = request.input_tokens * (1 + request.input_error) + answer
        if not (
            short := [one for one in run.route.replicas if not one.is_provider and (one.context or needed) < needed]
        ):
            return frozenset()
        usable = (
            replica.context or needed
            for replica in run.route.replicas
            if replica.state == "ready" and is_open_to(replica, SPOT_QUEUE) and request.may_use(replica)
        )
        longest = max(usable, default=0)
        return frozenset(replica.id for replica in short if (replica.context or 0) < longest)

    async def schedule(self) -> SlotLease:
        """Waits until the present attempt has its slots. It raises a refusal if it cannot have them."""
        try:
            lease = await self._wait_for_slots()
        except Refusal as refusal:
            if self._was_preempted_by_booking and refusal.code == "model_unavailable":
                raise device_booked() from None
            raise
        if self.request.booking is None:
            await self._reservation.hold_balance()  # Its booking may have ended while it waited.
        return lease

    def prepare_next_attempt(self, count: TokenCount | None, *, is_resumed: bool, avoid_replica: bool) -> None:
        """Makes the request for the attempt that follows the tokens in `count`, which become part of its prompt."""
        self.record_attempt()
        last, demand, generated = self.request, self._run.demand, count.output_tokens if count else 0
        self._earlier_output_tokens, self._was_preempted_by_booking = generated, last.preempted_for == "booking"
        waited_s = last.granted_s - last.arrived_s if last.is_resumed else 0
        # A replica that failed a resumed request earlier may be all that is left.
        avoided = demand.unsuitable if is_resumed else last.avoid
        weights_id = last.granted_replica.weights_id if last.weights_id in (None, ANY_WEIGHTS) else last.weights_id
        prompt = PromptCount(count.input_tokens, 0) if count and not count.estimated else self._prompt
        self.request = last.fresh_copy(
            arrived_s=time.monotonic() - waited_s if is_resumed and not last.is_batch else last.arrived_s,
            input_tokens=prompt.tokens + generated,
            input_error=prompt.error,
            max_tokens=demand.max_tokens and demand.max_tokens - generated,
            avoid=last.avoid | {last.granted_replica.id} if avoid_replica else avoided,
            weights_id=weights_id if count else None,
            is_resumed=is_resumed,
            preemptions=last.preemptions + (last.preempted_for in ("lending", "batch")),
        )

    async def begin_again(self) -> None:
        """Makes the first request for the model that the run has fallen back to. Its wait so far still counts.

        A booking of that model is judged only by the time from now.
        """
        run, last, now_s = self._run, self.request, time.monotonic()
        self._earlier_output_tokens, self._was_preempted_by_booking = 0, False
        # The last request is replaced first, since the model may refuse the next two steps.
        self.request = self._first_request(now_s - ((last.granted_s or now_s) - last.arrived_s))
        run.demand = run.handler.demand(run.route)
        self.request = self._first_request(now_s if self.is_booked else self.request.arrived_s)
        await self.count_prompt()

    def record_attempt(self) -> None:
        """Adds the present attempt, which has ended, to the request's record."""
        self._run.options.record.attempts = self._attempts()

    def require_time_left(self) -> None:
        """Bounds the wait where no queue does: when a peer is out of reach, or a replica says to try later."""
        run, dispatcher, request = self._run, self._run.gateway.dispatcher, self.request
        bound_s = dispatcher.longest_wait_s(request, self.queue_reason, in_background=run.options.in_background)
        if time.monotonic() - request.arrived_s > bound_s:
            if request.is_resumed:
                raise resume_timeout(run.route.model, bound_s)
            message = f"No node that serves {run.route.model} took this request in {bound_s:g} s. Try again shortly."
            raise Unavailable("node_unreachable", message)

    async def release_early(self) -> None:
        """Gives back the slots, or the place in a queue, of an attempt that did not end the answer."""
        self._earlier_reason, self._reservation.has_waited = self.queue_reason, False
        self.request.used = self.request.used_so_far
        if releasing := self._close_lease():
            await asyncio.wait([releasing])
        self.request.keep_in_cluster = self._run.gateway.dispatcher.latest(self._run.caller).keep_in_cluster
        self.request.untrusted_hosts = self._run.gateway.dispatcher.has_opted_in(self.request.key)

    async def release(self) -> None:
        """Gives back the slots and the rate limits when the answer has ended, however it ended.

        Other gateways know before this returns, and so before the client's next request.
        """
        request, count, has_failed = self.request, self._run.handler.count(), self._run.outcome == "failed"
        self.record_attempt()
        used_tokens, self._run.options.record._so_far = None, None
        if count:
            prefilled = 0 if request.is_resumed else count.input_tokens - count.cached_tokens
            request.used = (prefilled, count.output_tokens - self._earlier_output_tokens)
            used_tokens = count.input_tokens + count.output_tokens
            if request.replica and request.progress.is_done and not count.estimated:
                counter = self._run.gateway.prompt_counter
                request.cached_tokens = counter.cached(request.replica.id, request.cached_tokens)
        else:
            request.used = (0, 0) if has_failed else request.used
            if request.replica:
                used_tokens = 0 if has_failed else self._run.demand.input_tokens
        releasing = (self._close_lease(), self._reservation.release_rate_limits(used_tokens))
        if any(releasing):
            await asyncio.wait(filter(None, releasing))

    async def _wait_for_slots(self) -> SlotLease:
        while True:
            withdrawing = None
            try:
                lease = await self._enter_a_queue()
                if self._on_queued:
                    self._on_queued()
                if self.fallbacks and not self.request.is_decided:
                    withdrawing = asyncio.create_task(self.fallbacks.withdraw_for_room(lease))
                await lease.wait_for_slots()
                return lease
            except Moved:  # Another model or another gateway has capacity, so the request goes to its queue.
                if withdrawing and withdrawing.done():
                    raise
                await self.release_early()
                self.request = self.request.fresh_copy(moves=self.request.moves + 1)
                self.require_time_left()
            finally:
                if withdrawing:
                    withdrawing.cancel()

    async def _enter_a_queue(self) -> SlotLease:
        """Enters under a booking if some gateway agrees that one covers it, and otherwise as spot work."""
        router, model, request = self._run.gateway.router, self._run.route.model, self.request
        for node in router.nodes_for(model, request) if self.is_booked and not request.is_batch else ():
            if lease := await self._enter_at(node):
                return lease
        request.pays_per_token = True
        if not request.is_batch:  # That holds money only once it has slots, and only if they are not its booking's.
            await self._reservation.hold_balance()
        lease = await self._enter_at(router.nodes_for(model, request)[0])
        assert lease is not None
        return lease

    async def _enter_at(self, node: str) -> SlotLease | None:
        run = self._run
        run.gateway.require_accepting(booked=not self.request.pays_per_token)
        lease = self._lease = run.gateway.router.open(node, run.route.model, self.request, self._interrupt)
        if await lease.enter(self._interrupt, self._become_spot, in_background=run.options.in_background):
            return lease
        self._close_lease()
        return None

    def _become_spot(self) -> None:
        """The booking has ended under the running request, so the rest of it is paid for, or else cut off."""
        self._meter.note_booking_end(self.request, self._run.handler.count())
        self._reservation.hold_after_booking(self._interrupt)

    def _attempts(self) -> Sequence[AttemptRecord]:
        """Returns the attempts for the request's record, with the present one if it has waited or got slots."""
        request, record = self.request, self._run.options.record
        earlier, replica, arrived_s = record.attempts, request.replica, record._arrived_s
        reason = request.reason if earlier else self.queue_reason
        if not replica and reason == "none":
            return earlier
        present = AttemptRecord(
            self._run.route.model,
            replica.id if replica else None,
            request.tier if replica else None,
            reason,
            earlier[-1].ended_s if earlier else request.arrived_s - arrived_s,
            request.granted_s - arrived_s if replica else None,
            time.monotonic() - arrived_s,
            request.preempted_for,
        )
        return (*earlier[: _MOST_RECORDED_ATTEMPTS - 1], present)

    def _record_so_far(self) -> RequestRecord:
        record, count = self._run.options.record, self._run.handler.count()
        tokens: dict[str, Any] = {"input_tokens": count[0], "output_tokens": count[1]} if count else {}
        return replace(record, model=self._run.route.model, attempts=self._attempts(), **tokens)

    def _close_lease(self) -> asyncio.Future[None] | None:
        lease, self._lease = self._lease, None
        return self._run.gateway.router.close(lease) if lease else None
