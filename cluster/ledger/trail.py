"""The projection's index of what was done, so that the audit trail never reads through the records of usage."""

import sqlite3
from typing import NamedTuple

from cluster.ledger import records

SCHEMA = "CREATE TABLE IF NOT EXISTS trail (id INTEGER PRIMARY KEY, change TEXT);"

ROUTINE = (
    records.UsageShipped
    | records.RequestRemembered
    | records.StillServing
    | records.BookingAdvanced
    | records.BookingChecked
    | records.FingerprintRecorded
    | records.ProfileMeasured
)
"""The events that are left out."""


class Entry(NamedTuple):
    id: int
    change: records.Change
    """With one event."""


def add(db: sqlite3.Connection, record: records.Record) -> None:
    for change in record.changes:
        for event in change.events:
            if not isinstance(event, ROUTINE):
                alone = change.model_copy(update={"events": (event,)})
                db.execute("INSERT INTO trail (change) VALUES (?)", (alone.model_dump_json(),))


def page(db: sqlite3.Connection, limit: int, before: int | None, after: int | None) -> tuple[list[Entry], bool]:
    """Newest first, and whether there are more. With `after` they are those next to it, so a follower misses none."""
    order = "DESC" if after is None else "ASC"
    query = f"SELECT id, change FROM trail WHERE id > ? AND id < ? ORDER BY id {order} LIMIT ?"
    rows = db.execute(query, (after or 0, float("inf") if before is None else before, limit + 1)).fetchall()
    entries = [Entry(id, records.Change.model_validate_json(change)) for id, change in rows[:limit]]
    return sorted(entries, reverse=True), len(rows) > limit
