"""Streams under load, while simulated engines are killed one after another."""

import argparse
import asyncio
import random
from itertools import cycle, islice

import psutil
import uvloop

from cluster.engines.simulator.text import continuation
from loadtest.caller import Caller
from loadtest.harness import Simulated, Slotbook, slotbook, wait_until
from loadtest.scoring import Heard, percentile
from loadtest.workload import Shape

_ENGINES, _STREAMS = 10, 48
_KILL_EVERY_S = 2.6
"""So that each engine stays within its five restarts in two minutes."""
_MODEL = Simulated("m", 8, "--step-ms 20")
_SHAPE = Shape(prompt=(50, 500), answer=(50, 250))


async def _strike(server: Slotbook, kills: int) -> list[tuple[Heard, bool]]:
    """Each stream, and whether its text was right."""

    async def keep_asking(chance: random.Random) -> None:
        while not killing.done():
            heard = await caller.stream(body := _SHAPE.draw(chance))
            prompt = ["<user>", *body["messages"][0]["content"].split(), "<assistant>"]
            words = [candidates[0][0] for candidates in islice(continuation(prompt, ""), body["max_tokens"])]
            streams.append(
                (heard, heard.texts == words and (heard.input_tokens, heard.tokens) == (len(prompt), len(words)))
            )

    def kill(replica: str) -> None:
        (engine,) = wait_until(lambda: [e for e in server.engines() if (e["id"], e["state"]) == (replica, "ready")])
        psutil.Process(engine["pid"]).kill()

    async def keep_killing() -> None:
        for replica in islice(cycle([engine["id"] for engine in server.engines()]), kills):
            await asyncio.sleep(_KILL_EVERY_S)
            await asyncio.to_thread(kill, replica)

    streams: list[tuple[Heard, bool]] = []
    async with Caller(server.target(_MODEL.name)) as caller:
        killing = asyncio.create_task(keep_killing())
        await asyncio.gather(killing, *(keep_asking(random.Random(number)) for number in range(_STREAMS)))
    return streams


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m loadtest.failover", description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    kills = parser.parse_args().kills
    with slotbook({"models": [_MODEL.config() | {"min_replicas": _ENGINES}]}, f"--simulate={_ENGINES}") as server:
        streams = uvloop.run(_strike(server, kills))
        billed = server.operator.get("/usage").raise_for_status().json()

    whole = [heard for heard, is_right in streams if is_right and not heard.error]
    hit = [heard for heard, _ in streams if heard.was_paused or heard.error]
    gaps_s = [heard.longest_gap_s for heard in hit]
    print(f"{kills} kills: {len(whole)} of {len(streams)} streams finished with their text and counts unchanged")
    print(f"Of the {len(hit)} that were broken off, {sum(not heard.error for heard in hit)} finished")
    print(f"Their longest silence: median {percentile(gaps_s, 50):.2f} s, worst {max(gaps_s):.2f} s")
    delivered = sum(heard.input_tokens for heard, _ in streams), sum(len(heard.texts) for heard, _ in streams)
    charged = 100 * delivered[0] + 200 * delivered[1]
    print(f"Delivered {delivered[0]} input and {delivered[1]} output tokens, worth {charged} nanos")
    print(
        "Billed    {input_tokens} input and {output_tokens} output tokens, for {charged_nanos} nanos".format(**billed)
    )


if __name__ == "__main__":
    main()
