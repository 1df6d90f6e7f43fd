"""Parses a request for embeddings, sends it to a replica, and checks the vectors that come back."""

import base64
import hashlib
import re
import time
from array import array
from typing import NamedTuple

import aiohttp
import orjson

from cluster.common.chunks import Json
from cluster.common.errors import Invalid
from cluster.protocol.snapshot import Route
from serve_app.common.bodies import dump, encode, parse_object, validate
from serve_app.common.errors import invalid_value, unsupported
from serve_app.common.prompts import PromptCount, estimate_tokens
from serve_app.common.replica_errors import read_refusal
from serve_app.common.streams import LONGEST_EVENT_BYTES, TokenCount, as_count
from serve_app.gateway.gateway import Gateway
from serve_app.pipeline.handler import Attempt, Demand, Reply
from serve_app.pipeline.request import DialectFields, list_inputs, require_task
from serve_app.pipeline.request_schema import EmbeddingRequest
from serve_app.scheduler.request import ScheduledRequest

_MOST_INPUTS = 2048
_SPECIAL_TOKENS = 4
"""Money is held for this many tokens more in each input, which a tokenizer may add."""
_MOST_ADDED_TOKENS = 256
"""The most tokens that a replica is believed to add to each input, as an instruction before it."""
_FOREIGN_IDS = (
    "token ids mean something only to the tokenizer that made them, and LangChain's are OpenAI's. Send text, "
    "which OpenAIEmbeddings does with check_embedding_ctx_length=False. If the ids are this model's own, add "
    '"own_token_ids": true.'
)
_VECTOR = re.compile(rb'"embedding"\s*:\s*(\[[^\]]*+\]|"[^"]*+")')


class ParsedEmbedding(NamedTuple):
    """A request for embeddings. It holds no parsed part of the input, so a worker process can return it cheaply."""

    model: str
    fields: DialectFields
    identity: bytes
    inputs: int
    input_bytes: int
    input_tokens: int
    """The count is an estimate, which is enough for a model that has no seats."""
    dimensions: int | None
    in_base64: bool


def parse_embedding(content: bytes) -> ParsedEmbedding:
    fields = validate(body := parse_object(content), EmbeddingRequest)
    inputs = list_inputs(fields.input, "input")
    if len(inputs) > _MOST_INPUTS:
        raise invalid_value("input", f"at most {_MOST_INPUTS} in one request.")
    if not fields.own_token_ids and any(isinstance(one, list) for one in inputs):
        raise invalid_value("input", _FOREIGN_IDS)
    return ParsedEmbedding(
        fields.model,
        DialectFields("embeddings", body),
        identity=hashlib.sha256(content).digest(),
        inputs=len(inputs),
        input_bytes=len(orjson.dumps(fields.input)),
        input_tokens=sum(estimate_tokens(one.encode()) if isinstance(one, str) else len(one) for one in inputs),
        dimensions=fields.dimensions,
        in_base64=fields.encoding_format == "base64",
    )


