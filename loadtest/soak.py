"""Checks that many open streams, and many requests whose clients leave at random, leak no slot, money or memory.

Run it with `python -m loadtest.soak`. It fails if anything leaked.
"""

import argparse
import asyncio
import random
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import aiohttp
import psutil
import uvloop

from cluster.common.units import format_nanos, format_size
from loadtest.harness import PRICES, Simulated, Slotbook, Target, client, slotbook
from loadtest.load_client import LoadClient, describe_refusal, in_background
from loadtest.workload import RequestShape

NARROW = Simulated("narrow", 8, "--step-ms 1.5 --sequence-ms 0 --prefill-ms 0", context=256)
SMALL, CONNECTIONS = RequestShape(prompt=(1, 8), answer=(2, 6)), 32
"""There are more connections than slots, so that some requests are always waiting."""

# A token costs as much as a second of a device. So a booking can take the balance exactly, and no hold is too small.
_UNIT_NANOS = 1_000_000
_PRICES = {"prices": PRICES | {"input_mtok": "1000", "output_mtok": "1000"}}
_DEVICE_PRICES = {"gpu_hour": "3.60"}
_WIDE_STEP_MS, _LONG, _HOLD_S = 250, 240, 5
"""The open streams are slow, so that a thousand leave the cores time to spare, and last a minute."""
_SETTLE_S = 60
_MAX_RSS_GROWTH, _MAX_DESCRIPTOR_GROWTH = 8 * 2**20, 16
"""The gateway may gain this much between midway and the end, as its allocator and its pool of connections vary."""


@dataclass(frozen=True)
class ResourceUsage:
    rss: int
    descriptors: int


async def hold_streams(target: Target, count: int) -> list[str]:
    """Opens `count` streams, and leaves them once all have had tokens for a while. Returns what went wrong."""
    flowing, faults = set[int](), Counter[str]()

    async def hold(sender: LoadClient, number: int) -> None:
        await asyncio.sleep(number / 200)  # More streams at once would fill the queue while the first lease is fetched.
        async with sender.post(SMALL.draw(random.Random(number)) | {"max_tokens": _LONG, "stream": True}) as answer:
            if not answer.ok:
                faults[await describe_refusal(answer)] += 1
                return
            async for _ in answer.content.iter_any():
                flowing.add(number)
        flowing.discard(number)
        faults["ended early"] += 1

    async with LoadClient(target) as sender, in_background(hold(sender, number) for number in range(count)):
        deadline = time.monotonic() + _LONG * _WIDE_STEP_MS / 1000
        while len(flowing) + faults.total() < count and time.monotonic() < deadline:
            await asyncio.sleep(0.1)
        await asyncio.sleep(_HOLD_S)
        print(f"{len(flowing):,} streams open at once", flush=True)
        return [] if len(flowing) == count else [f"Only {len(flowing)} streams were open at once: {dict(faults)}"]


async def churn(target: Target, numbers: Iterator[int], endings: Counter[str]) -> None:
    """Sends one short request for each of `numbers`, which seeds it, and counts in `endings` how they ended."""

    async def connection(sender: LoadClient) -> None:
        for number in numbers:
            endings[await _request(sender, random.Random(number))] += 1

    async with LoadClient(target) as sender:
        await asyncio.gather(*(connection(sender) for _ in range(CONNECTIONS)))


async def _request(sender: LoadClient, rng: random.Random) -> str:
    """Sends one request, perhaps leaves in the middle of it, and returns how it ended."""
    body = SMALL.draw(rng) | {"stream": rng.random() < 0.5}
    # A timer leaves anywhere between the queue and the last token. The last two plans aim at moments that are brief.
    plan = rng.choices(("finish", "timer", "at the headers", "after a token"), (70, 15, 7.5, 7.5))[0]
    reached = "before the headers" if body["stream"] else "before its whole answer"
    try:
        async with asyncio.timeout(rng.uniform(0, 0.06) if plan == "timer" else 120), sender.post(body) as answer:
            if not answer.ok:
                return f"failed: {await describe_refusal(answer)}"
            if not body["stream"]:
                await answer.read()
                return "completed"
            reached, leave, last = "before reading a token", plan == "at the headers", b""
            while not leave and (line := await answer.content.readline()):
                reached, leave, last = "mid-stream", plan == "after a token", line.strip() or last
            if not leave:
                return "completed" if last == b"data: [DONE]" else "failed: cut short"
            answer.close()
    except TimeoutError:
        if plan != "timer":
            return "failed: no answer"
    except aiohttp.ClientError as error:
        return f"failed: {type(error).__name__}"
    return f"left {reached}"


