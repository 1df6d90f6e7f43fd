"""Seats with a size: their budgets, cache hits, overflow, KV memory and first tokens. The clock is fake."""

import random
from dataclasses import replace

import pytest

from cluster.protocol.booking import Seat
from cluster.protocol.snapshot import PublishedBooking
from serve_app.scheduler.pool import Pool
from serve_app.scheduler.seat_terms import is_first_token_late, missed_s
from tests.support.builders import profile
from tests.support.pools import enter, queue, replica, route
from tests.support.traffic import Client, Traffic, costs

SEAT = Seat(10, batch=64, input_tokens_per_s=100, prompt_tokens=6000, requests_per_minute=1, first_token_s=20)
SPEEDS = {1: 100, 64: 50}
CHUNKED = profile(SPEEDS, prefill_per_step=500, aborts_prefill=True)
ENGINE_32B = costs(15, 0.1, 0.13, 0.000085)
CAPPED = {"max_num_batched_tokens": 512, "scheduling_policy": "priority"}


def pool_with(*tenants, seat=SEAT, context=32_000, slots=64, **changes):
    """A prompt takes 1 ms a token, and a step about 10 ms."""
    bookings = tuple(PublishedBooking(tenant, tenant, True, seat=seat) for tenant in tenants)
    fields = {"bookings": bookings, "spot_slots": slots - len(tenants), "profile": profile(SPEEDS)} | changes
    return Pool(route(replica(slots=slots, **fields), context=context), queue(), -100)


