"""Parses a request for embeddings, and checks the vectors that come back."""

import base64
import hashlib
import math
import re
from array import array
from collections.abc import AsyncIterator
from dataclasses import dataclass

import orjson

from cluster.common.chunks import Json
from serve_app.common.bodies import encode, parse_object, validate
from serve_app.common.errors import invalid_value, unsupported
from serve_app.common.prompts import estimate_tokens
from serve_app.common.streams import LONGEST_EVENT_BYTES
from serve_app.pipeline.pooling import MOST_INPUTS, PoolingHandler, PoolingRequest
from serve_app.pipeline.request import DialectFields
from serve_app.pipeline.request_schema import EmbeddingRequest, list_inputs

_FOREIGN_IDS = (
    "token ids mean something only to the tokenizer that made them, and LangChain's are OpenAI's. Send text, "
    "which OpenAIEmbeddings does with check_embedding_ctx_length=False. If the ids are this model's own, add "
    '"own_token_ids": true.'
)
_VECTOR = re.compile(rb'"embedding"\s*:\s*(\[[^\]"]*+\]|"[^"]*+")')
_MOST_UNTRUSTED_DIMENSIONS = 16_384
"""An untrusted host could otherwise fill the gateway's memory with one answer."""


@dataclass
class ParsedEmbedding(PoolingRequest):
    dimensions: int | None
    in_base64: bool


def parse_embedding(content: bytes) -> ParsedEmbedding:
    fields = validate(body := parse_object(content), EmbeddingRequest)
    inputs = list_inputs(fields.input, "input")
    if len(inputs) > MOST_INPUTS:
        raise invalid_value("input", f"at most {MOST_INPUTS} in one request.")
    is_text = all(isinstance(one, str) for one in inputs)
    if not (is_text or fields.own_token_ids):
        raise invalid_value("input", _FOREIGN_IDS)
    encoded = {"input": encode(fields.input)}
    texts = [one for one in inputs if isinstance(one, str)]
    input_tokens = sum([len(one) for one in inputs if isinstance(one, list)])
    input_tokens += max(len(texts), estimate_tokens(" ".join(texts).encode())) if texts else 0
    return ParsedEmbedding(
        fields.model,
        DialectFields("embeddings", body, encoded=encoded),
        identity=hashlib.sha256(content).digest(),
        inputs=len(inputs),
        input_bytes=len(encoded["input"]),
        input_tokens=input_tokens,
        is_text=is_text,
        dimensions=fields.dimensions,
        in_base64=fields.encoding_format == "base64",
    )


class EmbeddingHandler(PoolingHandler):
    task, endpoint = "embed", "embeddings"
    _request: ParsedEmbedding

    async def _read(self, parts: AsyncIterator[bytes]) -> tuple[Json, Json]:
        vectors = _VectorReader(self._request, _MOST_UNTRUSTED_DIMENSIONS if self._replica.is_untrusted else math.inf)
        async for part in parts:
            vectors.read(part)
        items, outline = vectors.finish()
        return {"object": "list", "data": items}, outline


class _VectorReader:
    """Reads an answer one vector at a time, since parsing a whole one at once can take a second.

    It checks each vector against the request, and raises ValueError for an answer that is not in OpenAI's form.
    """

    def __init__(self, request: ParsedEmbedding, most_dimensions: float = math.inf) -> None:
        self._most_dimensions = most_dimensions
        self._request = request
        self._length = 0
        self._vectors: list[bytes] = []
        self._outline = bytearray()
        """The answer so far, with each vector's number in its place."""
        self._unread = bytearray()
        self._searched_bytes = 0

    def read(self, data: bytes) -> None:
        """What held no vector is searched again only once it has doubled, so the work is linear whatever comes."""
        self._unread += data
        if len(self._unread) >= 2 * self._searched_bytes:
            self._take_vectors()

    def _take_vectors(self) -> None:
        unread, end = self._unread, 0
        for found in _VECTOR.finditer(unread):
            self._outline += unread[end : found.start(1)] + b"%d" % len(self._vectors)
            self._vectors.append(self._checked(found[1]))
            end = found.end()
        self._unread, self._searched_bytes = unread[end:], len(unread) - end
        if len(self._vectors) > self._request.inputs or len(self._outline) + len(self._unread) > LONGEST_EVENT_BYTES:
            raise ValueError("The answer is too long.")

    def finish(self) -> tuple[list[Json], Json]:
        """Returns the items of the answer's `data`, in the order of the inputs, and the rest of it."""
        self._take_vectors()
        outline, inputs = orjson.loads(self._outline + self._unread), range(self._request.inputs)
        indexes = [item.get("index") or 0 for item in outline["data"]]
        places = indexes if any(indexes) else range(len(indexes))  # Some servers do not number their vectors.
        numbers = {place: item["embedding"] for place, item in zip(places, outline["data"], strict=True)}
        if numbers.keys() != set(inputs):
            raise ValueError("The answer has not one vector for each input.")
        items = [{"object": "embedding", "index": at, "embedding": self._vectors[numbers[at]]} for at in inputs]
        return items, outline

    def _checked(self, given: bytes) -> bytes:
        """Encodes the vector as it was asked for, since many servers know only one form."""
        vector: str | list[float] = orjson.loads(given)
        numbers = array("f", base64.b64decode(vector) if isinstance(vector, str) else vector)
        self._length = self._length or len(numbers)
        if not 0 < len(numbers) <= self._most_dimensions or len(numbers) != self._length:
            raise ValueError("A vector is empty, too long, or of another length than the first.")
        if self._request.dimensions not in (None, len(numbers)):
            raise unsupported(
                "dimensions", f"this model's vectors have {len(numbers)}, and it cannot change that. Leave it out."
            )
        if self._request.in_base64:
            return b'"%b"' % base64.b64encode(numbers)
        return encode(numbers.tolist()) if isinstance(vector, str) else b"".join(given.split())
