"""The seat that a statement advises would have taken every request, and is not much larger than it must be."""

import random
from datetime import timedelta

import pytest

from cluster.booking.seat_demand import SeatDemand
from cluster.protocol.booking import Seat
from cluster.protocol.records import TermsRecord
from serve_app.limits.rate_limiter import TokenBucket
from tests.support.builders import NOW, run

SMALL = Seat(40, prompt_tokens=1000, requests_per_minute=1, input_tokens_per_s=16.67)


def request(at_s, held_s, prompt, cached=0):
    terms = TermsRecord(booking="b", stream_ms=1000 * held_s, prompt_tokens=prompt, cached_tokens=cached)
    return run(at=NOW + timedelta(seconds=at_s), terms=terms)


def ended_at(one):
    return one.at + timedelta(milliseconds=one.terms.stream_ms)


def demand_of(runs, batch=7):
    demand, in_order = SeatDemand(), sorted(runs, key=ended_at)
    for first in range(0, len(runs), batch):
        demand = demand.with_runs(in_order[first : first + batch])
    return demand


def budget_covers(runs, per_minute):
    bucket = TokenBucket(per_minute, per_minute / 60, 0)
    for one in sorted(runs, key=lambda one: one.at):
        at_s, tokens = (one.at - NOW).total_seconds(), one.terms.prompt_tokens - one.terms.cached_tokens
        if bucket.level(at_s) < tokens:
            return False
        bucket.take(tokens, at_s)
    return True


@pytest.mark.parametrize("seed", range(10))
def test_the_advised_seat_takes_every_request(seed):
    rng, runs = random.Random(seed), []
    for _ in range(300):
        prompt = int(rng.lognormvariate(8, 1))
        runs.append(request(rng.randrange(3600), rng.randint(1, 60), prompt, rng.choice([0, prompt // 2])))
    seat = demand_of(runs).covering(SMALL, None, lacked_streams=False)

    assert seat.streams == max(sum(other.at <= one.at < ended_at(other) for other in runs) for one in runs)
    assert 1 <= seat.prompt_tokens / max(one.terms.prompt_tokens for one in runs) <= 1.1
    per_minute = seat.prompt_tokens * seat.requests_per_minute
    assert (budget_covers(runs, per_minute), budget_covers(runs, per_minute / 2.5)) == (True, False)


def test_an_agent_whose_prompts_are_cached_needs_one_stream_and_little_input():
    turns = [request(2 * turn, 2, 20_000 + 100 * turn, 19_900 + 100 * turn if turn else 0) for turn in range(100)]
    seat = demand_of(turns).covering(SMALL, 32_768, lacked_streams=False)
    assert (seat.streams, seat.prompt_tokens, seat.requests_per_minute) == (1, 30_000, 0.8)


def test_no_term_is_lowered_and_a_prompt_is_cut_to_the_context():
    seat = Seat(40, 3, prompt_tokens=2000, requests_per_minute=8, input_tokens_per_s=266.67)
    larger = demand_of([request(0, 1, 4090)]).covering(seat, 4096, lacked_streams=True)
    assert (larger.streams, larger.prompt_tokens, larger.requests_per_minute) == (4, 4096, 4)


def test_what_is_kept_of_a_long_booking_is_bounded():
    demand = demand_of([request(5 * number, 1, 100) for number in range(3000)], batch=500)
    assert (len(demand.recent_input), len(demand.recent_spans) < 100, demand.input_per_minute) == (90, True, 1400)
