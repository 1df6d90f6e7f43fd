"""Says when no machine may be rented: at a cap, or soon after a rental that failed."""

from datetime import datetime, timedelta
from functools import cached_property

from cluster.common.units import format_nanos, format_time, to_nanos
from cluster.config.rent import RentConfig
from cluster.control.rentals.records import RENTALS, Rental, RentalBegun, all_rentals
from cluster.ledger.state import LedgerState

_PAUSES = tuple(timedelta(minutes=minutes) for minutes in (15, 60, 4 * 60, 24 * 60))
_FREE_PAUSES = tuple(timedelta(minutes=minutes) for minutes in (1, 5, 15, 60))
"""These follow a launch that was refused, and so cost nothing."""
_USED_PAUSES = (timedelta(0), *_PAUSES)
"""These follow a machine that died at its work, which bookings may be waiting to take up."""


class Caps:
    """Holds for one moment and until the next rental, so that many needs cost one look at the rentals so far."""

    def __init__(self, state: LedgerState, rent: RentConfig, now: datetime) -> None:
        self._state, self._rent, self._now = state, rent, now
        self._pauses: dict[str, str | None] = {}

    @cached_property
    def committed_nanos(self) -> int:
        """Adds the cost of the rentals that reach into the window, and the whole timeout of each that is live.

        Each new rental must fit beside this. So no span of that length costs more than the cap, even if Slotbook dies.
        """
        costs = (rental.ended or rental.paid(max(self._now, rental.terms.timeout_at)) for rental in self._rentals)
        return sum(cost.nanos for cost in costs if cost.paid_until > self._now - self._rent.spend_window)

    def refusal(self, terms: RentalBegun) -> str | None:
        if len(self._state[RENTALS]) >= self._rent.max_machines:
            return f"rent.max_machines is {self._rent.max_machines}."
        cost = Rental(terms, self._now).paid(terms.timeout_at).nanos
        if self.committed_nanos + cost > to_nanos(self._rent.max_spend):
            return (
                f"A machine may cost {format_nanos(cost)} by its timeout, which is more than rent.max_spend has left."
            )
        self._pauses |= {key: self._pause(key) for key in (terms.need_key, terms.flavor_key) if key not in self._pauses}
        return self._pauses[terms.need_key] or self._pauses[terms.flavor_key]

    @cached_property
    def _rentals(self) -> list[Rental]:
        return all_rentals(self._state)

    def _pause(self, key: str) -> str | None:
        """Refuses a flavor or a need for a while after it has failed, and for longer after each failure in a row."""
        failures = []
        for rental in self._rentals:
            terms = rental.terms
            if rental.ending and rental.ending.value.blamed == key:
                failures.append((rental, rental.ending))
            elif (terms.flavor_key == key and rental.joined_at) or (terms.need_key == key and rental.was_used):
                break
        if not failures:
            return None
        last, ending = failures[0]
        if last.ended and not last.ended.nanos:
            pauses = _FREE_PAUSES
        else:
            pauses = _USED_PAUSES if last.was_used and last.terms.flavor_key == key else _PAUSES
        if self._now >= (until := ending.at + pauses[min(len(failures), len(pauses)) - 1]):
            return None
        return f"{last.host} was ended because {ending.value.reason}. The next try is at {format_time(until)}."
