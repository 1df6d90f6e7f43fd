"""Measures what Slotbook and its peers add to a request and to each streamed token, and Slotbook's idle memory.

Run it with `python -m loadtest.latency`. With `--targets slotbook` it needs neither LiteLLM nor vllm-router.
"""

import argparse
import asyncio
import statistics
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack, contextmanager, suppress

import orjson
import psutil
import uvloop

from cluster.common.units import format_size
from loadtest import peers
from loadtest.bodies import CHAT, HI, Shape
from loadtest.harness import Simulated, Target, slotbook
from loadtest.load_client import LoadClient
from loadtest.scoring import percentile
from loadtest.tables import print_table

TARGETS = ("slotbook", "litellm", "vllm-router")
INSTANT = Simulated("instant", 4, "--step-ms 0 --sequence-ms 0 --prefill-ms 0")
PACED = Simulated("paced", 64, "--step-ms 20 --sequence-ms 0 --prefill-ms 0")
REQUESTS_PER_TURN, STREAMS, TOKENS_PER_STREAM = 100, 48, 250

_IDLE_S = 4
_SETTLE_S = 1
"""CPU time is read this long after the last token, so that deferred work such as metering counts too."""


async def latencies_ms(targets: Mapping[str, Target], turns: int, shape: Shape = HI) -> dict[str, list[float]]:
    """Times one-token requests, one at a time, to each target."""
    samples: dict[str, list[float]] = {name: [] for name in targets}
    async with AsyncExitStack() as stack:
        senders = {name: await stack.enter_async_context(LoadClient(target)) for name, target in targets.items()}
        # The targets take turns, so that all meet the same noise. The first turn only warms up.
        for turn in range(turns + 1):
            for name, sender in senders.items():
                path, body = (CHAT, shape.as_chat) if shape.as_chat and name == "direct" else shape[:2]
                content = orjson.dumps(body | {"model": targets[name].model})
                timings = [await one_token_ms(sender, path, content) for _ in range(REQUESTS_PER_TURN)]
                samples[name] += timings if turn else []
                await asyncio.sleep(0.1)  # One target's deferred work must not slow the next target.
    return samples


async def one_token_ms(sender: LoadClient, path: str, content: bytes) -> float:
    began = time.perf_counter()
    async with sender.post_bytes(path, content) as answer:
        answer.raise_for_status()
        await answer.read()
    return 1000 * (time.perf_counter() - began)


async def token_costs_us(targets: Mapping[str, Target], engines: Collection[int], turns: int) -> dict[str, list[float]]:
    """Returns each target's CPU time per streamed token, less what it uses when idle and without its engines."""

    def clocks() -> dict[str, float]:
        used_s = {name: cpu_s(target.process, engines) for name, target in targets.items() if target.process}
        return used_s | {"wall": time.perf_counter()}

    def since(before: Mapping[str, float]) -> dict[str, float]:
        return {name: now - before[name] for name, now in clocks().items()}

    measured = {name: target for name, target in targets.items() if target.process}
    for target in measured.values():
        await _stream(target, 5)  # This warms the target up.
    busy, idle = [], []
    for _ in range(turns):
        for name, target in measured.items():
            before = clocks()
            tokens = await _stream(target, TOKENS_PER_STREAM)
            busy.append((name, tokens, since(before)))
        before = clocks()
        await asyncio.sleep(_IDLE_S)
        idle.append(since(before))

    costs: dict[str, list[float]] = {name: [] for name in measured}
    for name, tokens, spent_s in busy:
        idle_share = sum(one[name] for one in idle) / sum(one["wall"] for one in idle)
        costs[name].append(1e6 * (spent_s[name] - idle_share * spent_s["wall"]) / tokens)
    return costs


async def _stream(target: Target, length: int) -> int:
    async with LoadClient(target) as sender:
        await asyncio.gather(*(sender.stream(HI.body | {"max_tokens": length}) for _ in range(STREAMS)))
        if sender.tokens != STREAMS * length or sender.errors:
            raise SystemExit(f"{target.url} gave {sender.tokens} of {STREAMS * length} tokens: {dict(sender.errors)}")
        await asyncio.sleep(_SETTLE_S)
        return sender.tokens


