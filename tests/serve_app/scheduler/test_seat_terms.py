from dataclasses import replace

import pytest

from cluster.control.plane.integrity import violations
from cluster.control.registry import SCHEMA
from cluster.ledger.projection import Projection
from cluster.ledger.reader import Reader
from cluster.ledger.stores import Folder
from cluster.protocol.booking import Seat
from cluster.protocol.snapshot import PublishedBooking
from cluster.protocol.verification import Profile
from serve_app.scheduler.pool import Pool
from serve_app.scheduler.seat_terms import missed_s
from tests.support.builders import run
from tests.support.pools import booked, enter, queue, replica, route
from tests.support.world import AS_OPERATOR


def pool_with(overflow="spot", streams=1, **changes):
    """The seat may send ten input tokens a second, and the context is 100."""
    bookings = (
        PublishedBooking("seat", "acme", True, seat=Seat(10, streams, overflow, batch=4, input_tokens_per_s=10)),
    )
    return Pool(route(replica(slots=4, bookings=bookings, spot_slots=4 - streams, **changes)), queue(), 0)


def generate(request, *times):
    for at in times:
        request.note_output(request.progress.tokens + 1, at)
    return request


def test_a_full_context_is_included_and_input_beyond_the_allowance_runs_as_spot():
    pool = pool_with()
    pool.leave(full := enter(pool, "acme", input_tokens=100), 0)
    beyond, within = enter(pool, "acme", at=3, input_tokens=31), enter(pool, "acme", at=3, input_tokens=30)
    assert [(t.pays_per_token, bool(t.replica), bool(t.seat)) for t in (full, beyond, within)] == [
        (False, True, True),
        (True, True, False),
        (False, True, True),
    ]


def test_waiting_for_the_input_allowance_is_no_miss():
    pool = pool_with("wait")
    pool.leave(enter(pool, "acme", input_tokens=100), 0)
    request = enter(pool, "acme", input_tokens=50)
    assert (request.reason, pool.needs_timer, pool.schedule(4.9), pool.schedule(5)) == (
        "seat_input",
        True,
        [],
        [request],
    )
    assert missed_s(generate(request, 5.1, 5.15)) == 0


def test_waiting_behind_ones_own_request_that_lacks_allowance_is_no_miss():
    pool = pool_with("wait", streams=2)
    pool.leave(enter(pool, "acme", input_tokens=190), 0)
    _, behind = enter(pool, "acme", input_tokens=100), enter(pool, "acme", input_tokens=1)
    assert (behind.reason, behind.overflow.reason) == ("seat_input", "requests_per_minute")


def test_a_stall_is_a_miss_though_its_client_gives_up():
    pool = pool_with()
    pool.leave(request := generate(enter(pool, "acme"), 1, 1.01, 1.02), 26)
    assert missed_s(request) == 26


def test_only_what_was_really_prefilled_counts_toward_the_allowance():
    pool = pool_with()
    cached = enter(pool, "acme", input_tokens=100)
    cached.used = (20, 5)
    pool.leave(cached, 0)
    assert [enter(pool, "acme", input_tokens=tokens).pays_per_token for tokens in (81, 80)] == [True, False]


def test_a_seat_that_was_sold_without_an_allowance_keeps_those_terms():
    pool = Pool(route(booked(seat=Seat(10, batch=1))), queue(), 0)
    for _ in range(3):
        pool.leave(request := enter(pool, "acme", input_tokens=100), 0)
        assert request.seat


@pytest.mark.parametrize(("times", "missed"), [((1, 1.5, 2), 2), ((1, 1.05, 1.1), 0), ((1,), 0)])
def test_a_request_that_is_too_slow_from_its_first_token_to_its_last_is_credited_whole(times, missed):
    assert missed_s(generate(enter(pool_with(), "acme"), *times)) == missed


