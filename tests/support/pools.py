"""Builds the routes, replicas and requests for tests of the scheduler."""

from cluster.config.schema import GatewayConfig
from cluster.protocol.booking import Seat
from cluster.protocol.snapshot import PublishedBooking, Replica, Route
from serve_app.scheduler.request import ScheduledRequest


def replica(name="a", slots=2, **changes):
    return Replica(name, slots, "vllm", "m", **changes)


def route(*replicas, graced=(), context=100, **changes):
    bookings = tuple(booking for replica in replicas for booking in replica.bookings)
    covered = frozenset([*graced, *(booking.id for booking in bookings)])
    return Route("m", context, 2, replicas=replicas, bookings=bookings, covered=covered, **changes)


def booked(tenant="acme", name="a", slots=1, active=True, evict=False, **booking):
    bookings = (PublishedBooking(f"bk-{tenant}", tenant, active, **booking),)
    return replica(name, slots, bookings=bookings, spot_slots=0, spot_preempt_above=0 if evict or active else None)


def seated(overflow="spot", active=True, **changes):
    """The replica has four slots, of which a batch of three keeps the seat's rate."""
    bookings = (PublishedBooking("seat", "acme", active, seat=Seat(30, 2, overflow, batch=3)),)
    return replica(slots=4, bookings=bookings, spot_slots=1, **changes)


def enter(pool, tenant="spot", slots=1, at=0, key="", **fields):
    request = ScheduledRequest(tenant, slots, at, key, **fields)
    request.pays_per_token = not pool.covers(request, at)
    pool.enter(request, at)
    if request.refusal:
        raise request.refusal
    return request


def queue(size=256, **limits):
    return GatewayConfig(queue_size=size, **limits)


def where(*requests):
    return [request.replica.id if request.replica else request.reason for request in requests]
