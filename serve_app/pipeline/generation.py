"""A chat or text completion, as an exchange."""

import math
import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from functools import partial

import aiohttp

from cluster.common.chunks import Json
from cluster.common.errors import Refusal, ReplicaFailed
from cluster.protocol.snapshot import Route
from serve_app.common.json_output import dump
from serve_app.pipeline import continuation
from serve_app.pipeline.dialects import completion_logprobs
from serve_app.pipeline.exchange import Count, Delivery, Demand
from serve_app.pipeline.meter import Meter
from serve_app.pipeline.pacer import pacing
from serve_app.pipeline.relay import BROKEN, broken_off, chunks_of
from serve_app.pipeline.replies import Reply
from serve_app.pipeline.request import Request
from serve_app.pipeline.tool_calls import ToolCallIndexes
from serve_app.pipeline.transcript import Transcript
from serve_app.scheduler.request import ScheduledRequest, TokenProgress

_Write = Callable[[list[Json]], Awaitable[None]]


class Generation:
    def __init__(self, request: Request, cache_salt: str, reply: Reply) -> None:
        self.model = request.model
        self._request = request
        self._cache_salt = cache_salt
        self._reply = reply
        self._meter: Meter | None = None
        """Of the piece under way."""
        self._earlier: Count | None = None
        """Of the pieces before it."""
        self._transcript: Transcript | None = None
        self._most_tokens = math.inf
        self._shape = request.shape()

    def demand(self, route: Route) -> Demand:
        self._shape = self._request.shape(route.context)
        return self._request.demand(route, self._cache_salt)

    def identity(self) -> bytes:
        return self._request.identity

    def ask(self, ticket: ScheduledRequest, cap: int | None) -> tuple[str, bytes]:
        request, replica = self._request, ticket.granted
        fields = request.fields_for(replica, self._cache_salt, cap)
        self._most_tokens = request.max_tokens or cap or math.inf
        if ticket.can_continue and replica.weights and not self._transcript:
            self._transcript = Transcript(request.stops, is_chat=request.endpoint != "completions")
        if not self._transcript:
            return request.endpoint, dump(fields)
        path = continuation.piece(request.endpoint, fields, self._transcript, replica, has_media=request.media > 0)
        return path, dump(fields)

    async def relay(self, answer: aiohttp.ClientResponse, ticket: ScheduledRequest, delivery: Delivery) -> None:
        if not self._earlier:
            self._reply.headers = delivery.headers
        write = partial(self._write, ticket.progress, delivery)
        if not (delivery.is_paced and ticket.seat):
            return await self._read_piece(answer, ticket, delivery, write)
        async with pacing(write, ticket.progress, ticket.seat.tokens_per_s) as write_when_due:
            return await self._read_piece(answer, ticket, delivery, write_when_due)

    def rewind(self, ticket: ScheduledRequest) -> bool:
        count, transcript = self.count(), self._transcript
        if count is None or (self._earlier and not (self._meter and self._meter.has_begun)):
            self._meter = None
            return True
        if transcript and transcript.is_plain and ticket.granted.weights:
            kept = count._replace(output_tokens=transcript.tokens)
            self._meter, self._earlier = None, kept if transcript.tokens else None
            return True
        if can_begin_again := self._reply.forget():
            self._meter = self._earlier = self._transcript = None
        return can_begin_again

    def count(self) -> Count | None:
        meter, earlier, delivered = self._meter, self._earlier, self._reply.has_delivered
        if meter is None or not meter.has_begun:
            return earlier and earlier._replace(delivered=delivered)
        input_tokens, output_tokens = meter.tokens()
        if not earlier:
            return Count(input_tokens, output_tokens, meter.is_estimate, delivered, meter.cached_tokens)
        repeated = self._transcript.repeated if self._transcript else 0
        return earlier._replace(
            output_tokens=earlier.output_tokens + output_tokens - repeated,
            estimated=earlier.estimated or meter.is_estimate,
            delivered=delivered,
            repeated_tokens=earlier.repeated_tokens + input_tokens - meter.cached_tokens,
        )

    def usage(self) -> Json | None:
        if not (count := self.count()):
            return None
        usage = {"prompt_tokens": count.input_tokens, "completion_tokens": count.output_tokens}
        details = self._meter.details() if self._meter and not self._earlier else {}
        return usage | {"total_tokens": sum(usage.values())} | details

    async def keep_alive(self) -> None:
        await self._reply.keep_alive()

    async def finish(self) -> None:
        await self._reply.finish(self.usage() or {})

    async def break_off(self, refusal: Refusal) -> None:
        await self._reply.break_off(refusal)

    async def _read_piece(
        self, answer: aiohttp.ClientResponse, ticket: ScheduledRequest, delivery: Delivery, write: _Write
    ) -> None:
        transcript, shape = self._transcript, self._shape
        if self._earlier:
            shape = shape._replace(most_input_tokens=shape.most_input_tokens + self._earlier.output_tokens)
        meter = self._meter = Meter(shape, ticket.granted.dialect)
        try:
            await self._read(answer, ticket, meter, delivery, write)
            if not (transcript.is_finished if transcript else meter.is_finished):
                raise broken_off()
        except (*BROKEN, ReplicaFailed):
            if not transcript or not (transcript.is_finished or transcript.tokens >= self._most_tokens):
                raise
            if not transcript.is_finished:
                await write([transcript.last_chunk()])
        ticket.stall_detector.note_output(ticket, time.monotonic())
        ticket.progress.finish(meter.tokens()[1] // ticket.slots)

    async def _read(
        self, answer: aiohttp.ClientResponse, ticket: ScheduledRequest, meter: Meter, delivery: Delivery, write: _Write
    ) -> None:
        transcript, indexes = self._transcript, ToolCallIndexes()
        async with aclosing(chunks_of(answer, ticket.granted, meter)) as batches:
            async for chunks in batches:
                kept = []
                for chunk in chunks:
                    if transcript and transcript.has_met_stop and not meter.is_finished:
                        break
                    meter.read(chunk)
                    if chunk.get("choices"):
                        self._make_own(chunk, indexes)
                        if shown := transcript.read(chunk, meter.longest) if transcript else chunk:
                            kept.append(shown)
                ticket.note_output(meter.longest, time.monotonic())
                if transcript and ticket.can_continue and not transcript.is_plain:
                    delivery.cannot_continue()
                if kept:
                    await write(kept)
                if transcript and transcript.has_met_stop and not meter.is_finished:
                    return  # it spans the seam, so the replica would go on
                ticket.stall_detector.expect_output(ticket, time.monotonic())

    def _make_own(self, chunk: Json, indexes: ToolCallIndexes) -> None:
        chunk["model"] = self.model
        chunk.pop("x_groq", None)  # It repeats the usage, with the count of a cache that all tenants share.
        for choice in chunk["choices"]:
            if self._request.endpoint != "completions":
                indexes.assign(choice)
            else:
                choice["logprobs"] = choice.get("logprobs") and completion_logprobs(choice["logprobs"])

    async def _write(self, progress: TokenProgress, delivery: Delivery, chunks: list[Json]) -> None:
        progress.writing_since_s = time.monotonic()
        try:
            await self._reply.add(chunks)
        finally:
            progress.written(time.monotonic())
        delivery.after_write()
