"""Moves bookings off untrusted hosts that may no longer serve them, and ends those that have nowhere to go.

That happens when a tenant opts out, when the operator stops trusting a host, and when a model gains a secret.
"""

from datetime import datetime

from cluster.booking.calendar import Calendar
from cluster.booking.offers import OfferCatalog
from cluster.control.bookings import lifecycle
from cluster.control.bookings.records import LIVE_BOOKINGS
from cluster.control.bookings.relocation import move_active, relocate
from cluster.control.bookings.uptime import interrupt
from cluster.ledger.state import Events, LedgerState

_NOT_ALLOWED = (
    "Its device is on an untrusted host that may no longer serve it, and no equal one was free. "
    "Only the time served is charged."
)


def leave_untrusted_hosts(state: LedgerState, catalog: OfferCatalog, now: datetime) -> Events:
    """Deals with the bookings that are due. The `Relocator` moves later ones as soon as there is room."""
    due = state[Calendar].due(now) if catalog.bookable.untrusted_hosts else ()
    for name in [booking.id for booking in due if catalog.hosts.is_misplaced(booking)]:
        if (booking := state[LIVE_BOOKINGS][name]).is_active:
            yield from interrupt(booking, now, "it was moved off an untrusted host")
            yield from move_active(state, catalog, state[LIVE_BOOKINGS][name], now, thorough=True)
        else:
            yield from relocate(state, catalog, [booking], now)
        if catalog.hosts.is_misplaced(booking := state[LIVE_BOOKINGS][name]):
            yield lifecycle.end(booking, "failed", now, _NOT_ALLOWED)
