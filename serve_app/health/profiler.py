"""Measures a replica's profile: its decode speed at several batch sizes, and then its prefill speed.

Each measurement is short and separate, so that little is lost when it has to give way to a tenant.
"""

import asyncio
import secrets
import statistics
from collections.abc import Sequence

from cluster.engines.dialects.registry import DIALECT_ADAPTERS
from cluster.protocol.snapshot import Replica
from cluster.protocol.verification import Profile
from serve_app.health.canary import CanaryResult, send_canary
from serve_app.routing.upstreams import Upstreams

_LONG_ENOUGH_S = 0.25
"""Each measurement grows until it takes this long, so that it is precise on a GPU and brief on a CPU."""
_ENDLESS_PROMPT = "Count from 1 to 1000."


class Profiler:
    """Keeps the measurements that have been taken of one replica, until they make up a profile."""

    def __init__(self, upstreams: Upstreams, slots: int, context: int) -> None:
        self._upstreams = upstreams
        self._context = context
        self._batches = [*(1 << power for power in range((slots - 1).bit_length())), slots]
        """The batch sizes are the powers of two below the replica's slots, and then all of its slots."""
        self._decode_speeds: dict[int, float] = {}

    @property
    def slots_needed(self) -> int:
        """The caller must hold this many slots for the next measurement."""
        return next((batch for batch in self._batches if batch not in self._decode_speeds), 1)

    async def measure_next(self, replica: Replica) -> Profile | None:
        """Takes one measurement, and returns the profile if that was the last."""
        if len(self._decode_speeds) < len(self._batches):
            batch = self.slots_needed
            self._decode_speeds[batch] = round(await self._measure_decode(replica, batch), 2)
            return None
        return Profile(self._decode_speeds, round(await self._measure_prefill(replica), 2))

    async def _measure_decode(self, replica: Replica, batch: int) -> float:
        most = min(512, self._context // 2)
        tokens, endless = min(16, most), DIALECT_ADAPTERS[replica.dialect].endless_fields
        while True:
            tasks = [
                asyncio.create_task(send_canary(self._upstreams, replica, _ENDLESS_PROMPT, tokens, **endless))
                for _ in range(batch)
            ]
            try:
                streams = await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)  # Their connections must be closed before the slots are given back.
            speed, duration_s = decode_speed(streams)
            if duration_s >= _LONG_ENOUGH_S or tokens == most:
                return speed
            tokens = min(tokens * 4, most)

    async def _measure_prefill(self, replica: Replica) -> float:
        most = min(8192, self._context // 2)
        words = min(32, most)
        while True:
            prompt = f"{secrets.randbelow(10**6)}{' word' * words}"  # No prefix cache has this random start.
            result = await send_canary(self._upstreams, replica, prompt, 1)
            duration_s = result.counts[0][0] - result.sent_s
            if duration_s >= _LONG_ENOUGH_S or words == most:
                return result.input_tokens / duration_s
            words = min(words * 4, most)


def decode_speed(streams: Sequence[CanaryResult]) -> tuple[float, float]:
    """Returns the tokens a second of each stream while all of them were decoding, and for how long that was."""
    start = max(stream.counts[0][0] for stream in streams)
    end = min(stream.counts[-1][0] for stream in streams)
    windows = [[count for count in stream.counts if start <= count[0] <= end] for stream in streams]
    if all(len(window) > 1 for window in windows):
        return statistics.median((w[-1][1] - w[0][1]) / (w[-1][0] - w[0][0]) for w in windows), end - start
    # They never ran together, as on a provider with fewer slots than it is said to have, so the slowest counts.
    return min(stream.counts[-1][1] / (stream.counts[-1][0] - stream.sent_s) for stream in streams), 0
