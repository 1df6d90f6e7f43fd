"""The projection's index of what was done, so that the audit trail never reads through the records of usage."""

import json
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from cluster.ledger import records
from cluster.ledger.trail_values import FieldChange, changes, values_of
from cluster.protocol.records import FingerprintRecorded, ProfileMeasured, UsageShipped

SCHEMA = """
    CREATE TABLE IF NOT EXISTS trail (id INTEGER PRIMARY KEY, change TEXT, fields TEXT);
    CREATE TABLE IF NOT EXISTS trail_values (subject TEXT PRIMARY KEY, latest TEXT) WITHOUT ROWID;
"""

ROUTINE = (
    UsageShipped
    | records.RequestRemembered
    | records.StillServing
    | records.BookingAdvanced
    | records.BookingChecked
    | FingerprintRecorded
    | ProfileMeasured
)
"""The events that are left out."""


class Entry(NamedTuple):
    id: int
    change: records.Change
    """With one event."""
    fields: Sequence[FieldChange] = ()


def entries_of(done: Iterable[records.Change]) -> Iterator[records.Change]:
    """Yields each event that the trail shows as a change of its own."""
    for change in done:
        for event in change.events:
            if not isinstance(event, ROUTINE):
                yield change.model_copy(update={"events": (event,)})


def add(db: sqlite3.Connection, record: records.Record) -> None:
    for entry in entries_of(record.changes):
        row = entry.model_dump_json(), json.dumps(_follow_values(db, entry.events[0]))
        db.execute("INSERT INTO trail (change, fields) VALUES (?, ?)", row)


def page(db: sqlite3.Connection, limit: int, before: int | None, after: int | None) -> tuple[list[Entry], bool]:
    """Newest first, and whether there are more. With `after` they are those next to it, so a follower misses none."""
    order = "DESC" if after is None else "ASC"
    query = f"SELECT id, change, fields FROM trail WHERE id > ? AND id < ? ORDER BY id {order} LIMIT ?"
    rows = db.execute(query, (after or 0, float("inf") if before is None else before, limit + 1)).fetchall()
    entries = [
        Entry(id, records.Change.model_validate_json(change), [FieldChange(*field) for field in json.loads(fields)])
        for id, change, fields in rows[:limit]
    ]
    return sorted(entries, reverse=True), len(rows) > limit


def _follow_values(db: sqlite3.Connection, event: records.Event) -> list[FieldChange]:
    """Saves the values that the event sets, and returns those that differ from what they were."""
    if not (values := values_of(event)):
        return []
    found = db.execute("SELECT latest FROM trail_values WHERE subject = ?", (values.of,)).fetchone()
    earlier = json.loads(found[0]) if found else {}
    db.execute("REPLACE INTO trail_values VALUES (?, ?)", (values.of, json.dumps({**earlier, **values.new})))
    return changes(earlier, values)
