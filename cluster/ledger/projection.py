"""The log folded into SQLite: a checkpoint of the books, every booking, and the sums that reports are made of.

It is disposable: whatever is wrong with it, it is made again. It also has a copy of each change but usage, from
which a damaged record can be repaired.
"""

import logging
import shutil
import sqlite3
import zlib
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from cluster.ledger import history, records, sums, trail
from cluster.ledger.decisions import late_misses
from cluster.ledger.log import Position
from cluster.ledger.old_projection import OldProjection
from cluster.ledger.state import LedgerState
from cluster.ledger.tables import Table
from cluster.protocol.booking import Booking
from cluster.protocol.records import UsageShipped

logger = logging.getLogger(__name__)

_FILE = "projection-8.sqlite"
"""Raise its number with any change to the schema, or to what the books make of an event."""
_SCHEMA = f"""
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = NORMAL;
    CREATE TABLE IF NOT EXISTS position (only INTEGER PRIMARY KEY, number INTEGER, checksum TEXT);
    CREATE TABLE IF NOT EXISTS books (name TEXT, key TEXT, row BLOB, crc32 INTEGER, UNIQUE (name, key));
    CREATE TABLE IF NOT EXISTS copies (number INTEGER PRIMARY KEY, checksum TEXT, changes BLOB);
    CREATE TABLE IF NOT EXISTS bookings (
        made INTEGER PRIMARY KEY, id TEXT UNIQUE, tenant TEXT, series TEXT, ended BLOB
    );
    CREATE INDEX IF NOT EXISTS bookings_by_tenant ON bookings (tenant);
    CREATE INDEX IF NOT EXISTS bookings_by_series ON bookings (series) WHERE series IS NOT NULL;
    {sums.SCHEMA}
    {history.SCHEMA}
    {trail.SCHEMA}
"""

Changes = Iterable[tuple[Table[Any, Any], Any]]

_adapter = cache(TypeAdapter[Any])
_CHANGES = TypeAdapter(list[records.Change])
_NOT_COPIED = UsageShipped | records.StillServing


