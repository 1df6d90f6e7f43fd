"""The log holds records, a record holds changes, and a change holds events.

All three are stored for ever. Add events and optional fields, but never change what an existing one means. Each feature
defines its own events; the two here are about the log itself.
"""

from typing import Any, Generic, Literal

from typing_extensions import TypeVar

from cluster.common.units import Instant
from cluster.protocol.records import Stored

Event = Stored
"""An event is a frozen model whose `type` field names its kind in the log."""

E = TypeVar("E", default=Any)


class Change(Stored, Generic[E]):
    """A change is a group of events that happen together or not at all."""

    at: Instant
    actor: str
    """The change's author: the id of the key or gateway that asked for it, or `ledger` if nobody did."""
    events: tuple[E, ...]


class Record(Stored, Generic[E]):
    """A record is one file of the log. It holds all the changes that were written with one sync."""

    number: int
    previous: str | None
    """Each record names the checksum of the one before it, so that two logs cannot be mixed unnoticed."""
    writer: str | None = None
    """Each opening of the log picks a random id, by which a writer recognises its own records."""
    changes: tuple[Change[E], ...]


class LedgerOpened(Stored):
    """The ledger writes this event before its first change after every start."""

    type: Literal["ledger_opened"] = "ledger_opened"
    boot: str
    """The id of a start of Slotbook stays the same when only the ledger restarts."""


class StillServing(Stored):
    """The ledger writes this while idle, so that after a crash it knows until when bookings were served."""

    type: Literal["still_serving"] = "still_serving"
