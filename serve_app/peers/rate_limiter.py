"""Each key's limits are counted by one gateway, which the others ask."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple

from cluster.common.errors import RateLimited
from cluster.protocol.callers import RateLimits
from serve_app.limits.rate_limits import KeyRateLimiter
from serve_app.peers.client import Peers
from serve_app.peers.wire import Knock, Line, Message, Passed, Refused, Spent


class RateLimitPermit(NamedTuple):
    headers: dict[str, str]
    release: Callable[[int | None], asyncio.Task[None] | None]
    """With the tokens that it came to. The task, if any, ends when the key's gateway knows."""


class ClusterRateLimiter:
    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._gates: defaultdict[str, KeyRateLimiter] = defaultdict(KeyRateLimiter)

    async def acquire(self, key: str, limits: Mapping[str, RateLimits], tokens: int) -> RateLimitPermit:
        """Through the gate of each key whose limits hold for `key`, or through none."""
        passes: list[RateLimitPermit] = []

        def leave(used: int | None) -> asyncio.Task[None] | None:
            leaving = [task for passed in passes if (task := passed.release(used))]
            return asyncio.create_task(_all_of(leaving)) if leaving else None

        try:
            for owner, its_limits in limits.items():
                passes.append(await self.acquire_one(owner, its_limits, tokens))
        except BaseException as error:
            leave(None)
            if isinstance(error, RateLimited) and owner != key:
                message = f"{error.message} It shares that limit with {owner}, which made it."
                raise RateLimited(error.code, message, headers=error.headers) from None
            raise
        if len(passes) == 1:
            return passes[0]
        return RateLimitPermit({name: value for passed in passes for name, value in passed.headers.items()}, leave)

    async def acquire_one(self, key: str, limits: RateLimits, tokens: int) -> RateLimitPermit:
        """If the key's gateway does not answer, it is counted here: a limit is no reason for an outage."""
        directory = self._peers.directory
        if not (home := directory.peers.get(directory.home_of(key, time.monotonic()))):
            return self._enter_here(key, limits, tokens)
        heard: asyncio.Queue[Message | None] = asyncio.Queue()
        call = self._peers.open_session(home, "gates", Knock(key=key, limits=limits, tokens=tokens), heard.put_nowait)
        try:
            answer = await heard.get()
        except asyncio.CancelledError:
            call.hang_up(Spent(tokens=None))
            raise
        if isinstance(answer, Refused):
            raise answer.refusal
        if isinstance(answer, Passed):
            return RateLimitPermit(answer.headers, lambda used: call.hang_up(Spent(tokens=used)))
        return self._enter_here(key, limits, tokens)

    async def host(self, line: Line) -> None:
        """For another gateway's request, as long as the line lasts."""
        if not isinstance(knock := await anext(messages := aiter(line), None), Knock):
            return None
        try:
            passed = self._enter_here(knock.key, knock.limits, knock.tokens)
        except RateLimited as refusal:
            return line.say(Refused.of(refusal))
        spent = None
        try:
            line.say(Passed(headers=passed.headers))
            spent = await anext(messages, None)
        finally:
            passed.release(spent.tokens if isinstance(spent, Spent) else knock.tokens)
        return None

    def _enter_here(self, key: str, limits: RateLimits, tokens: int) -> RateLimitPermit:
        gate = self._gates[key]
        return RateLimitPermit(
            gate.enter(limits, tokens, time.monotonic()), lambda used: gate.leave(tokens, used, time.monotonic())
        )


async def _all_of(tasks: list[asyncio.Task[None]]) -> None:
    await asyncio.wait(tasks)
