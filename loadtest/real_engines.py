"""Compares the simulator's scheduling with that of real engines on the CPU, by sending the same requests to each.

Run it with `python -m loadtest.real_engines`. It uses llama.cpp, and vLLM too if `vllm` is on the PATH. It fails if the
simulator differs from vLLM. It compares counts and orders and never times, so the machine may be busy.
"""

import asyncio
import random
import shutil
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager
from typing import Any

import aiohttp
import orjson
from prometheus_client.parser import text_string_to_metric_families

from cluster.common.paths import Paths
from cluster.config.models import ModelConfig
from cluster.config.schema import CacheConfig
from cluster.devices.node import cpu_of
from cluster.engines.adapter import adapter_for
from cluster.engines.vllm import NO_CALLS_OUT
from cluster.models.store import ModelStore
from cluster.protocol.models import ignore_progress
from loadtest.fingerprints import SMOL
from loadtest.harness import free_port, serving
from loadtest.tables import print_table

# A step computes 32 tokens, and KV memory holds 320. Each of llama.cpp's slots has a whole context to itself.
_VLLM_FLAGS = (
    "--served-model-name m --max-model-len 256 --max-num-seqs 3 --max-num-batched-tokens 32 --block-size 32 "
    "--num-gpu-blocks-override 11 --scheduling-policy priority --enable-prompt-tokens-details"
)
_LLAMACPP_FLAGS = "--parallel 3 --ctx-size 768 --batch-size 32 --cache-ram 0 --threads 1 --metrics --offline -lv 1"


class Stream:
    """One request, which is read in the background."""

    def __init__(self, session: aiohttp.ClientSession, body: dict[str, Any]) -> None:
        self.tokens = 0
        self.token_ids: list[int] = []
        self.cached_tokens: int | None = None
        self.task = asyncio.create_task(self._read(session, body))

    async def _read(self, session: aiohttp.ClientSession, body: dict[str, Any]) -> None:
        async with session.post("/v1/completions", json=body) as response:
            async for line in response.content:
                chunk = orjson.loads(line[6:]) if line.startswith(b"data: {") else {}
                for choice in chunk.get("choices", ()):
                    self.token_ids += choice.get("token_ids") or ()
                    self.tokens = len(self.token_ids) or self.tokens + 1
                if usage := chunk.get("usage"):
                    self.tokens = usage["completion_tokens"]
                    self.cached_tokens = usage["prompt_tokens_details"]["cached_tokens"]

    async def reach(self, tokens: int) -> None:
        while self.tokens < tokens:
            if self.task.done():
                raise SystemExit(f"A stream ended after {self.tokens} of {tokens} tokens: {self.task.exception()}")
            await asyncio.sleep(0.002)

    async def steps(self, count: int) -> None:
        """Waits for so many of the engine's steps, each of which gives a running stream one token."""
        await self.reach(self.tokens + count)


class Engine:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self.session, self._random = session, random.Random(0)

    def prompt(self, tokens: int) -> list[int]:
        """Returns token ids that begin like no earlier prompt."""
        return self._random.choices(range(1000, 20_000), k=tokens)

    def send(self, prompt: list[int], length: int = 1, **fields: object) -> Stream:
        body = {"model": "m", "prompt": prompt, "max_tokens": length, "temperature": 0, "ignore_eos": True}
        streamed = {"stream": True, "stream_options": {"include_usage": True}, "return_token_ids": True}
        return Stream(self.session, body | streamed | fields)

    async def cached(self, prompt: list[int], **fields: object) -> int | None:
        await (stream := self.send(prompt, 1, **fields)).task
        return stream.cached_tokens

    @asynccontextmanager
    async def running(self) -> AsyncIterator[Stream]:
        """Keeps a stream of the lowest priority running, by whose tokens steps can be counted."""
        await (stream := self.send(self.prompt(4), 250, priority=9)).reach(1)
        yield stream
        stream.task.cancel()

    async def metrics(self) -> dict[str, Any]:
        async with self.session.get("/metrics") as response:
            families = text_string_to_metric_families(await response.text())
        return {sample.name: sample for family in families for sample in family.samples}


async def _order(streams: dict[str, Stream], tokens: int) -> str:
    """Names the streams in the order in which they reach so many tokens."""
    names = []

    async def note(name: str) -> None:
        await streams[name].reach(tokens)
        names.append(name)

    await asyncio.gather(*map(note, streams))
    return ", ".join(names)


async def repeated_prompt(engine: Engine) -> object:
    """Cached tokens of a prompt of 96: new, repeated, with its first 40, and with another salt"""
    prompt = engine.prompt(96)
    found = [await engine.cached(one) for one in (prompt, prompt, prompt[:40] + engine.prompt(56))]
    return [*found, await engine.cached(prompt, cache_salt="other")]


async def next_turn(engine: Engine) -> object:
    """Cached tokens of a turn after a prompt of 30 and an answer of 40"""
    await (first := engine.send(prompt := engine.prompt(30), 40)).task
    return await engine.cached(prompt + first.token_ids + engine.prompt(10)) if first.token_ids else "gives no ids"


async def eviction(engine: Engine) -> object:
    """Cached tokens of A and B, of 100 each, after A, B, A and another of 180"""
    first, second = engine.prompt(100), engine.prompt(100)
    for prompt in (first, second, first, engine.prompt(180)):
        await engine.cached(prompt)
    return [await engine.cached(first), await engine.cached(second)]


