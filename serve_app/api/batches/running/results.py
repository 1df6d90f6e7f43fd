"""Takes a batch's finished results to the store, and their usage to the ledger.

All gateways append to one series of numbered parts. A gateway writes a part only after it has read all before it, and
leaves out whatever those decided. The store gives each number to one writer, so each request is in exactly one part.
A part holds its answers' usage, and the ledger takes each number once, so each answer is billed once. Work that no
part holds is never billed, and is done again.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from cluster.common.errors import OutOfFunds
from cluster.common.event_loop import within
from cluster.common.units import MIB
from cluster.protocol.batches import BatchTerms, BatchTotals
from cluster.protocol.callers import Caller
from cluster.protocol.records import UsageRecord
from serve_app.api.batches.running.request import Result
from serve_app.api.batches.store import FileStore, ResultPart
from serve_app.gateway.gateway import Gateway

LEDGER_WITHIN_S = 10
_PART_BYTES, _PART_REQUESTS = 4 * MIB, 2000
_READ_AT_ONCE = 8
_WRITER_RECORDS_WITHIN_S, _ASK_EVERY_S = 3, 0.05


class Results:
    def __init__(
        self, gateway: Gateway, store: FileStore, terms: BatchTerms, note_decided: Callable[[Sequence[int]], None]
    ) -> None:
        self.finished: dict[int, Result] = {}
        """No part that the ledger has recorded holds these results, which are keyed by their requests' numbers."""
        self.finished_bytes = 0
        self.advanced_s = self.others_advanced_s = time.monotonic()
        """When this gateway last saw a new part, and when it last saw one that is not its own."""
        self._gateway, self._store, self._terms, self._note_decided = gateway, store, terms, note_decided
        self._ledger = gateway.ledger.services.batches
        self._parts = 0
        self._taken_over: set[str] = set()

    @property
    def fills_a_part(self) -> bool:
        return self.finished_bytes >= _PART_BYTES or len(self.finished) >= _PART_REQUESTS

    def add(self, number: int, result: Result) -> None:
        self.finished[number] = result
        self.finished_bytes += len(result.line)

    async def ship(self, caller: Caller | None) -> None:
        """Reads the parts that others have added, and adds the next one. It may be called again after any failure."""
        while await self._catch_up(caller) and self.finished:
            if part := await self._write():
                await self._record(part, caller)
                self._advance(part)
                return

    def discard(self, numbers: Sequence[int]) -> None:
        """Forgets results that are recorded or that no part will hold, and the money that was spent on them."""
        results = [result for number in numbers if (result := self.finished.pop(number, None))]
        self.finished_bytes -= sum(len(result.line) for result in results)
        self._gateway.batch_usage.release([*self._taken_over, *(result.run.id for result in results if result.run)])
        self._taken_over.clear()

    async def _catch_up(self, caller: Caller | None) -> bool:
        """Returns True once every part in the store has been read and recorded, or False if the batch has ended."""
        while (recorded := await self._recorded()) is not None:
            numbers = range(self._parts, recorded)[:_READ_AT_ONCE]
            for part in await asyncio.gather(*(self._store.recorded_part(self._terms.id, one) for one in numbers)):
                self._advance(part)
            if not numbers:
                if not (unrecorded := await self._store.part(self._terms.id, self._parts)):
                    return True
                if not await self._is_recorded_soon():
                    await self._record(unrecorded, caller)
                self._advance(unrecorded)
            self.others_advanced_s = self.advanced_s
        self.discard(list(self.finished))
        return False

    async def _recorded(self) -> int | None:
        return await within(LEDGER_WITHIN_S, self._ledger.recorded_parts(self._terms.id))

    async def _is_recorded_soon(self) -> bool:
        """Gives the next part's writer time to record it, since that gateway has the money for it in hand."""
        until_s = time.monotonic() + _WRITER_RECORDS_WITHIN_S
        while (recorded := await self._recorded()) == self._parts and time.monotonic() < until_s:
            await asyncio.sleep(_ASK_EVERY_S)
        return recorded is None or recorded > self._parts

    async def _write(self) -> ResultPart | None:
        chosen, size = dict[int, Result](), 0
        for number, result in self.finished.items():
            chosen[number], size = result, size + len(result.line)
            if size >= _PART_BYTES or len(chosen) >= _PART_REQUESTS:
                break
        runs = tuple(result.run for result in chosen.values() if result.run)
        totals = BatchTotals(
            input_tokens=sum(run.input_tokens for run in runs),
            cached_tokens=sum(run.cached_input_tokens for run in runs),
            output_tokens=sum(run.output_tokens for run in runs),
            reasoning_tokens=sum(result.reasoning_tokens for result in chosen.values()),
        )
        output = [result.line for result in chosen.values() if result.run]
        errors = [result.line for result in chosen.values() if not result.run]
        part = ResultPart(answered=tuple(chosen), totals=totals, runs=runs)
        return await self._store.write_part(self._terms, self._parts, part, output, errors)

    async def _record(self, part: ResultPart, caller: Caller | None) -> None:
        gateway, paid = self._gateway, self._gateway.batch_usage.runs
        await self._take_over([run for run in part.runs if run.id not in paid], caller)
        runs = tuple(paid[run.id] for run in part.runs)
        recording = self._ledger.record_part(gateway.id, self._terms.id, self._parts, part.totals, runs)
        await within(LEDGER_WITHIN_S, recording)

    async def _take_over(self, runs: Sequence[UsageRecord], caller: Caller | None) -> None:
        """Pays for the runs of a gateway that has gone, whose leases may have been given to others since.

        What a balance or a budget no longer covers is forgiven, so none is overdrawn.
        """
        gateway, has_money = self._gateway, True
        for run in runs:
            nanos = run.nanos
            if nanos and caller and (bounds := caller.bounds(run.at)):
                nanos = 0
                with suppress(OutOfFunds):
                    if has_money:
                        nanos = gateway.lease_pool.settle(await gateway.hold_balance(bounds, 1, run.nanos), run.nanos)
                has_money = nanos > 0
            gateway.batch_usage.add(run.lowered_to(nanos))
            self._taken_over.add(run.id)

    def _advance(self, part: ResultPart) -> None:
        self._parts, self.advanced_s = self._parts + 1, time.monotonic()
        self._note_decided(part.answered)
        self.discard(part.answered)
