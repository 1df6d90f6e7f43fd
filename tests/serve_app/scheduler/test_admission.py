"""Slots, queues and bookings in one pool, on a fake clock."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cluster.common.errors import Busy, Invalid, Unavailable
from serve_app.scheduler.pool import Pool
from serve_app.scheduler.request import INTERNAL_TENANT, ScheduledRequest
from tests.support.pools import booked, enter, queue, replica, route, seated


def test_requests_beyond_the_slots_wait_in_order_within_a_bound():
    pool = Pool(route(replica()), queue(2), 0)
    first, _, wide, narrow = enter(pool), enter(pool), enter(pool, slots=2), enter(pool)
    with pytest.raises(Busy, match="queue of 2 is full"):
        enter(pool)
    pool.leave(first, 1)
    assert pool.schedule(0) == []  # The narrow one does not overtake.
    pool.leave(wide, 1)
    assert pool.schedule(0) == [narrow]
    assert (first.reason, narrow.reason) == ("none", "slots")


def test_a_booked_replica_serves_only_its_tenant_whose_queue_is_its_own():
    pool = Pool(route(booked(), replica("b", 1)), queue(1), 0)
    assert [enter(pool).replica.id, enter(pool).replica] == ["b", None]
    assert [enter(pool, "acme").replica.id, enter(pool, "acme").replica] == ["a", None]


def test_when_a_booking_begins_others_are_turned_away_and_later_cut_off():
    pool = Pool(route(replica(slots=1)), queue(5), 0)
    running, waiting, booker = enter(pool), enter(pool, at=1), enter(pool, "acme", at=2)

    def book(**booking):
        pool.update(route(booked(**booking), problem="It is booked."), queue(5), 3)

    book(active=False)
    assert (pool.schedule(0), str(waiting.refusal), pool.victims()) == ([waiting], "It is booked.", [])
    with pytest.raises(Unavailable):
        enter(pool)
    book(active=False, evict=True)
    assert pool.victims() == [running]
    pool.leave(running, 4)
    assert pool.schedule(0) == []
    book(active=True)
    assert (pool.schedule(0), booker.booking.id) == ([booker], "bk-acme")


def test_a_booking_tied_to_keys_leaves_its_tenants_other_keys_to_spot():
    pool = Pool(route(booked(keys=frozenset(["demo"])), replica("b", 1)), queue(1), 0)
    assert [enter(pool, "acme", key=key).replica.id for key in ("batch", "demo")] == ["b", "a"]


def test_a_seats_capacity_is_kept_from_spot_work_even_while_it_is_idle():
    pool = Pool(route(seated()), queue(5), 0)
    assert [bool(enter(pool).replica) for _ in range(2)] == [True, False]
    assert [enter(pool, "acme").booking.id for _ in range(2)] == ["seat", "seat"]


def test_a_request_beyond_a_seats_streams_pays_for_spot_or_takes_the_seat_if_that_frees_first():
    pool = Pool(route(seated()), queue(5), 0)
    first, _, as_spot, waiting = (enter(pool, "acme") for _ in range(4))
    assert (first.pays_per_token, as_spot.pays_per_token, as_spot.booking, bool(as_spot.replica), waiting.replica) == (
        False,
        True,
        None,
        True,
        None,
    )
    pool.leave(first, 1)
    assert (pool.schedule(1), waiting.booking.id, pool.waiting()) == ([waiting], "seat", [])


def test_a_request_beyond_a_seats_streams_waits_if_its_seat_says_so():
    pool = Pool(route(seated("wait")), queue(5), 0)
    *_, third = (enter(pool, "acme") for _ in range(3))
    assert (third.pays_per_token, third.replica, bool(enter(pool).replica)) == (False, None, True)
    with pytest.raises(Invalid, match="your seat has 2"):
        enter(pool, "acme", slots=3)


def test_a_request_too_wide_for_its_booked_replica_is_refused_though_a_provider_is_wider():
    pool = Pool(route(booked(slots=2), replica("provider", 8, is_provider=True)), queue(5), 0)
    with pytest.raises(Invalid, match="your booked replica has 2"):
        enter(pool, "acme", slots=3)


def test_a_provider_that_is_down_does_not_hide_that_an_engine_is_loading():
    pool = Pool(route(provider := replica("provider", is_provider=True), replica(state="loading")), queue(5), 0)
    pool.replicas.set_down(provider, True)
    assert enter(pool).reason == "loading"


def test_only_the_newest_spot_work_is_evicted_for_a_seat():
    pool = Pool(route(replica(slots=4)), queue(5), 0)
    _, *newer = (enter(pool) for _ in range(3))
    pool.update(route(seated(active=False, spot_preempt_above=1)), queue(5), 1)
    assert (pool.victims(), pool.loads("g", 1)["a"].cleared_for) == (newer, set())
    for request in newer:
        pool.leave(request, 2)
    assert pool.loads("g", 2)["a"].cleared_for == {"seat"}


def test_a_request_is_neither_charged_nor_cut_during_the_grace_after_its_booking():
    pool = Pool(route(booked()), queue(5), 0)
    request, successor = enter(pool, "acme"), booked("next")
    pool.update(route(successor, graced=["bk-acme"]), queue(5), 1)
    assert (pool.past_their_booking(), pool.victims(), pool.loads("g", 1)["a"].cleared_for) == ([], [], {"bk-next"})
    pool.update(route(successor), queue(5), 11)
    assert (pool.past_their_booking(), pool.victims()) == ([request], [request])


def test_a_request_in_its_grace_is_a_victim_if_the_next_booking_needs_its_slot():
    pool = Pool(route(booked(slots=3)), queue(5), 0)
    _, newer = enter(pool, "acme"), enter(pool, "acme")
    pool.update(route(booked("next", slots=3), graced=["bk-acme"]), queue(5), 1)
    assert (bool(enter(pool, "next").replica), pool.victims()) == (True, [])
    assert (enter(pool, "next").replica, pool.victims()) == (None, [newer])


def test_the_busy_time_of_overlapping_requests_is_counted_once():
    pool = Pool(route(replica()), queue(5), 0)
    first, second = enter(pool, at=10), enter(pool, at=12)
    pool.leave(first, 15)
    pool.leave(second, 20)
    pool.leave(third := enter(pool, at=50), 51)
    assert first.busy_s + second.busy_s + third.busy_s == 11


def test_a_replica_that_was_down_returns_with_its_next_generation():
    old = replica(generation=1)
    pool = Pool(route(old), queue(5), 0)
    pool.replicas.set_down(old, True)
    request = enter(pool)
    pool.update(route(replace(old, generation=2)), queue(5), 1)
    pool.replicas.set_down(old, True)  # This concerns the earlier generation.
    assert (pool.schedule(0), request.reason, request.replica.generation) == ([request], "restarting", 2)


def test_idle_time_counts_from_the_last_completion():
    pool = Pool(route(replica()), queue(5), 0)
    request = enter(pool)
    assert pool.loads("g", 50)["a"].idle_s == 0
    pool.leave(request, 60)
    assert pool.loads("g", 70)["a"].idle_s == 10


TENANTS = st.sampled_from(["acme", "rival"])
STEPS = st.one_of(
    st.tuples(st.just("enter"), TENANTS, st.integers(1, 2)),
    st.tuples(st.just("leave"), st.integers(0, 20)),
    st.tuples(st.just("update"), st.none() | TENANTS, st.booleans()),
)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.lists(STEPS, min_size=10, max_size=40))
def test_no_order_of_events_oversells_or_leaks_a_slot(steps):
    pool, requests, left = Pool(route(replica("a"), replica("b")), queue(99), 0), [], set()
    for step in steps:
        match step:
            case "enter", tenant, slots:
                requests.append(enter(pool, tenant, slots))
            case "leave", which if requests:
                left.add(request := requests[which % len(requests)])
                pool.leave(request, 0)
            case "update", booker, listed:
                held = booked(booker, slots=2) if booker else replica("a")
                pool.update(route(held, *[replica("b")] * listed), queue(99), 0)
        pool.schedule(0)
        running = [request for request in requests if request.replica and request not in left]
        assert all(sum(t.slots for t in running if t.replica.id == name) <= 2 for name in "ab")
        assert all(booking.tenant == t.tenant for t in running for booking in t.replica.bookings)
    for request in requests:
        pool.leave(request, 0)
    assert pool.waiting() == []
    assert all(load.running == 0 for load in pool.loads("g", 0).values())


def test_a_check_of_one_replica_never_waits_for_another():
    pool = Pool(route(replica("a", 1), replica("b", 1)), queue(5), 0)
    _, on_b = enter(pool), enter(pool)
    check_a, check_b = (
        ScheduledRequest(INTERNAL_TENANT, 1, 0, only_replica="a"),
        ScheduledRequest(INTERNAL_TENANT, 1, 1, only_replica="b"),
    )
    pool.enter(check_a, 0)
    pool.enter(check_b, 1)
    pool.leave(on_b, 2)
    assert pool.schedule(0) == [check_b]
    pool.update(route(replica("a", 1, state="restarting"), replica("b", 1)), queue(5), 3)
    assert (pool.schedule(0), check_a.replica, pool.waiting()) == ([check_a], None, [])


def test_silence_adds_up_over_requests_that_give_up_until_a_token_comes():
    pool = Pool(route(replica()), queue(5), 0)
    for start in (0, 100, 200):
        request = enter(pool)
        request.stall_detector.expect_output(request, start)
        pool.leave(request, start + 30)
    assert pool.loads("g", 999)["a"].silent_s == 90
    request = enter(pool)
    request.stall_detector.note_output(request, 1000)
    assert pool.loads("g", 2000)["a"].silent_s == 0  # It waits for its client.