def ask(pool, tenant, tokens, at, conversation=0):
    hashes = tuple(hash((tenant, conversation, block)) for block in range(tokens // 100))
    return enter(pool, tenant, at=at, input_tokens=tokens, prefix_hashes=hashes)


def answer(pool, request, at, cached=None):
    request.note_output(1, at)
    request.cached_tokens, request.used = cached, (request.input_tokens - (cached or 0), 1)
    pool.leave(request, at)
    return request


def stream(request, start_s, end_s):
    for step in range(round(100 * start_s), round(100 * end_s)):
        request.note_output(request.progress.tokens + 1, step / 100)


def test_shorter_prompts_may_come_more_often():
    pool = pool_with("acme")
    requests = [answer(pool, ask(pool, "acme", 2000, 2 * n, n), 2 * n + 2) for n in range(4)]
    assert [request.tier for request in requests] == ["seat", "seat", "seat", "spot"]
    assert requests[-1].overflow == ("acme", "requests_per_minute")


@pytest.mark.parametrize("is_reported", [True, False])
def test_cached_input_does_not_count_against_a_seat(is_reported):
    pool = pool_with("acme")
    answer(pool, ask(pool, "acme", 5000, 0), 5)
    for turn in range(1, 10):
        request = ask(pool, "acme", 5000 + 100 * turn, 5 + turn)
        assert answer(pool, request, 5.2 + turn, (4900 + 100 * turn) if is_reported else None).tier == "seat"


@pytest.mark.parametrize("cached", [0, None], ids=["reported", "timed"])
def test_a_hit_that_did_not_come_is_charged_and_not_expected_again(cached):
    pool = pool_with("acme")
    answer(pool, ask(pool, "acme", 3000, 0), 3)
    answer(pool, ask(pool, "acme", 3000, 3), 6, cached)
    assert ask(pool, "acme", 3000, 6).overflow == ("acme", "requests_per_minute")


def test_one_tenants_prompt_is_no_hit_for_another():
    pool = pool_with("acme", "rival")
    answer(pool, ask(pool, "acme", 5000, 0), 5)
    assert ask(pool, "rival", 5000, 5).expected_cached_tokens == 0


@pytest.mark.parametrize(("error", "overflow"), [(0, ("acme", "prompt_tokens")), (0.1, None)])
def test_a_prompt_beyond_the_size_overflows_unless_its_count_is_in_doubt(error, overflow):
    assert enter(pool_with("acme"), "acme", input_tokens=6500, input_error=error).overflow == overflow


def test_what_overflows_goes_ahead_of_spot_work_but_only_as_many_as_the_seat_has_streams():
    pool = pool_with("acme", slots=4)
    stream(enter(pool, "acme"), 0, 1)
    running, waiting = [enter(pool, at=1) for _ in range(3)], enter(pool, "other", at=1)
    first, _ = enter(pool, "acme", at=1, input_tokens=50), enter(pool, "acme", at=1)
    started = [(pool.leave(request, 1), *pool.schedule(1))[1] for request in running[:2]]
    assert (started, first.tier) == ([first, waiting], "spot")


def test_what_overflows_uses_its_seats_idle_stream_where_spot_work_has_no_room():
    pool = pool_with("acme", slots=1)
    request = ask(pool, "acme", 9000, 0)
    assert (request.tier, bool(request.replica), pool.victims()) == ("spot", True, [])
    assert (behind := ask(pool, "acme", 10, 1)).overflow.reason == "streams"
    answer(pool, request, 9)
    assert (pool.schedule(9), behind.tier) == ([behind], "seat")


def test_a_prompt_beyond_the_size_of_a_seat_that_waits_runs_on_it_without_a_promise():
    pool = pool_with("acme", seat=replace(SEAT, overflow="wait"))
    request = answer(pool, ask(pool, "acme", 25_000, 0), 25)
    assert (request.tier, request.overflow.reason, missed_s(request)) == ("seat", "prompt_tokens", 0)


def test_a_prompt_beyond_the_size_takes_no_other_seats_kv_memory():
    pool = pool_with("acme", "rival", kv_tokens=16_000)
    assert ask(pool, "acme", 12_000, 0).reason == "seat_input" and not pool.replicas.get("a").running


def test_kv_memory_is_kept_for_a_seats_size_and_not_for_a_whole_context():
    pool = pool_with("acme", context=128_000, kv_tokens=140_000)
    assert sum(bool(enter(pool, input_tokens=1).replica) for _ in range(8)) == 8
    assert enter(pool, input_tokens=125_000).reason == "kv_memory"


@pytest.mark.parametrize(("used", "reason"), [(100, "none"), (9000, "kv_memory")])
def test_the_engines_own_reading_of_its_kv_memory_counts(used, reason):
    pool = pool_with("acme", kv_tokens=16_000)
    enter(pool, input_tokens=100).note_output(1, 0.1)
    pool.replicas.note_kv_use(pool.route.replicas[0], used)
    assert enter(pool, at=0.1, input_tokens=100).reason == reason


def test_a_seats_prompt_waits_until_another_seats_stream_can_sit_through_it_and_no_spot_work_passes():
    pool = pool_with("acme", "rival")
    stream(running := ask(pool, "rival", 1, 0), 0, 0.1)
    held, spot = ask(pool, "acme", 2000, 0.1), enter(pool, at=0.1)
    assert (held.reason, spot.reason, pool.schedule(0.1)) == ("seat_speed", "seat_speed", [])
    stream(running, 0.1, 0.4)
    assert pool.schedule(0.4) == [held]


def test_a_seats_prompt_is_held_only_for_as_long_as_its_promise_allows():
    pool = pool_with("acme", "rival")
    running, held = ask(pool, "rival", 1, 0), ask(pool, "acme", 6000, 0)
    for tenth in range(1, 200):  # The other stream only just keeps its rate.
        running.note_output(tenth, tenth / 10)
        pool.schedule(tenth / 10)
    assert 10 < held.granted_s < SEAT.first_token_s - 6


@pytest.mark.parametrize(("first_s", "missed"), [(19.9, 0), (20.1, 20.1)])
def test_a_late_first_token_is_a_miss(first_s, missed):
    pool = pool_with("acme")
    request = answer(pool, ask(pool, "acme", 100, 0), first_s)
    assert (is_first_token_late(request), missed_s(request)) == (bool(missed), missed)


@pytest.mark.parametrize(("measured", "starts"), [(profile(SPEEDS), False), (CHUNKED, True)])
def test_a_spot_prompt_that_would_make_a_first_token_late_starts_only_if_it_can_be_stopped(measured, starts):
    pool = pool_with("acme", profile=measured)
    answer(pool, ask(pool, "acme", 1, 0), 0)
    assert bool((spot := ask(pool, "spot", 30_000, 3)).replica) is starts
    seated = ask(pool, "acme", 6000, 4)
    for at in range(4, 17):
        pool.schedule(at)
    assert (bool(seated.replica), spot.preempted_for) == (True, "lending" if starts else None)


@pytest.mark.parametrize(("tokens", "is_cached", "starts"), [(10_000, 0, True), (30_000, 0, False), (30_000, 1, True)])
def test_a_seat_that_has_long_been_idle_still_keeps_out_a_prompt_that_would_make_it_late(tokens, is_cached, starts):
    pool = pool_with("acme")
    for turn in (1, 2, 3) if is_cached else ():
        answer(pool, ask(pool, "spot", 9900 * turn, 100 * turn), 100 * turn + 10)
    assert bool(ask(pool, "spot", tokens, 1000).replica) is starts


@pytest.mark.parametrize(("tokens", "started_s", "preempted_for"), [(30_000, 4, "lending"), (8000, 11, None)])
def test_a_seat_waits_for_a_spot_prompt_only_if_that_ends_in_time(tokens, started_s, preempted_for):
    pool = pool_with("acme", profile=CHUNKED)
    spot, seated = ask(pool, "spot", tokens, 3), ask(pool, "acme", 4000, 4)
    for at in range(4, 12):
        if at == 11 and not spot.preempted_for:
            spot.note_output(1, at)
        pool.schedule(at)
    assert (seated.granted_s, spot.preempted_for) == (started_s, preempted_for)


@pytest.mark.parametrize("step_tokens", [512, 8192])
def test_first_tokens_are_in_time_beside_spot_prompts_of_a_hundred_thousand_tokens(step_tokens):
    settings = {"max_num_batched_tokens": step_tokens}
    traffic = Traffic(ENGINE_32B, context=128_000, settings=settings, lends=True, acme=Seat(40))
    seated = Client("acme", 1, (200, 2500), (50, 400), pause_s=(11, 25))
    traffic.run(300, Client("huge", 1, (100_000, 100_000), (50, 50)), seated)
    assert len(seated.done) > 8 and not any(map(missed_s, seated.done))


def test_a_spot_prompt_that_was_wrongly_thought_cached_is_stopped_before_a_seat_suffers():
    pool = pool_with("acme", profile=CHUNKED)
    answer(pool, ask(pool, "spot", 20_000, 0), 20)
    stream(seated := ask(pool, "acme", 1, 20), 20, 20.3)
    spot = ask(pool, "spot", 20_000, 20.3)
    assert (bool(spot.replica), pool.schedule(20.4), pool.schedule(20.6)) == (True, [], [spot])
    assert seated.progress.due_in_s(SEAT.tokens_per_s, 21) > 1


def test_borrowers_whose_contexts_have_grown_too_long_for_a_seat_are_preempted_cheapest_first():
    lending = (PublishedBooking("acme", "acme", True, seat=replace(SEAT, tokens_per_s=50), lends=True),)
    pool = pool_with("acme", bookings=lending, weights_id="w", profile=profile(SPEEDS, context_token_s=1e-6))
    small, large = (enter(pool, input_tokens=1, can_continue=True) for _ in range(2))
    enter(pool, "acme")
    small.note_output(3000, 1)
    large.note_output(8000, 1)
    assert pool.schedule(1) == [small]


@pytest.mark.parametrize("settings", [None, CAPPED], ids=["whole prompts", "capped"])
@pytest.mark.parametrize("seed", range(3))
def test_seats_of_any_size_keep_their_promises_beside_any_flood(seed, settings):
    rng = random.Random(seed)
    sizes = {f"seat{number}": rng.choice([2000, 8000, 16_000]) for number in range(rng.randint(2, 3))}
    seats = {name: Seat(rng.choice([20, 40]), prompt_tokens=n, requests_per_minute=2) for name, n in sizes.items()}
    traffic = Traffic(ENGINE_32B, context=32_768, settings=settings, lends=True, **seats)
    seated = [Client(name, 1, (100, n // 2), (20, 400), pause_s=(5, 15)) for name, n in sizes.items()]
    spot = Client("flood", 32, (100, rng.choice([2000, 12_000])), (50, 400), can_continue=rng.random() < 0.5)
    traffic.run(120, spot, *seated)
    on_seats = [request for client in seated for request in client.done if not request.overflow]
    assert [request for request in on_seats if missed_s(request)] == []
    assert (len(on_seats) > 10, len(spot.done) > 30, [client.failed for client in seated if client.failed]) == (
        True,
        True,
        [],
    )
