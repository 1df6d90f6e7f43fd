"""A seat's misses are credited however late they arrive, as they may from a gateway's journal after a crash.

While the ledger state has a booking, applying its usage credits the misses. After that only the projection has the
booking, so the credit must be worked out here and recorded as an event.
"""

import sqlite3
from collections.abc import Iterable
from datetime import datetime, timedelta

from cluster.booking.pricing import charged, with_misses
from cluster.booking.usage import usage_change
from cluster.config.gateway import LONGEST_GRACE
from cluster.control.bookings.history import look_up_booking, with_credit
from cluster.control.bookings.records import ENDED_BOOKINGS, LATE_MISSES, LIVE_BOOKINGS, MissesCredited, missed_ms
from cluster.ledger.records import Event, Events
from cluster.ledger.state import LedgerState
from cluster.protocol.booking import Booking
from cluster.protocol.records import UsageShipped

_MILLISECOND = timedelta(milliseconds=1)


def credit_before(state: LedgerState, db: sqlite3.Connection, events: Iterable[Event], now: datetime) -> Events:
    """Passes the events on, and puts before each batch of usage the late credits that it calls for."""
    for event in events:
        for name, ms in (missed_ms(event.runs) if isinstance(event, UsageShipped) else {}).items():
            is_kept = name in state[LIVE_BOOKINGS] or (
                name in state[ENDED_BOOKINGS] and state[ENDED_BOOKINGS][name].at >= now - LONGEST_GRACE
            )
            if not is_kept and (booking := look_up_booking(state, db, name)):
                yield _credit(with_credit(state[LATE_MISSES].get(name), booking), ms * _MILLISECOND, now)
        yield event


def _credit(old: Booking, missed: timedelta, now: datetime) -> MissesCredited:
    new = with_misses(old, missed, now)
    changes = usage_change(old, new).items()
    return MissesCredited(
        booking=new.id,
        tenant=new.tenant,
        key=new.made_by,
        credit_nanos={quota.period: -nanos for quota, nanos in changes if quota.kind == "spend" and quota.key},
        missed_ms=new.missed // _MILLISECOND,
        settled_nanos=charged(new, now),
    )
