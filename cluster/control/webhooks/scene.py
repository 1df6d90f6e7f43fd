"""What is so at one look. It is worked out once, for all the webhooks, and only if one of them asks."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property

from cluster.ledger.state import LedgerState
from cluster.ledger.views.bookings import BookingView
from cluster.protocol.booking import Booking
from cluster.protocol.callers import QuotaKey
from cluster.protocol.reconcile import ActualState

View = Callable[[Booking], BookingView]

_VIEWS_AT_ONCE = 100


class Rounds:
    """Only its view says whether a booking is at risk, and views are too dear to make for all at every look."""

    def __init__(self) -> None:
        self._due: list[str] = []
        self._live: list[str] = []

    def take(self, due: Iterable[Booking], live: Iterable[str]) -> Iterator[str]:
        """Those that have taken their devices have a round of their own, so that a long calendar does not slow it."""
        self._due = self._due or [booking.id for booking in due]
        self._live = self._live or list(live)
        for waiting in (self._due, self._live):
            yield from waiting[:_VIEWS_AT_ONCE]
            del waiting[:_VIEWS_AT_ONCE]


@dataclass
class Scene:
    state: LedgerState
    observed: ActualState | None
    view: View
    rounds: Rounds
    now: datetime

    @cached_property
    def due(self) -> list[Booking]:
        return self.state.calendar.due(self.now)

    @cached_property
    def active(self) -> list[Booking]:
        return [booking for booking in self.due if booking.is_active]

    @cached_property
    def started(self) -> list[Booking]:
        """With those that are over already, as one may start and end between two looks."""
        return [*self.active, *(s.value for s in self.state.ended.values() if s.value.end > s.value.start)]

    @cached_property
    def failed(self) -> list[Booking]:
        return [stamp.value for stamp in self.state.ended.values() if stamp.value.state == "failed"]

    @cached_property
    def at_risk(self) -> dict[str, bool]:
        """Of those whose turn it is. Until the devices have been seen, there is no telling."""
        if not self.observed or not self.observed.devices:
            return {}
        live, turn = self.state.live, dict.fromkeys(self.rounds.take(self.due, self.state.live))
        return {name: self.view(live[name]).at_risk is not None for name in turn if name in live}

    @cached_property
    def available(self) -> dict[str, int]:
        """By prepaid tenant. Leases are not in the books, so what the gateways hold counts as available."""
        left = ((name, self.state.left(QuotaKey("balance", name))) for name in self.state.tenants)
        return {name: nanos for name, nanos in left if nanos is not None}
