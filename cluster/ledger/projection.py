"""The projection is the log folded into SQLite, so that neither a start nor a report has to replay the log.

It holds a checkpoint of the ledger state (the table `books`), the audit log, and whatever tables the features add. It
also holds a copy of most changes, from which a damaged record can be repaired. It is disposable: whatever is wrong with
it, it is made again from the log.
"""

import logging
import shutil
import sqlite3
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

from pydantic_core import to_json

from cluster.common.errors import SlotbookError, Unavailable
from cluster.common.units import format_size
from cluster.ledger import audit_log
from cluster.ledger.log import Position
from cluster.ledger.migrations import OldProjection
from cluster.ledger.records import Change, Record
from cluster.ledger.schema import Schema
from cluster.ledger.state import ChangedRows, LedgerState, Table

logger = logging.getLogger(__name__)

VERSION = 12
"""Raise this number with any change to a table, or to what an event does to the state."""
_FILE = f"projection-{VERSION}.sqlite"
_FORGET_AT_ONCE = 1000
_SPARE_BYTES = 64 << 20
"""A snapshot leaves this much of the disk to the log, the journals and the projection itself."""
_SQL = """
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = NORMAL;
    CREATE TABLE IF NOT EXISTS position (only INTEGER PRIMARY KEY, number INTEGER, checksum TEXT);
    CREATE TABLE IF NOT EXISTS books (name TEXT, key TEXT, row BLOB, crc32 INTEGER, UNIQUE (name, key));
    CREATE TABLE IF NOT EXISTS copies (number INTEGER PRIMARY KEY, checksum TEXT, changes BLOB);
"""


def _copy_saved(folder: Path, target: sqlite3.Connection) -> None:
    with closing(sqlite3.connect(f"{(folder / _FILE).as_uri()}?mode=ro", uri=True)) as saved:
        saved.backup(target)


def of_other_releases(folder: Path) -> set[Path]:
    return set(folder.glob("projection-*.sqlite")) - {folder / _FILE}


def saved_rows(db: sqlite3.Connection) -> Iterator[tuple[str, bytes]]:
    """Yields the rows of the ledger state that a projection holds, and raises at one that is damaged."""
    for name, row, crc32 in db.execute("SELECT name, row, crc32 FROM books ORDER BY rowid"):
        if zlib.crc32(row) != crc32:  # SQLite's own check does not look at values.
            raise sqlite3.DatabaseError("the projection is damaged")
        yield name, row


def _checked_position(db: sqlite3.Connection) -> Position:
    if db.execute("PRAGMA quick_check").fetchone() != ("ok",):
        raise sqlite3.DatabaseError("the projection is damaged")
    return Position(*db.execute("SELECT number, checksum FROM position").fetchone() or ())


class _Loading(sqlite3.Connection):
    """This stands in for a projection that is still being loaded, so that no answer is ever silently short."""

    def execute(self, *_: Any) -> NoReturn:
        raise Unavailable(
            "history_loading", "Slotbook is serving, but is still loading its history. Try again shortly."
        )


