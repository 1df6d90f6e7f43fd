"""Measures how streams under load survive while simulated engines are killed one after another.

Run it with `python -m loadtest.failover`. For plain chats and for agents' turns, it reports how many streams finish
unchanged, and whether the bill matches what was delivered.
"""

import argparse
import asyncio
import random
import time
from collections import Counter
from collections.abc import Callable, Iterable
from itertools import cycle, islice
from typing import NamedTuple

import psutil
import uvloop

from cluster.common.chunks import ChunkAssembler, Json
from cluster.engines.simulator.answers import SimulatedRequest, SimulatedResponse
from cluster.engines.simulator.markup import Habits
from loadtest.harness import Simulated, Slotbook, slotbook, wait_until
from loadtest.load_client import LoadClient
from loadtest.scoring import StreamResult, percentile
from loadtest.workload import RequestShape, agent_turn

_ENGINES, _STREAMS = 10, 48
_KILL_EVERY_S = 2.6
"""At this pace each engine stays within its limit of five restarts in two minutes."""
_CONTEXT = 16_384


class Load(NamedTuple):
    draw: Callable[[random.Random], Json]
    habits: Habits

    def model(self) -> Json:
        model = Simulated("m", 8, f"--step-ms 20 --part-tokens {self.habits.part_tokens}", _CONTEXT).config()
        parsers = {"reasoning_parser": "qwen3", "tool_parser": "hermes"} if self.habits.reasons else {}
        return model | parsers | {"min_replicas": _ENGINES}


_LOADS = {
    "chats": Load(RequestShape(prompt=(50, 500), answer=(50, 250)).draw, Habits()),
    "agents": Load(agent_turn, Habits(reasons=True, calls_tools=True, part_tokens=60)),
}


class Answer(NamedTuple):
    """All of an answer that is the same in every run."""

    reasoning: str | None
    content: str | None
    calls: list[Json]
    finish_reason: str | None
    input_tokens: int
    output_tokens: int

    @classmethod
    def of(cls, chunks: Iterable[Json]) -> "Answer":
        assembler = ChunkAssembler()
        usage = {"prompt_tokens": 0, "completion_tokens": 0}
        for chunk in [{"choices": [{"index": 0, "delta": {}}]}, *chunks]:
            assembler.add(chunk)
            usage = chunk.get("usage") or usage
        (choice,) = assembler.answer(usage)["choices"]
        message, counts = choice["message"], (usage["prompt_tokens"], usage["completion_tokens"])
        calls = [call["function"] for call in message.get("tool_calls", ())]
        return cls(message.get("reasoning"), message["content"], calls, choice.get("finish_reason"), *counts)


class Stream(NamedTuple):
    result: StreamResult
    answer: Answer
    is_unchanged: bool


def _unbroken(body: Json, habits: Habits) -> Answer:
    response = SimulatedResponse.plan(SimulatedRequest(model="m", **body), _CONTEXT, "", habits)
    (choice,) = response.choices
    return Answer.of([*(response.next_token(choice) for _ in range(choice.length)), response.closing(None)])


async def _stream_while_killing(server: Slotbook, load: Load, kills: int) -> list[Stream]:
    async def keep_sending(rng: random.Random) -> None:
        while not killing.done():
            body, chunks = load.draw(rng), list[Json]()
            result = await sender.stream(body, result=StreamResult(time.perf_counter(), on_chunk=chunks.append))
            answer, result.on_chunk = Answer.of(chunks), None
            streams.append(Stream(result, answer, not result.error and answer == _unbroken(body, load.habits)))

    def kill(replica: str) -> None:
        (engine,) = wait_until(lambda: [e for e in server.engines() if (e["id"], e["state"]) == (replica, "ready")])
        psutil.Process(engine["pid"]).kill()

    async def keep_killing() -> None:
        for replica in islice(cycle([engine["id"] for engine in server.engines()]), kills):
            await asyncio.sleep(_KILL_EVERY_S)
            await asyncio.to_thread(kill, replica)

    streams: list[Stream] = []
    async with LoadClient(server.target("m")) as sender:
        killing = asyncio.create_task(keep_killing())
        await asyncio.gather(killing, *(keep_sending(random.Random(number)) for number in range(_STREAMS)))
    return streams


def _measure(name: str, kills: int) -> None:
    with slotbook({"models": [_LOADS[name].model()]}, f"--simulate={_ENGINES}") as server:
        streams = uvloop.run(_stream_while_killing(server, _LOADS[name], kills))
        billed = server.operator.get("/usage").raise_for_status().json()

    unchanged = [stream.answer for stream in streams if stream.is_unchanged]
    broken = [stream.result for stream in streams if stream.result.was_paused or stream.result.error]
    errors, gaps_s = Counter(one.error for one in broken if one.error), [one.longest_gap_s for one in broken]
    print(f"{kills} kills under {name}: {len(unchanged)} of {len(streams)} streams finished as if unbroken")
    print(f"They held {sum(len(answer.calls) for answer in unchanged)} tool calls")
    print(f"Of the {len(broken)} that were broken off, {len(broken) - errors.total()} finished; errors: {dict(errors)}")
    print(f"Their longest silence within text: median {percentile(gaps_s, 50):.2f} s, worst {max(gaps_s):.2f} s")
    tokens = sum(answer.input_tokens for answer in unchanged), sum(answer.output_tokens for answer in unchanged)
    print(f"Delivered {tokens[0]} input and {tokens[1]} output tokens, worth {100 * tokens[0] + 200 * tokens[1]} nanos")
    print(
        "Billed    {input_tokens} input and {output_tokens} output tokens, for {charged_nanos} nanos".format(**billed)
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m loadtest.failover", description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--load", choices=_LOADS, help="by default each in turn")
    options = parser.parse_args()
    for name in [options.load] if options.load else _LOADS:
        _measure(name, options.kills)


if __name__ == "__main__":
    main()