def test_a_request_that_was_kept_from_a_free_stream_is_credited_but_not_one_beyond_its_streams():
    pool = Pool(route(replica(slots=1)), queue(), 0)
    in_the_way = enter(pool)
    pool.update(route(booked(seat=Seat(10, 1, "wait", batch=1))), queue(), 0)
    owed, beyond = enter(pool, "acme"), enter(pool, "acme")
    for request, at in ((in_the_way, 2), (owed, 4)):
        pool.leave(request, at)
        pool.schedule(at)
    assert [missed_s(generate(owed, 3)), missed_s(generate(beyond, 5))] == [3, 0]


def test_a_client_that_reads_slowly_is_no_miss_and_keeps_no_spot_work_out():
    pool = pool_with(profile=Profile({1: 100, 4: 100}, 1000))
    request = generate(enter(pool, "acme"), *(step / 100 for step in range(1, 11)))
    request.progress.writing_since_s = 0.1
    assert enter(pool, at=20, input_tokens=100).replica
    request.progress.written(30)
    assert missed_s(generate(request, 30.01)) == 0


def test_spot_prefill_waits_until_the_seat_is_far_enough_ahead():
    pool = pool_with(profile=Profile({1: 100, 4: 100}, 100))
    request, spot = enter(pool, "acme"), enter(pool, input_tokens=25)
    assert (spot.reason, pool.schedule(0.02)) == ("seat_speed", [])
    generate(request, *(step / 100 for step in range(1, 11)))
    assert pool.schedule(0.1) == [spot]


def test_leaving_during_prefill_does_not_let_more_prompts_in():
    pool = pool_with(profile=Profile({1: 100, 4: 100}, 100))
    pool.leave(enter(pool, input_tokens=50), 0.01)
    second = enter(pool, at=0.02, input_tokens=100)
    assert (pool.schedule(0.5), pool.schedule(0.52)) == ([], [second])


@pytest.mark.parametrize("after_its_end", [False, True])
async def test_misses_are_credited_on_the_statement_in_reports_and_in_the_balance(world, paths, after_its_end):
    w = await world()
    await w.profile()
    await w.services.tenants.create(AS_OPERATOR, "paid", 10**9)
    booking = await w.active(rate=30, streams=2, tenant="paid")  # 0.60 an hour
    await w.run(minutes=11 if after_its_end else 5)
    seated = {"tenant": "paid", "nanos": 0, "tier": "seat", "booking": booking.id}
    await w.ship(run(**seated, tokens_per_s=20, missed_ms=120_000, wait_ms=300), run(**seated, tokens_per_s=50))
    await w.run(minutes=6)

    statement, charge = await w.statement(booking), 90_000_000
    assert await w.lines(booking) == [("price", 600), ("misses", 60)]
    assert (statement.charged_nanos, statement.credited_nanos) == (charge, 10_000_000)
    assert (statement.delivered.tokens_per_s, statement.delivered.wait_s, statement.delivered.missed_requests) == (
        35,
        0.15,
        1,
    )
    usage = await w.usage(tenant="paid")
    assert (usage.charged_nanos, usage.balance_nanos) == (charge, 10**9 - charge)
    assert (await w.services.tenants.get("paid")).month_nanos == charge
    replayed = Reader(Folder(paths.ledger), Projection(SCHEMA))
    assert (replayed.state.differences(w.state), violations(w.state)) == ([], [])


async def test_misses_never_credit_more_than_the_time_cost(world):
    w = await world(capacity={"cancel_fee_percent": 100})
    await w.profile()
    booking = await w.active(rate=30)
    await w.run(minutes=4)
    await w.services.bookings.cancel(
        replace(AS_OPERATOR, caller=replace(AS_OPERATOR.caller, tenant="acme")), booking.id
    )
    await w.ship(run(nanos=0, tier="seat", booking=booking.id, missed_ms=10**9))
    assert (await w.statement(booking)).charged_nanos == 30_000_000  # This is the fee for six minutes.
