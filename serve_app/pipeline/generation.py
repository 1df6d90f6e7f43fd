"""The handler for chats and text completions. It streams from the replica, whether or not the client asked for that."""

import math
import time
from contextlib import aclosing
from functools import partial

import aiohttp

from cluster.common.chunks import Json
from cluster.common.errors import ReplicaFailed
from cluster.engines.dialects.llamacpp import completion_logprobs
from cluster.protocol.snapshot import Route
from serve_app.common.bodies import dump
from serve_app.common.replica_errors import CONNECTION_ERRORS, broken_off
from serve_app.common.streams import TokenCount, TokenCounter, read_chunks
from serve_app.pipeline.continuation import Transcript
from serve_app.pipeline.handler import Attempt, Demand, Reply
from serve_app.pipeline.pacer import WriteChunks, pacing
from serve_app.pipeline.request import GenerationRequest
from serve_app.pipeline.tool_calls import ToolCallIndexes
from serve_app.scheduler.request import ScheduledRequest


class GenerationHandler:
    """Implements `Handler`: it counts each chunk, keeps a transcript to continue from, and writes to the reply."""

    def __init__(self, request: GenerationRequest, cache_salt: str, reply: Reply) -> None:
        self.model, self.identity, self.reply = request.model, request.identity, reply
        self._request = request
        self._cache_salt = cache_salt
        self._context = 0
        self._most_tokens = math.inf
        self._counter: TokenCounter | None = None
        """It counts the attempt that is under way."""
        self._earlier: TokenCount | None = None
        """The tokens of the attempts before this one, if they are part of the answer."""
        self._transcript: Transcript | None = None
        """Only an answer that can be continued has one."""
        self._tool_calls: ToolCallIndexes | None = None

    def demand(self, route: Route) -> Demand:
        self._context = route.context
        return self._request.demand(route, self._cache_salt)

    def upstream_request(self, scheduled: ScheduledRequest, cap: int | None) -> tuple[str, bytes]:
        request, replica = self._request, scheduled.granted
        body = request.body_for(replica, self._cache_salt, cap)
        self._most_tokens = request.max_tokens or cap or math.inf
        if scheduled.can_continue and replica.weights and not self._transcript:
            self._transcript = Transcript(request.endpoint, request.stops, has_media=request.media > 0)
        endpoint = self._transcript.begin_attempt(body, replica) if self._transcript else request.endpoint
        return endpoint, dump(body)

    async def relay(self, answer: aiohttp.ClientResponse, attempt: Attempt) -> None:
        if not self._earlier:
            self.reply.headers = attempt.headers
        write, seat = partial(self._write, attempt), attempt.request.seat
        if not (attempt.is_paced and seat):
            return await self._read_attempt(answer, attempt, write)
        async with pacing(write, attempt.request.progress, seat.tokens_per_s) as write_when_due:
            return await self._read_attempt(answer, attempt, write_when_due)

    def rewind(self, scheduled: ScheduledRequest) -> bool:
        count, transcript = self.count(), self._transcript
        if count is None or (self._earlier and not (self._counter and self._counter.has_begun)):
            self._counter = None  # This attempt produced nothing, so the next begins where it did.
            return True
        if transcript and transcript.is_plain and scheduled.granted.weights:
            kept = count._replace(output_tokens=transcript.tokens)
            self._counter, self._earlier = None, kept if transcript.tokens else None
            return True
        if can_begin_again := self.reply.reset():
            self._counter = self._earlier = self._transcript = None
        return can_begin_again

    def count(self) -> TokenCount | None:
        counter, earlier, delivered = self._counter, self._earlier, self.reply.has_delivered
        if counter is None or not counter.has_begun:
            return earlier and earlier._replace(delivered=delivered)
        count = counter.count(delivered=delivered)
        if not earlier:
            return count
        repeated = self._transcript.repeated if self._transcript else 0
        return earlier._replace(
            output_tokens=earlier.output_tokens + count.output_tokens - repeated,
            estimated=earlier.estimated or count.estimated,
            delivered=delivered,
            repeated_tokens=earlier.repeated_tokens + count.input_tokens - count.cached_tokens,
        )

    def usage(self) -> Json:
        if not (count := self.count()):
            return {}
        usage = {"prompt_tokens": count.input_tokens, "completion_tokens": count.output_tokens}
        details = self._counter.details(count) if self._counter and not self._earlier else {}
        return usage | {"total_tokens": sum(usage.values())} | details

    async def _read_attempt(self, answer: aiohttp.ClientResponse, attempt: Attempt, write: WriteChunks) -> None:
        """Returns if the answer is whole, which it may be although the connection broke, and raises otherwise."""
        scheduled, transcript = attempt.request, self._transcript
        bounds = self._request.token_bounds(self._context, self._earlier.output_tokens if self._earlier else 0)
        counter = TokenCounter(bounds, scheduled.granted.dialect)
        self._counter, self._tool_calls = counter, None
        try:
            await self._read_stream(answer, attempt, counter, write)
            if not (transcript.is_finished if transcript else counter.is_finished):
                raise broken_off()
        except (*CONNECTION_ERRORS, ReplicaFailed):
            if not transcript or not (transcript.is_finished or transcript.tokens >= self._most_tokens):
                raise
            if not transcript.is_finished:
                await write([transcript.last_chunk()])
        scheduled.stall_detector.note_output(scheduled, time.monotonic())
        scheduled.progress.finish(counter.count().output_tokens // scheduled.slots)

    async def _read_stream(
        self, answer: aiohttp.ClientResponse, attempt: Attempt, counter: TokenCounter, write: WriteChunks
    ) -> None:
        """Passes the chunks on and tells the scheduler of their progress. This loop runs for every token."""
        scheduled, transcript = attempt.request, self._transcript
        async with aclosing(read_chunks(answer, scheduled.granted, counter)) as batches:
            async for chunks in batches:
                for_client = []
                for chunk in chunks:
                    if transcript and transcript.has_met_stop and not counter.is_finished:
                        break
                    counter.read(chunk)
                    if chunk.get("choices"):
                        self._normalise(chunk)
                        if shown := transcript.read(chunk, counter.longest) if transcript else chunk:
                            for_client.append(shown)
                scheduled.note_output(counter.longest, time.monotonic())
                if transcript and scheduled.can_continue and not transcript.is_plain:
                    attempt.note_cannot_continue()
                if for_client:
                    await write(for_client)
                if transcript and transcript.has_met_stop and not counter.is_finished:
                    return  # The stop string began in an earlier attempt, so the replica would go on.
                scheduled.stall_detector.expect_output(scheduled, time.monotonic())

    def _normalise(self, chunk: Json) -> None:
        """Puts a chunk into OpenAI's form. A provider of any dialect may need any of these corrections."""
        chunk["model"] = self.model
        chunk.pop("x_groq", None)  # It repeats the usage, with the count of a cache that all tenants share.
        for choice in chunk["choices"]:
            if self._request.endpoint == "completions":
                choice["logprobs"] = choice.get("logprobs") and completion_logprobs(choice["logprobs"])
            elif deltas := (choice.get("delta") or {}).get("tool_calls"):
                self._tool_calls = self._tool_calls or ToolCallIndexes()
                self._tool_calls.assign(choice.get("index", 0), deltas)

    async def _write(self, attempt: Attempt, chunks: list[Json]) -> None:
        """Times the write, so that a client that reads slowly is not taken for a replica that generates slowly."""
        progress = attempt.request.progress
        progress.writing_since_s = time.monotonic()
        try:
            await self.reply.add(chunks)
        finally:
            progress.written(time.monotonic())
        attempt.after_write()
