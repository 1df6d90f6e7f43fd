"""Says when no machine may be rented: at a cap, or soon after a rental that failed."""

from datetime import datetime, timedelta

from cluster.common.units import format_nanos, format_time, to_nanos
from cluster.config.rent import RentConfig
from cluster.control.rentals.records import ENDED_RENTALS, RENTALS, Rental, all_rentals
from cluster.ledger.state import LedgerState

_PAUSES = tuple(timedelta(minutes=minutes) for minutes in (15, 60, 4 * 60, 24 * 60))
_FREE_PAUSES = tuple(timedelta(minutes=minutes) for minutes in (1, 5, 15, 60))
"""These follow a launch that was refused, and so cost nothing."""


def committed_nanos(state: LedgerState, window: timedelta, now: datetime) -> int:
    """Adds the cost of the rentals that reach into the window, and the whole timeout of each that is live.

    Each new rental must fit beside this. So no span of that length costs more than the cap, even if Slotbook dies.
    """
    live = (rental.paid(max(now, rental.terms.timeout_at)) for rental in state[RENTALS].values())
    ended = (stamp.value.so_far(now) for stamp in state[ENDED_RENTALS].values())
    return sum(paid.nanos for paid in (*live, *ended) if paid.paid_until > now - window)


def cap_refusal(state: LedgerState, rent: RentConfig, wanted: Rental, now: datetime) -> str | None:
    if len(state[RENTALS]) >= rent.max_machines:
        return f"rent.max_machines is {rent.max_machines}."
    cost = wanted.paid(wanted.terms.timeout_at).nanos
    if committed_nanos(state, rent.spend_window, now) + cost > to_nanos(rent.max_spend):
        return f"A machine may cost {format_nanos(cost)} by its timeout, which is more than rent.max_spend has left."
    return None


def pause_refusal(state: LedgerState, key: str, now: datetime) -> str | None:
    """Refuses a flavor or a need for a while after it has failed, and for longer after each failure in a row."""
    failures = []
    for rental in all_rentals(state):
        terms = rental.terms
        if rental.ending and rental.ending.value.blamed == key:
            failures.append((rental, rental.ending))
        elif (terms.flavor_key == key and rental.joined_at) or (terms.need_key == key and rental.was_used):
            break
    if not failures:
        return None
    last, ending = failures[0]
    pauses = _FREE_PAUSES if last.ended and not last.ended.nanos else _PAUSES
    if now >= (until := ending.at + pauses[min(len(failures), len(pauses)) - 1]):
        return None
    return f"{last.host} was ended because {ending.value.reason}. The next try is at {format_time(until)}."
