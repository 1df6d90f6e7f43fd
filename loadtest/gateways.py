"""Measures what a request costs when it passes through two gateways, and how much work no further gateway would take.

Run it with `python -m loadtest.gateways`. The two gateways are those of one `slotbook up`. They ask each other exactly
as those of two nodes do, but on loopback, so a real network adds two round trips to a request.
"""

import argparse
import asyncio
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, suppress

import orjson
import psutil
import uvloop

from cluster.common.paths import Paths
from loadtest.bodies import HI
from loadtest.harness import USAGE_RECORDED_WITHIN_S, Slotbook, Target, slotbook, wait_until
from loadtest.latency import INSTANT, PACED, REQUESTS_PER_TURN, STREAMS, TOKENS_PER_STREAM, one_token_ms
from loadtest.load_client import LoadClient
from loadtest.scale import recording_us
from loadtest.scoring import percentile
from loadtest.tables import print_table
from serve_app.gateway.node_share import NodeShare

_PATHS = {"one gateway": False, "two gateways": True}
_SCALING = ("µs at the engine's gateway", "gain of 2 gateways", "of 4", "of 4 with one engine")
_RUNS_A_SHIPMENT = 1000
_GATEWAYS = {"ray::ServeReplica": "first", "ray::GatewayProcess": "sibling"}


class Bench:
    """Every request comes through the first gateway. One that `crosses` is for an engine of the sibling's."""

    def __init__(self, server: Slotbook) -> None:
        self._server, self._engines = server, server.engines()
        self._first = NodeShare(Paths.find(server.state).run, 0, 2)
        (self._sibling,) = (process for process, part in self._processes() if part == "sibling")

    async def connect(self, stack: AsyncExitStack, model: str, count: int, *, crosses: bool) -> list[LoadClient]:
        """Opens connections while the sibling is paused, so that the first gateway takes them."""
        key = self._server.operator.headers["authorization"].removeprefix("Bearer ")
        senders = [await stack.enter_async_context(LoadClient(self._server.target(model, key))) for _ in range(count)]
        engines = (one for one in self._engines if one["model"] == model)
        (engine,) = (one["id"] for one in engines if self._first.holds(one["devices"][0]) != crosses)
        self._sibling.suspend()
        try:
            wait_until(lambda: self._sibling.status() == psutil.STATUS_STOPPED)
            for sender in senders:
                sender.headers["x-slotbook-replica"] = engine
                async with sender.post_bytes(HI.path, b"{}") as refusal:
                    await refusal.read()
        finally:
            self._sibling.resume()
        return senders

    async def latencies_ms(self, direct: Target, turns: int) -> dict[str, list[float]]:
        samples, content = defaultdict[str, list[float]](list), orjson.dumps(HI.body | {"model": INSTANT.name})
        for turn in range(turns + 1):  # The first only warms up.
            for name, crosses in {"direct": None, **_PATHS}.items():
                async with AsyncExitStack() as stack:
                    if crosses is None:
                        sender = await stack.enter_async_context(LoadClient(direct))
                    else:
                        (sender,) = await self.connect(stack, INSTANT.name, 1, crosses=crosses)
                    timings = [await one_token_ms(sender, HI.path, content) for _ in range(REQUESTS_PER_TURN)]
                samples[name] += timings if turn else []
        return samples

    async def requests(self, crosses: bool) -> int:
        content = orjson.dumps(HI.body | {"model": INSTANT.name})
        async with AsyncExitStack() as stack:
            (sender,) = await self.connect(stack, INSTANT.name, 1, crosses=crosses)
            return len([await one_token_ms(sender, HI.path, content) for _ in range(50 * REQUESTS_PER_TURN)])

    async def tokens(self, crosses: bool) -> int:
        async def stream(sender: LoadClient) -> int:
            if (result := await sender.stream(HI.body | {"max_tokens": 2 * TOKENS_PER_STREAM})).error:
                raise SystemExit(f"A stream failed: {result.error}")
            return result.tokens

        async with AsyncExitStack() as stack:
            senders = await self.connect(stack, PACED.name, STREAMS, crosses=crosses)
            return sum(await asyncio.gather(*map(stream, senders)))

    async def costs_us(self, work: Callable[[bool], Awaitable[int]], turns: int) -> dict[str, dict[str, float]]:
        """Returns, for each path, the CPU time for a unit of the work, less what is used when idle."""
        spent, units = defaultdict[str, Counter[str]](Counter), Counter[str]()
        await asyncio.sleep(USAGE_RECORDED_WITHIN_S)
        for _ in range(turns):
            for name, crosses in {**_PATHS, "idle": None}.items():
                before = self._clocks_us()
                units[name] += 0 if crosses is None else await work(crosses)
                await asyncio.sleep(USAGE_RECORDED_WITHIN_S)
                spent[name] += self._clocks_us() - before
        idle = spent.pop("idle")
        return {
            name: {part: (one[part] - idle[part] * one["wall"] / idle["wall"]) / units[name] for part in one}
            for name, one in spent.items()
        }

    def _clocks_us(self) -> Counter[str]:
        clocks = Counter({"wall": round(1e6 * time.monotonic())})
        for process, part in self._processes():
            with suppress(psutil.NoSuchProcess):
                clocks[part] += round(1e6 * sum(process.cpu_times()[:2]))
        return clocks

    def _processes(self) -> Iterator[tuple[psutil.Process, str]]:
        """Yields the gateways' processes, and the part that each counts toward."""
        for process in self._server.process.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                title = "".join(process.cmdline())
                yield from ((process, part) for start, part in _GATEWAYS.items() if title.startswith(start))


