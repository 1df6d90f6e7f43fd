"""How spot work is shared among tenants, classes and replicas."""

import pytest

from cluster.common.errors import Busy, Unavailable
from cluster.protocol.booking import Seat
from cluster.protocol.hosts import HostTerms
from cluster.protocol.snapshot import PublishedBooking
from serve_app.scheduler.pool import Pool
from serve_app.scheduler.request import INTERNAL_TENANT, OPERATOR_TENANT
from tests.support.pools import booked, enter, queue, replica, route, seated, where


def test_one_tenant_cannot_fill_the_queue():
    pool = Pool(route(replica(slots=1)), queue(4), 0)
    greedy = [enter(pool, "greedy", at=at) for at in range(5)]
    with pytest.raises(Busy, match="queue of 4 is full"):
        enter(pool, "greedy", at=5)
    modest = [enter(pool, "modest", at=6) for _ in range(2)]
    assert [request.refusal.code for request in greedy[3:]] == ["queue_full"] * 2
    assert set(pool.waiting()) == {*greedy[1:3], *modest}
    with pytest.raises(Busy):
        enter(pool, "modest", at=7)


def test_a_tenant_has_no_more_places_in_the_queue_than_the_operator_allows():
    pool = Pool(route(replica(slots=1)), queue(9, tenant_queue_size=1), 0)
    assert where(enter(pool), enter(pool), enter(pool, "other")) == ["a", "slots", "slots"]
    with pytest.raises(Busy, match="your 1 places"):
        enter(pool)


@pytest.mark.parametrize("served", [replica(slots=4), replica(slots=9, bookings=seated().bookings, spot_slots=4)])
def test_long_requests_have_a_smaller_limit_and_short_ones_pass_them(served):
    pool = Pool(route(served, long_input=50), queue(), 0)
    long = [enter(pool, input_tokens=51) for _ in range(4)]
    assert where(*long, enter(pool, at=1, input_tokens=50)) == ["a", "a", "a", "long_context", "a"]


def test_short_requests_do_not_starve_long_ones():
    pool = Pool(route(replica(slots=2), long_input=50), queue(), 0)
    first, _, long, _ = enter(pool), enter(pool), enter(pool, at=1, input_tokens=60), enter(pool, at=2)
    pool.leave(first, 3)
    assert pool.schedule(3) == [long]


def test_kv_memory_is_counted_as_well_as_slots():
    pool = Pool(route(replica(slots=8, kv_tokens=100)), queue(), 0)
    first, large = enter(pool, input_tokens=40, max_tokens=20), enter(pool, input_tokens=40, max_tokens=10)
    small = enter(pool, "other", at=1, input_tokens=1, max_tokens=1)
    assert where(first, large, small) == ["a", "kv_memory", "a"]
    pool.leave(first, 2)
    assert pool.schedule(2) == [large]


def test_a_seats_kv_memory_is_kept_and_a_request_that_can_never_fit_beside_it_blocks_nobody():
    bookings = (PublishedBooking("seat", "acme", True, seat=Seat(30, 2, batch=8)),)
    pool = Pool(route(replica(slots=8, kv_tokens=250, bookings=bookings, spot_slots=6)), queue(), 0)
    unbounded, wide = enter(pool, input_tokens=10), enter(pool, "wide", slots=7, max_tokens=1)
    small = [enter(pool, "other", at=1, input_tokens=10, max_tokens=15) for _ in range(3)]
    assert where(unbounded, wide, *small, enter(pool, "acme")) == ["kv_memory", "slots", "a", "a", "kv_memory", "a"]


def test_a_conversation_returns_to_its_replica_unless_that_is_busy():
    pool = Pool(route(replica("a", 8), replica("b", 8)), queue(), 0)
    other, first = enter(pool, conversation=1), enter(pool, conversation=2)
    pool.leave(other, 0)
    assert where(first, *(enter(pool, conversation=2) for _ in range(3))) == ["b", "b", "b", "a"]


def test_an_overflow_provider_gets_only_what_finds_no_other_capacity_and_that_counts_as_demand():
    pool = Pool(route(replica("spare", overflow_only=True), replica("a")), queue(), 0)
    assert (where(enter(pool), enter(pool)), pool.spot_wait_s(5)) == (["a", "a"], None)
    assert (where(enter(pool)), pool.spot_wait_s(5)) == (["spare"], 5)


