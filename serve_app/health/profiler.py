"""Measures a replica's speed, in short pieces that can each be dropped for a tenant."""

import asyncio
import secrets
import statistics
from collections.abc import Sequence

from cluster.protocol.snapshot import Replica
from cluster.protocol.verification import Profile
from serve_app.health.asking import Heard, ask
from serve_app.pipeline.fields import HONOURED
from serve_app.routing.upstreams import Upstreams

_LONG_ENOUGH_S = 0.25
"""Each measurement grows until it takes this long, so that it is precise on a GPU and brief on a CPU."""
_ENDLESS_PROMPT = "Count from 1 to 1000."


class Profiler:
    def __init__(self, upstreams: Upstreams, slots: int, context: int) -> None:
        self._upstreams = upstreams
        self._context = context
        self._batches = [*(1 << power for power in range((slots - 1).bit_length())), slots]
        self._decode: dict[int, float] = {}

    @property
    def slots_needed(self) -> int:
        """By the next piece."""
        return next((batch for batch in self._batches if batch not in self._decode), 1)

    async def measure_next(self, replica: Replica) -> Profile | None:
        """The profile, once the last piece is done."""
        if len(self._decode) < len(self._batches):
            batch = self.slots_needed
            self._decode[batch] = round(await self._decode_speed(replica, batch), 2)
            return None
        return Profile(self._decode, round(await self._prefill_speed(replica), 2))

    async def _decode_speed(self, replica: Replica, batch: int) -> float:
        most = min(512, self._context // 2)
        tokens = min(16, most)
        endless = {"ignore_eos": True} if "ignore_eos" in HONOURED["chat/completions"][replica.dialect] else {}
        while True:
            asks = [
                asyncio.create_task(ask(self._upstreams, replica, _ENDLESS_PROMPT, tokens, **endless))
                for _ in range(batch)
            ]
            try:
                streams = await asyncio.gather(*asks)
            finally:
                for task in asks:
                    task.cancel()
                await asyncio.wait(asks)  # their connections are closed before the slots are given back
            speed, duration_s = decode_speed(streams)
            if duration_s >= _LONG_ENOUGH_S or tokens == most:
                return speed
            tokens = min(tokens * 4, most)

    async def _prefill_speed(self, replica: Replica) -> float:
        most = min(8192, self._context // 2)
        words = min(32, most)
        while True:
            prompt = f"{secrets.randbelow(10**6)}{' word' * words}"  # a new start, which no prefix cache has
            heard = await ask(self._upstreams, replica, prompt, 1)
            duration_s = heard.counts[0][0] - heard.sent_s
            if duration_s >= _LONG_ENOUGH_S or words == most:
                return heard.input_tokens / duration_s
            words = min(words * 4, most)


def decode_speed(streams: Sequence[Heard]) -> tuple[float, float]:
    """Tokens a second for each stream while all of them were decoding, and for how long that was."""
    start = max(stream.counts[0][0] for stream in streams)
    end = min(stream.counts[-1][0] for stream in streams)
    windows = [[count for count in stream.counts if start <= count[0] <= end] for stream in streams]
    if all(len(window) > 1 for window in windows):
        return statistics.median((w[-1][1] - w[0][1]) / (w[-1][0] - w[0][0]) for w in windows), end - start
    # They never ran together, as on a provider with fewer slots than it is said to have: take the slowest.
    return min(stream.counts[-1][1] / (stream.counts[-1][0] - stream.sent_s) for stream in streams), 0
