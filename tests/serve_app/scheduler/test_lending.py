"""Spot work borrows an idle booking's capacity from 2 s after its last request. The clock is fake."""

from dataclasses import replace

import pytest

from cluster.protocol.booking import Seat
from cluster.protocol.snapshot import PublishedBooking
from serve_app.scheduler.pool import Pool
from serve_app.scheduler.request import INTERNAL_TENANT, ScheduledRequest
from tests.support.pools import enter, queue, replica, route
from tests.support.traffic import Client, Traffic, costs

SEAT = PublishedBooking("seat", "acme", True, seat=Seat(30, 1, "wait", batch=3), lends=True)
SEATED = replica(slots=4, bookings=(SEAT,), spot_slots=2, spot_preempt_above=2, weights_id="w")
CURVES = {"default": costs(10, 0.5, 0.05), "by context": costs(6, 1, 0.03, 0.0004)}


def borrow(pool, at=2, **fields):
    return enter(pool, at=at, can_continue=True, **fields)


def have_slots(*requests):
    return [bool(request.replica and not request.preempted_for) for request in requests]


def test_only_what_can_be_preempted_borrows_up_to_the_full_slots_and_the_rest_does_not_hold_it_up():
    pool = Pool(route(SEATED), queue(), 0)
    assert have_slots(*(enter(pool, at=2) for _ in range(3))) == [True, True, False]
    assert have_slots(*(borrow(pool) for _ in range(3))) == [True, True, False]
    assert (pool.victims(), pool.loads("g", 2)["a"].cleared_for) == ([], {"seat"})


def test_just_enough_are_preempted_the_cheapest_first_and_they_resume_ahead_of_new_work_past_a_full_queue():
    pool = Pool(route(SEATED), queue(1), 0)
    running = [borrow(pool, input_tokens=tokens) for tokens in (40, 10, 20, 30)]
    running[1].note_output(25, 2.5)
    newer, seated = borrow(pool), enter(pool, "acme", at=3)
    assert (seated.reason, have_slots(seated, *running)) == ("none", [True, True, True, False, False])

    pool.enter(resumed := running[2].fresh_copy(arrived_s=3, is_resumed=True), 3)
    pool.leave(running[0], 4)
    assert (pool.schedule(4), newer.refusal) == ([resumed], None)


def test_a_seat_keeps_its_capacity_for_a_while_after_each_request():
    pool = Pool(route(SEATED), queue(), 0)
    pool.leave(enter(pool, "acme", at=5), 6)
    *_, third = (borrow(pool, 6) for _ in range(3))
    assert (pool.needs_timer, pool.schedule(7.9), pool.schedule(8)) == (True, [], [third])


def test_a_seat_that_stays_idle_goes_on_lending_beside_one_that_wakes():
    other = PublishedBooking("other", "other", True, seat=Seat(10, 2, "wait", batch=8), lends=True)
    pool = Pool(route(replace(SEATED, slots=8, bookings=(SEAT, other), spot_slots=0, spot_preempt_above=0)), queue(), 0)
    running = [borrow(pool) for _ in range(8)]
    counts = [(enter(pool, tenant, at=3), sum(have_slots(*running)))[1] for tenant in ("other", "acme")]
    assert counts == [6, 0]


def test_kv_memory_is_given_back_too():
    pool = Pool(route(replace(SEATED, kv_tokens=150)), queue(), 0)
    running = [borrow(pool, input_tokens=tokens, max_tokens=10) for tokens in (30, 40)]
    assert have_slots(*running) == [True, True]
    assert have_slots(enter(pool, "acme", at=3), *running) == [True, False, True]


def test_a_request_that_was_preempted_too_often_gets_only_capacity_that_it_can_keep():
    pool = Pool(route(SEATED), queue(max_pauses=1), 0)
    often_preempted = [borrow(pool, preemptions=1) for _ in range(3)]
    fresh = borrow(pool, input_tokens=50)
    assert have_slots(enter(pool, "acme", at=3), *often_preempted, fresh) == [True, True, True, False, False]


