"""Measures what lending gains: the same flood runs with no seat, an idle seat, and a seat used in bursts.

The last case runs twice, once with the seat's capacity lent between bursts and once with it reserved.
"""

import asyncio
import random
import time
from collections import Counter
from dataclasses import replace

from loadtest.flood.curves import SPOT_STREAMS, Curve
from loadtest.flood.targets import CurveResults, book
from loadtest.flood.trial import WARM_UP_S
from loadtest.harness import Target, slotbook
from loadtest.load_client import LoadClient, in_background, run_together
from loadtest.scoring import FloodOutcome, StreamResult

_IDLE, _BUSY = ("no-seat", "idle"), ("reserved", "lent")
CASES = (*_IDLE, *_BUSY)
STREAMS = 4
_BURST_S, _EVERY_S = 6, 60
_IDLE_MINUTES = 2
_LAST_REQUEST_S = 1
"""On average a request that begins in a burst runs on for this long."""


def measure(results: CurveResults, bursts: int) -> None:
    curves = {case: replace(results.curve, name=case) for case in CASES}
    models = [curve.config() | {"lend_seats": case != "reserved"} for case, curve in curves.items()]
    with slotbook({"models": models}, f"--simulate={len(CASES)}") as server:
        server.wait_for_profiles()
        seat_key, spot_key = server.tenant("seat"), server.tenant("spot")
        for case in CASES[1:]:
            book(server, seat_key, curves[case], STREAMS)
        # Each pair that is compared meets the same noise. Four floods at once would measure a small machine's cores.
        for pair, minutes in ((_IDLE, min(bursts, _IDLE_MINUTES)), (_BUSY, bursts)):
            floods = [
                _flood(curves[case], server.target(case, spot_key), server.target(case, seat_key), minutes)
                for case in pair
            ]
            results.outcomes.update(zip(pair, run_together(" and ".join(pair), floods), strict=True))


async def _flood(curve: Curve, spot_target: Target, seat_target: Target, bursts: int) -> FloodOutcome:
    """Floods one engine for `bursts` minutes. In the busy cases the seat sends a burst in the middle of each."""

    async def in_bursts(rng: random.Random) -> None:
        for number in range(1, bursts + 1):
            await asyncio.sleep(start_s + (number - 0.5) * _EVERY_S - time.perf_counter())
            until_s = time.perf_counter() + _BURST_S - _LAST_REQUEST_S
            while time.perf_counter() < until_s:
                result.append(await seat.stream(curve.seat.draw(rng)))

    result: list[StreamResult] = []
    async with (
        LoadClient(seat_target) as seat,
        LoadClient(spot_target) as spot,
        in_background(spot.keep_sending(curve.spot.draw, f"spot {n}") for n in range(SPOT_STREAMS)),
    ):
        await asyncio.sleep(2 * WARM_UP_S)
        start_s, earlier, streams = time.perf_counter(), spot.tokens, STREAMS * (curve.name in _BUSY)
        async with in_background(in_bursts(random.Random(f"seat {n}")) for n in range(streams)):
            await asyncio.sleep(bursts * _EVERY_S)
        tokens_per_s = (seat.tokens + spot.tokens - earlier) / (time.perf_counter() - start_s)
    return FloodOutcome(result, [], tokens_per_s, Counter(seat.errors + spot.errors))
