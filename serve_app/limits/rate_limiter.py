"""Enforces one key's limits on requests, tokens and concurrency, and gives OpenAI's headers for them.

A request counts as its estimated input plus its likely output until it ends, and then as what it used. In a cluster,
`peers.rate_limiter` has one gateway do this for each key.
"""

import math

from cluster.common.errors import RateLimited
from cluster.protocol.callers import RateLimits


class TokenBucket:
    """An amount that refills at a steady rate, up to its size. It starts full."""

    def __init__(self, size: float, per_s: float, now_s: float) -> None:
        self.size = size
        self._per_s = per_s
        self._level = size
        self._at_s = now_s

    def level(self, now_s: float) -> float:
        return min(self.size, self._level + self._per_s * (now_s - self._at_s))

    def take(self, amount: float, now_s: float) -> None:
        """Lowers the level, even below zero. A negative amount raises it."""
        self._level, self._at_s = min(self.size, self.level(now_s) - amount), now_s

    def wait_s(self, amount: float, now_s: float) -> float:
        """Returns how long it takes until the bucket holds this amount."""
        return max(0, (amount - self.level(now_s)) / self._per_s)


class KeyRateLimiter:
    """Counts one key's running requests, and keeps a bucket for each of its limits per minute."""

    def __init__(self) -> None:
        self.running = 0
        self._buckets: dict[str, TokenBucket] = {}

    def acquire(self, limits: RateLimits, tokens: int, now_s: float) -> dict[str, str]:
        """Counts a request and returns the headers for its answer. A request that is refused uses up nothing."""
        sizes = {"requests": limits.requests_per_minute, "tokens": limits.tokens_per_minute}
        self._buckets = {unit: self._bucket(unit, size, now_s) for unit, size in sizes.items() if size}
        if limits.concurrency and self.running >= limits.concurrency:
            message = f"This key may have {limits.concurrency} requests under way at once. Wait for one to end."
            raise self._refusal(message, 1, now_s)
        needs = {"requests": 1, "tokens": tokens}
        for unit, bucket in self._buckets.items():
            limit = f"This key may use {bucket.size:.0f} {unit} a minute"
            if needs[unit] > bucket.size:
                message = f"{limit}, and this request alone counts as {tokens}. Shorten it, or lower max_tokens."
                raise self._refusal(message, None, now_s)
            if wait_s := bucket.wait_s(needs[unit], now_s):
                raise self._refusal(f"{limit}. Try again in {_duration(wait_s)}.", wait_s, now_s)
        for unit, bucket in self._buckets.items():
            bucket.take(needs[unit], now_s)
        self.running += 1
        return self._headers(now_s)

    def release(self, expected_tokens: int, tokens: int | None, now_s: float) -> None:
        """Corrects the count to the tokens used. None means that the request never had a slot, and does not count."""
        self.running -= 1
        changes = {"requests": -1 if tokens is None else 0, "tokens": (tokens or 0) - expected_tokens}
        for unit, bucket in self._buckets.items():
            bucket.take(changes[unit], now_s)

    def _bucket(self, unit: str, size: int, now_s: float) -> TokenBucket:
        """Returns the unit's bucket, or a full new one if the limit has been changed."""
        known = self._buckets.get(unit)
        return known if known and known.size == size else TokenBucket(size, size / 60, now_s)

    def _refusal(self, message: str, wait_s: float | None, now_s: float) -> RateLimited:
        """A `wait_s` of None says that no wait would help."""
        if wait_s is None:
            advice = {"x-should-retry": "false"}
        else:
            advice = {"retry-after": str(math.ceil(max(1, round(wait_s, 3))))}
        return RateLimited("rate_limit_exceeded", message, headers=self._headers(now_s) | advice)

    def _headers(self, now_s: float) -> dict[str, str]:
        headers = {}
        for unit, bucket in self._buckets.items():
            headers[f"x-ratelimit-limit-{unit}"] = f"{bucket.size:.0f}"
            headers[f"x-ratelimit-remaining-{unit}"] = str(max(0, math.floor(bucket.level(now_s))))
            headers[f"x-ratelimit-reset-{unit}"] = _duration(bucket.wait_s(bucket.size, now_s))
        return headers


def _duration(seconds: float) -> str:
    return f"{round(seconds, 3):g}s"
