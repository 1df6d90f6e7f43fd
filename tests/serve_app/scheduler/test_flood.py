"""Seats and fair shares under sustained traffic."""

from dataclasses import replace

import pytest

from cluster.protocol.booking import Seat
from cluster.protocol.verification import Profile
from serve_app.scheduler.pool import Pool
from tests.support.pools import booked, enter, queue, route
from tests.support.traffic import Client, Traffic, costs

CURVES = {"default": costs(10, 0.5, 0.05), "flat": costs(24, 0.15, 0.05), "by context": costs(6, 1, 0.03, 0.0004)}
SLOW_PREFILL = costs(10, 0.5, 0.3)


def seat(tenant="seat", connections=1, prompt=(10, 40)):
    return Client(tenant, connections, prompt, (30, 90), pause_s=(0, 0.3))


def flood(connections=64, prompt=(1000, 3000)):
    return Client("flood", connections, prompt, (100, 300))


@pytest.mark.parametrize(("curve", "most_constant"), [("default", 12), ("flat", 6), ("by context", 10)])
def test_a_seat_holds_under_a_flood_and_the_engine_stays_as_busy_as_any_constant_limit_allows(curve, most_constant):
    seated, unprotected = seat(), seat()
    total = Traffic(CURVES[curve], seat=(30, 1)).run(60, seated, flood())
    constant_total = Traffic(CURVES[curve]).run(60, unprotected, flood(most_constant + 1))
    assert (seated.kept(30), unprotected.kept(30) < 1) == (1, True)
    assert total >= 0.95 * constant_total


def test_on_an_engine_with_slow_steps_the_batch_is_kept_small_enough_for_a_quick_first_token():
    seated = Client("seat", 1, (2, 4), (8, 20), pause_s=(0, 0.3))
    Traffic(costs(10, 25, 11), slots=8, seat=(4, 1)).run(120, seated, Client("flood", 8, (10, 24), (25, 75)))
    assert seated.kept(4) == 1


@pytest.mark.parametrize("streams", [1, 4])
def test_slow_prompts_start_while_a_seat_is_answered_and_not_as_it_asks_again(streams):
    traffic = Traffic(SLOW_PREFILL, seat=(30, streams))
    traffic.run(2, seated := seat())
    traffic.run(60, spot := flood(16))
    assert (seated.kept(30), len(spot.done) > 25) == (1, True)


@pytest.mark.parametrize("pause_s", [0.8, 1.05, 1.3])
def test_slow_prompts_run_in_the_pauses_of_a_seat_that_asks_at_a_steady_pace(pause_s):
    traffic = Traffic(SLOW_PREFILL, seat=(30, 1))
    traffic.run(15, spot := Client("spot", 8, (2500, 2500), (8, 8)))  # This times its prompts.
    traffic.run(15, seated := Client("seat", 1, (10, 10), (8, 8), pause_s=(pause_s, pause_s)))  # This shows its pace.
    seated.done.clear()
    spot.done.clear()
    traffic.run(60)
    assert (seated.kept(30), len(spot.done) > 40) == (1, True)


def test_a_slow_prompt_that_waits_for_a_seat_keeps_no_quick_one_waiting():
    traffic = Traffic(SLOW_PREFILL, seat=(30, 1))
    traffic.run(0.15, Client("seat", 1, (10, 10), (5, 5), pause_s=(60, 60)))
    traffic.run(0.1, Client("slow", 1, (3000, 3000), (2, 2)))
    traffic.run(0.2, quick := Client("quick", 1, (5, 5), (2, 2), pause_s=(60, 60)))
    assert [request.granted_s - request.arrived_s for request in quick.done] == [0]


@pytest.mark.parametrize(("tokens", "is_held"), [(76, False), (77, True), (80, True)])
def test_a_seat_is_due_back_once_its_last_tokens_may_have_been_made(tokens, is_held):
    seated = booked(slots=4, seat=Seat(10, batch=4))
    pool = Pool(route(replace(seated, spot_slots=3, profile=Profile({1: 100, 4: 100}, 100))), queue(), 0)
    enter(pool, "acme", max_tokens=80).note_output(1, 0.01)
    (stream,) = pool.replicas.get("a").running
    stream.note_output(tokens, tokens / 100)
    assert (enter(pool, at=tokens / 100, input_tokens=60).replica is None) is is_held


def test_slow_prompts_that_rarely_find_a_slot_wait_for_the_seat_too():
    traffic = Traffic(SLOW_PREFILL, slots=3, seat=(30, 1))
    traffic.run(2, seated := seat())
    traffic.run(60, spot := Client("flood", 4, (2000, 3000), (2000, 3000)))  # Its prompts get timed.
    seated.done.clear()
    spot.done.clear()
    traffic.run(200)
    assert (seated.kept(30), len(spot.done) > 8) == (1, True)