def test_a_request_that_was_preempted_too_often_still_borrows_if_nothing_else_is_to_be_had():
    whole = replace(
        SEATED, bookings=(PublishedBooking("whole", "acme", True, lends=True),), spot_slots=0, spot_preempt_above=0
    )
    pool = Pool(route(whole), queue(max_pauses=1), 0)
    assert have_slots(often_preempted := borrow(pool, preemptions=1)) == [True]
    assert have_slots(enter(pool, "acme", at=3), often_preempted) == [True, False]


@pytest.mark.parametrize("changes", [{"weights_id": None}, {"bookings": (replace(SEAT, lends=False),)}])
def test_nothing_is_lent_where_it_cannot_be_continued_or_the_operator_says_so(changes):
    pool = Pool(route(replace(SEATED, **changes)), queue(), 0)
    assert have_slots(*(borrow(pool) for _ in range(3))) == [True, True, False]


def test_nothing_is_lent_once_the_engine_is_seen_to_reason():
    pool = Pool(route(SEATED), queue(), 0)
    pool.replicas.note_cannot_continue(SEATED)
    assert have_slots(*(borrow(pool) for _ in range(3))) == [True, True, False]


def test_borrowers_make_way_for_a_booking_that_is_about_to_begin_before_those_that_cannot_move():
    pool = Pool(route(SEATED), queue(), 0)
    requests = [borrow(pool), borrow(pool), enter(pool, at=2), enter(pool, at=2)]
    pool.update(route(replace(SEATED, bookings=(SEAT, replace(SEAT, id="next", active=False)))), queue(), 3)
    assert pool.victims() == requests[:2]


@pytest.mark.parametrize("lends", [False, True])
def test_a_whole_device_is_lent_only_if_its_tenant_agrees_and_comes_back_whole(lends):
    whole = replace(
        SEATED, bookings=(PublishedBooking("whole", "acme", True, lends=lends),), spot_slots=0, spot_preempt_above=0
    )
    pool = Pool(route(whole), queue(), 0)
    requests = [enter(pool, at=2), borrow(pool), borrow(pool)]
    assert have_slots(*requests) == [False, lends, lends]
    assert have_slots(enter(pool, "acme", at=3), *requests) == [True, False, False, False]


def test_checks_get_a_slot_under_a_flood_of_borrowers():
    pool = Pool(route(SEATED), queue(), 0)
    first, *_ = (borrow(pool) for _ in range(6))
    pool.enter(check := ScheduledRequest(INTERNAL_TENANT, 1, 2, only_replica="a"), 2)
    pool.leave(first, 3)
    assert pool.schedule(3) == [check]


def flood(prompt=(100, 300)):
    return Client("flood", 96, prompt, (100, 300), can_continue=True)


def totals(curve, seconds, make_clients, *variants):
    """Runs each variant, and leaves out its start, at which all connections ask at once."""
    found = []
    for variant in variants:
        (traffic := Traffic(CURVES[curve], **variant)).run(10, *(clients := make_clients()))
        found.append((traffic.run(seconds), clients, traffic))
    return found


@pytest.mark.parametrize("curve", CURVES)
def test_an_idle_seat_costs_nearly_nothing(curve):
    variants = {}, {"seat": (30, 2), "lends": True}, {"seat": (30, 2)}
    (free, *_), (lent, *_), (reserved, *_) = totals(curve, 20, lambda: [flood()], *variants)
    assert (lent >= 0.95 * free, reserved < 0.9 * free) == (True, True)


@pytest.mark.parametrize(("pause_s", "gain"), [((8, 20), 1.05), ((2.1, 2.6), 0.99)], ids=["in bursts", "chatty"])
def test_a_seat_that_comes_and_goes_keeps_its_terms_and_no_throughput_is_lost(pause_s, gain):
    def clients():
        return [Client("seat", 1, (10, 30), (30, 90), pause_s), flood()]

    variants = {"seat": (30, 2), "lends": True}, {"seat": (30, 2)}
    (lent, (seated, _), traffic), (reserved, *_) = totals("default", 90, clients, *variants)
    assert (seated.kept(30), lent >= gain * reserved) == (1, True)
    assert max(request.preemptions for request in traffic.preempted) < 3
