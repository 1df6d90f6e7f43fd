"""Measures how streams under load survive while simulated engines are killed one after another.

Run it with `python -m loadtest.failover`. It reports how many streams finish unchanged, their longest silences, and
whether the bill matches what was delivered.
"""

import argparse
import asyncio
import random
from itertools import cycle, islice

import psutil
import uvloop

from cluster.engines.simulator.text import continuation, tokenize
from loadtest.harness import Simulated, Slotbook, slotbook, wait_until
from loadtest.load_client import LoadClient
from loadtest.scoring import StreamResult, percentile
from loadtest.workload import RequestShape

_ENGINES, _STREAMS = 10, 48
_KILL_EVERY_S = 2.6
"""At this pace each engine stays within its limit of five restarts in two minutes."""
_MODEL = Simulated("m", 8, "--step-ms 20")
_SHAPE = RequestShape(prompt=(50, 500), answer=(50, 250))


async def _stream_while_killing(server: Slotbook, kills: int) -> list[tuple[StreamResult, bool]]:
    """Returns each stream's result, and whether its text and token counts were those of an unbroken run."""

    async def keep_sending(rng: random.Random) -> None:
        while not killing.done():
            result = await sender.stream(body := _SHAPE.draw(rng))
            prompt = tokenize(f"<user> {body['messages'][0]['content']} <assistant>")
            words = [token.text for token in islice(continuation(prompt, ""), body["max_tokens"])]
            streams.append(
                (result, result.texts == words and (result.input_tokens, result.tokens) == (len(prompt), len(words)))
            )

    def kill(replica: str) -> None:
        (engine,) = wait_until(lambda: [e for e in server.engines() if (e["id"], e["state"]) == (replica, "ready")])
        psutil.Process(engine["pid"]).kill()

    async def keep_killing() -> None:
        for replica in islice(cycle([engine["id"] for engine in server.engines()]), kills):
            await asyncio.sleep(_KILL_EVERY_S)
            await asyncio.to_thread(kill, replica)

    streams: list[tuple[StreamResult, bool]] = []
    async with LoadClient(server.target(_MODEL.name)) as sender:
        killing = asyncio.create_task(keep_killing())
        await asyncio.gather(killing, *(keep_sending(random.Random(number)) for number in range(_STREAMS)))
    return streams


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m loadtest.failover", description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    kills = parser.parse_args().kills
    with slotbook({"models": [_MODEL.config() | {"min_replicas": _ENGINES}]}, f"--simulate={_ENGINES}") as server:
        streams = uvloop.run(_stream_while_killing(server, kills))
        billed = server.operator.get("/usage").raise_for_status().json()

    intact = [result for result, is_right in streams if is_right and not result.error]
    interrupted = [result for result, _ in streams if result.was_paused or result.error]
    gaps_s = [result.longest_gap_s for result in interrupted]
    print(f"{kills} kills: {len(intact)} of {len(streams)} streams finished with their text and counts unchanged")
    print(f"Of the {len(interrupted)} that were broken off, {sum(not result.error for result in interrupted)} finished")
    print(f"Their longest silence: median {percentile(gaps_s, 50):.2f} s, worst {max(gaps_s):.2f} s")
    delivered = sum(result.input_tokens for result, _ in streams), sum(len(result.texts) for result, _ in streams)
    charged = 100 * delivered[0] + 200 * delivered[1]
    print(f"Delivered {delivered[0]} input and {delivered[1]} output tokens, worth {charged} nanos")
    print(
        "Billed    {input_tokens} input and {output_tokens} output tokens, for {charged_nanos} nanos".format(**billed)
    )


if __name__ == "__main__":
    main()
