import pytest

from cluster.common.errors import RateLimited
from cluster.protocol.callers import RateLimits
from serve_app.limits.rate_limiter import KeyRateLimiter


def refusal(limiter, *arguments):
    with pytest.raises(RateLimited) as refused:
        limiter.acquire(*arguments)
    return refused.value.headers


def test_requests_refill_steadily_and_the_headers_say_when():
    limiter, limits = KeyRateLimiter(), RateLimits(requests_per_minute=2)
    assert limiter.acquire(limits, 9, 0) == {
        "x-ratelimit-limit-requests": "2",
        "x-ratelimit-remaining-requests": "1",
        "x-ratelimit-reset-requests": "30s",
    }
    limiter.acquire(limits, 9, 0)
    assert refusal(limiter, limits, 9, 10)["retry-after"] == "20"
    assert limiter.acquire(limits, 9, 30)["x-ratelimit-remaining-requests"] == "0"


def test_tokens_are_counted_as_expected_and_then_as_used():
    limiter, limits = KeyRateLimiter(), RateLimits(5, 100)
    limiter.acquire(limits, 90, 0)
    assert refusal(limiter, limits, 20, 0)["x-ratelimit-remaining-requests"] == "4"
    limiter.release(90, 30, 0)
    assert limiter.acquire(limits, 20, 0)["x-ratelimit-remaining-tokens"] == "50"
    assert refusal(limiter, limits, 101, 999)["x-should-retry"] == "false"


def test_concurrency_counts_requests_under_way_across_a_change_of_limits():
    limiter = KeyRateLimiter()
    limiter.acquire(RateLimits(concurrency=5), 1, 0)
    refusal(limiter, RateLimits(concurrency=1), 1, 0)
    limiter.release(1, 1, 0)
    assert limiter.acquire(RateLimits(concurrency=1), 1, 0) == {}


def test_a_request_that_never_had_a_slot_does_not_count():
    limiter, limits = KeyRateLimiter(), RateLimits(1, 10)
    before = limiter.acquire(limits, 10, 0)
    limiter.release(10, None, 0)
    assert limiter.acquire(limits, 10, 0) == before