class EmbeddingHandler:
    """Implements `Handler`. The reply gets the whole answer as one chunk, so a run can always begin again."""

    def __init__(self, request: ParsedEmbedding, reply: Reply) -> None:
        self.model, self.identity, self.reply = request.model, request.identity, reply
        self._request = request
        self._count: TokenCount | None = None

    def demand(self, route: Route) -> Demand:
        require_task(route, "embed")
        request = self._request
        most = min(request.input_bytes + _SPECIAL_TOKENS * request.inputs, route.context * request.inputs)
        unsuitable = request.fields.unsuitable(route.replicas)
        return Demand(1, min(request.input_tokens, most), most, most, max_tokens=0, unsuitable=unsuitable)

    async def count_prompt(self, gateway: Gateway, route: Route) -> tuple[Demand, PromptCount]:
        return (demand := self.demand(route)), PromptCount(demand.input_tokens, 1)

    def upstream_request(self, scheduled: ScheduledRequest, cap: int | None) -> tuple[str, bytes]:
        return "embeddings", dump(self._request.fields.for_replica(scheduled.granted_replica))

    async def relay(self, answer: aiohttp.ClientResponse, attempt: Attempt) -> None:
        request, scheduled = self._request, attempt.request
        if answer.status != 200:
            raise await read_refusal(answer, scheduled.granted_replica)
        vectors = _VectorReader(request)
        async for data in answer.content.iter_any():  # Slotbook's embedder sends a space for each batch of a long job.
            vectors.read(data)
            scheduled.stall_detector.note_output(scheduled, now_s := time.monotonic())
            scheduled.stall_detector.expect_output(scheduled, now_s)
        items, claimed = vectors.finish()
        most = request.input_bytes + _MOST_ADDED_TOKENS * request.inputs
        counted = as_count(claimed.get("prompt_tokens") or claimed.get("total_tokens"), most)
        self._count = TokenCount(counted or request.input_tokens, 0, estimated=not counted, delivered=False)
        self.reply.headers = attempt.headers
        await self.reply.add([{"object": "list", "data": items, "model": self.model}])

    async def revise(self, body: bytes, refusal: Invalid) -> bytes | None:
        return None

    def rewind(self, scheduled: ScheduledRequest) -> bool:
        return True

    def count(self) -> TokenCount | None:
        return self._count

    def usage(self) -> Json:
        return dict.fromkeys(("prompt_tokens", "total_tokens"), self._count.input_tokens) if self._count else {}


class _VectorReader:
    """Reads an answer one vector at a time, since parsing a whole one at once can take a second.

    It checks each vector against the request, and raises ValueError for an answer that is not in OpenAI's form.
    """

    def __init__(self, request: ParsedEmbedding) -> None:
        self._request = request
        self._length = 0
        self._vectors: list[bytes] = []
        self._outline = bytearray()
        """The answer so far, with each vector's number in its place."""
        self._unread = b""

    def read(self, data: bytes) -> None:
        unread, end = self._unread + data, 0
        for found in _VECTOR.finditer(unread):
            self._outline += b"%b%d" % (unread[end : found.start(1)], len(self._vectors))
            self._vectors.append(self._checked(orjson.loads(found[1])))
            end = found.end()
        self._unread = unread[end:]
        if len(self._vectors) > self._request.inputs or len(self._outline) + len(self._unread) > LONGEST_EVENT_BYTES:
            raise ValueError("The answer is too long.")

    def finish(self) -> tuple[list[Json], Json]:
        """Returns the items of the answer's `data`, in the order of the inputs, and its usage."""
        outline, inputs = orjson.loads(self._outline + self._unread), range(self._request.inputs)
        indexes = [item.get("index") or 0 for item in outline["data"]]
        places = indexes if any(indexes) else range(len(indexes))  # Some servers do not number their vectors.
        numbers = {place: item["embedding"] for place, item in zip(places, outline["data"], strict=True)}
        if numbers.keys() != set(inputs):
            raise ValueError("The answer has not one vector for each input.")
        items = [{"object": "embedding", "index": at, "embedding": self._vectors[numbers[at]]} for at in inputs]
        return items, usage if isinstance(usage := outline.get("usage"), dict) else {}

    def _checked(self, vector: str | list[float]) -> bytes:
        """Encodes the vector as it was asked for, since many servers know only one form."""
        numbers = array("f", base64.b64decode(vector) if isinstance(vector, str) else vector)
        self._length = self._length or len(numbers)
        if not numbers or len(numbers) != self._length:
            raise ValueError("A vector is empty, or of another length than the first.")
        if self._request.dimensions not in (None, len(numbers)):
            raise unsupported(
                "dimensions", f"this model's vectors have {len(numbers)}, and it cannot change that. Leave it out."
            )
        if self._request.in_base64:
            return encode(base64.b64encode(numbers).decode())
        return encode(numbers.tolist() if isinstance(vector, str) else vector)
