"""The simulator's HTTP routes."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import asdict, dataclass, field
from itertools import chain, islice

import orjson
from aiohttp import web

from cluster.common.chunks import DONE, ChunkAssembler, Json, sse_event
from cluster.engines.serving import embeddings_answer, embeddings_input, refusal, rerank_answer
from cluster.engines.simulator.answers import SimulatedChoice, SimulatedRequest, SimulatedResponse
from cluster.engines.simulator.batch import Sequence
from cluster.engines.simulator.blocks import hash_tokens
from cluster.engines.simulator.markup import Habits
from cluster.engines.simulator.stepper import Stepper
from cluster.engines.simulator.text import continuation, embedding


@dataclass
class Simulator:
    """Serves one simulated model."""

    name: str
    context: int
    weights: str
    stepper: Stepper
    enable_prompt_tokens_details: bool = False
    habits: Habits = Habits()  # noqa: RUF009 (It is a tuple.)
    loras: dict[str, str] = field(default_factory=dict)
    """Maps each loaded adapter's name to its path, which is never read."""

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/metrics", self._metrics),
            web.post("/v1/embeddings", self._embed),
            web.post("/v1/rerank", self._rerank),
            web.post("/v1/chat/completions", self._generate),
            web.post("/v1/completions", self._generate),
        ]

    def lora_routes(self) -> list[web.RouteDef]:
        return [web.post("/v1/load_lora_adapter", self._load), web.post("/v1/unload_lora_adapter", self._unload)]

    async def _load(self, request: web.Request) -> web.Response:
        if (body := await request.json())["lora_name"] in self.loras:
            return refusal(400, "An adapter of that name is loaded already.")
        self.loras[body["lora_name"]] = body["lora_path"]
        return web.Response()

    async def _unload(self, request: web.Request) -> web.Response:
        was_loaded = self.loras.pop((await request.json())["lora_name"], None)
        return web.Response() if was_loaded else refusal(404, "No adapter of that name is loaded.")

    def _weights_for(self, request: SimulatedRequest) -> str:
        return self.weights + self.loras.get(request.model, "")

    async def _metrics(self, request: web.Request) -> web.Response:
        batch, stepper = self.stepper.batch, self.stepper
        most, stepper.most_at_once = stepper.most_at_once, 0  # Each scrape starts the peak afresh.
        labels = f'{{engine="0",model_name={orjson.dumps(self.name).decode()}}}'
        # vLLM counts a block that it keeps as a placeholder and never hands out.
        cache_config = (
            f'{{block_size="{batch.settings.block_size}",enable_prefix_caching="{batch.settings.enable_prefix_caching}"'
            f',engine="0",num_gpu_blocks="{batch.pool.total + 1}"}}'
        )
        samples = {
            f"vllm:num_requests_running{labels}": len(batch.running),
            f"vllm:num_requests_waiting{labels}": stepper.waiting,
            f"vllm:kv_cache_usage_perc{labels}": 1 - batch.pool.free / batch.pool.total,
            f"vllm:cache_config_info{cache_config}": 1,
            **{f"vllm:{name}_total{labels}": count for name, count in asdict(batch.counts).items()},
            "simulator:most_requests_at_once": most,
        }
        return web.Response(text="".join(f"{name} {float(value)}\n" for name, value in samples.items()))

    async def _embed(self, request: web.Request) -> web.Response:
        body = orjson.loads(await request.read())
        inputs = [one.split() if isinstance(one, str) else list(map(str, one)) for one in embeddings_input(body)]
        inputs = [words[: self._kept_tokens(body)] for words in inputs]
        if max(map(len, inputs)) > self.context:
            return refusal(400, f"This model's maximum context length is {self.context} tokens.")
        answer = embeddings_answer(body, [embedding(words, self.weights) for words in inputs], sum(map(len, inputs)))
        return web.Response(body=answer, content_type="application/json")

    async def _rerank(self, request: web.Request) -> web.Response:
        """A document's score is the share of the query's words that it has."""
        body = orjson.loads(await request.read())
        query, most = body["query"].split(), body.get("max_tokens_per_doc") or None
        pairs = [(query + document.split()[:most])[: self._kept_tokens(body)] for document in body["documents"]]
        if max(map(len, pairs)) > self.context:
            return refusal(400, f"This model's maximum context length is {self.context} tokens.")
        scores = [len({*pair[len(query) :]}.intersection(query)) / (len({*query}) or 1) for pair in pairs]
        return web.Response(body=rerank_answer(body, scores, sum(map(len, pairs))), content_type="application/json")

    def _kept_tokens(self, body: Json) -> int | None:
        kept = body.get("truncate_prompt_tokens")
        return self.context if kept == -1 else kept if isinstance(kept, int) else None

    async def _generate(self, request: web.Request) -> web.StreamResponse:
        try:
            parsed = SimulatedRequest.model_validate_json(await request.read())
            answer = SimulatedResponse.plan(parsed, self.context, self._weights_for(parsed), self.habits)
        except ValueError as error:
            return refusal(400, str(error))
        if parsed.model != self.name and parsed.model not in self.loras:
            return refusal(404, f"The model `{parsed.model}` does not exist.")

        sequences: list[Sequence] = []
        async with aclosing(self._chunks(answer, sequences)) as chunks:
            if not parsed.stream:
                whole = ChunkAssembler()
                async for chunk in chunks:
                    whole.add(chunk)
                body = orjson.dumps(whole.answer(self._closing(answer, sequences)["usage"]))
                return web.Response(body=body, content_type="application/json")
            response = web.StreamResponse(headers={"content-type": "text/event-stream"})
            await response.prepare(request)
            async for chunk in chunks:
                await response.write(sse_event(chunk))
            usage = sse_event(self._closing(answer, sequences)) if parsed.stream_options.include_usage else b""
            await response.write_eof(usage + DONE)
            return response

    async def _chunks(self, answer: SimulatedResponse, sequences: list[Sequence]) -> AsyncGenerator[Json, None]:
        """Yields the chunks as the batch generates their tokens, and frees the slots however the request ends."""
        due: asyncio.Queue[SimulatedChoice] = asyncio.Queue()
        try:
            for choice in answer.choices:
                sequences.append(self._sequence(answer.request, choice, due))
                self.stepper.add(sequences[-1])
            for count in range(sum(choice.length for choice in answer.choices)):
                choice = await due.get()
                for chunk in answer.opening() if count == 0 else ():
                    yield chunk
                yield answer.next_token(choice)
        finally:
            for sequence in sequences:
                self.stepper.abort(sequence)

    def _sequence(
        self, request: SimulatedRequest, choice: SimulatedChoice, due: asyncio.Queue[SimulatedChoice]
    ) -> Sequence:
        """Hashes the answer too as it grows, so that a conversation's next turn finds it in the cache."""
        block_size, weights = self.stepper.batch.settings.block_size, self._weights_for(request)
        tokens = chain(choice.prompt, (token.id for token in continuation(choice.prompt, weights, choice.script)))
        coming = hash_tokens(tokens, (request.cache_salt, request.model), block_size)
        hashes = list(islice(coming, len(choice.prompt) // block_size))

        def on_token() -> None:
            if (len(choice.prompt) + sequence.generated) % block_size == 0:
                hashes.append(next(coming))
            due.put_nowait(choice)

        sequence = Sequence(len(choice.prompt) or 1, choice.length, on_token, hashes, request.priority)
        return sequence

    def _closing(self, answer: SimulatedResponse, sequences: list[Sequence]) -> Json:
        cached_tokens = sum(sequence.cached_tokens for sequence in sequences[:: answer.request.n])
        return answer.closing(cached_tokens if self.enable_prompt_tokens_details else None)
