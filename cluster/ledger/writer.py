"""The writer is the one path by which the ledger state changes: decide, make it durable, and only then apply it.

Decisions that arrive during a write go into the next record together, so that one sync serves many. Each sees the
effect of those before it, in a trial that is taken back before anything else can look at the state.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cluster.common.clock import Clock
from cluster.common.errors import Unavailable, explain
from cluster.common.metrics import WORK_BOUNDS_S, Histogram
from cluster.ledger.log import AnotherWriter
from cluster.ledger.reader import Reader
from cluster.ledger.records import Change
from cluster.ledger.state import Decide

logger = logging.getLogger(__name__)
_LARGEST_GROUP = 64


@dataclass
class _Proposal:
    author: str
    decide: Decide
    outcome: asyncio.Future[Exception | None]
    refusal: Exception | None = None


class Writer:
    def __init__(
        self, reader: Reader, clock: Clock, on_applied: Callable[[Sequence[Change]], None] = lambda changes: None
    ) -> None:
        self._reader = reader
        self._clock = clock
        self._on_applied = on_applied
        self._waiting: list[_Proposal] = []
        self._writing: asyncio.Task[None] | None = None
        self.fault: str | None = None
        """The fault says why the last write failed.

        That write may have arrived all the same, which the next one finds out.
        """
        self.is_fenced = False
        """Once another writer has taken the log, this one never writes again."""
        self.lock = asyncio.Lock()
        """The lock is held from a decision until it is applied. Whoever promises money by other means takes it too."""
        self.times = Histogram(WORK_BOUNDS_S)

    async def commit(self, author: str, decide: Decide) -> None:
        """Runs a decision, and returns once its events are durable and applied. It raises the decision's refusal."""
        proposal = _Proposal(author, decide, asyncio.get_running_loop().create_future())
        self._waiting.append(proposal)
        if self._writing is None or self._writing.done():
            self._writing = asyncio.create_task(self._write_all())
        if refusal := await asyncio.shield(proposal.outcome):
            raise refusal

    async def _write_all(self) -> None:
        while self._waiting:
            async with self.lock:
                group, self._waiting = self._waiting[:_LARGEST_GROUP], self._waiting[_LARGEST_GROUP:]
                failure = await self._attempt(group)
            for proposal in group:  # A refusal may rest on a change before it, so it too waits for the write.
                proposal.outcome.set_result(failure or proposal.refusal)
            await asyncio.sleep(0)

    async def _attempt(self, group: Sequence[_Proposal]) -> Exception | None:
        """Writes a group, and returns the error for all of its proposals if that fails."""
        try:
            await self._write(group)
        except (OSError, AnotherWriter) as error:
            self.is_fenced = isinstance(error, AnotherWriter)
            self.fault = explain(error) if self.is_fenced else f"The ledger cannot be written. {explain(error)}"
            cause = (
                "another writer has the log" if self.is_fenced else "its disk is full, or its bucket does not answer"
            )
            return Unavailable("ledger_unwritable", f"The ledger accepts no change now: {cause}. Try again later.")
        except Exception as error:
            logger.exception("A write of the ledger failed")
            return error
        return None

    async def _write(self, group: Sequence[_Proposal]) -> None:
        """Decides again whenever the log turns out to hold an earlier write that had seemed to fail."""
        if self.is_fenced:
            raise AnotherWriter(self.fault)
        while changes := self._decide(group):
            began_s = time.monotonic()
            record = await asyncio.to_thread(self._reader.log.append, changes)
            self.times.observe(time.monotonic() - began_s)
            self.fault = None
            self._reader.take(record)
            self._on_applied(record.changes)
            if record.changes == changes:
                return

    def _decide(self, group: Sequence[_Proposal]) -> tuple[Change, ...]:
        state, changes = self._reader.state, []
        with state.trial():
            for proposal in group:
                now, proposal.refusal = self._clock(), None
                try:
                    with state.trial(keep=True):
                        if events := state.follow(proposal.decide(state, now), now, proposal.author):
                            changes.append(Change(at=now, actor=proposal.author, events=events))
                except Exception as refusal:
                    proposal.refusal = refusal
        return tuple(changes)
