"""Runs one flood on one target."""

import asyncio
import random
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from loadtest.flood.curves import SPOT_STREAMS, Curve
from loadtest.harness import Target
from loadtest.load_client import Body, LoadClient, in_background
from loadtest.scoring import FloodOutcome, StreamResult
from loadtest.workload import RequestShape

WARM_UP_S = 8
"""The warm-up is longer than an engine takes to read 64 prompts that arrive together."""

StopCondition = Callable[[Sequence[StreamResult], float], bool]
"""Tells from the seat's results and the seconds since the warm-up whether a trial is over."""

_PAUSE_S = (0.02, 0.2)
_SEAT_TIMEOUT_S = 30


@dataclass(frozen=True)
class Trial:
    """One seat that sends a request at a time, beside spot streams that always have one under way."""

    curve: Curve
    seat: Target
    spot: Target
    streams: int = SPOT_STREAMS
    warm_up_s: float = WARM_UP_S

    async def run(self, is_done: StopCondition) -> FloodOutcome:
        async with (
            LoadClient(self.seat) as seat,
            LoadClient(self.spot) as spot,
            in_background(spot.keep_sending(_drawing(self.curve.spot), f"spot {n}") for n in range(self.streams)),
        ):
            start_s, warm_up, scored = time.perf_counter() + self.warm_up_s, list[StreamResult](), list[StreamResult]()

            async def tokens_at_start() -> int:
                await asyncio.sleep(self.warm_up_s)
                return seat.tokens + spot.tokens

            earlier = asyncio.create_task(tokens_at_start())
            draw, rng = _drawing(self.curve.seat), random.Random("seat")
            while not (scored and is_done(scored, time.perf_counter() - start_s)):
                await asyncio.sleep(rng.uniform(*_PAUSE_S))
                result = await seat.stream(draw(rng), _SEAT_TIMEOUT_S)
                (scored if result.sent_s >= start_s else warm_up).append(result)
            tokens_per_s = (seat.tokens + spot.tokens - await earlier) / (time.perf_counter() - start_s)
        errors = {
            f"{who} {error}": count
            for who, sender in (("seat", seat), ("spot", spot))
            for error, count in sender.errors.items()
        }
        return FloodOutcome(scored, warm_up, tokens_per_s, Counter(errors))


def requests(count: int) -> StopCondition:
    # The time is bounded too, for a target that starves the seat.
    return lambda seat, elapsed_s: len(seat) >= count or elapsed_s > 4 * count


def seconds(duration_s: float) -> StopCondition:
    return lambda seat, elapsed_s: elapsed_s >= duration_s


def _drawing(shape: RequestShape) -> Callable[[random.Random], Body]:
    return lambda rng: shape.draw(rng) | {"ignore_eos": True}
