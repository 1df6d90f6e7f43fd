"""Reads and parses the bodies of requests, so that one tenant's large ones cost the others neither time nor memory."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Self, TypeVar

from anyio import CapacityLimiter, to_process
from starlette.requests import ClientDisconnect
from starlette.types import Receive

from cluster.common.errors import Busy, TooLarge
from cluster.config.gateway import GatewayConfig

SMALL_BYTES = 64 * 1024
"""A body up to this size is never refused for memory, since the limit on connections bounds those."""
_READ_WITHIN_S = 120
_INLINE_BYTES, _INLINE_VALUES = 256 * 1024, 4096
"""A body within both is parsed in a few milliseconds, whatever it holds."""
_WORKERS = 2

Parsed = TypeVar("Parsed")


async def read_body(receive: Receive, limit_bytes: int, on_growth: Callable[[int], None] = lambda size: None) -> bytes:
    body = bytearray()
    async with asyncio.timeout(_READ_WITHIN_S):
        while True:
            message = await receive()
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            body += message.get("body", b"")
            if len(body) > limit_bytes:
                raise TooLarge("body_too_large", f"The body is larger than the limit of {limit_bytes} bytes.")
            on_growth(len(body))
            if not message.get("more_body"):
                return bytes(body)


class Bodies:
    """Bounds the bytes of the requests that wait or run, and parses large ones in worker processes."""

    def __init__(self) -> None:
        self._pending: Counter[str | None] = Counter()
        """By tenant."""
        self._workers = CapacityLimiter(_WORKERS)
        self._turns: defaultdict[str | None, asyncio.Lock] = defaultdict(asyncio.Lock)

    def reserve(self, tenant: str | None, size: int, limits: GatewayConfig) -> None:
        for whose, pending, limit in (
            ("Your tenant's", self._pending[tenant], limits.tenant_pending_bytes),
            ("All tenants'", self._pending.total(), limits.pending_bytes),
        ):
            if pending + size > (limit := max(limit, limits.max_body)):
                raise Busy(
                    "too_many_pending_bytes",
                    f"{whose} waiting and running requests would pass the limit of {limit} bytes. "
                    "Try again when some have ended.",
                )
        self._pending[tenant] += size

    def release(self, tenant: str | None, size: int) -> None:
        self._pending -= Counter({tenant: size})

    async def parse(self, tenant: str | None, parser: Callable[[bytes], Parsed], content: bytes) -> Parsed:
        """A thread would not do for a large body, since a JSON parser holds the GIL."""
        if len(content) <= _INLINE_BYTES and sum(map(content.count, b",[{")) <= _INLINE_VALUES:
            return parser(content)
        async with self._turns[tenant]:  # No tenant can keep every worker busy.
            return await to_process.run_sync(parser, content, limiter=self._workers)


class Body:
    """One request's body, which counts among its tenant's pending bytes until the block ends."""

    def __init__(
        self, bodies: Bodies, tenant: str | None, limits: GatewayConfig, receive: Receive, declared_size: int
    ) -> None:
        self._bodies = bodies
        self._tenant = tenant
        self._limits = limits
        self._receive = receive
        self._declared_size = declared_size
        self._reserved = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        if self._reserved:
            self._bodies.release(self._tenant, self._reserved)

    def count_until(self, task: asyncio.Task[None]) -> None:
        """For a run that goes on after its request has been answered."""
        size, self._reserved = self._reserved, 0
        task.add_done_callback(lambda _: self._bodies.release(self._tenant, size))

    async def read(self) -> bytes:
        self._grow_to(min(self._declared_size, self._limits.max_body))
        return await read_body(self._receive, self._limits.max_body, self._grow_to)

    async def parse(self, parser: Callable[[bytes], Parsed], content: bytes) -> Parsed:
        """The parser must return bytes in place of large values, or receiving them would cost as much as parsing."""
        return await self._bodies.parse(self._tenant, parser, content)

    def _grow_to(self, size: int) -> None:
        if size > max(self._reserved, SMALL_BYTES):
            self._bodies.reserve(self._tenant, size - self._reserved, self._limits)
            self._reserved = size
