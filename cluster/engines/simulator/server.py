"""The simulator's HTTP routes, and the loop that steps its batch."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import partial

import orjson
from aiohttp import web

from cluster.common.chunks import DONE, ChunkAssembler, Json, sse_event
from cluster.engines.serving import embeddings_answer, embeddings_input, refusal
from cluster.engines.simulator.answers import SimulatedChoice, SimulatedRequest, SimulatedResponse
from cluster.engines.simulator.batch import Batch, Sequence
from cluster.engines.simulator.text import embedding


@dataclass
class Simulator:
    """Serves one simulated model."""

    name: str
    context: int
    weights: str
    batch: Batch
    stuck: bool = False
    """While this is set the simulator answers health checks, but generates nothing."""
    _work: asyncio.Event = field(default_factory=asyncio.Event)

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/metrics", self._metrics),
            web.post("/v1/embeddings", self._embed),
            web.post("/v1/chat/completions", self._generate),
            web.post("/v1/completions", self._generate),
        ]

    async def step_forever(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            await self._work.wait()
            due = loop.time()
            while (self.batch.running or self.batch.waiting) and not self.stuck:
                # A step is timed from when the last was due, so that timers do not drift.
                due += self.batch.schedule()
                await asyncio.sleep(due - loop.time())
                self.batch.finish_step()
            self._work.clear()

    async def _metrics(self, request: web.Request) -> web.Response:
        most, self.batch.most_at_once = self.batch.most_at_once, 0  # Each scrape starts the peak afresh.
        return web.Response(
            text=f"vllm:num_requests_running {len(self.batch.running)}\n"
            f"vllm:num_requests_waiting {len(self.batch.waiting)}\n"
            f"simulator:most_requests_at_once {most}\n"
        )

    async def _embed(self, request: web.Request) -> web.Response:
        body = orjson.loads(await request.read())
        inputs = [one.split() if isinstance(one, str) else list(map(str, one)) for one in embeddings_input(body)]
        if max(map(len, inputs)) > self.context:
            return refusal(400, f"This model's maximum context length is {self.context} tokens.")
        answer = embeddings_answer(body, [embedding(words, self.weights) for words in inputs], sum(map(len, inputs)))
        return web.Response(body=answer, content_type="application/json")

    async def _generate(self, request: web.Request) -> web.StreamResponse:
        try:
            parsed = SimulatedRequest.model_validate_json(await request.read())
            answer = SimulatedResponse.plan(parsed, self.context, self.weights)
        except ValueError as error:
            return refusal(400, str(error))
        if parsed.model != self.name:
            return refusal(404, f"The model `{parsed.model}` does not exist.")

        async with aclosing(self._chunks(answer)) as chunks:
            if not parsed.stream:
                whole = ChunkAssembler()
                async for chunk in chunks:
                    whole.add(chunk)
                body = orjson.dumps(whole.answer(answer.closing()["usage"]))
                return web.Response(body=body, content_type="application/json")
            response = web.StreamResponse(headers={"content-type": "text/event-stream"})
            await response.prepare(request)
            async for chunk in chunks:
                await response.write(sse_event(chunk))
            usage = sse_event(answer.closing()) if parsed.stream_options.include_usage else b""
            await response.write_eof(usage + DONE)
            return response

    async def _chunks(self, answer: SimulatedResponse) -> AsyncGenerator[Json, None]:
        """Yields the chunks as the batch generates their tokens, and frees the slots however the request ends."""
        due: asyncio.Queue[SimulatedChoice] = asyncio.Queue()
        sequences = [Sequence(len(c.prompt) or 1, c.length, partial(due.put_nowait, c)) for c in answer.choices]
        for sequence in sequences:
            self.batch.add(sequence)
        self._work.set()
        try:
            for count in range(sum(choice.length for choice in answer.choices)):
                choice = await due.get()
                for chunk in answer.opening() if count == 0 else ():
                    yield chunk
                yield answer.next_token(choice)
        finally:
            for sequence in sequences:
                self.batch.abort(sequence)
