"""Each key's limits on requests, tokens and concurrency, with OpenAI's headers for them."""

import math
from dataclasses import dataclass, field

from cluster.common.errors import RateLimited
from cluster.protocol.callers import RateLimits
from serve_app.limits.bucket import Bucket


@dataclass
class KeyRateLimiter:
    """One key's."""

    running: int = 0
    _buckets: dict[str, Bucket] = field(default_factory=dict)

    def enter(self, limits: RateLimits, tokens: int, now_s: float) -> dict[str, str]:
        """The answer's headers. A request that is refused uses up nothing."""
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

    def leave(self, expected_tokens: int, tokens: int | None, now_s: float) -> None:
        """With no tokens, it never had a slot, and does not count."""
        self.running -= 1
        changes = {"requests": -1 if tokens is None else 0, "tokens": (tokens or 0) - expected_tokens}
        for unit, bucket in self._buckets.items():
            bucket.take(changes[unit], now_s)

    def _bucket(self, unit: str, size: int, now_s: float) -> Bucket:
        known = self._buckets.get(unit)
        return known if known and known.size == size else Bucket(size, size / 60, now_s)

    def _refusal(self, message: str, wait_s: float | None, now_s: float) -> RateLimited:
        advice = (
            {"x-should-retry": "false"} if wait_s is None else {"retry-after": str(math.ceil(max(1, round(wait_s, 3))))}
        )
        return RateLimited("rate_limit_exceeded", message, headers=self._headers(now_s) | advice)

    def _headers(self, now_s: float) -> dict[str, str]:
        return {
            f"x-ratelimit-{name}-{unit}": value
            for unit, bucket in self._buckets.items()
            for name, value in (
                ("limit", f"{bucket.size:.0f}"),
                ("remaining", str(max(0, math.floor(bucket.level(now_s))))),
                ("reset", _duration(bucket.wait_s(bucket.size, now_s))),
            )
        }


def _duration(seconds: float) -> str:
    return f"{round(seconds, 3):g}s"
