"""A lean OpenAI client, since it shares its cores with what it measures."""

import asyncio
import random
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any

import aiohttp
import orjson

from loadtest.harness import Target
from loadtest.scoring import Heard

Body = dict[str, Any]

_STREAMED = {"stream": True, "stream_options": {"include_usage": True}}


class Caller:
    def __init__(self, target: Target) -> None:
        self._target = target
        # Servers close a connection that is idle for 5 s, and a request that met that would fail.
        reuse: dict[str, Any] = {"keepalive_timeout": 2} if target.keeps_connections else {"force_close": True}
        self._session = aiohttp.ClientSession(
            target.url,
            headers={"authorization": f"Bearer {target.key}", "content-type": "application/json"},
            connector=aiohttp.TCPConnector(limit=0, **reuse),
            timeout=aiohttp.ClientTimeout(),
        )
        self.tokens = 0
        """Counted as they arrive."""
        self.errors: Counter[str] = Counter()

    async def __aenter__(self) -> "Caller":
        return self

    async def __aexit__(self, *error: object) -> None:
        await self._session.close()

    def post(self, body: Body) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        return self._session.post(path, data=orjson.dumps({"model": self._target.model, **body}))

    async def stream(self, body: Body, patience_s: float = 300) -> Heard:
        heard = Heard(time.perf_counter())
        try:
            async with asyncio.timeout(patience_s), self.post(body | _STREAMED) as answer:
                heard.tier = answer.headers.get("x-slotbook-tier")
                heard.error = await self._listen(answer, heard) if answer.ok else await refusal(answer)
        except (TimeoutError, aiohttp.ClientError) as error:
            heard.error = type(error).__name__
        heard.ended_s = time.perf_counter()
        if heard.error:
            self.errors[heard.error] += 1
        return heard

    async def keep_asking(
        self, draw: Callable[[random.Random], Body], seed: str, answered: Callable[[Heard], None] = lambda heard: None
    ) -> None:
        """One connection that always has work, until it is cancelled."""
        chance, pauses = random.Random(seed), random.Random(seed)
        while True:
            body = draw(chance)
            while (heard := await self.stream(body)).error:
                # Long enough that refusing costs the server little. Of many clients, one is always about to ask.
                await asyncio.sleep(pauses.uniform(2, 6))
            answered(heard)

    async def _listen(self, answer: aiohttp.ClientResponse, heard: Heard) -> str | None:
        rest, error = b"", "cut short"
        async for data in answer.content.iter_any():
            now = time.perf_counter()
            *lines, rest = (rest + data).split(b"\n")
            for line in lines:
                if line.startswith(b"data: [DONE]"):
                    error = ""
                elif line.startswith(b": paused"):
                    heard.was_paused = True
                elif line.startswith(b"data: "):
                    chunk = orjson.loads(line[6:])
                    if "error" in chunk:
                        return f"broken: {chunk['error'].get('code')}"
                    self._take(chunk, heard, now)
        return error or None

    def _take(self, chunk: Body, heard: Heard, now: float) -> None:
        before = heard.tokens
        for choice in chunk.get("choices", ()):
            if text := choice.get("text") or choice.get("delta", {}).get("content"):
                heard.texts.append(text)
                heard.longest_gap_s = max(heard.longest_gap_s, now - (heard.last_s or now))
                heard.first_s, heard.last_s = heard.first_s or now, now
                heard.tokens += 1
        if usage := chunk.get("usage"):  # a real engine's chunk can hold several tokens
            heard.input_tokens, heard.tokens = usage["prompt_tokens"], usage["completion_tokens"]
        self.tokens += heard.tokens - before


async def refusal(answer: aiohttp.ClientResponse) -> str:
    try:
        code = orjson.loads(await answer.read())["error"]["code"]
    except (ValueError, KeyError, TypeError):
        code = None
    return f"{answer.status} {code}" if code and str(code) != str(answer.status) else str(answer.status)


@asynccontextmanager
async def meanwhile(work: Iterable[Coroutine[Any, Any, object]]) -> AsyncIterator[None]:
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(one) for one in work]
        yield
        for task in tasks:
            task.cancel()
