"""Does for one pool what the dispatcher and the pipeline do: it wakes, times out, preempts and resumes requests."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from cluster.common.errors import Moved
from cluster.config.schema import GatewayConfig
from cluster.protocol.booking import Seat
from cluster.protocol.snapshot import PublishedBooking, Replica, Route
from loadtest.fake_clock.engine import Engine, Run
from loadtest.workload import BLOCK_TOKENS
from serve_app.common.prompts import BLOCK_BYTES
from serve_app.routing.upstreams import engine_priority
from serve_app.scheduler.pool import Pool
from serve_app.scheduler.request import ScheduledRequest

_READ_KV_USE_EVERY_S = 1
_HASHED_TOKENS = BLOCK_BYTES // 4
"""The pipeline hashes whole blocks of text, and a token of the workloads has four bytes."""


def booked_route(replica: Replica, context: int, seats: Mapping[str, Seat], *, lends: bool) -> Route:
    """Returns what the ledger would publish for a replica on which these tenants' seats are active."""
    bookings = tuple(PublishedBooking(name, name, True, seat=seat, lends=lends) for name, seat in seats.items())
    if seats:
        free = max(0, min(seat.batch for seat in seats.values()) - sum(seat.streams for seat in seats.values()))
        replica = replace(replica, bookings=bookings, spot_slots=free, spot_preempt_above=free)
    shape: dict[str, Any] = {"long_input": context // 2, "bookings": bookings, "covered": frozenset(seats)}
    return Route("m", context, replica.slots, replicas=(replica,), **shape)


def scheduled(run: Run, now_s: float, **fields: Any) -> ScheduledRequest:
    turn = run.turn
    starts = range(0, turn.prompt_tokens - _HASHED_TOKENS + 1, _HASHED_TOKENS) if turn.blocks else ()
    hashes = tuple(hash((run.tenant, turn.blocks[start // BLOCK_TOKENS], start)) for start in starts)
    known: dict[str, Any] = {
        "input_tokens": turn.prompt_tokens,
        "max_tokens": turn.answer_tokens,
        "prefix_hashes": hashes,
    }
    return ScheduledRequest(run.tenant, 1, now_s, **known | fields)


class Gateway:
    def __init__(
        self, engines: Sequence[Engine], route: Route, config: GatewayConfig, *, has_reports: bool = True
    ) -> None:
        """There is an engine for each replica. Without `has_reports` it tells nothing of cache hits or KV memory."""
        self._engines = {replica.id: engine for replica, engine in zip(route.replicas, engines, strict=True)}
        self._clock, self._config, self._has_reports = engines[0].clock, config, has_reports
        self.pool = Pool(route, config, self._clock.now_s)
        self.attempts: dict[Run, ScheduledRequest] = {}
        """Each run's latest attempt."""
        self.preempted: list[ScheduledRequest] = []
        self._runs: dict[ScheduledRequest, Run] = {}
        self._timers: set[float] = set()
        if has_reports:
            self._read_kv_use()

    def send(self, run: Run, **fields: Any) -> None:
        """Takes a client's request. `fields` replace what the pipeline would tell the scheduler of it."""
        self.enter(scheduled(run, self._clock.now_s, **fields), run)

    def withdraw(self, request: ScheduledRequest) -> Run:
        """Takes a waiting request away, for another node's gateway."""
        request.refuse(Moved.away())
        return self._release(request)

    def enter(self, request: ScheduledRequest, run: Run) -> None:
        now_s, self._runs[request], self.attempts[run] = self._clock.now_s, run, request
        request.entered_s, request.pays_per_token = now_s, request.is_batch or not self.pool.covers(request, now_s)
        self._wake(self.pool.enter(request, now_s))
        if not (request.is_decided or request.is_batch):
            self._wake([self.pool.preempt(one, "booking", now_s) for one in self.pool.victims() if one.is_preemptible])
            self._schedule()
            bound = self._config.resume_timeout if request.is_resumed else self._config.queue_timeout
            self._clock.after(request.arrived_s + bound.total_seconds() - now_s, self._time_out, request)

    def _schedule(self) -> None:
        self._wake(self.pool.schedule(self._clock.now_s))

    def _wake(self, decided: Iterable[ScheduledRequest]) -> None:
        for request in decided:
            self._clock.after(0, self._act_on, request)
        if (timer_s := self.pool.timer_s) and timer_s not in self._timers:
            self._timers.add(timer_s)
            self._clock.after(timer_s, self._on_timer, timer_s)

    def _on_timer(self, timer_s: float) -> None:
        self._timers.remove(timer_s)
        self._schedule()

    def _act_on(self, request: ScheduledRequest) -> None:
        if request not in self._runs:
            return
        run = self._runs[request]
        if request.refusal:
            if request.refusal.code == "internal_error":
                raise RuntimeError("The scheduler failed, and has logged why.")
            self._release(request).end(self._clock.now_s, request.refusal.code)
        elif request.preempted_for:
            self._resume(request)
        else:
            if not run.result.tier:
                run.result.tier, run.result.overflow = request.tier, request.overflow and request.overflow.reason
            engine = self._engines[request.granted_replica.id]
            engine.send(run, engine_priority(request), lambda: self._note_token(request, run))

    def _note_token(self, request: ScheduledRequest, run: Run) -> None:
        request.note_output(run.sequence.generated, self._clock.now_s)
        if run.sequence.generated == run.sequence.length:
            request.progress.finish(run.sequence.length)
            request.cached_tokens = run.sequence.cached_tokens if self._has_reports else None
            prefilled = run.sequence.prompt_tokens - (request.cached_tokens or 0)
            request.used = 0 if request.is_resumed else prefilled, run.sequence.length
            self._release(request)

    def _release(self, request: ScheduledRequest) -> Run:
        self.pool.leave(request, self._clock.now_s)
        self._schedule()
        return self._runs.pop(request)

    def _time_out(self, request: ScheduledRequest) -> None:
        if not request.is_decided:
            self._release(request).end(self._clock.now_s, "resume_timeout" if request.is_resumed else "queue_timeout")

    def _resume(self, request: ScheduledRequest) -> None:
        self.preempted.append(request)
        run, waited_s = self._release(request), request.granted_s - request.arrived_s if request.is_resumed else 0
        self._engines[request.granted_replica.id].batch.abort(run.sequence)
        resumed = request.fresh_copy(
            arrived_s=request.arrived_s if request.is_batch else self._clock.now_s - waited_s,
            input_tokens=run.turn.prompt_tokens + run.result.tokens if run.result.tokens else request.input_tokens,
            max_tokens=request.max_tokens and request.max_tokens - request.progress.tokens,
            is_resumed=True,
            preemptions=request.preemptions + (request.preempted_for in ("lending", "batch")),
        )
        self.enter(resumed, run)

    def _read_kv_use(self) -> None:
        for replica in self.pool.route.replicas:
            self.pool.replicas.note_kv_use(replica, self._engines[replica.id].batch.used_kv_tokens)
        self._clock.after(_READ_KV_USE_EVERY_S, self._read_kv_use)
