"""The one path by which the books change: decide, make it durable, and only then believe it."""

import asyncio
import logging
import sqlite3
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime

from cluster import files
from cluster.clock import Clock
from cluster.errors import Unavailable, explain
from cluster.ledger.books import Books
from cluster.ledger.log import AnotherWriter, DamagedLog, Log
from cluster.ledger.projection import Dimension, Projection, UsageRow
from cluster.ledger.records import Change, Event
from cluster.paths import Paths

logger = logging.getLogger(__name__)

Decide = Callable[[Books, datetime], Sequence[Event]]


def read_books(log: Log) -> Books:
    books = Books()
    for record in log.replay():
        try:
            for change in record.changes:
                books.apply(change)
        except KeyError as error:
            raise DamagedLog(
                f"Record {record.number} of the ledger names {error}, which does not exist or has ended. "
                "Restore the ledger from a backup."
            ) from None
    return books


class Writer:
    def __init__(self, paths: Paths, clock: Clock) -> None:
        self._paths = paths
        self._clock = clock
        paths.ledger.mkdir(parents=True, exist_ok=True)
        files.sync(paths.state)
        self._log = Log(paths.ledger)
        self._projection: Projection | None = None
        self.books = read_books(self._log)
        self._log.set_aside_torn_tail()
        self.fault: str | None = None
        """Why the last write failed."""
        self.turn = asyncio.Lock()
        """Held from a decision until it is applied. Whoever promises money by other means takes it too."""
        self._catch_up()

    async def commit(self, actor: str, decide: Decide) -> Sequence[Event]:
        # Shielded: a caller that gives up must not leave a record written but not applied.
        return await asyncio.shield(self._commit(actor, decide))

    async def usage(self, only: Mapping[Dimension, str]) -> list[UsageRow]:
        if self._projection is None:
            async with self.turn:
                await asyncio.to_thread(self._catch_up)
        if self._projection is None:
            raise Unavailable("reports_unavailable", "Reports cannot be built; the server's disk may be full.")
        return self._projection.usage(only)

    async def _commit(self, actor: str, decide: Decide) -> Sequence[Event]:
        async with self.turn:
            now = self._clock()
            if not (events := decide(self.books, now)):
                return events
            change = Change(at=now, actor=actor, events=tuple(events))
            try:
                record = await asyncio.to_thread(self._log.append, [change])
            except (OSError, AnotherWriter) as error:
                self.fault = f"The ledger cannot be written, so it accepts no change. {explain(error)}"
                cause = error.strerror if isinstance(error, OSError) else "another writer has the log"
                raise Unavailable(
                    "ledger_unwritable",
                    f"The ledger cannot be written ({cause}), so nothing was changed. The operator should "
                    "check the state directory's disk for free space; then try again.",
                ) from error
            self.fault = None
            self.books.apply(change)
            try:
                if self._projection:
                    self._projection.fold(record, self._log.last_checksum)
            except sqlite3.Error as error:
                self._lose_projection(error)
            return events

    def _catch_up(self) -> None:
        try:
            projection = Projection(self._paths.projection)
            if projection.position != (self._log.last_number, self._log.last_checksum):
                projection.reset()
                reader = Log(self._paths.ledger)
                for record in reader.replay():
                    projection.fold(record, reader.last_checksum)
            self._projection = projection
        except (sqlite3.Error, OSError) as error:
            self._lose_projection(error)

    def _lose_projection(self, error: Exception) -> None:
        logger.error("The projection is out of date until the next report rebuilds it: %s", error)
        self._projection = None
