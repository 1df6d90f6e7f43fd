"""Reads the projection that another release left, which may be the only sign of a record that was since lost."""

import sqlite3
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from cluster.ledger import trail
from cluster.ledger.log import Position
from cluster.ledger.records import Change
from cluster.ledger.state import LedgerState


@dataclass
class OldProjection:
    file: Path
    position: Position
    _copies: dict[int, list[Change]] = field(default_factory=dict)

    @classmethod
    def among(cls, files: Iterable[Path]) -> "OldProjection | None":
        """Returns the one that has seen the most records, if any can be read."""
        found = [
            cls(file, Position(*row)) for file in files for row in _rows(file, "SELECT number, checksum FROM position")
        ]
        return max(found, key=lambda old: old.position.number, default=None)

    def match(self, records: Iterable[tuple[int, Sequence[Change], bool]]) -> bool:
        """Gives each entry of its audit trail that the log lacks to a damaged record, and says if it is of that log.

        Its entries have no record numbers, so they are placed by their order. `records` has each record's number,
        the changes that are left of it, and whether those are all.
        """
        entries = []
        with suppress(ValueError):
            rows = _rows(self.file, "SELECT change FROM trail ORDER BY id")
            entries = [Change.model_validate_json(change) for (change,) in rows]
        places = {entry.model_dump_json(): place for place, entry in enumerate(entries)}
        following, damaged, has_strangers = 0, None, False
        for number, changes, is_whole in records:
            for entry in trail.entries_of(changes):
                if (place := places.get(entry.model_dump_json())) is None:
                    has_strangers, is_whole = True, False
                    continue
                if damaged:
                    self._copies[damaged] = entries[following:place]
                following, damaged = place + 1, None
            damaged = damaged or (None if is_whole else number)
        if damaged:
            self._copies[damaged] = entries[following:]
        return bool(entries) and (following > 0 or not has_strangers)

    def copy_of(self, number: int) -> list[Change] | None:
        return self._copies.get(number, []) if number <= self.position.number else None

    def restore(self) -> LedgerState | None:
        """Returns its tenants and their accounts only."""
        books = LedgerState()
        with suppress(ValueError):
            for table in (books.tenants, books.accounts):
                adapter = TypeAdapter(table.row)
                for (row,) in _rows(self.file, "SELECT row FROM books WHERE name = ?", table.name):
                    table.restore(*adapter.validate_json(row))
            return books
        return None


def _rows(file: Path, query: str, *parameters: str) -> list[Any]:
    with suppress(sqlite3.Error), closing(sqlite3.connect(f"{file.as_uri()}?mode=ro", uri=True)) as db:
        return db.execute(query, parameters).fetchall()
    return []
