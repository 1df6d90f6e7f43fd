"""Serves /v1/chat/completions, /v1/completions, /v1/embeddings and /v1/models."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import orjson
from fastapi import APIRouter, Depends

from cluster.common.chunks import DONE, ChunkAssembler, Json, sse_event
from cluster.common.errors import Refusal
from cluster.engines.dialects.adapter import Endpoint
from cluster.protocol.callers import Caller
from serve_app.api.control.dependencies import AnyCaller, TheGateway
from serve_app.api.openai import shapes
from serve_app.api.protocol import ApiProtocol, ClientCall, PoolingReply, RunRoute
from serve_app.common.bodies import GAP, EncodedList, EventStream, JsonReply
from serve_app.common.errors import error_body, status_of
from serve_app.common.reply import ChunkOf
from serve_app.gateway.gateway import Gateway
from serve_app.pipeline.authorise import require_tenant
from serve_app.pipeline.embedding import EmbeddingHandler, parse_embedding
from serve_app.pipeline.generation import GenerationHandler
from serve_app.pipeline.handler import Handler
from serve_app.pipeline.request import GenerationRequest, parse_request
from serve_app.pipeline.request_schema import ChatRequest, CompletionRequest, EmbeddingRequest
from serve_app.pipeline.run import Run

_CHAT = RunRoute(
    "/v1/chat/completions",
    "create_chat_completion",
    ChatRequest,
    {"model": "smol", "max_tokens": 16, "messages": [{"role": "user", "content": "Hi"}]},
    shapes.ChatCompletion,
    shapes.ChatChunk,
)
_COMPLETIONS = RunRoute(
    "/v1/completions",
    "create_completion",
    CompletionRequest,
    {"model": "smol", "max_tokens": 16, "prompt": "Hi"},
    shapes.Completion,
    shapes.CompletionChunk,
)
_EMBEDDINGS = RunRoute(
    "/v1/embeddings", "create_embeddings", EmbeddingRequest, {"model": "minilm", "input": "Hi"}, shapes.Embeddings
)


async def _only_tenants(caller: AnyCaller) -> None:
    require_tenant(caller)


router = APIRouter(prefix="/v1", dependencies=[Depends(_only_tenants)], tags=["models"])


class OpenAiProtocol(ApiProtocol):
    run_routes = (_CHAT, _COMPLETIONS, _EMBEDDINGS)
    router = router

    async def serve(self, call: ClientCall) -> None:
        await Run(self.gateway, call.caller, await self._handler_for(call), call.options).serve(call.receive)

    async def _handler_for(self, call: ClientCall) -> Handler:
        if call.path == _EMBEDDINGS.path:
            embedding = await call.body.parse(parse_embedding, await call.body.read())
            return EmbeddingHandler(embedding, self.gateway.cache_salt(call.caller), PoolingReply(call.send))
        endpoint: Endpoint = "chat/completions" if call.path == _CHAT.path else "completions"
        parser = partial(parse_request, endpoint, media_hosts=self.gateway.snapshot.config.media_hosts)
        request = await call.body.parse(parser, await call.body.read())
        form = OpenAiForm(request)
        reply = (
            StreamedReply(call.send, form, request.wants_usage, writer=call.writer)
            if request.stream
            else WholeReply(call.send, form)
        )
        return GenerationHandler(request, self.gateway.cache_salt(call.caller), reply)


class OpenAiForm:
    """Gives chunks what strict clients require of OpenAI's, so that no client can tell which server made them."""

    def __init__(self, request: GenerationRequest) -> None:
        self._is_chat = request.endpoint == "chat/completions"
        prefix, kind = ("chatcmpl", "chat.completion.chunk") if self._is_chat else ("cmpl", "text_completion")
        answer_id = f"{prefix}-{os.urandom(16).hex()}"
        self._head = {"id": answer_id, "object": kind, "created": int(time.time()), "model": request.model}
        self._begun: set[int] = set()

    def rename(self, model: str) -> None:
        self._head["model"] = model

    def apply(self, chunk: Json) -> Json:
        """Changes the chunk in place, and returns it."""
        chunk |= self._head
        chunk.pop("service_tier", None)  # That is the provider's tier, in its own words.
        if not chunk.get("system_fingerprint", True):
            del chunk["system_fingerprint"]
        for choice in chunk["choices"]:
            index, logprobs = choice.setdefault("index", 0), choice.setdefault("logprobs", None)
            choice.setdefault("finish_reason", None)
            if not self._is_chat:
                choice["text"] = choice.get("text") or ""
                continue
            delta = choice.get("delta") or {}
            if len(delta) != 1 or not delta.get("content") or index not in self._begun:
                choice["delta"] = self._delta(delta, index)
            if logprobs is not None:
                choice["logprobs"] = _chat_logprobs(logprobs)
        return chunk

    def _delta(self, delta: Json, index: int) -> Json:
        delta = {name: value for name, value in delta.items() if value is not None and name != "role"}
        if "reasoning_content" in delta:  # Clients are divided over its name.
            delta["reasoning"] = delta["reasoning_content"]
        if index in self._begun:
            return delta
        self._begun.add(index)  # Some clients need the role in the first delta, and others join every one that comes.
        return {"role": "assistant"} | delta


