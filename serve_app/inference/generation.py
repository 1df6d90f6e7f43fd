"""A chat or text completion, as an exchange."""

import time

import aiohttp
from starlette.types import Send

from cluster.errors import Refusal
from cluster.ledger.messages import Replica, Route
from serve_app.admission.member import Ticket
from serve_app.inference.dialects import upstream_body
from serve_app.inference.exchange import Count, Headers
from serve_app.inference.meter import Meter
from serve_app.inference.relay import broken_off, chunks_of
from serve_app.inference.replies import StreamedReply, WholeReply
from serve_app.inference.request import Request


class Generation:
    def __init__(self, request: Request, cache_salt: str, send: Send) -> None:
        self.model = request.model
        self.slots = request.sequences
        self._request = request
        self._cache_salt = cache_salt
        self._reply = StreamedReply(send, wants_usage=request.wants_usage) if request.stream else WholeReply(send)
        self._meter: Meter | None = None

    def check_against(self, route: Route) -> None:
        self._request.check_against(route)

    def most_tokens(self, context: int) -> tuple[int, int]:
        return self._request.most_tokens(context)

    def ask(self, replica: Replica) -> tuple[str, bytes]:
        return self._request.endpoint, upstream_body(self._request, replica, self._cache_salt)

    async def relay(self, answer: aiohttp.ClientResponse, ticket: Ticket, headers: Headers) -> None:
        assert ticket.replica is not None
        meter = self._meter = Meter(self._request, ticket.replica.dialect)
        self._reply.headers = headers
        async for chunks in chunks_of(answer, ticket.replica):
            for chunk in chunks:
                meter.read(chunk)
                chunk["model"] = self.model
            ticket.pulse.heard(ticket, time.monotonic())
            if pieces := [chunk for chunk in chunks if chunk.get("choices")]:
                await self._reply.add(pieces)
            ticket.pulse.expect(ticket, time.monotonic())
        if meter.finished_choices < self.slots:
            raise broken_off()

    def count(self) -> Count | None:
        if self._meter is None or not self._meter.has_begun:
            return None
        return Count(*self._meter.tokens(), estimated=self._meter.is_estimate, delivered=self._reply.has_begun)

    async def finish(self) -> None:
        assert self._meter is not None
        await self._reply.finish(self._meter.usage())

    async def break_off(self, refusal: Refusal) -> None:
        await self._reply.break_off(refusal)
