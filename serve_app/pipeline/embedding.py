"""A request for embeddings, as an exchange."""

import hashlib
import time
from dataclasses import dataclass
from typing import Literal

import aiohttp
import orjson
from pydantic import Field
from starlette.types import Send

from cluster.common.chunks import Json
from cluster.common.errors import Invalid, Refusal
from cluster.protocol.snapshot import Route
from serve_app.common.json_input import Strict, parse_object, validate
from serve_app.common.json_output import dump
from serve_app.pipeline.dialects import Translations
from serve_app.pipeline.exchange import Count, Delivery, Demand, Headers
from serve_app.pipeline.meter import as_count
from serve_app.pipeline.relay import require_success
from serve_app.pipeline.replies import send_json
from serve_app.pipeline.request import list_inputs, require_task
from serve_app.pipeline.request_schema import Inputs
from serve_app.pipeline.sizing import estimate_input
from serve_app.pipeline.vectors import Vectors
from serve_app.scheduler.request import ScheduledRequest

_MOST_INPUTS = 2048
_SPECIAL_TOKENS = 4
"""Held from a balance for what a tokenizer adds to each input."""
_MOST_ADDED_TOKENS = 256
"""The most that a replica is believed to add to each input, as an instruction before it."""
_FOREIGN_IDS = (
    "input: token ids mean something only to the tokenizer that made them, and LangChain's are OpenAI's. Send text, "
    "which OpenAIEmbeddings does with check_embedding_ctx_length=False. If the ids are this model's own, add "
    '"own_token_ids": true.'
)


class EmbeddingRequest(Strict):
    model: str = Field(max_length=1024)
    input: Inputs
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = Field(default=None, ge=1)
    own_token_ids: bool | None = Field(default=None, description="The token ids in `input` are this model's own")


@dataclass(frozen=True)
class ParsedEmbedding:
    """It holds no parsed part of the input, so a worker process can return it cheaply."""

    model: str
    translations: Translations
    identity: bytes
    inputs: int
    input_bytes: int
    input_tokens: int
    """An estimate."""
    dimensions: int | None
    in_base64: bool


def parse_embedding(content: bytes) -> ParsedEmbedding:
    fields = validate(body := parse_object(content), EmbeddingRequest)
    inputs = list_inputs(fields.input, "input")
    if len(inputs) > _MOST_INPUTS:
        raise Invalid("invalid_value", f"input: at most {_MOST_INPUTS} in one request.", param="input")
    if not fields.own_token_ids and any(isinstance(one, list) for one in inputs):
        raise Invalid("invalid_value", _FOREIGN_IDS, param="input")
    return ParsedEmbedding(
        fields.model,
        Translations("embeddings", body),
        identity=hashlib.sha256(content).digest(),
        inputs=len(inputs),
        input_bytes=len(orjson.dumps(fields.input)),
        input_tokens=sum(map(estimate_input, inputs)),
        dimensions=fields.dimensions,
        in_base64=fields.encoding_format == "base64",
    )


class Embedding:
    def __init__(self, request: ParsedEmbedding, send: Send) -> None:
        self.model = request.model
        self._request = request
        self._send = send
        self._count: Count | None = None
        self._answer: tuple[Json, Headers] = {}, []

    def demand(self, route: Route) -> Demand:
        require_task(route, "embed")
        request = self._request
        most = min(request.input_bytes + _SPECIAL_TOKENS * request.inputs, route.context * request.inputs)
        unsuitable = request.translations.unsuitable(route.replicas)
        return Demand(1, min(request.input_tokens, most), most, most, max_tokens=0, unsuitable=unsuitable)

    def identity(self) -> bytes:
        return self._request.identity

    def ask(self, ticket: ScheduledRequest, cap: int | None) -> tuple[str, bytes]:
        return "embeddings", dump(self._request.translations.fields_for(ticket.granted))

    async def relay(self, answer: aiohttp.ClientResponse, ticket: ScheduledRequest, delivery: Delivery) -> None:
        await require_success(answer, ticket.granted)
        request = self._request
        vectors = Vectors(request.inputs, request.dimensions, in_base64=request.in_base64)
        async for data in answer.content.iter_any():  # the embedder sends a space for each batch of a long job
            vectors.read(data)
            ticket.stall_detector.note_output(ticket, now_s := time.monotonic())
            ticket.stall_detector.expect_output(ticket, now_s)
        items, claimed = vectors.finish()
        most = request.input_bytes + _MOST_ADDED_TOKENS * request.inputs
        counted = as_count(claimed.get("prompt_tokens") or claimed.get("total_tokens"), most)
        tokens = counted or request.input_tokens
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        self._answer = {"object": "list", "data": items, "model": self.model, "usage": usage}, delivery.headers
        self._count = Count(tokens, 0, estimated=not counted, delivered=False)

    def rewind(self, ticket: ScheduledRequest) -> bool:
        return True

    def count(self) -> Count | None:
        return self._count

    async def keep_alive(self) -> None:
        """Nothing can be sent before the status."""

    async def finish(self) -> None:
        await send_json(self._send, *self._answer)

    async def break_off(self, refusal: Refusal) -> None:
        raise refusal
