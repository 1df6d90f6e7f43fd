"""One gateway's work on one batch: it sends its share of the requests, ships their results, and stops when it must."""

import asyncio
import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from datetime import datetime, timedelta

from cluster.common.errors import Busy, Refusal, Unavailable
from cluster.common.event_loop import in_slices, within
from cluster.protocol.batches import BatchStop, BatchTerms
from cluster.protocol.callers import Caller
from serve_app.api.batches.running.backlog import Backlog
from serve_app.api.batches.running.order import RunOrder, plan_of, share_of
from serve_app.api.batches.running.request import BatchRequest, Endpoints, never_run
from serve_app.api.batches.running.results import LEDGER_WITHIN_S, Results
from serve_app.api.batches.store import DAMAGED
from serve_app.common.bodies import parse_aside
from serve_app.common.errors import unexpected

logger = logging.getLogger(__name__)

SHIP_EVERY_S = 5
"""Each part is a record in the log, which is kept for ever."""
_RETRY_AFTER_S = 1
_STALLED_AFTER_S = 600
"""A gateway that has done its share takes on the rest after this long with no result, as another may lack its disk."""
_SUSPECTS_APART_S = 120
"""Gateways try the requests that may have crashed an engine at different times, so that none is blamed for another."""
_MODEL_RETURNS_WITHIN = timedelta(minutes=1)

EXPIRED = BatchStop(status="expired", code="batch_expired", message="The batch's time ran out before this request ran.")
KEY_ENDED = BatchStop(status="failed", code="expired_api_key", message="The key that made this batch no longer works.")


@dataclass
class Shared:
    """What the batches of one gateway have in common."""

    endpoints: Endpoints
    has_room: asyncio.Event = field(default_factory=asyncio.Event)
    index_turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    """A whole index may take tens of megabytes, so one is read at a time."""
    _with_suspect: set[str | None] = field(default_factory=set)

    @contextmanager
    def one_suspect(self, model: str | None) -> Iterator[None]:
        """Lets one request at a time show whether it is what crashed a model's engines."""
        if model in self._with_suspect:
            raise Busy("queue_full", "Another batch is trying a request alone.")
        self._with_suspect.add(model)
        try:
            yield
        finally:
            self._with_suspect.remove(model)


