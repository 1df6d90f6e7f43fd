"""What Slotbook adds to a request, beside calling the simulator directly; and its idle memory."""

import asyncio
import statistics
import sys
import time

import aiohttp
import psutil

from cluster.units import format_size
from loadtest.harness import Slotbook, serving, slotbook

ROUNDS, REQUESTS = 10, 200
FREE_OF_COST = ["--step-ms", "0", "--sequence-ms", "0", "--prefill-ms", "0"]
DIRECT_PORT = 17_801


async def timings_ms(session: aiohttp.ClientSession, url: str, key: str) -> list[float]:
    body = {"model": "simulated", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    timings = []
    for _ in range(REQUESTS):
        began = time.perf_counter()
        async with session.post(
            f"{url}/v1/chat/completions", json=body, headers={"authorization": f"Bearer {key}"}
        ) as answer:
            await answer.read()
        timings.append(1000 * (time.perf_counter() - began))
    return timings


async def compare(server: Slotbook) -> None:
    urls = {"simulator directly": f"http://127.0.0.1:{DIRECT_PORT}", "through Slotbook": server.url}
    samples: dict[str, list[float]] = {name: [] for name in urls}
    async with aiohttp.ClientSession(raise_for_status=True) as session:
        for round_number in range(ROUNDS + 1):  # in turns, so that both meet the same noise
            for name, url in urls.items():
                timings = await timings_ms(session, url, server.key)
                samples[name] += timings if round_number else []  # the first round warms up
    for name, timings in samples.items():
        print(
            f"{name}: median {statistics.median(timings):.2f} ms, p99 {statistics.quantiles(timings, n=100)[98]:.2f} ms"
        )
    direct, through = map(statistics.median, samples.values())
    print(f"added: {through - direct:.2f} ms, {through / direct:.1f} times the direct call")


def report_idle_memory(server: Slotbook) -> None:
    engines = {
        engine["pid"] for device in server.operator.get("/devices").json()["data"] for engine in device["engines"]
    }
    rest: list[psutil.Process] = [server.process, *server.process.children(recursive=True)]
    usage = [process.memory_full_info() for process in rest if process.pid not in engines]
    pss, rss = sum(one.pss for one in usage), sum(one.rss for one in usage)
    print(f"idle, without the engine: {format_size(pss)} PSS ({format_size(rss)} RSS) in {len(usage)} processes")


def main() -> None:
    prices = {"input_mtok": "0.10", "output_mtok": "0.20"}
    config = {"models": [{"name": "simulated", "engine": "simulated", "engine_args": FREE_OF_COST, "prices": prices}]}
    simulator = [sys.executable, "-m", "cluster.engines.simulator", f"--port={DIRECT_PORT}", *FREE_OF_COST]
    with serving(simulator, DIRECT_PORT, "/health"), slotbook(config) as server:
        time.sleep(5)
        report_idle_memory(server)
        asyncio.run(compare(server))


if __name__ == "__main__":
    main()
