"""Measures what Slotbook and its peers add to agents' requests and to embeddings, and what 1,000 open streams cost.

Run it with `python -m loadtest.shapes`. With `--targets slotbook` it needs neither LiteLLM nor vllm-router.
"""

import argparse
import asyncio
import statistics
import time
from collections.abc import Collection, Mapping
from dataclasses import replace

import uvloop

from loadtest import bodies
from loadtest.harness import USAGE_RECORDED_WITHIN_S, Simulated, Target
from loadtest.latency import INSTANT, TARGETS, cpu_s, latencies_ms, side_by_side
from loadtest.load_client import LoadClient
from loadtest.scoring import StreamResult, percentile
from loadtest.tables import print_table
from serve_app.api.connections import allow_many_files

AGENT = replace(INSTANT, name="agent", context=32_768)
EMBEDDER = replace(INSTANT, name="embedder", task="embed")
TOKENS_PER_STREAM, STEP_MS = 100, 100
_RAMP_S, _IDLE_S = 2, 18


def report_latencies(targets: Mapping[str, Mapping[str, Target]], turns: int) -> None:
    """The peers get only what the engine itself takes, which of an agent's three forms is the chat."""
    rows = []
    for name, shape in bodies.shapes().items():
        model = EMBEDDER.name if shape.path == bodies.EMBEDDINGS else AGENT.name
        asked = [target for target in targets if shape.is_engines_own or target in ("direct", "slotbook")]
        timings = uvloop.run(latencies_ms({target: targets[target][model] for target in asked}, turns, shape))
        for target, times in timings.items():
            median, direct = statistics.median(times), statistics.median(timings["direct"])
            rows.append([name, target, f"{median:.2f}", f"{percentile(times, 99):.2f}", f"{median - direct:.2f}"])
    print_table(["request", "target", "median, ms", "p99, ms", "added, ms"], rows)


async def open_streams(target: Target, streams: int, engines: Collection[int]) -> list[str]:
    """Holds that many streams open at once. The CPU time leaves out what the target uses when idle."""

    async def stream(number: int) -> StreamResult:
        await asyncio.sleep(_RAMP_S * number / streams)
        return await sender.stream(bodies.HI.body | {"max_tokens": TOKENS_PER_STREAM})

    def used_s() -> float:
        return cpu_s(target.process, engines) if target.process else 0

    async with LoadClient(target) as sender:
        began_s, before_s = time.monotonic(), used_s()
        results = await asyncio.gather(*map(stream, range(streams)))
        await asyncio.sleep(USAGE_RECORDED_WITHIN_S)
        took_s, after_s = time.monotonic() - began_s, used_s()
        await asyncio.sleep(_IDLE_S)
        spent_s = after_s - before_s - (used_s() - after_s) * took_s / _IDLE_S
    whole = [result for result in results if not result.error]
    waits = ([one.first_s - one.sent_s for one in whole], [one.longest_gap_s for one in whole])
    tails = [f"{1000 * percentile(times, 99):.0f}" if whole else "" for times in waits]
    return [str(len(whole)), *tails, f"{1e6 * spent_s / sender.tokens:.0f}" if spent_s and sender.tokens else ""]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=TARGETS)
    parser.add_argument("--turns", type=int, default=5, help="of 100 requests of each shape to each target")
    parser.add_argument("--streams", type=int, default=1000)
    options = parser.parse_args()

    allow_many_files()
    crowded = Simulated("crowded", options.streams, f"--step-ms {STEP_MS} --sequence-ms 0 --prefill-ms 0", context=256)
    with side_by_side((AGENT, EMBEDDER, crowded), options.targets) as (targets, engines):
        report_latencies(targets, options.turns)
        rows = [
            [name, *uvloop.run(open_streams(target[crowded.name], options.streams, engines))]
            for name, target in targets.items()
        ]
    print(f"{options.streams} open streams, with a token every {STEP_MS} ms")
    print_table(["target", "whole answers", "p99 first token, ms", "p99 gap, ms", "CPU per token, µs"], rows)


if __name__ == "__main__":
    main()
