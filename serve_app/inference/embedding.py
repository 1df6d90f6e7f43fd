"""A request for embeddings, as an exchange."""

import time
from typing import Literal

import aiohttp
import orjson
from pydantic import Field
from starlette.types import Send

from cluster.errors import Invalid, Refusal
from cluster.ledger.messages import Route
from serve_app.admission.ticket import Ticket
from serve_app.inference.exchange import Count, Delivery, Demand, Headers
from serve_app.inference.meter import as_count
from serve_app.inference.relay import require_success
from serve_app.inference.replies import send_json
from serve_app.inference.request import Inputs, Strict, count_inputs, parse_body, require_task
from serve_app.inference.sizing import estimate_tokens

_MOST_INPUTS = 2048
_SPECIAL_TOKENS = 4
"""Allowed for what a tokenizer adds to each input."""


class EmbeddingRequest(Strict):
    model: str
    input: Inputs
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = Field(default=None, ge=1)


class Embedding:
    def __init__(self, content: bytes, send: Send) -> None:
        _, self._fields = parse_body(content, EmbeddingRequest)
        self.model = self._fields.model
        self._inputs = count_inputs(self._fields.input, "input")
        if self._inputs > _MOST_INPUTS:
            raise Invalid("invalid_value", f"input: at most {_MOST_INPUTS} in one request.", param="input")
        self._text = orjson.dumps(self._fields.input)
        self._send = send
        self._count: Count | None = None
        self._answer: tuple[bytes, Headers] = b"", []

    def demand(self, route: Route) -> Demand:
        require_task(route, "embed")
        most = min(len(self._text) + _SPECIAL_TOKENS * self._inputs, route.context * self._inputs)
        return Demand(1, min(estimate_tokens(self._text), most), most, most, max_tokens=0)

    def identity(self) -> bytes:
        return self.model.encode() + self._text

    def ask(self, ticket: Ticket, cap: int | None) -> tuple[str, bytes]:
        given = {key: value for key, value in self._fields if value is not None}
        return "embeddings", orjson.dumps(given | {"model": ticket.granted.served_name})

    async def relay(self, answer: aiohttp.ClientResponse, ticket: Ticket, delivery: Delivery) -> None:
        await require_success(answer, ticket.granted)
        content = bytearray()
        async for data in answer.content.iter_any():  # the embedder sends a space for each batch of a long job
            content += data
            ticket.pulse.heard(ticket, now_s := time.monotonic())
            ticket.pulse.expect(ticket, now_s)
        body = orjson.loads(content)
        counted = as_count((body.get("usage") or {}).get("prompt_tokens"))
        tokens = counted or estimate_tokens(self._text)
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        self._answer = (
            orjson.dumps({"object": "list", "data": body["data"], "model": self.model, "usage": usage}),
            delivery.headers,
        )
        self._count = Count(tokens, 0, estimated=not counted, delivered=False)

    def rewind(self, ticket: Ticket) -> bool:
        return True

    def count(self) -> Count | None:
        return self._count

    async def keep_alive(self) -> None:
        """Nothing can be sent before the status."""

    async def finish(self) -> None:
        await send_json(self._send, *self._answer)

    async def break_off(self, refusal: Refusal) -> None:
        raise refusal
