"""One run, from top to bottom. Read `Run.execute` first: it names each step, and each step has a module beside this."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass

from cluster.common.chunks import Json
from cluster.common.errors import Abandoned, Refusal, Unavailable
from cluster.protocol.callers import Caller
from serve_app.common.bodies import JsonReply, within_if_waiting
from serve_app.common.errors import status_of, unexpected
from serve_app.common.streams import TokenCount
from serve_app.gateway.gateway import Gateway
from serve_app.pipeline.authorise import authorise, poison_list_key
from serve_app.pipeline.context import RunContext, RunOptions
from serve_app.pipeline.handler import Handler
from serve_app.pipeline.relay import Relay, RetryBudget
from serve_app.pipeline.reserve import Reservation
from serve_app.pipeline.schedule import RunScheduler
from serve_app.pipeline.settle import Meter, overflow_header, record_ending, settle

KEEP_ALIVE_S = 15
"""The longest silence of a stream. Proxies hang up after 30 s or more, and most refusals come well before."""


@dataclass
class Run:
    """One request to a model. A protocol calls `serve` if its client waits, and `execute` for a background run."""

    _gateway: Gateway
    _caller: Caller
    _handler: Handler
    _options: RunOptions

    _context: RunContext | None = None
    _deadline: asyncio.Timeout | None = None
    _keeping_alive: asyncio.Handle | asyncio.Task[None] | None = None
    """This is first the call of `_watch`, then the timer that it sets, and then the task of `_keep_alive`."""
    _wait_for_disconnect: Callable[[], Awaitable[object]] | None = None
    _disconnect: asyncio.Future[object] | None = None
    _interruption: Refusal | None = None
    _usage: Json | None = None
    """The usage that a `JsonReply` was given with its status."""
    refusal: Refusal | None = None
    """The refusal says why the answer is not whole, if it is not."""

    async def execute(
        self,
        on_queued: Callable[[], None] | None = None,
        before_settling: Callable[[], Awaitable[None]] | None = None,
        after_settling: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        """Takes the run through all of its steps, and writes all of the answer but its end to the handler's reply.

        Only the first step raises a refusal. A later failure is left in `self.refusal`, and the run is still settled.
        """
        # 1. Authorise: may this caller send this request to this model?
        run = self.authorise()

        reservation, meter = Reservation(run), Meter()
        scheduler = RunScheduler(run, reservation, meter, self.interrupt, on_queued)
        relay = Relay(run, reservation, scheduler, meter, RetryBudget(is_batch=scheduler.request.is_batch))
        self._gateway.runs_in_flight += 1
        try:
            try:
                # 2 to 4. Reserve, schedule and relay.
                await self._answer(run, reservation, scheduler, relay)
                if before_settling:
                    await before_settling()
            finally:
                # 5. Meter: add up the tokens, and set aside those that a booking covered.
                meter.add_attempt(scheduler.request, self._billable(run))

                # 6. Settle: charge for the rest, and write the usage down.
                await settle(run, reservation, meter, scheduler.request)
            if after_settling:
                await after_settling()
        finally:
            record_ending(run, meter, scheduler.request)  # No client waits for this.

    async def _answer(self, run: RunContext, reservation: Reservation, scheduler: RunScheduler, relay: Relay) -> None:
        """Gets the answer within the deadline, takes any error for the run's failure, and frees the slots."""
        self._keeping_alive = asyncio.get_running_loop().call_soon(self._watch, run, relay)
        try:
            async with asyncio.timeout(0 if self._interruption else None) as self._deadline:
                # 2. Reserve: count the prompt, take a share of the key's rate limits, and hold what the run could cost.
                await scheduler.count_prompt()
                await reservation.reserve(is_booked=scheduler.is_booked)

                while run.outcome != "completed":  # An attempt that is preempted or breaks off is followed by another.
                    try:
                        # 3. Schedule: wait for slots on a replica.
                        lease = await scheduler.schedule()

                        # 4. Relay: send the request there, and pass its answer on.
                        if await relay.attempt(lease):
                            run.outcome = "completed"
                    except Refusal as refusal:  # Another model may yet answer in this one's place.
                        await relay.fall_back(refusal)

                # The client can read the status while the slots are released and the run is settled.
                if isinstance(reply := self._handler.reply, JsonReply):
                    self._usage = self._handler.usage()
                    await reply.announce(self._usage)
        except TimeoutError:
            self.fail(self._interruption or self._time_limit(run)[1]())
        except Exception as error:
            self.fail(error)
        finally:
            self._keeping_alive.cancel()
            self._deadline = self._keeping_alive = None
            relay.end_pause()
            await scheduler.release()
        self.refusal = self.refusal and self.refusal.with_headers(overflow_header(run, scheduler.request))
        if relay.retries.is_poison and not scheduler.request.is_batch:
            await self._gateway.add_to_poison_list(poison_list_key(run.caller, run.handler))

    async def serve(self, wait_for_disconnect: Callable[[], Awaitable[object]]) -> None:
        """Executes the run for a client that waits for it, and ends the answer.

        The end is sent only once the run is settled, so that no whole answer goes unrecorded.
        """
        # Serve notices a disconnect too, but any client can switch that off with a header.
        self._wait_for_disconnect = wait_for_disconnect
        try:
            await self.execute(after_settling=self._end_answer)
        finally:
            if self._disconnect:
                self._disconnect.remove_done_callback(self._note_disconnect)
                self._disconnect.cancel()

    def authorise(self) -> RunContext:
        """Takes the first step, once. A background run takes it ahead of the others, before it stores anything."""
        self._context = self._context or authorise(self._gateway, self._caller, self._handler, self._options)
        return self._context

    def interrupt(self, refusal: Refusal) -> None:
        """Ends the answer from outside, whichever step it is in. The first reason that is given stands."""
        self._interruption = self._interruption or refusal
        if self._deadline and not self._deadline.expired():
            self._deadline.reschedule(0)

    def fail(self, error: Exception) -> None:
        """Marks the run as failed, or as abandoned if its own client ended it. This decides what it is charged."""
        run = self.authorise()
        run.outcome, run.error = "abandoned" if isinstance(error, Abandoned) else "failed", error
        self.refusal = error.with_headers(run.limit_headers) if isinstance(error, Refusal) else unexpected()

    def _watch(self, run: RunContext, relay: Relay) -> None:
        """Sets the deadline and watches the client. It runs once the run first waits, and so delays nothing."""

        def begin_keeping_alive() -> None:
            self._keeping_alive = loop.create_task(self._keep_alive(relay))

        loop = asyncio.get_running_loop()
        # Most runs end before they need it, and a timer costs much less than a task.
        self._keeping_alive = loop.call_later(KEEP_ALIVE_S, begin_keeping_alive)
        if self._deadline and not self._interruption:
            self._deadline.reschedule(loop.time() + self._time_limit(run)[0])
        if self._wait_for_disconnect:
            self._disconnect = asyncio.ensure_future(self._wait_for_disconnect())
            self._disconnect.add_done_callback(self._note_disconnect)

    async def _end_answer(self) -> None:
        reply, within_s = self._handler.reply, self._gateway.dispatcher.config.slow_reader_timeout.total_seconds()
        ending = reply.fail(self.refusal) if self.refusal else reply.finish(self._usage or self._handler.usage())
        with suppress(TimeoutError):  # The client may not be reading.
            await within_if_waiting(within_s, ending)
        if self.refusal and not reply.has_delivered:  # Only a keep-alive kept it from being the status.
            self._gateway.metrics.errors[status_of(self.refusal)] += 1

    def _time_limit(self, run: RunContext) -> tuple[float, Callable[[], Refusal]]:
        """Returns how long the run may take, and what makes its refusal if it takes longer."""
        limit_s, own_s = self._gateway.dispatcher.config.run_timeout.total_seconds(), self._options.timeout_s
        if deadline := self._options.batch_deadline:
            message = "The batch's time ran out before this request was answered."
            return (deadline - run.admitted_at).total_seconds(), lambda: Abandoned("batch_expired", message)
        if own_s and own_s < limit_s:
            message = f"The request ran past its own x-slotbook-timeout of {own_s:g} s."
            return own_s, lambda: Abandoned("deadline_exceeded", message)
        message = "The request ran past the operator's time limit. Ask for fewer tokens."
        return limit_s, lambda: Unavailable("run_timeout", message)

    async def _keep_alive(self, relay: Relay) -> None:
        """Breaks a silence at any step. It wakes about once in each `KEEP_ALIVE_S`, however many tokens pass."""
        reply, written_s = self._handler.reply, 0.0
        while True:
            if reply.written_s != written_s:
                due_s = reply.written_s + KEEP_ALIVE_S - time.monotonic()
            else:
                if not self._handler.count():  # Otherwise the attempt that began the answer has set them.
                    reply.headers = relay.headers()
                await reply.keep_alive()
                due_s = KEEP_ALIVE_S
            written_s = reply.written_s
            await asyncio.sleep(due_s)

    def _billable(self, run: RunContext) -> TokenCount | None:
        """Returns the run's tokens, less any that were held back from a client whom it then failed."""
        if (count := self._handler.count()) and run.outcome == "failed":
            return count._replace(output_tokens=count.output_tokens - count.held_tokens)
        return count

    def _note_disconnect(self, _: object) -> None:
        self.interrupt(Abandoned("disconnected", "The client has left."))