@pytest.mark.parametrize(("pause_s", "longest_wait_s"), [(0, 10), (5, 2)])
def test_a_slow_prompt_waits_for_a_seat_that_never_gets_far_ahead_only_so_long(pause_s, longest_wait_s):
    traffic = Traffic(SLOW_PREFILL, seat=(30, 1))
    traffic.run(0.15, Client("seat", 1, (10, 10), (5, 5), pause_s=(pause_s, pause_s)))
    traffic.run(15, spot := Client("spot", 1, (3000, 3000), (2, 2), pause_s=(60, 60)))
    (request,) = spot.done
    assert request.granted_s - request.arrived_s == pytest.approx(longest_wait_s, abs=0.2)


def test_seats_that_arrive_during_a_flood_hold_beside_each_other():
    traffic, fast, wide = (
        Traffic(CURVES["default"], fast=(35, 2), wide=(20, 4)),
        seat("fast", 2),
        seat("wide", 4, (200, 400)),
    )
    traffic.run(10, spot := flood())
    before = len(spot.done)
    traffic.run(30, fast, wide)
    assert (fast.kept(35), wide.kept(20), len(spot.done) > before + 30) == (1, 1, True)


def test_spot_work_is_cut_back_while_a_neighbour_slows_the_engine_and_returns_after():
    traffic, seated = Traffic(usual := CURVES["default"], seat=(30, 1)), seat()
    before = traffic.run(10, seated, flood(prompt=(10, 40)))
    traffic.batch.costs = replace(usual, step_s=2 * usual.step_s, sequence_s=2 * usual.sequence_s)
    traffic.run(20)  # What was running has to end first.
    seated.done.clear()
    assert (traffic.run(20) > 200, seated.kept(30)) == (True, 1)
    traffic.batch.costs = usual
    traffic.run(20)
    assert traffic.run(20) > 0.9 * before


def test_prompts_that_seats_never_get_far_enough_ahead_for_do_not_stop_short_ones():
    traffic, short = Traffic(SLOW_PREFILL, seat=(60, 3)), Client("short", 4, (10, 20), (20, 20))
    traffic.run(2, seat(connections=3))
    for tenant in ("huge", "vast"):
        traffic.run(2, Client(tenant, 1, (8000, 8000), (10, 10)))
    traffic.run(30, short)
    assert len(short.done) > 50


def test_a_seat_with_a_backlog_of_short_answers_still_lets_long_prompts_in():
    traffic, seated = Traffic(CURVES["default"], seat=(30, 1)), Client("seat", 3, (10, 20), (5, 8))
    traffic.run(20, seated, spot := flood())
    assert (len(spot.done) > 30, min(request.progress.tokens_per_s for request in seated.done) >= 30) == (True, True)


def test_text_that_may_have_far_more_tokens_than_its_estimate_is_given_the_time_for_them():
    traffic, seated = Traffic(CURVES["default"], seat=(30, 1)), seat()
    traffic.run(60, seated, flood(32), dense := Client("dense", 32, (300, 700), (100, 300), density=4, input_error=3))
    assert (seated.kept(30), len(dense.done) > 30) == (1, True)


def test_the_context_that_long_answers_will_add_is_allowed_for_once_its_cost_is_known():
    traffic, seated = Traffic(costs(10, 0.5, 0.05, 0.0008), seat=(30, 1)), seat()
    traffic.run(50, seated, Client("flood", 64, (10, 40), (750, 1000)))
    seated.done.clear()
    assert (traffic.run(90) > 500, seated.kept(30)) == (True, 1)


@pytest.mark.parametrize(
    ("few", "many", "share"),
    [
        (Client("few", 8, (20, 20), (50, 50)), Client("many", 80, (20, 20), (50, 50)), 1 / 2),
        (Client("few", 8, (10, 30), (10, 30)), Client("many", 80, (200, 400), (100, 200)), 1 / 2),
        (Client("few", 8, (20, 20), (20, 80), weight=3), Client("many", 80, (20, 20), (20, 80)), 3 / 4),
    ],
    ids=["alike", "unlike", "weighted"],
)
def test_backlogged_tenants_share_tokens_whatever_their_connections(few, many, share):
    traffic = Traffic(CURVES["default"], slots=8)
    traffic.run(10, many)  # Being first, or away, earns nothing.
    many.done.clear()
    traffic.run(60, few)
    assert few.tokens / (few.tokens + many.tokens) == pytest.approx(share, abs=0.015)


def test_an_idle_seat_costs_a_capped_engine_no_throughput_and_is_quick_when_it_returns():
    def flooded(**seats):
        settings = {"max_num_batched_tokens": 512, "scheduling_policy": "priority"}
        traffic = Traffic(CURVES["default"], settings=settings, lends=True, **seats)
        traffic.run(12, replace(flood(), can_continue=True, input_error=0.05))
        return traffic

    traffic = flooded(seat=Seat(30, 4))
    assert traffic.run(40) >= 0.98 * flooded().run(40)
    traffic.run(60, seated := Client("seat", 1, (10, 40), (30, 90), pause_s=(11, 13)))
    assert (seated.kept(30), len(seated.done) > 3) == (1, True)
