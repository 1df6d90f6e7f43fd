"""Credits a seat's misses however late they arrive, as they may from a journal after a crash.

The books credit misses themselves for as long as they keep a booking. After that only the projection has it.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from datetime import datetime, timedelta

from cluster.booking.pricing import charged, with_misses
from cluster.booking.usage import usage_change
from cluster.config.gateway import LONGEST_GRACE
from cluster.ledger.records import Event, MissesCredited
from cluster.ledger.state import LedgerState, missed_ms
from cluster.protocol.booking import Booking
from cluster.protocol.records import UsageShipped

_MILLISECOND = timedelta(milliseconds=1)


def credit_before(
    books: LedgerState, events: Iterable[Event], find: Callable[[str], Booking | None], now: datetime
) -> Iterator[Event]:
    """Passes the events on, with the credits that each batch of usage calls for in front of it."""
    for event in events:
        for name, ms in (missed_ms(event.runs) if isinstance(event, UsageShipped) else {}).items():
            is_kept = name in books.live or (name in books.ended and books.ended[name].at >= now - LONGEST_GRACE)
            if not is_kept and (booking := find(name)):
                yield _credit(after(books.late_misses.get(name), booking), ms * _MILLISECOND, now)
        yield event


def after(credit: MissesCredited | None, booking: Booking) -> Booking:
    """The booking as a credit leaves it, whether or not it shows that credit already."""
    if not credit:
        return booking
    return replace(booking, missed=credit.missed_ms * _MILLISECOND, settled_nanos=credit.settled_nanos)


def _credit(old: Booking, missed: timedelta, now: datetime) -> MissesCredited:
    new = with_misses(old, missed, now)
    changes = usage_change(old, new).items()
    return MissesCredited(
        booking=new.id,
        tenant=new.tenant,
        key=new.made_by,
        credit_nanos={tally.period: -nanos for tally, nanos in changes if tally.kind == "spend" and tally.key},
        missed_ms=new.missed // _MILLISECOND,
        settled_nanos=charged(new, now),
    )
