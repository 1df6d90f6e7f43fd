"""The audit log shows who did what. Each feature says how its own events read, in its `FEATURE`."""

import sqlite3
from datetime import datetime, timedelta

from pydantic import BaseModel, Field, JsonValue

from cluster.common.event_loop import in_slices
from cluster.common.text import one_line
from cluster.common.units import format_duration, format_nanos
from cluster.control.common.service import Service, ServiceContext
from cluster.control.keys.records import KEYS, holder_of
from cluster.ledger import audit_log
from cluster.ledger.audit_log import HIDDEN, AuditEntry
from cluster.ledger.schema import Schema
from cluster.ledger.state import LedgerState
from cluster.protocol.callers import OPERATOR

_LONGEST_SUMMARY = 400
_NO_KEY = {"ledger": "Slotbook", OPERATOR.key: "operator: on the server"}
"""The audit log gives these names to the actors that have no key."""
_IN_SECONDS = ("furthest_start", "longest_booking", "shortest_booking", "cancel_notice", "idle_timeout")
"""These fields hold a duration."""

# Views


class FieldChangeView(BaseModel):
    field: str
    old: JsonValue
    new: JsonValue


class AuditView(BaseModel):
    id: int = Field(description="Rises with each entry")
    at: datetime
    by: str = Field(description="The id of a key, `operator` for a command on the server, or `ledger` if nobody asked")
    by_name: str = Field(description="That key's tenant or role, and its name")
    action: str = Field(description="The kind of event, such as `booking_made`")
    subject: str = Field(description="The id or name of what it was done to")
    summary: str = Field(description="One line for people, whose wording may change")
    changes: list[FieldChangeView] = Field(description="A value that may hold a secret reads `hidden`")


def audit_view(schema: Schema, state: LedgerState, db: sqlite3.Connection, entry: AuditEntry) -> AuditView:
    (event,), by = entry.change.events, entry.change.actor
    summarize = schema.feature_of[type(event)].summarize
    assert summarize, "Only the events of a feature that summarizes them are indexed."
    subject, summary = summarize(event, state, db)
    changes = [FieldChangeView(field=field, old=old, new=new) for field, old, new in entry.fields]
    return AuditView(
        id=entry.id,
        at=entry.change.at,
        by=by,
        by_name=_one_line(holder_of(state[KEYS][by])) if by in state[KEYS] else _NO_KEY.get(by, by),
        action=event.type,
        subject=subject,
        summary=_one_line(f"{summary}: {'; '.join(map(_in_words, changes))}" if changes else summary),
        changes=changes,
    )


def _in_words(change: FieldChangeView) -> str:
    def show(value: JsonValue) -> str:
        match value:
            case None:
                return "none"
            case list():
                return ", ".join(map(str, value))
            case bool():
                return "yes" if value else "no"
            case int() if change.field.endswith("_nanos"):
                return format_nanos(value)
            case int() | float() if change.field in _IN_SECONDS:
                return format_duration(timedelta(seconds=value))
            case _:
                return str(value)

    name = change.field.removesuffix("_nanos").replace("_", " ")
    return f"{name} changed" if change.new == HIDDEN else f"{name} {show(change.old)} → {show(change.new)}"


def _one_line(text: str) -> str:
    """Makes text safe to print on one line, since names and reasons in it come from callers."""
    line = one_line(text[: _LONGEST_SUMMARY + 1])
    return line if len(line) <= _LONGEST_SUMMARY else f"{line[: _LONGEST_SUMMARY - 1]}…"


# Service


class AuditService(Service):
    def __init__(self, context: ServiceContext, schema: Schema) -> None:
        super().__init__(context)
        self._schema = schema

    async def page(
        self, limit: int, before: int | None = None, after: int | None = None
    ) -> tuple[list[AuditView], bool]:
        """Returns entries, newest first, and whether there are more."""
        entries, has_more = audit_log.page(self.context.db, self._schema, limit, before, after)
        views = [audit_view(self._schema, self.state, self.context.db, entry) async for entry in in_slices(entries, 50)]
        return views, has_more