async def chunks(engine: Engine) -> object:
    """Tokens that a stream gets while a prompt of 160 is read"""
    async with engine.running() as clock:
        # The prompt waits behind another, so that the count does not depend on how soon it arrives.
        stream = engine.send(engine.prompt(100), 30)
        await clock.steps(2)
        long = engine.send(engine.prompt(160), 1)
        await long.reach(1)
        await asyncio.sleep(0.02)  # The same step's token may come a little later.
        tokens = stream.tokens
        stream.task.cancel()
    return tokens


async def urgent_prompt(engine: Engine) -> object:
    """Order of first tokens when an urgent prompt of 40 comes while one of 200 is read"""
    async with engine.running() as clock:
        long = engine.send(engine.prompt(200), priority=5)
        await clock.steps(3)
        return await _order({"long": long, "urgent": engine.send(engine.prompt(40))}, 1)


async def priorities(engine: Engine) -> object:
    """Order in which priorities 5, 1 and 3 get a slot, and their tokens before one is free"""
    async with engine.running() as clock, engine.running(), engine.running() as leaving:
        waiting = {}
        for priority in (5, 1, 3):
            waiting[str(priority)] = engine.send(engine.prompt(4), 2, priority=priority)
            await clock.steps(3)
        early = sum(stream.tokens for stream in waiting.values())
        leaving.task.cancel()
        return f"{await _order(waiting, 2)}; {early}"


async def preemption(engine: Engine) -> object:
    """Order of ending of two answers that outgrow KV memory, and the preemptions"""
    before = (await engine.metrics()).get("vllm:num_preemptions_total")
    await (older := engine.send(engine.prompt(130), 45, priority=5)).reach(1)
    order = await _order({"older": older, "urgent": engine.send(engine.prompt(130), 45)}, 45)
    after = (await engine.metrics()).get("vllm:num_preemptions_total")
    return f"{order}; {after.value - before.value:.0f}" if before and after else order


async def abort(engine: Engine) -> object:
    """How much of a prompt of 240 is cached after its connection closed while it was read"""
    async with engine.running() as clock:
        aborted = engine.send(prompt := engine.prompt(240))
        await clock.steps(3)
        aborted.task.cancel()
        await clock.steps(10)
        cached = await engine.cached(prompt)
    return "none" if not cached else "part" if cached < 224 else "all"


async def kv_gauges(engine: Engine) -> object:
    """Blocks in /metrics, and the share in use beside a stream of 100 to 112 tokens and after it"""
    await (stream := engine.send(engine.prompt(100), 12)).reach(3)
    during = await engine.metrics()
    await stream.task
    if "vllm:cache_config_info" not in during:
        return "has none"
    await asyncio.sleep(0.5)  # vLLM updates its gauges after it has sent a step's tokens.
    shares = [round(found["vllm:kv_cache_usage_perc"].value, 3) for found in (during, await engine.metrics())]
    return [int(during["vllm:cache_config_info"].labels["num_gpu_blocks"]), *shares]


TRIALS: list[Callable[[Engine], Awaitable[object]]] = [
    *(repeated_prompt, next_turn, eviction, kv_gauges, preemption),
    *(chunks, urgent_prompt, priorities, abort),
]


async def observe(port: int) -> list[str]:
    # llama.cpp closes a connection after a stream without saying so.
    connector, timeout = aiohttp.TCPConnector(force_close=True), aiohttp.ClientTimeout(600)
    url = f"http://127.0.0.1:{port}"
    async with aiohttp.ClientSession(url, connector=connector, timeout=timeout, raise_for_status=True) as session:
        engine = Engine(session)
        return [str(await trial(engine)).strip("[]") for trial in TRIALS]


def commands() -> Iterator[tuple[str, list[str]]]:
    paths, model = Paths.find(), ModelConfig(name="m", source=SMOL)
    store = ModelStore(paths.models, CacheConfig())
    yield "simulator", [sys.executable, "-m", "cluster.engines.simulator", "--step-ms=100", *_VLLM_FLAGS.split()]
    if vllm := shutil.which("vllm"):
        folder = store.fetch(model, ignore_progress, as_gguf=False).folder
        on_cpu = "--host 127.0.0.1 --dtype float32 --enforce-eager --kv-cache-memory-bytes 100000000"
        yield "vLLM", [vllm, "serve", str(folder), *on_cpu.split(), *_VLLM_FLAGS.split()]
    llama = adapter_for("llamacpp").ensure_installed(paths, cpu_of("node", True)).path
    gguf = store.fetch(model, ignore_progress, as_gguf=True).path
    yield "llama.cpp", [str(llama), "--model", str(gguf), "--host", "127.0.0.1", *_LLAMACPP_FLAGS.split()]


def main() -> None:
    seen = {}
    for name, command in commands():
        port = free_port()
        with serving([*command, "--port", str(port)], port, "/health", **NO_CALLS_OUT):
            seen[name] = asyncio.run(observe(port))
        print(f"{name} is done.", file=sys.stderr)
    print_table(["", *seen], list(zip((str(trial.__doc__) for trial in TRIALS), *seen.values(), strict=True)))
    if seen.get("vLLM", seen["simulator"]) != seen["simulator"]:
        sys.exit("The simulator differs from vLLM.")


if __name__ == "__main__":
    main()