def measure_usage(gateway: psutil.Process, when: str) -> ResourceUsage:
    time.sleep(5)  # Idle connections need this long to close.
    found = ResourceUsage(gateway.memory_info().rss, gateway.num_fds())
    print(f"gateway {when}: {found.rss / 2**20:.1f} MiB RSS, {found.descriptors} descriptors", flush=True)
    return found


def check_growth(midway: ResourceUsage, end: ResourceUsage) -> Iterator[str]:
    if end.rss > midway.rss + _MAX_RSS_GROWTH:
        yield f"The gateway grew by {format_size(end.rss - midway.rss)} after midway."
    if end.descriptors > midway.descriptors + _MAX_DESCRIPTOR_GROWTH:
        yield f"The gateway gained {end.descriptors - midway.descriptors} descriptors after midway."


def check_slots(server: Slotbook) -> Iterator[str]:
    deadline = time.monotonic() + _SETTLE_S  # Slotbook's own checks and profiles take slots too.
    while (in_use := sum(engine["slots_in_use"] for engine in server.engines())) and time.monotonic() < deadline:
        time.sleep(0.5)
    print(f"slots in use: {in_use}")
    if in_use:
        yield f"{in_use} slots are still in use."


def check_money(server: Slotbook, key: str, credit: int) -> Iterator[str]:
    """Checks that the charges match the tokens, and that no money is still held, by booking the whole balance."""
    with client(f"{server.url}/api", key) as tenant:
        usage, balance = tenant.get("/usage").json(), tenant.get("/tenants/soak").json()["balance_nanos"]
        charged, tokens = usage["charged_nanos"], usage["input_tokens"] + usage["output_tokens"]
        print(
            f"{usage['requests']:,} metered; {format_nanos(charged)} charged, {format_nanos(balance)} left of {credit}"
        )
        if charged + balance != credit * 10**9:
            yield "The charges and the balance do not add up to the credit."
        if charged != tokens * _UNIT_NANOS:
            yield f"The charges are not the price of the {tokens:,} tokens metered."
        # The ledger recalls leases for this, and gets back all but what is still held for a request.
        whole = {"kind": "gpu", "model": NARROW.name, "duration": f"{balance // _UNIT_NANOS}s"}
        booking = tenant.post("/bookings", json=whole)
    if booking.is_error:
        yield f"A booking for the whole balance was refused: {booking.text}"
    else:
        print(f"a booking took {format_nanos(booking.json()['price_nanos'])}")


def _gateway(server: Slotbook) -> psutil.Process:
    titles = {process: " ".join(process.cmdline()) for process in server.process.children(recursive=True)}
    (gateway,) = (process for process, title in titles.items() if "ServeReplica" in title and "Gateway" in title)
    return gateway


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=1000)
    parser.add_argument("--requests", type=int, default=100_000)
    options = parser.parse_args()

    wide = Simulated("wide", options.streams, f"--step-ms {_WIDE_STEP_MS} --sequence-ms 0 --prefill-ms 0", context=256)
    config = {"prices": _DEVICE_PRICES, "models": [model.config() | _PRICES for model in (wide, NARROW)]}
    credit = 100 + options.streams + options.requests // 20
    with slotbook(config, "--simulate=2") as server:
        key, gateway = server.tenant("soak", credit), _gateway(server)
        measure_usage(gateway, "at the start")
        faults = uvloop.run(hold_streams(server.target(wide.name, key), options.streams))
        endings, counts, done = Counter[str](), [], 0
        for when, upto in {"early": 0.1, "midway": 0.5, "at the end": 1}.items():
            numbers = range(done, done := round(upto * options.requests))
            uvloop.run(churn(server.target(NARROW.name, key), iter(numbers), endings))
            server.wait_for_profiles()  # The profiler's own thousand streams are not a leak.
            counts.append(measure_usage(gateway, f"{when}, after {done:,} requests"))
        print(", ".join(f"{times:,} {ending}" for ending, times in endings.most_common()))
        faults += [f"{times} requests {ending}." for ending, times in endings.items() if ending.startswith("failed")]
        faults += [*check_growth(*counts[1:]), *check_slots(server), *check_money(server, key, credit)]
    if faults:
        raise SystemExit("\n".join(faults))
    print("Nothing leaked.")


if __name__ == "__main__":
    main()
