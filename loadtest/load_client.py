"""An OpenAI client that uses little CPU, since it shares its cores with what it measures."""

import asyncio
import random
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, TypeVar

import aiohttp
import orjson
import psutil
import uvloop

from loadtest.harness import Target
from loadtest.scoring import StreamResult, percentile

Body = dict[str, Any]

_STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
_SAMPLE_EVERY_S = 1
_Result = TypeVar("_Result")


class LoadClient:
    """Sends one tenant's requests to a target, and counts the tokens and errors that come back."""

    def __init__(self, target: Target) -> None:
        self._target = target
        # Servers close a connection that has been idle for 5 s, and a request sent just then would fail.
        reuse: dict[str, Any] = {"keepalive_timeout": 2} if target.keeps_connections else {"force_close": True}
        self._session = aiohttp.ClientSession(
            target.url,
            headers={"authorization": f"Bearer {target.key}", "content-type": "application/json", **target.headers},
            connector=aiohttp.TCPConnector(limit=0, **reuse),
            timeout=aiohttp.ClientTimeout(),
        )
        self.headers = self._session.headers
        self.tokens = 0
        """The output tokens of all requests, counted as they arrive."""
        self.errors: Counter[str] = Counter()

    async def __aenter__(self) -> "LoadClient":
        return self

    async def __aexit__(self, *error: object) -> None:
        await self._session.close()

    def post(self, body: Body) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        return self.post_bytes(path, orjson.dumps({"model": self._target.model, **body}))

    def post_bytes(self, path: str, body: bytes) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        return self._session.post(path, data=body)

    async def stream(
        self, body: Body, timeout_s: float | None = 300, result: StreamResult | None = None
    ) -> StreamResult:
        """Sends a streamed request and reads all of it. A failure is recorded in the result and is not raised."""
        result = result or StreamResult(time.perf_counter())
        try:
            async with asyncio.timeout(timeout_s), self.post(body | _STREAMED) as answer:
                result.tier = answer.headers.get("x-slotbook-tier")
                result.overflow = answer.headers.get("x-slotbook-overflow")
                result.error = await self._read_stream(answer, result) if answer.ok else await describe_refusal(answer)
        except (TimeoutError, aiohttp.ClientError) as error:
            result.error = type(error).__name__
        result.ended_s = time.perf_counter()
        if result.error:
            self.errors[result.error] += 1
        return result

    async def keep_sending(
        self,
        draw: Callable[[random.Random], Body],
        seed: str,
        on_result: Callable[[StreamResult], None] = lambda result: None,
    ) -> None:
        """Sends one request after another until it is cancelled, and repeats each until it succeeds."""
        rng, backoff = random.Random(seed), random.Random(seed)
        while True:
            body = draw(rng)
            while (result := await self.stream(body)).error:
                # The wait is long enough that refusals cost the server little. Among many clients, one is always about
                # to try again.
                await asyncio.sleep(backoff.uniform(2, 6))
            on_result(result)

    async def _read_stream(self, answer: aiohttp.ClientResponse, result: StreamResult) -> str | None:
        """Reads the events into `result`, and returns what went wrong, or None."""
        rest, error = b"", "cut short"
        async for data in answer.content.iter_any():
            now = time.perf_counter()
            *lines, rest = (rest + data).split(b"\n")
            for line in lines:
                if line.startswith(b"data: [DONE]"):
                    error = ""
                elif line.startswith(b": paused"):
                    result.was_paused = True
                elif line.startswith(b"data: "):
                    chunk = orjson.loads(line[6:])
                    if "error" in chunk:
                        return f"broken: {chunk['error'].get('code')}"
                    self._record_chunk(chunk, result, now)
        return error or None

    def _record_chunk(self, chunk: Body, result: StreamResult, now: float) -> None:
        before = result.tokens
        if result.on_chunk:
            result.on_chunk(chunk)
        for choice in chunk.get("choices", ()):
            if text := choice.get("text") or choice.get("delta", {}).get("content"):
                result.texts.append(text)
                result.longest_gap_s = max(result.longest_gap_s, now - (result.last_s or now))
                result.first_s, result.last_s = result.first_s or now, now
                result.tokens += 1
        # Usage replaces the count, since a real engine's chunk can hold several tokens.
        if usage := chunk.get("usage"):
            result.input_tokens, result.tokens = usage["prompt_tokens"], usage["completion_tokens"]
        self.tokens += result.tokens - before


async def describe_refusal(answer: aiohttp.ClientResponse) -> str:
    """Returns the status of a failed response, with its error code if it has one."""
    try:
        code = orjson.loads(await answer.read())["error"]["code"]
    except (ValueError, KeyError, TypeError):
        code = None
    return f"{answer.status} {code}" if code and str(code) != str(answer.status) else str(answer.status)


@asynccontextmanager
async def in_background(work: Iterable[Coroutine[Any, Any, object]]) -> AsyncIterator[None]:
    """Runs the coroutines while the block runs, and cancels them when it ends."""
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(one) for one in work]
        yield
        for task in tasks:
            task.cancel()


def run_together(title: str, work: Sequence[Coroutine[Any, Any, _Result]]) -> list[_Result]:
    """Runs the coroutines at the same time, and prints how long they took and how busy the machine was.

    With the cores near 100%, or with late clients, the results describe the machine as much as the target.
    """
    busy: list[float] = []
    late_s: list[float] = []

    async def sample() -> None:
        psutil.cpu_percent()
        while True:
            due_s = time.perf_counter() + _SAMPLE_EVERY_S
            await asyncio.sleep(_SAMPLE_EVERY_S)
            late_s.append(time.perf_counter() - due_s)
            busy.append(psutil.cpu_percent())

    async def run() -> list[_Result]:
        async with in_background([sample()]):
            return await asyncio.gather(*work)

    began_s, results = time.perf_counter(), uvloop.run(run())
    if busy:
        print(
            f"{title}: {time.perf_counter() - began_s:.0f} s; cores {sum(busy) / len(busy):.0f}% busy, and over 90% in "
            f"{sum(one > 90 for one in busy) / len(busy):.0%} of the seconds; "
            f"clients late by {1000 * percentile(late_s, 99):.0f} ms at p99",
            flush=True,
        )
    return results
