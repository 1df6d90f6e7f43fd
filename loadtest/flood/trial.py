"""One flood, on one target."""

import asyncio
import random
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from loadtest.caller import Body, Caller, meanwhile
from loadtest.flood.curves import SPOT_STREAMS, Curve
from loadtest.harness import Target
from loadtest.scoring import Heard, Outcome
from loadtest.workload import Shape

WARM_UP_S = 8
"""Longer than it takes to read 64 prompts that arrive together."""

Enough = Callable[[Sequence[Heard], float], bool]
"""Given the seat's requests and the seconds since the warm-up."""

_PAUSE_S = (0.02, 0.2)
_SEAT_PATIENCE_S = 30


@dataclass(frozen=True)
class Trial:
    curve: Curve
    seat: Target
    spot: Target
    streams: int = SPOT_STREAMS
    warm_up_s: float = WARM_UP_S

    async def run(self, enough: Enough) -> Outcome:
        async with (
            Caller(self.seat) as seat,
            Caller(self.spot) as spot,
            meanwhile(spot.keep_asking(_drawing(self.curve.spot), f"spot {n}") for n in range(self.streams)),
        ):
            start_s, warm_up, scored = time.perf_counter() + self.warm_up_s, list[Heard](), list[Heard]()

            async def tokens_at_start() -> int:
                await asyncio.sleep(self.warm_up_s)
                return seat.tokens + spot.tokens

            earlier = asyncio.create_task(tokens_at_start())
            draw, chance = _drawing(self.curve.seat), random.Random("seat")
            while not (scored and enough(scored, time.perf_counter() - start_s)):
                await asyncio.sleep(chance.uniform(*_PAUSE_S))
                heard = await seat.stream(draw(chance), _SEAT_PATIENCE_S)
                (scored if heard.sent_s >= start_s else warm_up).append(heard)
            tokens_per_s = (seat.tokens + spot.tokens - await earlier) / (time.perf_counter() - start_s)
        errors = {
            f"{who} {error}": count
            for who, caller in (("seat", seat), ("spot", spot))
            for error, count in caller.errors.items()
        }
        return Outcome(scored, warm_up, tokens_per_s, Counter(errors))


def requests(count: int) -> Enough:
    # Bounded in time too, for a target that starves the seat.
    return lambda seat, elapsed_s: len(seat) >= count or elapsed_s > 4 * count


def seconds(duration_s: float) -> Enough:
    return lambda seat, elapsed_s: elapsed_s >= duration_s


def _drawing(shape: Shape) -> Callable[[random.Random], Body]:
    return lambda chance: shape.draw(chance) | {"ignore_eos": True}
