"""One replica's slots: who is in them, and whether there is room for one more."""

from collections import Counter
from collections.abc import Set
from dataclasses import dataclass, field
from typing import Literal

from cluster.errors import Refusal
from cluster.ledger.messages import Hold, Replica
from cluster.reconcile.state import Load
from serve_app.admission.pulse import Pulse

QueueReason = Literal["none", "slots", "loading", "restarting"]

OWN = ""
"""The tenant of Slotbook's own requests. They go to one replica, ahead of every lane."""


@dataclass(eq=False)
class Ticket:
    """One request's claim, from when it enters until it leaves."""

    tenant: str
    slots: int
    arrived_s: float
    key: str = ""
    only: str | None = None
    """The replica that one of Slotbook's own requests is for."""
    pays: bool = False
    """It came with no booking to cover it, so it takes a spot slot as gladly as a seat's."""
    reason: QueueReason = "none"
    replica: Replica | None = None
    """As it was when the slots were granted."""
    hold: Hold | None = None
    """The booking under which they were."""
    refusal: Refusal | None = None
    pulse: Pulse = field(default_factory=Pulse)
    """Its replica's, once it has one."""
    busy_s: float = 0
    """Once it has left: its part of the time for which its replica had tenants' work."""


class Member:
    def __init__(self, replica: Replica, now_s: float) -> None:
        self.replica = replica
        self.idle_since_s = now_s
        self.running: dict[Ticket, None] = {}
        """In the order in which they were granted."""
        self.pulse = Pulse()
        self.used = 0
        self.listed = True
        self.down = False
        self.rejected = False
        self._under: Counter[str | None] = Counter()
        """Tenants' slots, by booking."""
        self._counted_until_s = now_s

    @property
    def can_answer(self) -> bool:
        return self.listed and self.replica.state == "ready" and not self.down

    @property
    def is_busy(self) -> bool:
        return self._under.total() > 0

    def update(self, replica: Replica, now_s: float) -> None:
        if self.replica.generation != replica.generation:
            self.down, self.pulse = False, Pulse()
        if (self.replica.state, self.replica.holds) != (replica.state, replica.holds):
            self.idle_since_s = now_s
        self.replica = replica
        self._hand_over()

    def used_under(self, hold: Hold) -> int:
        return self._under[hold.booking]

    def has_room(self, slots: int, hold: Hold | None) -> bool:
        if hold:
            allowed = not hold.seat or self.used_under(hold) + slots <= hold.seat.streams
        else:
            allowed = self.replica.spot_slots is None or self._spot_used() + slots <= self.replica.spot_slots
        return allowed and self.used + slots <= self.replica.slots

    def take(self, ticket: Ticket, hold: Hold | None, now_s: float) -> None:
        if not self.is_busy:
            self._counted_until_s = now_s
        self.running[ticket] = None
        ticket.replica, ticket.hold, ticket.pulse = self.replica, hold, self.pulse
        self._count(ticket, ticket.slots)

    def release(self, ticket: Ticket, now_s: float) -> None:
        del self.running[ticket]
        self._count(ticket, -ticket.slots)
        ticket.pulse.gave_up(ticket, now_s)
        if ticket.tenant != OWN:
            ticket.busy_s = now_s - self._counted_until_s
            self.idle_since_s = self._counted_until_s = now_s

    def beyond(self, spot_slots: int | None, covered: Set[str]) -> list[Ticket]:
        """The newest spot work, until the rest fits. A device's own tenant is never in its way."""
        if spot_slots is None:
            return []
        owners = [hold for hold in self.replica.holds if not hold.seat]
        excess, used = [], 0
        for ticket in self.running:
            is_booked = ticket.hold is not None and ticket.hold.booking in covered
            if not (ticket.tenant == OWN or is_booked or any(h.is_for(ticket.tenant, ticket.key) for h in owners)):
                used += ticket.slots
                excess += [ticket] if used > spot_slots else []
        return excess

    def in_the_way_of(self, hold: Hold, waiting: int) -> list[Ticket]:
        """The newest requests of bookings that have ended, until so many slots of this one could run."""
        wanted = min(waiting, hold.seat.streams - self.used_under(hold)) if hold.seat else waiting
        lacking, found = self.used + wanted - self.replica.slots, []
        for ticket in self._left_over()[::-1]:
            found += [ticket] if lacking > 0 else []
            lacking -= ticket.slots
        return found

    def load(self, gateway: str, covered: Set[str], now_s: float) -> Load:
        replica = self.replica
        holds = () if self.beyond(replica.spot_slots, covered) else replica.holds
        return Load(
            generation=replica.generation,
            running=self.used,
            closed=replica.state in ("draining", "stopping"),
            down=self.down,
            kept_for=frozenset(hold.booking for hold in holds),
            gateway=gateway,
            idle_s=0 if self.is_busy else now_s - self.idle_since_s,
            silent_s=self.pulse.silent_s(now_s),
        )

    def _left_over(self) -> list[Ticket]:
        active = {hold.booking for hold in self.replica.holds if hold.active}
        return [ticket for ticket in self.running if ticket.hold and ticket.hold.booking not in active]

    def _hand_over(self) -> None:
        """A request whose booking has ended goes on under its tenant's next, if that has room."""
        for ticket in self._left_over():
            self._count(ticket, -ticket.slots)
            theirs = (hold for hold in self.replica.holds if hold.active and hold.is_for(ticket.tenant, ticket.key))
            ticket.hold = next((hold for hold in theirs if self.has_room(ticket.slots, hold)), ticket.hold)
            self._count(ticket, ticket.slots)

    def _spot_used(self) -> int:
        return self._under.total() - sum(self.used_under(hold) for hold in self.replica.holds if hold.active)

    def _count(self, ticket: Ticket, slots: int) -> None:
        self.used += slots
        if ticket.tenant != OWN:
            self._under[ticket.hold.booking if ticket.hold else None] += slots
            self._under = +self._under