class ActiveBatch:
    def __init__(self, shared: Shared, terms: BatchTerms) -> None:
        self.terms = terms
        self.model: str | None = None
        """The model that serves the batch, while its key may use it."""
        self._shared, self._gateway, self._store = shared, shared.endpoints.gateway, shared.endpoints.store
        self._backlog = Backlog(terms.requests)
        self.results = Results(self._gateway, self._store, terms, self._note_decided)
        self.open: dict[int, tuple[BatchRequest, asyncio.Task[None]]] = {}
        self._plan: RunOrder | None = None
        self._caller: Caller | None = None
        self._stop: BatchStop | None = None
        self._refused_since: datetime | None = None
        self._nodes: Sequence[str] = ()
        self._shared_among: Sequence[str] | None = None
        self._alone_since_s = 0.0
        self._ship_now = asyncio.Event()

    @property
    def is_empty(self) -> bool:
        """The gateway has no request of this batch left to send."""
        return self._plan is not None and self._backlog.is_empty

    def update(self, stop: BatchStop | None, caller: Caller | None, nodes: Sequence[str]) -> None:
        """Follows the snapshot. `nodes` are those that share the batch, and are none if this gateway is to leave it."""
        if (stop, nodes) != (self._stop, self._nodes):
            self._ship_now.set()
        self._stop, self._caller, self._nodes = stop, caller if nodes else self._caller, nodes
        if nodes and not self._backlog.stop and (reason := self._reason_to_stop()):
            self._backlog.stop = reason
            self._ship_now.set()
        self._divide()

    def send_next(self) -> bool:
        """Opens the next request, or returns False if none is to be sent now."""
        if self._stop or not (self._plan and self._caller) or (number := self._backlog.take(time.monotonic())) is None:
            return False
        request = BatchRequest(self._shared.endpoints, self.terms, number, self._plan.entry(number))
        self.open[number] = request, asyncio.create_task(self._send(number, request, self._caller))
        return True

    async def work(self) -> None:
        """Returns once the gateway has left the batch and shipped what it had finished."""
        try:
            while self._nodes or self.open or self.results.finished:
                self._ship_now.clear()
                try:
                    await self._take_a_step()
                except Exception as error:
                    is_expected = isinstance(error, Refusal | TimeoutError)
                    logger.warning("%s is held up: %r", self.terms.id, error, exc_info=not is_expected)
                    await asyncio.sleep(_RETRY_AFTER_S)
                    continue
                if not self._should_ship():
                    with suppress(TimeoutError):
                        await within(SHIP_EVERY_S, self._ship_now.wait())
        finally:
            for _, task in self.open.values():
                task.cancel()
            await asyncio.gather(*(task for _, task in self.open.values()), return_exceptions=True)
            self.results.discard(list(self.results.finished))

    async def _take_a_step(self) -> None:
        ledger, terms = self._gateway.ledger.services.batches, self.terms
        try:
            await self.results.ship(self._caller)
            if not self._plan:
                async with self._shared.index_turn:
                    self._plan = await parse_aside(plan_of, await self._store.encoded_index(terms.input_file))
                self._divide()
                self._shared.has_room.set()
            if self._stop and not (self.open or self.is_empty):
                await self._fail_the_rest(self._stop)
            elif self._backlog.stop and not self._stop:
                await within(LEDGER_WITHIN_S, ledger.stop(terms.id, self._backlog.stop))
        except Refusal as refusal:
            if refusal.code != DAMAGED:
                raise
            # Without its index or one of its parts, nobody can say which requests are left.
            await within(LEDGER_WITHIN_S, ledger.end(terms.id, _failed(refusal)))

    def _should_ship(self) -> bool:
        is_last = not self.open and (self.is_empty or bool(self._stop))
        return bool(self.results.finished) and (self.results.fills_a_part or is_last)

    async def _send(self, number: int, request: BatchRequest, caller: Caller) -> None:
        backlog, result = self._backlog, None
        try:
            with self._shared.one_suspect(self.model) if backlog.is_suspect(number) else nullcontext():
                result = await request.answer(caller)
        except Exception as error:
            refusal = error if isinstance(error, Refusal) else unexpected()
            if refusal is not error:
                logger.exception("A request of %s failed", self.terms.id)
            if refusal.code == DAMAGED and not request.was_read:
                backlog.stop, refusal = _failed(refusal), Unavailable(refusal.code, refusal.message)
            if not backlog.give_back(number, refusal, time.monotonic()):
                result = request.failure(refusal)
        finally:
            del self.open[number]
        if result and not backlog.is_decided(number):
            self.results.add(number, result)
        elif result:  # Another gateway was quicker.
            self._gateway.batch_usage.release([request.id])
        if result:
            backlog.note_result(number, is_answer=result.run is not None)
        self._shared.has_room.set()
        if self._should_ship() or (not self.open and (self._stop or backlog.stop or not self._nodes)):
            self._ship_now.set()

    async def _fail_the_rest(self, stop: BatchStop) -> None:
        """Each gateway does this for its own share, so none fails a request that another has finished."""
        async with self._shared.index_turn:
            async for number, entry in in_slices(list(enumerate(await self._store.index(self.terms.input_file)))):
                if self._backlog.is_wanted(number):
                    self.results.add(number, never_run(self.terms, number, entry.custom_id, stop))
                    self._backlog.note_decided([number])
                if self.results.fills_a_part:
                    await self.results.ship(self._caller)

    def _note_decided(self, numbers: Sequence[int]) -> None:
        self._backlog.note_decided(numbers)
        self._withdraw_unwanted()

    def _divide(self) -> None:
        """Takes this gateway's share anew if the gateways have changed."""
        node, nodes, results = self._gateway.directory.here, self._nodes, self.results
        if self.is_empty and time.monotonic() - results.advanced_s > _STALLED_AFTER_S:
            self._alone_since_s = time.monotonic()
        if nodes and self._alone_since_s > results.others_advanced_s:
            nodes = [node]
        if self._plan and nodes != self._shared_among:
            self._shared_among, earlier = nodes, sum(other < node for other in nodes)
            self._backlog.assign(share_of(node, nodes, self.terms.id, self._plan.order), earlier * _SUSPECTS_APART_S)
            self._withdraw_unwanted()
        elif self._stop:
            self._withdraw_unwanted()

    def _withdraw_unwanted(self) -> None:
        for number, (request, _) in self.open.items():
            if self._stop or not self._backlog.is_wanted(number):
                request.withdrawn.set()

    def _reason_to_stop(self) -> BatchStop | None:
        caller, now, self.model = self._caller, self._gateway.clock(), None
        if now >= self.terms.expires_at:
            return EXPIRED
        if not caller or (caller.expires_at and caller.expires_at <= now):
            return KEY_ENDED
        try:
            self.model, self._refused_since = self._gateway.router.route(self.terms.model, caller).model, None
        except Refusal as refusal:
            self._refused_since = self._refused_since or now
            if now - self._refused_since > _MODEL_RETURNS_WITHIN:
                return _failed(refusal)
        return None


def _failed(refusal: Refusal) -> BatchStop:
    return BatchStop(status="failed", code=refusal.code, message=refusal.message)
