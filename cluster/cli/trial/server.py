"""Runs `slotbook up` for the trial, with a state directory of its own, and times streams as a tenant would."""

import asyncio
import os
import random
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from subprocess import DEVNULL, STDOUT
from typing import Any, NamedTuple

import aiohttp
import orjson

from cluster.common import files
from cluster.common.errors import SlotbookError
from cluster.common.event_loop import within
from cluster.common.ids import new_secret
from cluster.common.paths import Paths
from cluster.common.ports import PortClaims

MODEL = "trial"
STOP_WITHIN_S = 30
_PORTS = range(17_900, 18_000)
_WORDS = ("time", "year", "work", "life", "hand", "part", "case", "week", "home", "room", "area", "book", "word")


class Refused(SlotbookError):
    """The server answered with an error."""


class Timing(NamedTuple):
    """What a client saw of one stream."""

    input_tokens: int
    output_tokens: int
    first_token_s: float
    decoding_s: float
    """The time from its first token to its last."""

    @property
    def step_s(self) -> float:
        return self.decoding_s / max(self.output_tokens - 1, 1)


def random_prompt(words: int) -> str:
    """Returns a prompt of about one token for each word, which no prefix cache has."""
    return " ".join(random.choices(_WORDS, k=words))


@dataclass
class Server:
    _http: aiohttp.ClientSession
    _operator_key: str

    async def call(self, method: str, path: str, **body: object) -> Any:
        async with self._request(method, f"/api/v1/{path}", self._operator_key, body or None) as answer:
            return await answer.json()

    async def new_tenant(self, name: str) -> str:
        """Returns the key of a new tenant."""
        await self.call("POST", "tenants", name=name)
        return str((await self.call("POST", f"tenants/{name}/keys", name=name))["key"])

    async def stream(self, key: str, prompt: str, tokens: int) -> Timing:
        body = {"model": MODEL, "messages": [{"role": "user", "content": prompt}], "max_tokens": tokens}
        body |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
        sent_s, times_s, chunk = time.monotonic(), [], {}
        async with self._request("POST", "/v1/chat/completions", key, body) as answer:
            async for line in answer.content:
                if line.startswith(b"data: {") and (chunk := orjson.loads(line[5:])).get("choices"):
                    times_s.append(time.monotonic())
        if not (usage := chunk.get("usage")) or not times_s:
            raise Refused(chunk.get("error", {}).get("message", "A stream ended without its usage."))
        return Timing(usage["prompt_tokens"], usage["completion_tokens"], times_s[0] - sent_s, times_s[-1] - times_s[0])

    @asynccontextmanager
    async def _request(self, method: str, path: str, key: str, body: object) -> AsyncIterator[aiohttp.ClientResponse]:
        async with self._http.request(method, path, json=body, headers={"authorization": f"Bearer {key}"}) as answer:
            if not answer.ok:
                raise Refused((await answer.json())["error"]["message"])
            yield answer


async def until(look: Callable[[], Awaitable[Any]]) -> Any:
    """Returns the first result that is true."""
    while not (found := await look()):
        await asyncio.sleep(0.5)
    return found


@asynccontextmanager
async def serving(config: dict[str, Any], paths: Paths, simulate: int) -> AsyncIterator[Server]:
    """Yields once the server is ready. If it does not stop in time it is killed, and its reaper ends the rest."""
    files.replace(file := paths.state / "trial.yaml", orjson.dumps(config))
    claims = PortClaims()
    port, key, log = claims.for_child(_PORTS), new_secret(), paths.state / "up.log"
    flags = (f"--config={file}", f"--state-dir={paths.state}", f"--port={port}", f"--simulate={simulate}")
    with log.open("wb") as output:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-c", "from cluster.cli.main import main; main()", "up", *flags),
            env=os.environ | {"SLOTBOOK_ADMIN_KEY": key},
            stdin=DEVNULL,
            stdout=output,
            stderr=STDOUT,
        )
    try:
        while "Slotbook is ready" not in (said := log.read_text(errors="replace")):
            if process.returncode is not None:
                raise SlotbookError(said.rpartition("Error: ")[2].strip()[-2000:])
            await asyncio.sleep(0.5)
        unbounded = {"connector": aiohttp.TCPConnector(limit=0), "timeout": aiohttp.ClientTimeout()}
        async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", **unbounded) as http:  # type: ignore[arg-type]
            yield Server(http, key)
    finally:
        claims.close()
        with suppress(ProcessLookupError, TimeoutError):
            process.terminate()
            await within(STOP_WITHIN_S, process.wait())
        with suppress(ProcessLookupError):
            process.kill()
