import pytest

from cluster.common.errors import RateLimited
from cluster.protocol.callers import RateLimits
from serve_app.limits.rate_limits import KeyRateLimiter


def refusal(gate, *arguments):
    with pytest.raises(RateLimited) as refused:
        gate.enter(*arguments)
    return refused.value.headers


def test_requests_refill_steadily_and_the_headers_say_when():
    gate, limits = KeyRateLimiter(), RateLimits(requests_per_minute=2)
    assert gate.enter(limits, 9, 0) == {
        "x-ratelimit-limit-requests": "2",
        "x-ratelimit-remaining-requests": "1",
        "x-ratelimit-reset-requests": "30s",
    }
    gate.enter(limits, 9, 0)
    assert refusal(gate, limits, 9, 10)["retry-after"] == "20"
    assert gate.enter(limits, 9, 30)["x-ratelimit-remaining-requests"] == "0"


def test_tokens_are_counted_as_expected_and_then_as_used():
    gate, limits = KeyRateLimiter(), RateLimits(5, 100)
    gate.enter(limits, 90, 0)
    assert refusal(gate, limits, 20, 0)["x-ratelimit-remaining-requests"] == "4"
    gate.leave(90, 30, 0)
    assert gate.enter(limits, 20, 0)["x-ratelimit-remaining-tokens"] == "50"
    assert refusal(gate, limits, 101, 999)["x-should-retry"] == "false"


def test_concurrency_counts_requests_under_way_across_a_change_of_limits():
    gate = KeyRateLimiter()
    gate.enter(RateLimits(concurrency=5), 1, 0)
    refusal(gate, RateLimits(concurrency=1), 1, 0)
    gate.leave(1, 1, 0)
    assert gate.enter(RateLimits(concurrency=1), 1, 0) == {}


def test_a_request_that_never_had_a_slot_does_not_count():
    gate, limits = KeyRateLimiter(), RateLimits(1, 10)
    before = gate.enter(limits, 10, 0)
    gate.leave(10, None, 0)
    assert gate.enter(limits, 10, 0) == before
