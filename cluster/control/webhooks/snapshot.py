"""Collects what webhooks need to know of the ledger's state at one moment."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property

from cluster.booking.calendar import Calendar
from cluster.control.bookings.records import ENDED_BOOKINGS, LIVE_BOOKINGS
from cluster.control.bookings.views import BookingView
from cluster.control.common.accounts import TENANTS
from cluster.control.keys.records import funds_left
from cluster.ledger.state import LedgerState
from cluster.protocol.actual_state import ActualState
from cluster.protocol.booking import Booking
from cluster.protocol.callers import QuotaKey

View = Callable[[Booking], BookingView]
"""Shows a booking as the API does."""

_VIEWS_PER_TICK = 100


class RiskRotation:
    """Chooses the bookings that are checked for risk at each tick.

    Only a booking's view says whether it is at risk, and views cost too much to make for all at every tick. A risk must
    be seen in two rounds, so among 10,000 bookings that of a future one can take 200 s to be sent.
    """

    def __init__(self) -> None:
        self._due: list[str] = []
        self._live: list[str] = []

    def take(self, due: Iterable[Booking], live: Iterable[str]) -> Iterator[str]:
        """Yields the ids of the next bookings to check.

        Those that have taken their devices have a round of their own, so that a long calendar does not delay them.
        """
        self._due = self._due or [booking.id for booking in due]
        self._live = self._live or list(live)
        for waiting in (self._due, self._live):
            yield from waiting[:_VIEWS_PER_TICK]
            del waiting[:_VIEWS_PER_TICK]


@dataclass
class WebhookSnapshot:
    """The state at one tick. Each part is worked out only if a webhook needs it, and only once for all of them."""

    state: LedgerState
    actual: ActualState | None
    view: View
    rotation: RiskRotation
    now: datetime

    @cached_property
    def due(self) -> list[Booking]:
        return self.state[Calendar].due(self.now)

    @cached_property
    def active(self) -> list[Booking]:
        return [booking for booking in self.due if booking.is_active]

    @cached_property
    def started(self) -> list[Booking]:
        """Returns the bookings that have started, even if they are over: one may start and end between two ticks."""
        return [*self.active, *(s.value for s in self.state[ENDED_BOOKINGS].values() if s.value.end > s.value.start)]

    @cached_property
    def failed(self) -> list[Booking]:
        return [stamp.value for stamp in self.state[ENDED_BOOKINGS].values() if stamp.value.state == "failed"]

    @cached_property
    def at_risk(self) -> dict[str, bool]:
        """Says, for each booking whose turn it is, whether it is at risk. Until devices are seen, none is checked."""
        if not self.actual or not self.actual.devices:
            return {}
        live = self.state[LIVE_BOOKINGS]
        turn = dict.fromkeys(self.rotation.take(self.due, live))
        return {name: self.view(live[name]).at_risk is not None for name in turn if name in live}

    @cached_property
    def available(self) -> dict[str, int]:
        """Maps each prepaid tenant to its balance. What gateways have leased and not spent counts as available."""
        left = ((name, funds_left(self.state, QuotaKey("balance", name))) for name in self.state[TENANTS])
        return {name: nanos for name, nanos in left if nanos is not None}
