"""Finds the best that a constant limit can do: the most spot streams on the bare engine that leave the seat its rate.

Too many streams are refuted within seconds, while the right number must pass a whole trial. So short trials narrow the
range first, and whole ones then go down from there, side by side, each ending as soon as it is refuted.
"""

import asyncio
from collections.abc import Sequence

from loadtest.flood.curves import Curve
from loadtest.flood.trial import WARM_UP_S, Trial, requests
from loadtest.harness import Target
from loadtest.load_client import in_background
from loadtest.scoring import FloodOutcome, too_slow

_SHORT_WARM_UP_S, _SHORT_TRIAL = 4, 12


async def search(curve: Curve, engines: Sequence[Target], planned: int) -> tuple[int, FloodOutcome]:
    """Returns the most spot streams that pass a trial of `planned` requests, and that trial's outcome."""

    async def attempt(engine: Target, streams: int, warm_up_s: float, count: int) -> FloodOutcome | None:
        """Runs one trial, and returns None as soon as the seat is too slow."""
        trial, enough = Trial(curve, engine, engine, streams, warm_up_s), requests(count)
        outcome = await trial.run(
            lambda seat, s: enough(seat, s) or (streams > 0 and too_slow(seat, curve.rate, planned))
        )
        if streams and too_slow(outcome.seat, curve.rate, planned):
            print(f"  {curve.name}: {streams} spot streams are too many, by request {len(outcome.seat)}", flush=True)
            return None
        return outcome

    possible, refuted = 0, curve.slots
    while (gap := refuted - possible) > 1:
        parts = min(gap, len(engines) + 1)
        tried = [possible + gap * part // parts for part in range(1, parts)]
        passed = await asyncio.gather(
            *(attempt(engine, n, _SHORT_WARM_UP_S, _SHORT_TRIAL) for engine, n in zip(engines, tried, strict=False))
        )
        refuted = min((n for n, outcome in zip(tried, passed, strict=True) if not outcome), default=refuted)
        possible = max((n for n in tried if n < refuted), default=possible)

    loop = asyncio.get_running_loop()
    verdicts: dict[int, asyncio.Future[FloodOutcome | None]] = {
        n: loop.create_future() for n in range(possible, -1, -1)
    }
    untried = iter(verdicts)

    async def go_down(engine: Target) -> None:
        for streams in untried:
            verdicts[streams].set_result(await attempt(engine, streams, WARM_UP_S, planned))
            if verdicts[streams].result():
                return

    async with in_background(map(go_down, engines)):
        for streams, verdict in verdicts.items():
            if outcome := await verdict:
                return streams, outcome
    raise AssertionError("A trial with no spot streams always stands.")