def report(latencies: dict[str, list[float]], costs: dict[str, dict[str, dict[str, float]]]) -> None:
    added = {name: statistics.median(latencies[name]) - statistics.median(latencies["direct"]) for name in _PATHS}
    figures = {
        "Added median latency, ms": added,
        "p99 latency, ms": {name: percentile(latencies[name], 99) for name in _PATHS},
    }
    for unit, cost in costs.items():
        figures[f"Gateways' CPU for a {unit}, µs"] = {name: one["first"] + one["sibling"] for name, one in cost.items()}
    rows = [[name, f"{a:.2f}", f"{b:.2f}", f"{b / a:.2f}"] for name, one in figures.items() for a, b in [one.values()]]
    print_table(["through", *_PATHS, "ratio"], rows)
    print_table(["for a", *_SCALING], [[unit, *_scaling(*cost.values())] for unit, cost in costs.items()])


def report_serial_share(gateway_us: float) -> None:
    """Only the ledger works for every gateway's requests. It is timed apart, since its idle time would hide that."""
    ledger_us = asyncio.run(recording_us(_RUNS_A_SHIPMENT))
    print(f"The ledger takes {ledger_us:.0f} µs for a request: {ledger_us / (ledger_us + gateway_us):.1%} is serial.")


def _scaling(local: dict[str, float], crossing: dict[str, float]) -> list[str]:
    """Works out what a node's gateways could carry on a core each, as a multiple of what one carries alone."""
    alone, entry, engines = local["first"], crossing["first"], crossing["sibling"]

    def with_engines_each(count: int) -> float:
        return count * count * alone / (alone + (count - 1) * (entry + engines))

    def with_one_engine(count: int) -> float:
        return count * alone / max(entry, alone + (count - 1) * engines)

    gains = (with_engines_each(2), with_engines_each(4), with_one_engine(4))
    return [f"{engines:.1f}", *(f"{gain:.1f}" for gain in gains)]


async def measure(bench: Bench, direct: Target, options: argparse.Namespace) -> float:
    """Prints the figures, and returns the CPU time in µs that one gateway takes for a request."""
    latencies = await bench.latencies_ms(direct, options.latency_turns)
    works = {"request": bench.requests, "token": bench.tokens}
    report(latencies, costs := {unit: await bench.costs_us(work, options.cpu_turns) for unit, work in works.items()})
    return costs["request"]["one gateway"]["first"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--latency-turns", type=int, default=8)
    parser.add_argument("--cpu-turns", type=int, default=3)
    options = parser.parse_args()

    models = [model.config() | {"min_replicas": 2} for model in (INSTANT, PACED)]
    config = {"models": models, "gateway": {"per_node": 2}}
    with INSTANT.alone() as direct, slotbook(config, "--simulate=2") as server:
        server.wait_for_profiles()
        gateway_us = uvloop.run(measure(Bench(server), direct, options))
    report_serial_share(gateway_us)


if __name__ == "__main__":
    main()
