"""The log folded into SQLite, for reports. It is disposable: whatever is wrong with it, it is made again."""

import shutil
import sqlite3
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from cluster.ledger import records

Dimension = Literal["tenant", "model", "tier"]

_FILE = "reports-1.sqlite"
"""Raise its number with any change to the schema."""
_SCHEMA = """
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = NORMAL;
    CREATE TABLE IF NOT EXISTS position (only INTEGER PRIMARY KEY, number INTEGER, checksum TEXT);
    CREATE TABLE IF NOT EXISTS bookings (id TEXT PRIMARY KEY, tenant TEXT, model TEXT, kind TEXT);
    CREATE TABLE IF NOT EXISTS usage (
        tenant TEXT, day TEXT, key TEXT, model TEXT, tier TEXT,
        requests INTEGER, input_tokens INTEGER, output_tokens INTEGER, nanos INTEGER,
        PRIMARY KEY (tenant, day, key, model, tier)
    ) WITHOUT ROWID;
"""
_ADD_USAGE = """
    INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET
        requests = requests + excluded.requests,
        input_tokens = input_tokens + excluded.input_tokens,
        output_tokens = output_tokens + excluded.output_tokens,
        nanos = nanos + excluded.nanos
"""


@dataclass(frozen=True)
class UsageRow:
    tenant: str
    model: str
    tier: records.Tier
    requests: int
    input_tokens: int
    output_tokens: int
    nanos: int


class Projection:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        try:
            self._open()
        except sqlite3.DatabaseError:
            self.reset()

    def reset(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)
        self._open()

    @property
    def position(self) -> tuple[int, str | None]:
        """The number and checksum of the last record folded in."""
        number, checksum = self._db.execute("SELECT number, checksum FROM position").fetchone() or (0, None)
        return number, checksum

    def fold(self, record: records.Record, checksum: str | None) -> None:
        with self._db:
            for change in record.changes:
                for event in change.events:
                    self._fold(event)
            self._db.execute("REPLACE INTO position VALUES (1, ?, ?)", (record.number, checksum))

    def usage(self, only: Mapping[Dimension, str]) -> list[UsageRow]:
        rows = self._db.execute(
            f"""SELECT tenant, model, tier, sum(requests), sum(input_tokens), sum(output_tokens), sum(nanos)
                FROM usage WHERE {" AND ".join(["true", *(f"{column} = ?" for column in only)])}
                GROUP BY tenant, model, tier""",
            list(only.values()),
        )
        return [UsageRow(*row) for row in rows]

    def _open(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        self._db = sqlite3.connect(self._folder / _FILE, check_same_thread=False)
        self._db.executescript(_SCHEMA)
        if self._db.execute("PRAGMA quick_check").fetchone() != ("ok",):
            raise sqlite3.DatabaseError("the projection is damaged")

    def _fold(self, event: records.Event) -> None:
        match event:
            case records.UsageShipped():
                rows = (
                    (r.tenant, r.day.isoformat(), r.key, r.model, r.tier, 1, r.input_tokens, r.output_tokens, r.nanos)
                    for r in event.runs
                )
                self._db.executemany(_ADD_USAGE, rows)
            case records.BookingMade():
                row = (event.booking, event.tenant, event.model, event.kind)
                self._db.execute("INSERT INTO bookings VALUES (?, ?, ?, ?)", row)
            case records.BookingEnded():
                tenant, model, kind = self._db.execute(
                    "SELECT tenant, model, kind FROM bookings WHERE id = ?", (event.booking,)
                ).fetchone()
                day = event.end.date().isoformat()
                self._db.execute(_ADD_USAGE, (tenant, day, "", model, kind, 0, 0, 0, event.nanos))
