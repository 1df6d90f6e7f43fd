"""The ledger loads its history, and compacts its log, in threads and in short steps, while it goes on deciding."""

import asyncio
import logging
import time
from collections.abc import Iterator

from cluster.common.errors import SlotbookError, explain
from cluster.common.metrics import MetricSample
from cluster.control.plane.control_plane import ControlPlane
from cluster.control.run_totals import SUMMERS
from cluster.ledger.compaction import Compactor
from cluster.ledger.projection import Projection
from cluster.ledger.reader import Reader
from cluster.ledger.segments import block_of

logger = logging.getLogger(__name__)
_STEP_S = 0.02
_IDLE = 2
"""Compaction rests this many times as long as it computes."""
_COMPACT_EVERY_S = 300
_LOAD_AGAIN_S = 5


class Upkeep:
    def __init__(self, plane: ControlPlane) -> None:
        self._plane, self._reader = plane, plane.reader
        self._compactor = Compactor(plane.reader, SUMMERS)

    async def load_history(self) -> None:
        """Replaces a deferred projection with a whole one, once that has caught up with the ledger."""
        reader = self._reader
        whole: Reader | None = None
        while (old := reader.projection).is_deferred:
            try:
                whole = whole or await asyncio.to_thread(self._read_history, old)
                await asyncio.to_thread(whole.catch_up)
                async with self._plane.writer.lock:
                    await asyncio.to_thread(whole.catch_up)
                    if whole.log.position == reader.log.position:
                        reader.projection, self._plane.upkeep_fault = whole.projection, None
                        return
                await asyncio.sleep(_STEP_S)  # The log has a record that the ledger has yet to notice.
            except Exception as error:
                self._fail("The ledger cannot load its history, so there are no reports", error)
                whole = None
                await asyncio.sleep(_LOAD_AGAIN_S)

    async def keep_compacting(self) -> None:
        """Compacts whenever a block of records is full, and otherwise now and then, as files and runs grow old."""
        while not self._plane.writer.is_fenced:
            block = block_of(self._reader.log.position.number)
            if block.start > 1:
                await self.compact()
            for _ in range(_COMPACT_EVERY_S):
                await asyncio.sleep(1)
                if self._reader.log.position.number >= block.stop:
                    break

    async def compact(self) -> None:
        plane = self._plane
        steps = self._compactor.work(plane.config.ledger, plane.clock())
        try:
            while not plane.writer.is_fenced and (cpu_s := await asyncio.to_thread(_step, steps)) is not None:
                await asyncio.sleep(_IDLE * cpu_s)
            while self._reader.projection.forget_copies(self._compactor.summed):
                await asyncio.sleep(_STEP_S)
            plane.upkeep_fault = None
        except Exception as error:
            self._fail("The ledger's log is not being compacted", error)

    def metrics(self) -> list[MetricSample]:
        last, compactor = self._reader.log.position.number, self._compactor
        return [
            MetricSample("ledger_history_loaded", (), not self._reader.projection.is_deferred),
            MetricSample("ledger_compacting", (), self._plane.upkeep_fault is None),
            MetricSample("ledger_loose_records", (), last - compactor.swept),
            MetricSample("ledger_records_since_checkpoint", (), last - compactor.checkpointed),
        ]

    def _read_history(self, deferred: Projection) -> Reader:
        projection = Projection(deferred.schema, deferred.source, read_only=not deferred.is_on_disk)
        return Reader(self._reader.log.store, projection)

    def _fail(self, what: str, error: Exception) -> None:
        self._plane.upkeep_fault = f"{what}. {explain(error)}"
        logger.error("%s", self._plane.upkeep_fault, exc_info=not isinstance(error, SlotbookError | OSError))


def _step(steps: Iterator[None]) -> float | None:
    """Works for a moment, and returns the CPU time that it took, or None if nothing is left to do."""
    began_s, cpu_s = time.monotonic(), time.thread_time()
    for _ in steps:
        if time.monotonic() - began_s > _STEP_S:
            return time.thread_time() - cpu_s
    return None
