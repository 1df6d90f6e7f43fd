"""Enforces keys' rate limits across the cluster. Each key is counted by one gateway, its home, which the others ask."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from cluster.common.errors import RateLimited
from cluster.protocol.callers import RateLimits
from serve_app.limits.rate_limiter import KeyRateLimiter
from serve_app.peers.channel import Incoming, MessageChannel, OnIncoming
from serve_app.peers.client import PeerClient
from serve_app.peers.messages import AcquirePermit, PeerRefusal, PermitGranted, PermitReleased, ReleasePermit


class RateLimitPermit(NamedTuple):
    """A request's place within its key's limits."""

    headers: dict[str, str]
    release: Callable[[int | None], asyncio.Future[None] | None]
    """Takes the tokens used, or None if the request never had a slot. A future is done once the key's home knows."""


class ClusterRateLimiter:
    def __init__(self, client: PeerClient) -> None:
        self._client = client
        self._by_key: defaultdict[str, KeyRateLimiter] = defaultdict(KeyRateLimiter)

    async def acquire(self, key: str, limits: Mapping[str, RateLimits], tokens: int) -> RateLimitPermit:
        """Counts a request against its key's limits and those of the key's parents: against all of them, or none."""
        permits: list[RateLimitPermit] = []

        def release(used: int | None) -> asyncio.Task[Any] | None:
            releasing = [task for permit in permits if (task := permit.release(used))]
            return asyncio.create_task(asyncio.wait(releasing)) if releasing else None

        try:
            for owner, its_limits in limits.items():
                permits.append(await self.acquire_one(owner, its_limits, tokens))
        except BaseException as error:
            release(None)
            if isinstance(error, RateLimited) and owner != key:
                message = f"{error.message} It shares that limit with {owner} and all its keys."
                raise RateLimited(error.code, message, headers=error.headers) from None
            raise
        if len(permits) == 1:
            return permits[0]
        return RateLimitPermit({name: value for permit in permits for name, value in permit.headers.items()}, release)

    async def acquire_one(self, key: str, limits: RateLimits, tokens: int) -> RateLimitPermit:
        """Counts a request at the key's home, or here if that does not answer: a limit is no reason for an outage."""
        directory = self._client.directory
        if not (home := directory.peers.get(directory.home_of(key, time.monotonic()))):
            return self._acquire_here(key, limits, tokens)
        replies: asyncio.Queue[Incoming] = asyncio.Queue()
        opening = AcquirePermit(key=key, limits=limits, tokens=tokens)
        session = self._client.begin(home, opening, replies.put_nowait)
        try:
            reply = await replies.get()
        except asyncio.CancelledError:
            session.close(ReleasePermit(tokens=None))
            raise
        if isinstance(reply, PeerRefusal):
            session.close(ReleasePermit(tokens=None))
            raise reply.refusal
        if isinstance(reply, PermitGranted):
            return RateLimitPermit(reply.headers, lambda used: session.close(ReleasePermit(tokens=used)))
        return self._acquire_here(key, limits, tokens)

    def serve_permit(self, channel: MessageChannel, opening: AcquirePermit) -> OnIncoming:
        """Holds a permit for another gateway's request. If the channel breaks, the expected tokens stay counted."""
        held: list[RateLimitPermit] = []
        try:
            held.append(self._acquire_here(opening.key, opening.limits, opening.tokens))
            channel.send(PermitGranted(headers=held[0].headers))
        except RateLimited as refusal:
            channel.send(PeerRefusal.of(refusal))

        def release(last: Incoming) -> None:
            if held:
                held.pop().release(last.tokens if isinstance(last, ReleasePermit) else opening.tokens)
            channel.send(PermitReleased())

        return release

    def _acquire_here(self, key: str, limits: RateLimits, tokens: int) -> RateLimitPermit:
        limiter = self._by_key[key]
        headers = limiter.acquire(limits, tokens, time.monotonic())
        return RateLimitPermit(headers, lambda used: limiter.release(tokens, used, time.monotonic()))