class Projection:
    db: sqlite3.Connection

    def __init__(self, folder: Path | None = None, *, read_only: bool = False) -> None:
        """Without a folder it is in memory; with `read_only`, in memory from a copy of the folder's."""
        self.source = folder
        self._folder = None if read_only else folder
        others = set(folder.glob("projection-*.sqlite")) - {folder / _FILE} if folder else ()
        self.old = OldProjection.among(others)
        try:
            self._open()
            if read_only and folder:
                with closing(sqlite3.connect(f"{(folder / _FILE).as_uri()}?mode=ro", uri=True)) as saved:
                    saved.backup(self.db)
            if self.db.execute("PRAGMA quick_check").fetchone() != ("ok",):
                raise sqlite3.DatabaseError("the projection is damaged")
            self.position = Position(*self.db.execute("SELECT number, checksum FROM position").fetchone() or ())
        except (sqlite3.Error, OSError):
            self.reset()

    @property
    def last_known(self) -> int:
        """The number of the last record that it has seen, in this release or another."""
        return max(self.position.number, self.old.position.number if self.old else 0)

    @property
    def is_on_disk(self) -> bool:
        return self._folder is not None

    def reset(self) -> None:
        self.position = Position()
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
        try:
            self._open()
        except (sqlite3.Error, OSError) as error:
            self._leave_disk(error)
            self._open()

    def restore(self) -> LedgerState | None:
        """None if the checkpoint cannot be read."""
        books = LedgerState()
        try:
            for name, row, crc32 in self.db.execute("SELECT name, row, crc32 FROM books ORDER BY rowid"):
                if zlib.crc32(row) != crc32:  # SQLite's own check does not look at values.
                    return None
                table = books.tables[name]
                table.restore(*_adapter(table.row).validate_json(row))
        except (sqlite3.Error, ValueError, KeyError, TypeError):
            return None
        return books

    def fold(self, record: records.Record, position: Position, changes: Changes) -> None:
        try:
            self._fold(record, position, changes)
        except sqlite3.Error as error:
            self._leave_disk(error)
            saved, self.db = self.db, sqlite3.connect(":memory:", check_same_thread=False)
            with closing(saved):
                saved.backup(self.db)
            self._fold(record, position, changes)
        self.position = position

    def copied(self) -> Iterator[Position]:
        """The records of which it has changes, oldest first."""
        return map(Position._make, self.db.execute("SELECT number, checksum FROM copies ORDER BY number"))

    def copy_of(self, number: int) -> list[records.Change] | None:
        """The changes of that record, but for those that are only usage or a heartbeat. None if it has no copy."""
        found = self.db.execute("SELECT changes FROM copies WHERE number = ?", (number,)).fetchone()
        with suppress(ValidationError):
            if number <= self.position.number:
                return _CHANGES.validate_json(found[0]) if found else []
        return None

    def ended_booking(self, booking_id: str) -> Booking | None:
        found = self.db.execute("SELECT ended FROM bookings WHERE id = ? AND ended NOT NULL", (booking_id,)).fetchone()
        return _adapter(Booking).validate_json(found[0]) if found else None

    def booking_ids(
        self,
        tenant: str | None = None,
        series: str | None = None,
        live: bool | None = None,
        after: str | None = None,
        limit: int = -1,
        newest_first: bool = False,
    ) -> list[str]:
        """In the order in which they were made, or its reverse."""
        beyond, order = ("<", "DESC") if newest_first else (">", "ASC")
        conditions = {
            "tenant = ?": tenant,
            "series = ?": series,
            "(ended IS NULL) = ?": live,
            f"made {beyond} (SELECT made FROM bookings WHERE id = ?)": after,
        }
        given = {condition: value for condition, value in conditions.items() if value is not None}
        query = f"SELECT id FROM bookings WHERE {' AND '.join(['true', *given])} ORDER BY made {order} LIMIT ?"
        return [booking for (booking,) in self.db.execute(query, (*given.values(), limit))]

    def _open(self) -> None:
        if self._folder:
            self._folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        self.db = sqlite3.connect(self._folder / _FILE if self._folder else ":memory:", check_same_thread=False)
        self.db.executescript(_SCHEMA)

    def _leave_disk(self, error: Exception) -> None:
        logger.error("The projection cannot be written, so it is kept in memory until the next start: %s", error)
        self._folder = None

    def _fold(self, record: records.Record, position: Position, changes: Changes) -> None:
        with self.db:
            for event in (event for change in record.changes for event in change.events):
                if isinstance(event, UsageShipped):
                    sums.add(self.db, sums.of_runs(event.runs))
                    history.add_runs(self.db, event.runs)
                elif isinstance(event, records.BookingMade):
                    row = (event.booking, event.tenant, event.series)
                    self.db.execute("INSERT INTO bookings (id, tenant, series) VALUES (?, ?, ?)", row)
            trail.add(self.db, record)
            if copies := [c for c in record.changes if not all(isinstance(event, _NOT_COPIED) for event in c.events)]:
                self.db.execute("INSERT INTO copies VALUES (?, ?, ?)", (*position, _CHANGES.dump_json(copies)))
            for table, key in changes:
                self._save(table, key)
                if table.name == "ended" and key in table:
                    self._settle(table[key].value)
                elif table.name == "late_misses" and (booking := self.ended_booking(key)):
                    self._settle(late_misses.after(table[key], booking))
            self.db.execute("REPLACE INTO position VALUES (1, ?, ?)", position)

    def _save(self, table: Table[Any, Any], key: Any) -> None:
        if key not in table:
            self.db.execute("DELETE FROM books WHERE name = ? AND key = ?", (table.name, repr(key)))
            return
        row = _adapter(table.row).dump_json((key, table[key]))
        self.db.execute(
            "INSERT INTO books VALUES (?, ?, ?, ?) "
            "ON CONFLICT DO UPDATE SET row = excluded.row, crc32 = excluded.crc32",
            (table.name, repr(key), row, zlib.crc32(row)),
        )

    def _settle(self, booking: Booking) -> None:
        rows = sums.of_bookings([booking], booking.end)
        if earlier := self.ended_booking(booking.id):  # misses were credited after its end
            for row, figures in sums.of_bookings([earlier], earlier.end).items():
                rows[row].subtract(figures)
        self.db.execute(
            "UPDATE bookings SET ended = ? WHERE id = ?", (_adapter(Booking).dump_json(booking), booking.id)
        )
        sums.add(self.db, rows)
        history.add_ended(self.db, booking)
