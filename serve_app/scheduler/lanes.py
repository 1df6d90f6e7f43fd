"""Which bookings a request may use. Requests with the same ones share a lane, which is first come, first served."""

from collections import defaultdict

from cluster.protocol.snapshot import BookingHold, Replica, Route, RouteOutage
from serve_app.scheduler.member import ReplicaState
from serve_app.scheduler.request import ScheduledRequest

Lane = tuple[BookingHold, ...]
"""The active bookings that its requests may use."""

SPOT: Lane = ()


class Holds:
    def __init__(self, route: Route) -> None:
        self._route = route
        self._by_tenant: dict[str, list[BookingHold]] = defaultdict(list)
        for hold in route.holds:
            self._by_tenant[hold.tenant].append(hold)

    def booked_lane(self, request: ScheduledRequest) -> Lane:
        """It leaves out the bookings that are down, unless the request would then pay without having agreed to."""
        active = tuple(hold for hold in self._of(request) if hold.active)
        working = tuple(hold for hold in active if not self.is_down(hold))
        return working if working or (overflows(active) and not request.booking) else active

    def lanes(self, request: ScheduledRequest) -> list[Lane]:
        """A request beyond its seat's terms waits for the seat and for a spot slot at once."""
        lane = self.booked_lane(request)
        if not (request.pays_per_token and overflows(lane)):
            return [lane]
        return [lane, SPOT] if request.slots <= max(streams(lane)) else [SPOT]

    def is_awaiting(self, request: ScheduledRequest) -> bool:
        """It has a booking that is about to begin."""
        return bool(self._awaited(request))

    def is_down(self, hold: BookingHold) -> bool:
        """Whether it has an outage that is not worth waiting for."""
        return (outage := self._route.outages.get(hold.booking)) is not None and not outage.wait_s

    def why_down(self, request: ScheduledRequest) -> list[str]:
        return [self._route.outages[hold.booking].reason for hold in self._of(request) if self.is_down(hold)]

    def outage(self, request: ScheduledRequest) -> RouteOutage | None:
        """What keeps it from every replica that it waits for. Of several, the one that is waited for longest."""
        names = [hold.booking for hold in self.lanes(request)[0] or self._awaited(request)] or [self._route.model]
        outages = [self._route.outages[name] for name in names if name in self._route.outages]
        return max(outages, key=lambda outage: outage.wait_s) if len(outages) == len(names) else None

    def _awaited(self, request: ScheduledRequest) -> list[BookingHold]:
        return [hold for hold in self._of(request) if not (hold.active or self.is_down(hold))]

    def _of(self, request: ScheduledRequest) -> list[BookingHold]:
        own = (hold for hold in self._by_tenant.get(request.tenant, ()) if hold.is_for(request.tenant, request.key))
        return [hold for hold in own if request.booking in (None, hold.booking)]


def serves(member: ReplicaState, lane: Lane, request: ScheduledRequest | None = None) -> bool:
    return member.listed and is_open_to(member.replica, lane, request)


def is_open_to(replica: Replica, lane: Lane, request: ScheduledRequest | None = None) -> bool:
    """A device that is booked whole is open only to a ticket that might borrow it."""
    if lane != SPOT:
        return any(hold in replica.holds for hold in lane)
    may_borrow = request is not None and request.can_continue and replica.weights is not None
    shares = (hold.seat or (may_borrow and hold.lends and hold.active) for hold in replica.holds)
    return replica.spot_slots != 0 or (bool(replica.holds) and all(shares))


def streams(lane: Lane) -> list[int]:
    """Of each of its seats; none if it has a whole device too."""
    counts = [hold.seat.streams for hold in lane if hold.seat]
    return counts if len(counts) == len(lane) else []


def overflows(lane: Lane) -> bool:
    return bool(streams(lane)) and any(hold.seat and hold.seat.overflow == "spot" for hold in lane)
