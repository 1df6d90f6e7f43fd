"""The projection indexes the events that the audit log shows, so that a page never reads through usage records."""

import json
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from cluster.ledger.records import Change, Record
from cluster.ledger.schema import AuditedValues, Schema

SQL = """
    CREATE TABLE IF NOT EXISTS trail (id INTEGER PRIMARY KEY, change TEXT, fields TEXT);
    CREATE TABLE IF NOT EXISTS trail_values (subject TEXT PRIMARY KEY, latest TEXT) WITHOUT ROWID;
"""
HIDDEN = "hidden"
"""A feature gives a value that may be secret as a dictionary with its hash, and the audit log shows this instead."""

FieldChange = tuple[str, Any, Any]
"""A field's name, its old value and its new one."""


class AuditEntry(NamedTuple):
    """An entry is a change with a single event, and the fields whose values that event changed."""

    id: int
    change: Change
    fields: Sequence[FieldChange] = ()


def entries_of(schema: Schema, changes: Iterable[Change]) -> Iterator[Change]:
    """Yields each event that the audit log shows, as a change of its own."""
    for change in changes:
        for event in change.events:
            if isinstance(event, schema.audited):
                yield change.model_copy(update={"events": (event,)})


def add(db: sqlite3.Connection, schema: Schema, record: Record) -> None:
    for entry in entries_of(schema, record.changes):
        (event,) = entry.events
        values = schema.feature_of[type(event)].audited_values(event)
        row = entry.model_dump_json(), json.dumps(_follow_values(db, values) if values else [])
        db.execute("INSERT INTO trail (change, fields) VALUES (?, ?)", row)


def page(
    db: sqlite3.Connection, schema: Schema, limit: int, before: int | None, after: int | None
) -> tuple[list[AuditEntry], bool]:
    """Returns entries, newest first, and whether there are more.

    With `after` it returns the entries that come right after that one, so that a reader who follows the log misses
    none.
    """
    order = "DESC" if after is None else "ASC"
    query = f"SELECT id, change, fields FROM trail WHERE id > ? AND id < ? ORDER BY id {order} LIMIT ?"
    rows = db.execute(query, (after or 0, float("inf") if before is None else before, limit + 1)).fetchall()
    parse, newest_first = schema.change.model_validate_json, sorted(rows[:limit], reverse=True)
    return [AuditEntry(id, parse(change), json.loads(fields)) for id, change, fields in newest_first], len(rows) > limit


def _follow_values(db: sqlite3.Connection, values: AuditedValues) -> list[FieldChange]:
    """Saves the values that an event sets, and returns those that differ from what they were."""
    found = db.execute("SELECT latest FROM trail_values WHERE subject = ?", (values.of,)).fetchone()
    earlier = json.loads(found[0]) if found else {}
    db.execute("REPLACE INTO trail_values VALUES (?, ?)", (values.of, json.dumps({**earlier, **values.new})))
    old = {**values.initial, **earlier}
    changed = (name for name, new in values.new.items() if old.get(name) != new)
    return [(name, _shown(old.get(name)), _shown(values.new[name])) for name in changed]


def _shown(value: Any) -> Any:
    return HIDDEN if isinstance(value, dict) else value
