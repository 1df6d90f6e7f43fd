"""Every form of stored data that only earlier releases wrote is read here.

Nothing is rewritten in place. Events need no migration, since they only ever gain optional fields, and a projection of
another version is rebuilt from the log. `tests/fixtures/` has a sample of each old form, which is never made again.
"""

import sqlite3
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

import orjson

from cluster.ledger import audit_log
from cluster.ledger.log import Position
from cluster.ledger.records import Change
from cluster.ledger.schema import Schema
from cluster.ledger.state import LedgerState, Status
from cluster.protocol.records import UsageRecord

TORN_SUFFIX = ".torn"
"""The first release set aside a last record that was cut short under this suffix."""


def last_served_at(status: Status) -> datetime | None:
    """Returns until when bookings are known to have been served before this start.

    A log from before there were `LedgerOpened` and `StillServing` events does not say, so the result is then None.
    """
    return status.changed_at if status.boot else None


def read_unnumbered_line(line: bytes) -> UsageRecord:
    """Reads a line of a usage journal of the first release, which has neither a position nor a checksum."""
    return UsageRecord.model_validate_json(line)


def count_unnumbered_lines(damaged: bytearray, line_bytes: int) -> int:
    """Estimates how many lines without a position these bytes were. Too high a count could bill a run twice."""
    by_fields = max(damaged.count(field) for field in (b'"id":', b'"tenant":', b'"outcome":'))
    return max(by_fields, round(len(damaged) / line_bytes))


def is_run_of_format_1(stored: bytes) -> bool:
    """Says whether this is a background run's file of format 1, which is a JSON object with no checksum before it."""
    try:
        return isinstance(orjson.loads(stored), dict)
    except orjson.JSONDecodeError:
        return False


@dataclass
class OldProjection:
    """The projection that another release left may be the only sign of a record that was lost.

    It keeps no copies of records, so a repair works from its audit log. That recovers everything except usage,
    `Idempotency-Key`s, fingerprints and profiles.
    """

    schema: Schema
    file: Path
    position: Position
    _copies: dict[int, list[Change]] = field(default_factory=dict)

    @classmethod
    def among(cls, schema: Schema, files: Iterable[Path]) -> "OldProjection | None":
        """Returns the projection among these files that has seen the most records, if any can be read."""
        query = "SELECT number, checksum FROM position"
        found = [cls(schema, file, Position(*row)) for file in files for row in _rows(file, query)]
        return max(found, key=lambda old: old.position.number, default=None)

    def match(self, records: Iterable[tuple[int, Sequence[Change], bool]]) -> bool:
        """Assigns each audit entry that the log lacks to a damaged record, and returns whether it is of that log.

        The entries have no record numbers, so they are placed by their order. `records` gives each record's number, the
        changes that are left of it, and whether those are all of its changes.
        """
        entries = []
        with suppress(ValueError):
            rows = _rows(self.file, "SELECT change FROM trail ORDER BY id")
            entries = [self.schema.change.model_validate_json(change) for (change,) in rows]
        places = {entry.model_dump_json(): place for place, entry in enumerate(entries)}
        following, damaged, has_unknown_entries = 0, None, False
        for number, changes, is_whole in records:
            for entry in audit_log.entries_of(self.schema, changes):
                if (place := places.get(entry.model_dump_json())) is None:
                    has_unknown_entries, is_whole = True, False
                    continue
                if damaged:
                    self._copies[damaged] = entries[following:place]
                following, damaged = place + 1, None
            damaged = damaged or (None if is_whole else number)
        if damaged:
            self._copies[damaged] = entries[following:]
        return bool(entries) and (following > 0 or not has_unknown_entries)

    def copy_of(self, number: int) -> list[Change] | None:
        """Returns the changes that `match` assigned to a record, or None if the projection never saw that record."""
        return self._copies.get(number, []) if number <= self.position.number else None

    def restore(self) -> LedgerState | None:
        """Returns a state with only the tenants and their accounts, by which a repair works out the lost usage."""
        state = self.schema.new_state()
        with suppress(ValueError):
            for name, row in _rows(self.file, "SELECT name, row FROM books WHERE name IN ('tenants', 'accounts')"):
                state.tables[name].restore(*state.tables[name].spec.row.validate_json(row))
            return state
        return None


def _rows(file: Path, query: str) -> list[Any]:
    with suppress(sqlite3.Error), closing(sqlite3.connect(f"{file.as_uri()}?mode=ro", uri=True)) as db:
        return db.execute(query).fetchall()
    return []