def cpu_s(root: psutil.Process, engines: Collection[int]) -> float:
    total = 0.0
    for process in _processes_without_engines(root, engines):
        # The time of a process that has ended is counted in its parent's `children` times.
        with suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            total += times.user + times.system + times.children_user + times.children_system
    return total


def _processes_without_engines(root: psutil.Process, engines: Collection[int]) -> list[psutil.Process]:
    return [process for process in (root, *root.children(recursive=True)) if process.pid not in engines]


def report_idle_memory(root: psutil.Process, engines: Collection[int]) -> None:
    usage = [process.memory_full_info() for process in _processes_without_engines(root, engines)]
    pss, rss = sum(one.pss for one in usage), sum(one.rss for one in usage)
    print(f"idle, without engines: {format_size(pss)} PSS ({format_size(rss)} RSS) in {len(usage)} processes")


def report(latencies: Mapping[str, list[float]], costs: Mapping[str, list[float]]) -> None:
    added = {name: statistics.median(one) - statistics.median(latencies["direct"]) for name, one in latencies.items()}
    cost = {name: statistics.median(one) for name, one in costs.items()}
    rows = []
    for name, timings in latencies.items():
        row = [name, f"{statistics.median(timings):.2f}", f"{percentile(timings, 99):.2f}", "", ""]
        if name in cost:
            row[3:] = f"{added[name]:.2f}", f"{cost[name]:.0f} ({min(costs[name]):.0f} to {max(costs[name]):.0f})"
        rows.append(row)
    print_table(["target", "median, ms", "p99, ms", "added, ms", "CPU per token, µs"], rows)
    for peer in cost:
        if peer != "slotbook" and "slotbook" in cost:
            latency, cpu = (_ratio(by_target["slotbook"], by_target[peer]) for by_target in (added, cost))
            print(f"Slotbook over {peer}: added latency {latency}, CPU per token {cpu}")


def _ratio(ours: float, theirs: float) -> str:
    return f"1/{theirs / ours:.1f}" if 0 < ours < theirs else f"{ours / theirs:.2f} times"


@contextmanager
def side_by_side(
    models: Sequence[Simulated], names: Collection[str]
) -> Iterator[tuple[dict[str, dict[str, Target]], set[int]]]:
    """Serves the models directly and through these targets. It gives each target's models, and Slotbook's engines."""
    with ExitStack() as stack:
        alone = {model.name: stack.enter_context(model.alone()) for model in models}
        targets, engines = {"direct": alone}, set()
        if "litellm" in names:
            targets["litellm"] = stack.enter_context(peers.litellm(alone))
        if "vllm-router" in names:
            targets["vllm-router"] = {name: stack.enter_context(peers.vllm_router(alone[name])) for name in alone}
        if "slotbook" in names:
            server = stack.enter_context(slotbook({"models": [model.config() for model in models]}))
            server.wait_for_profiles()
            targets["slotbook"] = {name: server.target(name) for name in alone}
            engines = {engine["pid"] for engine in server.engines()}
            report_idle_memory(server.process, engines)
        yield targets, engines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=TARGETS)
    parser.add_argument("--latency-turns", type=int, default=8, help=f"of {REQUESTS_PER_TURN} requests to each target")
    parser.add_argument("--cpu-turns", type=int, default=5, help=f"of {STREAMS} streams through each target")
    options = parser.parse_args()

    with side_by_side((INSTANT, PACED), options.targets) as (targets, engines):
        instant, paced = ({name: one[model.name] for name, one in targets.items()} for model in (INSTANT, PACED))
        latencies = uvloop.run(latencies_ms(instant, options.latency_turns))
        report(latencies, uvloop.run(token_costs_us(paced, engines, options.cpu_turns)))


if __name__ == "__main__":
    main()