def test_a_replica_that_has_just_failed_a_request_is_chosen_last_for_a_while():
    pool = Pool(route(a := replica("a", 9), replica("b", 2)), queue(), 0)
    pool.replicas.note_failure(a, 0)
    assert where(enter(pool, at=1), enter(pool, at=1), enter(pool, at=1)) == ["b", "b", "a"]
    pool = Pool(route(a, replica("b", 2)), queue(), 0)
    pool.replicas.note_failure(a, 0)
    assert where(enter(pool, at=6), enter(pool, at=6, avoid=frozenset("b"))) == ["a", "a"]


def test_waiting_requests_see_a_new_replica_and_a_new_policy():
    pool = Pool(route(replica(slots=2), long_input=5), queue(), 0)
    _, second, third = (enter(pool, input_tokens=9) for _ in range(3))
    pool.update(route(replica(slots=2), long_input=10), queue(), 1)
    assert pool.schedule(1) == [second]
    pool.update(route(replica(slots=2), replica("b"), long_input=10), queue(), 2)
    assert (pool.schedule(2), where(third)) == ([third], ["b"])


def test_the_operator_addresses_one_replica_within_its_slots_even_if_it_was_rejected():
    pool = Pool(route(replica("a"), b := replica("b", 1), booked(name="c")), queue(), 0)
    pool.replicas.set_rejected(b, True)
    assert where(*(enter(pool, OPERATOR_TENANT, only_replica="b") for _ in range(2)), enter(pool, at=1)) == [
        "b",
        "slots",
        "a",
    ]
    with pytest.raises(Unavailable, match="booked whole"):
        enter(pool, OPERATOR_TENANT, only_replica="c")


def test_what_was_granted_on_an_earlier_generation_is_not_sent():
    pool = Pool(route(replica(generation=1)), queue(), 0)
    request = enter(pool)
    assert pool.replicas.is_current(request.replica)
    for later in (replica(generation=1, state="restarting"), replica(generation=2), replica("b")):
        pool.update(route(later), queue(), 1)
        assert not pool.replicas.is_current(request.replica)


def test_a_check_takes_spot_works_slots_rather_than_a_seats():
    bookings = seated().bookings
    pool = Pool(route(replica(slots=3, bookings=bookings, spot_slots=1)), queue(), 0)
    spot, check, later = enter(pool), enter(pool, INTERNAL_TENANT, only_replica="a"), enter(pool)
    pool.leave(spot, 1)
    assert (pool.schedule(1), where(later, enter(pool, "acme"), enter(pool, "acme"))) == ([check], ["slots", "a", "a"])


def test_a_wide_request_keeps_free_slots_from_others_only_by_turns():
    pool = Pool(route(replica(slots=4)), queue(), 0)
    _, _, other = enter(pool, "slow"), enter(pool, "wide", slots=4), enter(pool, "other", at=1)
    assert (pool.schedule(9), pool.schedule(10)) == ([], [other])


def test_a_waiting_request_that_its_new_seat_can_never_take_does_not_block_the_seat():
    pool = Pool(route(replica(slots=4)), queue(), 0)
    _, wide, narrow = enter(pool, slots=2), enter(pool, "acme", slots=3), enter(pool, "acme", at=1)
    pool.update(route(seated("wait")), queue(), 2)
    assert (pool.schedule(2), wide.refusal.code, narrow.booking.id) == ([wide, narrow], "too_many_sequences", "seat")


@pytest.mark.parametrize("is_trusted", [True, False])
def test_a_refused_request_is_demand_only_until_there_is_a_replica_that_it_may_use(is_trusted):
    pool = Pool(route(problem="It has no device.", may_rent=True), queue(), 0)
    for is_opted_in in (True, False):
        with pytest.raises(Unavailable):
            enter(pool, untrusted_hosts=is_opted_in)
    assert (pool.spot_wait_s(1), pool.spot_wait_s(1, only_opted_in=True)) == (0, 0)
    pool.update(route(replica(host=HostTerms("rented", is_trusted)), may_rent=True), queue(), 1)
    assert (pool.spot_wait_s(1), pool.spot_wait_s(1, only_opted_in=True)) == (None if is_trusted else 0, None)
