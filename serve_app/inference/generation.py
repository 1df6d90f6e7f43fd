"""A chat or text completion, as an exchange."""

import time
from collections.abc import Awaitable, Callable
from functools import partial

import aiohttp

from cluster.chunks import Json
from cluster.errors import Refusal
from cluster.ledger.messages import Replica, Route
from serve_app.admission.progress import Progress
from serve_app.admission.ticket import Ticket
from serve_app.inference.dialects import upstream_body
from serve_app.inference.exchange import Count, Delivery, Demand
from serve_app.inference.meter import Meter
from serve_app.inference.pacer import pacing
from serve_app.inference.relay import broken_off, chunks_of
from serve_app.inference.replies import Reply
from serve_app.inference.request import Request


class Generation:
    def __init__(self, request: Request, cache_salt: str, reply: Reply) -> None:
        self.model = request.model
        self._request = request
        self._cache_salt = cache_salt
        self._reply = reply
        self._meter: Meter | None = None

    def demand(self, route: Route) -> Demand:
        return self._request.demand(route, self._cache_salt)

    def ask(self, replica: Replica, cap: int | None) -> tuple[str, bytes]:
        return self._request.endpoint, upstream_body(self._request, replica, self._cache_salt, cap)

    async def relay(self, answer: aiohttp.ClientResponse, ticket: Ticket, delivery: Delivery) -> None:
        self._reply.headers = delivery.headers
        write = partial(self._write, ticket.progress, delivery)
        if not (delivery.is_paced and ticket.seat):
            return await self._read(answer, ticket, write)
        async with pacing(write, ticket.progress, ticket.seat.tokens_per_s) as write_when_due:
            return await self._read(answer, ticket, write_when_due)

    def count(self) -> Count | None:
        if (meter := self._meter) is None or not meter.has_begun:
            return None
        return Count(*meter.tokens(), meter.is_estimate, self._reply.has_delivered, meter.cached_tokens)

    def usage(self) -> Json | None:
        return self._meter.usage() if self._meter and self._meter.has_begun else None

    async def finish(self) -> None:
        await self._reply.finish(self.usage() or {})

    async def break_off(self, refusal: Refusal) -> None:
        await self._reply.break_off(refusal)

    async def _read(
        self, answer: aiohttp.ClientResponse, ticket: Ticket, write: Callable[[list[Json]], Awaitable[None]]
    ) -> None:
        assert ticket.replica is not None
        meter = self._meter = Meter(self._request, ticket.replica.dialect)
        async for chunks in chunks_of(answer, ticket.replica):
            pieces = []
            for chunk in chunks:
                meter.read(chunk)
                if chunk.get("choices"):
                    chunk["model"] = self.model
                    pieces.append(chunk)
            ticket.heard(meter.longest, time.monotonic())
            if pieces:
                await write(pieces)
            ticket.pulse.expect(ticket, time.monotonic())
        if meter.finished_choices < ticket.slots:
            raise broken_off()
        ticket.pulse.heard(ticket, time.monotonic())
        ticket.progress.finish(meter.tokens()[1] // ticket.slots)

    async def _write(self, progress: Progress, delivery: Delivery, chunks: list[Json]) -> None:
        progress.writing_since_s = time.monotonic()
        try:
            await self._reply.add(chunks)
        finally:
            progress.written(time.monotonic())
        delivery.after_write()
