"""One replica's slots, and who is in them."""

import math
from collections import Counter
from collections.abc import Collection, Set

from cluster.protocol.booking import Seat
from cluster.protocol.reconcile import ReplicaLoad
from cluster.protocol.snapshot import BookingHold, Replica
from serve_app.scheduler.headroom import Headroom
from serve_app.scheduler.lender import Lender
from serve_app.scheduler.pulse import Pulse
from serve_app.scheduler.request import INTERNAL_TENANT, ScheduledRequest
from serve_app.scheduler.speedometer import Speedometer


class ReplicaState:
    def __init__(self, replica: Replica, now_s: float) -> None:
        self.replica = replica
        self.idle_since_s = now_s
        self.running: dict[ScheduledRequest, None] = {}
        """In the order in which they were granted."""
        self.stall_detector = Pulse()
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
    def spot(self) -> list[ScheduledRequest]:
        return [
            request
            for request in self.running
            if request.tenant != INTERNAL_TENANT and not self._is_active(request.hold)
        ]

    @property
    def seated(self) -> list[ScheduledRequest]:
        return [request for request in self.running if request.seat and self._is_active(request.hold)]

    @property
    def spot_slots(self) -> int:
        return self.replica.slots if self.replica.spot_slots is None else self.replica.spot_slots

    @property
    def borrowers(self) -> list[ScheduledRequest]:
        """The spot work that may be paused for a booking here, the cheapest to resume first."""
        found = (request for request in self.spot if request.may_borrow) if self.lender.is_lending else ()
        return sorted(found, key=lambda request: (not request.can_continue, request.context_tokens))

    @property
    def spot_slots_used(self) -> int:
        return self._under.total() - sum(self.used_under(hold) for hold in self._active.values())

    def update(self, replica: Replica, now_s: float) -> None:
        if self.replica.generation != replica.generation:
            self.down, self.stall_detector, self.headroom = False, Pulse(), None
        if (self.replica.state, self.replica.holds) != (replica.state, replica.holds):
            self.idle_since_s = now_s
        self.replica = replica
        self.seats = [hold.seat for hold in replica.holds if hold.seat]
        self._active = {hold.booking: hold for hold in replica.holds if hold.active}
        self._hand_over()
        self.lender.update(replica, {hold.booking for hold in replica.holds if self.used_under(hold)}, now_s)
        self._follow_seats(now_s)

    def used_under(self, hold: BookingHold) -> int:
        return self._under[hold.booking]

    def has_room(self, slots: int, hold: BookingHold) -> bool:
        allowed = not hold.seat or self.used_under(hold) + slots <= hold.seat.streams
        lacking = self.used + slots - self.replica.slots
        return allowed and (lacking <= 0 or lacking <= sum(request.slots for request in self.borrowers))

    def can_pause(self, request: ScheduledRequest) -> bool:
        return request.may_borrow and self.answers_in_text and self.replica.weights is not None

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

    def take(self, request: ScheduledRequest, hold: BookingHold | None, now_s: float) -> None:
        if not self.is_busy:
            self._counted_until_s = now_s
        self.running[request] = None
        request.replica, request.hold, request.stall_detector, request.granted_s = (
            self.replica,
            hold,
            self.stall_detector,
            now_s,
        )
        self._count(request, request.slots)  # before anything that could fail, since `release` takes them off again
        request.may_borrow = self.can_pause(request)
        if self.headroom:
            self.headroom.follow(request)
        if self.headroom and request.tenant != INTERNAL_TENANT:
            self.headroom.note_prompt(request, now_s)

    def release(self, request: ScheduledRequest, now_s: float) -> None:
        del self.running[request]
        self._count(request, -request.slots)
        request.stall_detector.gave_up(request, now_s)
        if request.hold and not self.used_under(request.hold):
            self.lender.note_idle(request.hold, now_s)
        if request.latency_estimator:
            request.latency_estimator.left(request.progress, now_s, refused=request.used == (0, 0))
        if request.seat:
            request.progress.stop(request.seat.tokens_per_s, now_s)
        if request.hold and self.headroom:
            self.headroom.comebacks.answered(request.hold.booking, now_s)
        if request.tenant != INTERNAL_TENANT:
            request.busy_s = now_s - self._counted_until_s
            self.idle_since_s = self._counted_until_s = now_s

    def beyond(self, spot_slots: int | None, covered: Set[str]) -> list[ScheduledRequest]:
        """The newest spot work, until the rest fits. Neither a device's own tenant nor a borrower is in its way."""
        if spot_slots is None:
            return []
        owners = [hold for hold in self.replica.holds if not hold.seat]
        excess, used, borrowers = [], 0, set(self.borrowers)
        # What cannot be continued keeps its place, whatever its age.
        for request in sorted(
            (t for t in self.running if t not in borrowers), key=lambda request: request.can_continue
        ):
            is_booked = request.hold is not None and request.hold.booking in covered
            if not (
                request.tenant == INTERNAL_TENANT
                or is_booked
                or any(h.is_for(request.tenant, request.key) for h in owners)
            ):
                used += request.slots
                if used > spot_slots:
                    excess.append(request)
        return excess

    def in_the_way_of(self, hold: BookingHold, waiting: int) -> list[ScheduledRequest]:
        """The newest requests of bookings that have ended, until so many slots of this one could run."""
        wanted = min(waiting, hold.seat.streams - self.used_under(hold)) if hold.seat else waiting
        lacking, found = self.used + wanted - self.replica.slots, []
        for request in self._left_over()[::-1]:
            if lacking > 0:
                found.append(request)
            lacking -= request.slots
        return found

    def unheard(self, stall_s: float, now_s: float, *, begun_only: bool) -> list[ScheduledRequest]:
        silent = (request for request in self.running if self.stall_detector.waited_s(request, now_s) >= stall_s)
        return [request for request in silent if request.progress.tokens or not begun_only]

    def load(self, gateway: str, covered: Set[str], now_s: float) -> ReplicaLoad:
        replica = self.replica
        holds = () if self.beyond(replica.spot_slots, covered) else replica.holds
        return ReplicaLoad(
            generation=replica.generation,
            running=self.used,
            closed=replica.state in ("draining", "stopping"),
            down=self.down,
            cleared_for=frozenset(hold.booking for hold in holds),
            gateway=gateway,
            idle_s=0 if self.is_busy else now_s - self.idle_since_s,
            silent_s=self.stall_detector.silent_s(now_s),
        )

    def _is_active(self, hold: BookingHold | None) -> bool:
        return hold is not None and hold.booking in self._active

    def _unclaimed(self, lent: Collection[str]) -> int:
        holds = (hold for hold in self._active.values() if hold.booking not in lent)
        kept = sum(hold.seat.streams - self.used_under(hold) for hold in holds if hold.seat)
        return self.replica.slots - self.used - kept

    def _left_over(self) -> list[ScheduledRequest]:
        return [request for request in self.running if request.hold and not self._is_active(request.hold)]

    def _hand_over(self) -> None:
        """A request whose booking has ended goes on under its tenant's next, if that has room."""
        for request in self._left_over():
            self._count(request, -request.slots)
            theirs = (hold for hold in self._active.values() if hold.is_for(request.tenant, request.key))
            request.hold = next((hold for hold in theirs if self.has_room(request.slots, hold)), request.hold)
            self._count(request, request.slots)

    def _follow_seats(self, now_s: float) -> None:
        """Its speed is followed only while there are seats to keep, since that costs time with every token."""
        if not (self.seats and (profile := self.replica.profile)):
            self.headroom = None
        elif not self.headroom or self.headroom.latency_estimator.profile != profile:
            self.headroom = Headroom(Speedometer(profile, now_s))
            for request in self.running:
                self.headroom.follow(request)

    def _count(self, request: ScheduledRequest, slots: int) -> None:
        self.used += slots
        if request.tenant != INTERNAL_TENANT:
            self._under[booking := request.hold.booking if request.hold else None] += slots
            if not self._under[booking]:
                del self._under[booking]