class Projection:
    db: sqlite3.Connection

    def __init__(self, schema: Schema, folder: Path | None = None, *, read_only: bool = False) -> None:
        """Opens the projection in the folder.

        Without a folder it lives in memory. With `read_only` it is a copy in memory of the one in the folder.
        """
        self.schema = schema
        self.source = folder
        self._folder = None if read_only else folder
        self.old = OldProjection.among(schema, of_other_releases(folder) if folder else ())
        try:
            self._open()
            if read_only and folder:
                _copy_saved(folder, self.db)
            self.position = _checked_position(self.db)
        except (sqlite3.Error, OSError):
            self.reset()

    @staticmethod
    def copy(source: Path, target: Path) -> None:
        """Copies the projection in one folder to another while a ledger writes to it, if it is of this version."""
        target.mkdir(mode=0o700, parents=True)
        with suppress(sqlite3.Error), closing(sqlite3.connect(target / _FILE)) as db:
            _copy_saved(source, db)

    @property
    def last_known(self) -> int:
        """Returns the number of the last record that a projection has seen, whether of this release or another."""
        return max(self.position.number, self.old.position.number if self.old else 0)

    @property
    def is_on_disk(self) -> bool:
        return self._folder is not None

    @property
    def is_deferred(self) -> bool:
        return isinstance(self.db, _Loading)

    def defer(self) -> None:
        """Makes this a stand-in, which takes no record and refuses every query, until another takes its place."""
        self.db.close()
        self.db = sqlite3.connect(":memory:", factory=_Loading, check_same_thread=False)

    @contextmanager
    def snapshot(self) -> Iterator[tuple[Path, Position, sqlite3.Connection]]:
        """Yields a checked copy as of one record, which any thread may make while the ledger writes."""
        assert self.source
        if shutil.disk_usage(self.source).free < (needed := 2 * (self.source / _FILE).stat().st_size + _SPARE_BYTES):
            raise SlotbookError(f"A checkpoint needs {format_size(needed)} free on the disk of {self.source}.")
        with self._scratch_file() as file, closing(sqlite3.connect(file, check_same_thread=False)) as db:
            _copy_saved(self.source, db)
            db.execute("PRAGMA journal_mode = DELETE")  # The copy must be all in one file.
            yield file, _checked_position(db), db

    def load(self, download: Callable[[Path], bool]) -> LedgerState | None:
        """Becomes the snapshot that `download` writes to a file, and returns its state, or None if that fails."""
        with suppress(sqlite3.Error), self._scratch_file() as file:
            if not download(file):
                return None
            with closing(sqlite3.connect(file)) as saved:
                saved.backup(self.db)
            self.db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            self.position = _checked_position(self.db)
            if state := self.restore():
                return state
        self.reset()
        return None

    def digests(self) -> dict[str, int]:
        """Returns a digest of each table that reports read. Only those of one process can be compared."""
        tables = self.db.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()
        names = (name for (name,) in tables if name not in ("books", "copies"))
        return {name: sum(hash(repr(row)) for row in self.db.execute(f'SELECT * FROM "{name}"')) for name in names}

    def forget_copies(self, through: int) -> bool:
        """Deletes some copies of the records up to this number, which may hold single runs. Says if any were left."""
        if through <= (forgotten := self._forgotten()):
            return False
        last = min(through, forgotten + _FORGET_AT_ONCE)
        with self.db:
            self.db.execute("DELETE FROM copies WHERE number <= ?", (last,))
            self.db.execute(f"PRAGMA user_version = {last}")
        return True

    def reset(self) -> None:
        """Deletes the projection, with those of other releases, and begins an empty one."""
        self.position = Position()
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
        try:
            self._open()
        except (sqlite3.Error, OSError) as error:
            self._leave_disk(error)
            self._open()

    def restore(self) -> LedgerState | None:
        """Returns the ledger state as of the checkpoint, or None if the checkpoint cannot be read."""
        try:
            return self.schema.state_of(saved_rows(self.db))
        except (sqlite3.Error, ValueError, KeyError, TypeError):
            return None

    def fold(self, record: Record, position: Position, changes: ChangedRows) -> None:
        """Adds a record, and saves the rows that it changed. If the disk fails, the projection moves into memory."""
        if self.is_deferred:
            return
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
        """Yields the positions of the records of which it has a copy, oldest first."""
        return map(Position._make, self.db.execute("SELECT number, checksum FROM copies ORDER BY number"))

    def copy_of(self, number: int) -> list[Change] | None:
        """Returns the copied changes of a record, or None if it never saw the record or its copy is damaged."""
        found = self.db.execute("SELECT changes FROM copies WHERE number = ?", (number,)).fetchone()
        with suppress(ValueError):
            if self._forgotten() < number <= self.position.number:
                return self.schema.changes.validate_json(found[0]) if found else []
        return None

    def _forgotten(self) -> int:
        return int(self.db.execute("PRAGMA user_version").fetchone()[0])

    @contextmanager
    def _scratch_file(self) -> Iterator[Path]:
        """Yields a name for a snapshot, after deleting any that a crash has left."""
        for left in self._folder.glob("scratch-*") if self._folder else ():
            shutil.rmtree(left, ignore_errors=True)
        with tempfile.TemporaryDirectory(prefix="scratch-", dir=self._folder, ignore_cleanup_errors=True) as folder:
            yield Path(folder) / "snapshot.sqlite"

    def _open(self) -> None:
        if self._folder:
            self._folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        self.db = sqlite3.connect(self._folder / _FILE if self._folder else ":memory:", check_same_thread=False)
        self.db.executescript("".join([_SQL, audit_log.SQL, *(feature.sql for feature in self.schema.features)]))

    def _leave_disk(self, error: Exception) -> None:
        logger.error("The projection cannot be written, so it is kept in memory until the next start: %s", error)
        self._folder = None

    def _fold(self, record: Record, position: Position, changes: ChangedRows) -> None:
        events, not_copied = [event for change in record.changes for event in change.events], self.schema.not_copied
        with self.db:
            for feature in self.schema.features:
                if feature.project:
                    feature.project(self.db, events, changes)
            audit_log.add(self.db, self.schema, record)
            if copies := [c for c in record.changes if not all(isinstance(event, not_copied) for event in c.events)]:
                self.db.execute("INSERT INTO copies VALUES (?, ?, ?)", (*position, to_json(copies)))
            for table, key in changes:
                self._save(table, key)
            self.db.execute("REPLACE INTO position VALUES (1, ?, ?)", position)

    def _save(self, table: Table[Any, Any], key: Any) -> None:
        if key not in table:
            self.db.execute("DELETE FROM books WHERE name = ? AND key = ?", (table.spec.name, table.spec.key_text(key)))
            return
        row = table.spec.row.dump_json((key, table[key]))
        self.db.execute(
            "INSERT INTO books VALUES (?, ?, ?, ?) "
            "ON CONFLICT DO UPDATE SET row = excluded.row, crc32 = excluded.crc32",
            (table.spec.name, table.spec.key_text(key), row, zlib.crc32(row)),
        )
