"""An entry is a stored request for a booking. It waits until it is booked, lapses or is withdrawn."""

from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from operator import attrgetter
from typing import Literal

from cluster.common.units import Instant, format_duration, format_nanos, format_time
from cluster.control.bookings.records import BookingMade
from cluster.control.bookings.sale import BookingRequest
from cluster.ledger.schema import Feature, Summary
from cluster.ledger.state import LedgerState, Stamped, TableSpec
from cluster.protocol.records import Stored

EntryState = Literal["waiting", "booked", "lapsed", "withdrawn"]
KEPT_FOR = timedelta(days=7)


@dataclass(frozen=True)
class WaitingRequest(BookingRequest):
    """The log stores a request by the names of its fields, so they cannot be renamed. A series cannot wait."""

    repeat: None = None


class WaitlistJoined(Stored):
    type: Literal["waitlist_joined"] = "waitlist_joined"
    entry: str
    tenant: str
    member: str | None = None
    request: WaitingRequest
    """Its `start` is the earliest that will do, and its `max_price_nanos` is always given."""
    latest_start: Instant
    notice: timedelta = timedelta(0)
    """It is booked no later than this long before its start."""
    gpus: float
    """The booking would take this many devices. A seat takes a part of one."""


class WaitlistLeft(Stored):
    """An entry ends with no booking. `BookingMade` ends one that is booked, so that it cannot be booked twice."""

    type: Literal["waitlist_left"] = "waitlist_left"
    entry: str
    state: Literal["lapsed", "withdrawn"]
    reason: str | None = None


@dataclass(frozen=True)
class Entry:
    terms: WaitlistJoined
    made_at: datetime
    made_by: str
    place: int
    """The waiting entries arrived in this order. The table's own order is lost when a decision is taken back."""
    state: EntryState = "waiting"
    ended_at: datetime | None = None
    reason: str | None = None

    @property
    def id(self) -> str:
        return self.terms.entry

    @property
    def booking(self) -> str:
        """Returns the id that its booking has, or will have."""
        return self.id.replace("wait_", "bk_", 1)

    @property
    def earliest_start(self) -> datetime:
        return self.terms.request.start or self.made_at

    @property
    def deadline(self) -> datetime:
        return self.terms.latest_start + self.terms.request.duration

    @property
    def waits_until(self) -> datetime:
        return self.terms.latest_start - self.terms.notice


WAITING = TableSpec("waitlist", str, Entry, in_snapshot=False)
ENDED_ENTRIES = TableSpec("ended_entries", str, Stamped[Entry], keep_for=KEPT_FOR, in_snapshot=False)


def in_order(state: LedgerState) -> list[Entry]:
    return sorted(state[WAITING].values(), key=attrgetter("place"))


def all_entries(state: LedgerState) -> list[Entry]:
    """Returns the entries that have ended lately, and then those that wait."""
    return [*(stamp.value for stamp in state[ENDED_ENTRIES].values()), *in_order(state)]


def _apply(state: LedgerState, event: WaitlistJoined | WaitlistLeft | BookingMade, at: datetime, author: str) -> None:
    def end(entry: Entry, how: EntryState, reason: str | None = None) -> None:
        state[WAITING].put(entry.id, None)
        state[ENDED_ENTRIES].put(entry.id, Stamped(at, author, replace(entry, state=how, ended_at=at, reason=reason)))

    match event:
        case WaitlistJoined():
            last = max((entry.place for entry in state[WAITING].values()), default=0)
            state[WAITING].put(event.entry, Entry(event, at, author, last + 1))
        case WaitlistLeft():
            end(state[WAITING][event.entry], event.state, event.reason)
        case BookingMade() if event.waited and event.waited.entry in state[WAITING]:  # A repair may have lost it.
            end(state[WAITING][event.waited.entry], "booked")


def _summarize(event: WaitlistJoined | WaitlistLeft, *_: object) -> Summary:
    if isinstance(event, WaitlistLeft):
        lapsed = f"Let an entry of the waitlist lapse. {event.reason}"
        return event.entry, lapsed if event.state == "lapsed" else "Withdrew an entry from the waitlist"
    request = event.request
    return event.entry, (
        f"Put {request.model or 'bare GPUs'} on the waitlist for {event.tenant}: {format_duration(request.duration)}, "
        f"to start by {format_time(event.latest_start)}, for at most {format_nanos(request.max_price_nanos or 0)}"
    )


FEATURE = Feature(WaitlistJoined | WaitlistLeft, _apply, [WAITING, ENDED_ENTRIES], _summarize, also_applies=BookingMade)
