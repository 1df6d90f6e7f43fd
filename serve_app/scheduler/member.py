"""One replica's slots, and who is in them."""

import math
from collections import Counter
from collections.abc import Collection, Set

from cluster.protocol.booking import Seat
from cluster.protocol.gateway import Hold, Replica
from cluster.protocol.reconcile import Load
from serve_app.scheduler.headroom import Headroom
from serve_app.scheduler.lender import Lender
from serve_app.scheduler.pulse import Pulse
from serve_app.scheduler.speedometer import Speedometer
from serve_app.scheduler.ticket import OWN, Ticket


class Member:
    def __init__(self, replica: Replica, now_s: float) -> None:
        self.replica = replica
        self.idle_since_s = now_s
        self.running: dict[Ticket, None] = {}
        """In the order in which they were granted."""
        self.pulse = Pulse()
        self.headroom: Headroom | None = None
        """While it has seats."""
        self.lender = Lender()
        self.answers_in_text = True
        self.used = 0
        self.listed = True
        self.down = False
        self.rejected = False
        self.failed_s = -math.inf
        """When it last answered a request with a failure."""
        self._under: Counter[str | None] = Counter()
        """Tenants' slots, by booking."""
        self._counted_until_s = now_s
        self.update(replica, now_s)

    @property
    def can_answer(self) -> bool:
        return self.listed and self.replica.state == "ready" and not self.down

    @property
    def is_busy(self) -> bool:
        return bool(self._under)

    @property
    def fullness(self) -> float:
        return self.used / self.replica.slots

    @property
    def spot(self) -> list[Ticket]:
        return [ticket for ticket in self.running if ticket.tenant != OWN and not self._is_active(ticket.hold)]

    @property
    def seated(self) -> list[Ticket]:
        return [ticket for ticket in self.running if ticket.seat and self._is_active(ticket.hold)]

    @property
    def spot_slots(self) -> int:
        return self.replica.slots if self.replica.spot_slots is None else self.replica.spot_slots

    @property
    def borrowers(self) -> list[Ticket]:
        """The spot work that may be paused for a booking here, the cheapest to resume first."""
        found = (ticket for ticket in self.spot if ticket.may_borrow) if self.lender.is_lending else ()
        return sorted(found, key=lambda ticket: (not ticket.can_continue, ticket.context_tokens))

    @property
    def spot_slots_used(self) -> int:
        return self._under.total() - sum(self.used_under(hold) for hold in self._active.values())

    def update(self, replica: Replica, now_s: float) -> None:
        if self.replica.generation != replica.generation:
            self.down, self.pulse, self.headroom = False, Pulse(), None
        if (self.replica.state, self.replica.holds) != (replica.state, replica.holds):
            self.idle_since_s = now_s
        self.replica = replica
        self.seats = [hold.seat for hold in replica.holds if hold.seat]
        self._active = {hold.booking: hold for hold in replica.holds if hold.active}
        self._hand_over()
        self.lender.update(replica, {hold.booking for hold in replica.holds if self.used_under(hold)}, now_s)
        self._follow_seats(now_s)

    def used_under(self, hold: Hold) -> int:
        return self._under[hold.booking]

    def has_room(self, slots: int, hold: Hold) -> bool:
        allowed = not hold.seat or self.used_under(hold) + slots <= hold.seat.streams
        lacking = self.used + slots - self.replica.slots
        return allowed and (lacking <= 0 or lacking <= sum(ticket.slots for ticket in self.borrowers))

    def can_pause(self, ticket: Ticket) -> bool:
        return ticket.may_borrow and self.answers_in_text and self.replica.weights is not None

    def kept_seats(self, lent: Collection[str]) -> list[Seat]:
        return [hold.seat for hold in self.replica.holds if hold.seat and hold.booking not in lent]

    def spot_slots_beside(self, lent: Collection[str]) -> int:
        """What the other bookings leave."""
        if not lent:
            return self.spot_slots
        seats = self.kept_seats(lent)
        return min((seat.batch for seat in seats), default=self.replica.slots) - sum(seat.streams for seat in seats)

    def spot_slots_free(self, lent: Collection[str] = ()) -> int:
        return min(self._unclaimed(lent), self.spot_slots_beside(lent) - self.spot_slots_used)

    def has_room_for_own(self, slots: int, now_s: float) -> bool:
        """In a seat's room only if that is lent, or there is no spot work to wait for."""
        free = self._unclaimed(self.lender.lent(now_s)) if self.spot_slots_used else self.replica.slots - self.used
        return slots <= free

    def take(self, ticket: Ticket, hold: Hold | None, now_s: float) -> None:
        if not self.is_busy:
            self._counted_until_s = now_s
        self.running[ticket] = None
        ticket.replica, ticket.hold, ticket.pulse, ticket.granted_s = self.replica, hold, self.pulse, now_s
        self._count(ticket, ticket.slots)  # before anything that could fail, since `release` takes them off again
        ticket.may_borrow = self.can_pause(ticket)
        if self.headroom:
            self.headroom.follow(ticket)
        if self.headroom and ticket.tenant != OWN:
            self.headroom.note_prompt(ticket, now_s)

    def release(self, ticket: Ticket, now_s: float) -> None:
        del self.running[ticket]
        self._count(ticket, -ticket.slots)
        ticket.pulse.gave_up(ticket, now_s)
        if ticket.hold and not self.used_under(ticket.hold):
            self.lender.note_idle(ticket.hold, now_s)
        if ticket.speedometer:
            ticket.speedometer.left(ticket.progress, now_s, refused=ticket.used == (0, 0))
        if ticket.seat:
            ticket.progress.stop(ticket.seat.tokens_per_s, now_s)
        if ticket.hold and self.headroom:
            self.headroom.comebacks.answered(ticket.hold.booking, now_s)
        if ticket.tenant != OWN:
            ticket.busy_s = now_s - self._counted_until_s
            self.idle_since_s = self._counted_until_s = now_s

    def beyond(self, spot_slots: int | None, covered: Set[str]) -> list[Ticket]:
        """The newest spot work, until the rest fits. Neither a device's own tenant nor a borrower is in its way."""
        if spot_slots is None:
            return []
        owners = [hold for hold in self.replica.holds if not hold.seat]
        excess, used, borrowers = [], 0, set(self.borrowers)
        # What cannot be continued keeps its place, whatever its age.
        for ticket in sorted((t for t in self.running if t not in borrowers), key=lambda ticket: ticket.can_continue):
            is_booked = ticket.hold is not None and ticket.hold.booking in covered
            if not (ticket.tenant == OWN or is_booked or any(h.is_for(ticket.tenant, ticket.key) for h in owners)):
                used += ticket.slots
                if used > spot_slots:
                    excess.append(ticket)
        return excess

    def in_the_way_of(self, hold: Hold, waiting: int) -> list[Ticket]:
        """The newest requests of bookings that have ended, until so many slots of this one could run."""
        wanted = min(waiting, hold.seat.streams - self.used_under(hold)) if hold.seat else waiting
        lacking, found = self.used + wanted - self.replica.slots, []
        for ticket in self._left_over()[::-1]:
            if lacking > 0:
                found.append(ticket)
            lacking -= ticket.slots
        return found

    def unheard(self, stall_s: float, now_s: float, *, begun_only: bool) -> list[Ticket]:
        silent = (ticket for ticket in self.running if self.pulse.waited_s(ticket, now_s) >= stall_s)
        return [ticket for ticket in silent if ticket.progress.tokens or not begun_only]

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

    def _is_active(self, hold: Hold | None) -> bool:
        return hold is not None and hold.booking in self._active

    def _unclaimed(self, lent: Collection[str]) -> int:
        holds = (hold for hold in self._active.values() if hold.booking not in lent)
        kept = sum(hold.seat.streams - self.used_under(hold) for hold in holds if hold.seat)
        return self.replica.slots - self.used - kept

    def _left_over(self) -> list[Ticket]:
        return [ticket for ticket in self.running if ticket.hold and not self._is_active(ticket.hold)]

    def _hand_over(self) -> None:
        """A request whose booking has ended goes on under its tenant's next, if that has room."""
        for ticket in self._left_over():
            self._count(ticket, -ticket.slots)
            theirs = (hold for hold in self._active.values() if hold.is_for(ticket.tenant, ticket.key))
            ticket.hold = next((hold for hold in theirs if self.has_room(ticket.slots, hold)), ticket.hold)
            self._count(ticket, ticket.slots)

    def _follow_seats(self, now_s: float) -> None:
        """Its speed is followed only while there are seats to keep, since that costs time with every token."""
        if not (self.seats and (profile := self.replica.profile)):
            self.headroom = None
        elif not self.headroom or self.headroom.speedometer.profile != profile:
            self.headroom = Headroom(Speedometer(profile, now_s))
            for ticket in self.running:
                self.headroom.follow(ticket)

    def _count(self, ticket: Ticket, slots: int) -> None:
        self.used += slots
        if ticket.tenant != OWN:
            self._under[booking := ticket.hold.booking if ticket.hold else None] += slots
            if not self._under[booking]:
                del self._under[booking]