def _chat_logprobs(logprobs: Json) -> Json:
    for step in logprobs.get("content") or ():
        step["top_logprobs"] = step.get("top_logprobs") or []
        for token in (step, *step["top_logprobs"]):
            token.setdefault("bytes", None)
    return {"content": None, "refusal": None} | logprobs


@dataclass
class StreamedReply(EventStream):
    """Sends each chunk as a server-sent event."""

    form: OpenAiForm
    wants_usage: bool

    def events(self, chunks: list[Json]) -> list[bytes]:
        return [b"data: %b\n\n" % orjson.dumps(self.form.apply(chunk)) for chunk in chunks]

    def text_encoder(self, chunk_of: ChunkOf) -> Callable[[list[str]], list[bytes]]:
        around = self.events([chunk_of(GAP)])[0].split(b"\0")
        return lambda texts: [orjson.dumps(text).join(around) for text in texts]

    def ping(self) -> list[bytes]:
        """It is an empty chunk, since a comment never reaches the timer of a program that reads through an SDK."""
        return self.events([{"choices": [{}]}])

    def rename(self, model: str, context: int) -> None:
        self.form.rename(model)

    def closing(self, usage: Json) -> list[bytes]:
        return [*self.events([{"choices": [], "usage": usage}] if self.wants_usage else []), DONE]

    def failure(self, refusal: Refusal) -> list[bytes]:
        return [sse_event({"error": error_body(refusal)["error"] | {"status": status_of(refusal)}})]


@dataclass
class WholeReply(JsonReply):
    """Joins the chunks into one answer, and sends that at the end."""

    form: OpenAiForm
    _assembler: ChunkAssembler = field(default_factory=ChunkAssembler)

    def gather(self, chunks: list[Json]) -> None:
        for chunk in map(self.form.apply, chunks):
            # Log probabilities are a hundred times the text, so they are encoded as they come and not at the end.
            for choice in chunk["choices"]:
                for name, steps in (choice["logprobs"] or {}).items():
                    if isinstance(steps, list):
                        choice["logprobs"][name] = EncodedList.of(steps)
            self._assembler.add(chunk)

    def whole(self, usage: Json) -> Json:
        return self._assembler.answer(usage)

    def reset(self) -> bool:
        self._assembler = ChunkAssembler()
        return True

    def rename(self, model: str, context: int) -> None:
        self.form.rename(model)


@router.get("/models")
async def list_models(gateway: TheGateway, caller: AnyCaller) -> shapes.ModelList:
    models = gateway.router.names_for(caller)
    return shapes.ModelList(object="list", data=[_describe(gateway, model, caller) for model in models])


@router.get("/models/{model:path}")
async def get_model(gateway: TheGateway, caller: AnyCaller, model: str) -> shapes.Model:
    return _describe(gateway, model, caller)


def _describe(gateway: Gateway, model: str, caller: Caller) -> shapes.Model:
    route = gateway.router.route(model, caller)
    return shapes.Model(
        id=model,
        object="model",
        created=0,
        owned_by="slotbook",
        max_model_len=route.context,
        context=None if route.is_context_assumed else route.context,
        prices=shapes.Prices.model_validate(route.listed_prices) if route.listed_prices else None,
        display_name=model,
        max_input_tokens=route.context,
    )
