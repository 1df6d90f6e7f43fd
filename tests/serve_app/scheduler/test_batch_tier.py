"""The tier `batch` gets the room that nobody else wants, and gives it back at once."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from cluster.protocol.booking import Seat
from cluster.protocol.heartbeat import Peer
from cluster.protocol.snapshot import PublishedBooking
from loadtest.idle_time import beside
from serve_app.scheduler.node_directory import NodeDirectory
from serve_app.scheduler.pool import Pool
from serve_app.scheduler.request import ScheduledRequest
from tests.support.builders import profile
from tests.support.pools import booked, enter, queue, replica, route, seated, where

DAY_S = 86_400
FLAT = {1: 100, 8: 100}
STOPS = profile(FLAT, 1000, prefill_per_step=100, aborts_prefill=True)
READS_ON = profile(FLAT, 1000)


def pool_of(*replicas, size=256, **changes):
    return Pool(route(*replicas, context=50_000, **changes), queue(size), 0)


def batch(pool, tenant="night", at=0, deadline_s=DAY_S, slots=1, **fields):
    request = ScheduledRequest(tenant, slots, at, deadline_s=deadline_s, pays_per_token=True, **fields)
    pool.enter(request, at)
    return request


def answering(request, at=0):
    request.note_output(1, at)
    return request


def end(pool, request, at=0, used=None):
    request.used = used
    pool.leave(request, at)
    return pool.schedule(at)


def test_spot_work_takes_the_slot_of_the_newest_batch_request_even_of_its_own_tenant():
    pool = pool_of(replica(profile=STOPS))
    old, new, waiting = answering(batch(pool)), answering(batch(pool, at=1)), batch(pool, at=1)
    assert where(old, new, waiting) == ["a", "a", "slots"]
    spot = enter(pool, "night", at=2)
    assert (spot.tier, spot.reason, old.preempted_for, new.preempted_for) == ("spot", "none", None, "batch")
    assert end(pool, spot, 3) == [waiting]


def test_waiting_batch_work_is_no_demand_takes_no_place_in_the_queue_and_outlasts_an_outage():
    pool = pool_of(size=1, problem="Every device is booked.")
    requests = [batch(pool) for _ in range(3)]
    pool.update(pool.route, queue(1), 5)
    assert (pool.schedule(5), pool.spot_wait_s(5), pool.batch_backlog_s(5)) == ([], None, 5)
    pool.update(route(replica()), queue(1), 6)
    assert pool.schedule(6) == requests[:2]
    load = pool.loads("g", 16)["a"]
    assert (load.running, load.batch_running, load.idle_s, pool.capacities(16)["m"].free) == (0, 2, 10, 2)


def test_a_pool_forgets_the_tier_once_it_has_no_such_work():
    pool = pool_of(replica())
    end(pool, batch(pool))
    pool.schedule(60)
    assert (pool.batch, pool.timer_s, pool.batch_backlog_s(60)) == (None, None, None)


def test_tenants_share_by_weight_until_a_deadline_is_near():
    pool, served = pool_of(replica(slots=1)), Counter()
    running = batch(pool, "first")
    for tenant, weight in (("light", 1), ("heavy", 3)) * 40:
        batch(pool, tenant, weight=weight, input_tokens=10)
    for _ in range(40):
        (running,) = end(pool, running, used=(10, 90))
        served[running.tenant] += 1
    assert served == {"light": 10, "heavy": 30}
    urgent = [batch(pool, "light", deadline_s=deadline_s) for deadline_s in (3000, 600)]
    assert end(pool, running) + end(pool, urgent[1]) == urgent[::-1]


def test_batch_work_costs_its_tenant_nothing_of_its_share_of_spot_work():
    pool = pool_of(replica(slots=1))
    end(pool, batch(pool, "night"), used=(10**6, 0))
    running, first, _ = enter(pool, "busy"), enter(pool, "night", at=1), enter(pool, "day", at=2)
    assert end(pool, running, 3) == [first]


def test_small_requests_do_not_starve_a_large_one():
    pool = pool_of(replica())
    first, second, wide = batch(pool, "a"), batch(pool, "a"), batch(pool, "b", slots=2)
    batch(pool, "a")
    assert (end(pool, first, used=(0, 9)), end(pool, second, used=(0, 9))) == ([], [wide])


def test_a_device_booked_whole_is_free_for_its_tenants_batch_and_closed_to_others_unless_lent():
    pool = pool_of(booked(slots=2, lends=False), replica("b", slots=1))
    own, other, third = batch(pool, "acme"), batch(pool), batch(pool, at=10)
    assert (where(own, other, third), own.booking.id, own.tier, other.booking) == (
        ["a", "b", "slots"],
        "bk-acme",
        "batch",
        None,
    )
    interactive = [enter(pool, "acme", at=11) for _ in range(2)]
    assert (where(*interactive), own.preempted_for) == (["a", "a"], "batch")

    pool = pool_of(replace(booked(slots=2, lends=True), weights_id="w"))
    borrower = batch(pool, at=1)
    assert (pool.schedule(1), pool.schedule(3)) == ([], [borrower])
    enter(pool, "acme", at=4)
    assert borrower.preempted_for == "batch"


@pytest.mark.parametrize(("overflow", "third"), [("spot", "a"), ("wait", "slots")])
def test_a_seats_streams_make_a_batch_free_and_its_own_requests_do_not_overflow_for_that(overflow, third):
    pool = pool_of(seated(overflow))
    requests = [batch(pool, "acme") for _ in range(3)]
    assert ([bool(one.booking) for one in requests], where(requests[2])) == ([True, True, False], [third])
    assert [one.seat for one in requests] == [None] * 3
    interactive = [enter(pool, "acme", at=1) for _ in range(2)]
    assert [(one.tier, one.overflow, one.reason) for one in interactive] == [("seat", None, "none")] * 2


def test_a_batch_takes_nothing_of_a_seats_budget_of_input():
    seat = Seat(30, 1, batch=3, prompt_tokens=100, requests_per_minute=1)
    pool = pool_of(replica(slots=4, bookings=(PublishedBooking("s", "acme", True, seat=seat),), spot_slots=2))
    end(pool, batch(pool, "acme", input_tokens=100), used=(10_000, 1))
    assert enter(pool, "acme", input_tokens=100).tier == "seat"


def test_a_seat_that_is_not_lent_keeps_its_streams_from_other_tenants_batches():
    pool = pool_of(seated())
    assert where(batch(pool), batch(pool)) == ["a", "slots"]


@pytest.mark.parametrize("changed", [replica(state="draining"), booked(slots=2, active=False), replica(spot_slots=0)])
def test_batch_work_leaves_at_once_a_replica_that_drains_or_is_about_to_be_booked(changed):
    pool = pool_of(replica())
    request = batch(pool)
    pool.update(route(changed), queue(), 1)
    assert (pool.schedule(1), request.preempted_for, batch(pool, at=1).replica) == ([request], "batch", None)


def test_a_shared_prefix_takes_memory_once_and_memory_is_given_up_for_others():
    pool = pool_of(replica(slots=8, kv_tokens=2000, profile=STOPS))
    prompt = {"input_tokens": 1000, "max_tokens": 1, "prefix_hashes": tuple(range(9))}
    alike, apart = [answering(batch(pool, **prompt)) for _ in range(4)], batch(pool, input_tokens=1000)
    assert where(*alike, apart) == ["a"] * 4 + ["slots"]
    enter(pool, input_tokens=850, max_tokens=1)
    assert sum(not one.preempted_for for one in alike) == 2


def test_a_conversations_prefix_stays_cached_between_its_turns():
    pool = pool_of(replica(slots=8, kv_tokens=10_000, profile=STOPS))
    end(pool, batch(pool))
    end(pool, enter(pool, input_tokens=6000, prefix_hashes=(1, 2), conversation=7), 1)
    end(pool, batch(pool, at=2, input_tokens=3000, max_tokens=1), 3)
    evicting = batch(pool, at=3, input_tokens=3000, max_tokens=1)
    assert (pool.schedule(30), pool.schedule(32)) == ([], [evicting])


def test_a_batch_prompt_is_stopped_for_anothers_first_token_and_none_starts_before_that():
    pool = pool_of(replica(slots=8, profile=STOPS))
    reading, spot = batch(pool, input_tokens=900), enter(pool, input_tokens=10)
    again = batch(pool, input_tokens=900, at=10)
    assert (reading.preempted_for, again.replica) == ("batch", None)
    answering(spot, 10)
    assert pool.schedule(10) == [again]
    answering(again, 11)
    following = batch(pool, input_tokens=900, at=11)  # Prompts take a fifth of the time of a running stream.
    assert (pool.schedule(14), pool.schedule(14.6)) == ([], [following])


def test_a_prompt_that_cannot_be_stopped_starts_alone_and_only_when_others_have_been_away():
    pool = pool_of(replica(slots=8, profile=READS_ON))
    end(pool, enter(pool), 0)
    short, long, next_long = (batch(pool, input_tokens=tokens, at=1) for tokens in (200, 2000, 2000))
    answering(short, 2)
    assert (short.replica.id, pool.schedule(39), pool.schedule(41)) == ("a", [], [long])
    enter(pool, at=42)
    assert (long.preempted_for, next_long.replica) == (None, None)


def test_an_answer_that_keeps_being_preempted_is_in_the_end_spared_for_all_but_slots():
    pool = pool_of(replica(profile=profile({1: 100, 2: 50})))
    for preemptions, preempted_for in ((2, "batch"), (3, None)):
        request = answering(batch(pool, preemptions=preemptions))
        spot = enter(pool)
        assert request.preempted_for == preempted_for
        end(pool, spot)
    enter(pool, slots=2)
    assert request.preempted_for == "batch"


def test_batch_work_leaves_a_device_that_another_model_keeps_busy():
    pool, is_busy = pool_of(replica()), False
    pool.has_busy_neighbour = lambda _: is_busy
    running, is_busy = batch(pool), True
    waiting = batch(pool, at=1)
    assert (pool.schedule(1.05), pool.schedule(1.2)) == ([], [running])
    is_busy = False
    assert pool.schedule(2) == [waiting]


def test_a_provider_that_charges_gets_batches_only_as_a_last_resort_and_keeps_slots_for_others():
    hosted = replica("hosted", slots=4, is_provider=True, is_outside=True)
    pool = pool_of(replica(slots=1), replace(hosted, takes_batches=False))
    assert where(batch(pool), batch(pool)) == ["a", "slots"]
    pool = pool_of(hosted)
    requests = [batch(pool, input_tokens=9000) for _ in range(3)]
    assert where(*requests, enter(pool), enter(pool)) == ["hosted", "hosted", "slots", "hosted", "hosted"]
    assert not any(request.preempted_for for request in requests)


def test_an_engine_beyond_max_replicas_takes_only_batches_and_other_nodes_send_them_there():
    extra = replica("extra", node="two", is_batch_only=True)
    whole, there = route(replica(node="one"), extra), pool_of(extra)
    assert where(enter(there), batch(pool_of(extra))) == ["loading", "extra"]
    here, directory = pool_of(whole.replicas[0]), NodeDirectory("one")
    directory.update({"two": Peer("g", "two", "", there.capacities(0))})
    request = [batch(here) for _ in range(3)][-1]
    assert directory.ranked(request, whole, here.capacities(0), 0) == ["two", "one"]
    assert directory.ranked(ScheduledRequest("spot", 1, 0), whole, here.capacities(0), 0) == ["one"]


@pytest.mark.parametrize("seed", range(20))
def test_others_are_granted_exactly_what_they_would_be_without_batches(seed):
    rng, replicas = random.Random(seed), (replace(seated(), kv_tokens=200_000), replica("b", slots=3, kv_tokens=9000))
    pools, pairs, batches = [pool_of(*replicas), pool_of(*replicas)], [], []
    started = set()
    for at in range(200):
        size = {"input_tokens": rng.randint(1, 3000), "max_tokens": 100}
        if (draw := rng.random()) < 0.25:
            tenant = rng.choice(["acme", "spot"])
            pairs.append([enter(pool, tenant, at=at, **size) for pool in pools])
        elif draw < 0.5:
            batches.append(batch(pools[1], rng.choice(["acme", "night"]), at, **size))
        elif draw < 0.9 and pairs:
            for pool, request in zip(pools, pairs.pop(rng.randrange(len(pairs))), strict=True):
                end(pool, request, at)
        elif batches:
            end(pools[1], batches.pop(0), at)
        for pool in pools:
            pool.schedule(at)
        assert all((where(one), one.tier) == (where(other), other.tier) for one, other in pairs)
        assert all(one.used_slots + one.batch_slots <= one.info.slots for one in pools[1].replicas)
        assert not any(request.refusal for request in batches)
        started |= {request for request in batches if request.replica}
    assert started


def test_a_batch_fills_a_simulated_engine_and_costs_its_other_tenants_next_to_nothing():
    shape, short, long = beside.SHAPES[0], beside.PROMPTS["short"], beside.PROMPTS["long"]
    ours, bare = beside.throughput(shape, short, 30)
    assert ours >= 0.95 * bare
    without, with_batch = (beside.beside(shape, one, short, 60, has_seat=True) for one in (None, long))
    assert (with_batch.seat_misses, with_batch.batch_tokens_per_s > 0) == (without.seat_misses, True)
    assert beside.later_s(with_batch, without) <= 0.25
