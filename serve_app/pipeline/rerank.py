"""Parses a request to rank documents against a query, and checks the scores that come back. Both are Cohere's."""

import hashlib
from collections.abc import AsyncIterator
from dataclasses import dataclass

import orjson

from cluster.common.chunks import Json
from serve_app.common.bodies import encode, parse_object, validate
from serve_app.common.errors import invalid_value, unsupported
from serve_app.common.prompts import estimate_tokens
from serve_app.pipeline.pooling import MOST_INPUTS, PoolingHandler, PoolingRequest
from serve_app.pipeline.request import DialectFields
from serve_app.pipeline.request_schema import RerankRequest

_LONGEST_QUERY_BYTES = 16 * 1024
"""An engine tokenizes the query once for each document."""
_MOST_PAIR_SIZE = 1 << 27
"""To cut a pair, vLLM's tokenizer takes up to 5 bytes of memory for each of these: the product of the two lengths."""
_ESCAPED, _RESULT_BYTES, _ENVELOPE_BYTES = 6, 512, 64 * 1024
"""Many servers send each document back, in JSON that may take six bytes for one."""


@dataclass
class ParsedRerank(PoolingRequest):
    top_n: int
    returned: list[bytes]
    """Each document as JSON, if the client wants them back."""


def parse_rerank(content: bytes) -> ParsedRerank:
    fields = validate(body := parse_object(content), RerankRequest)
    if len(fields.documents) > MOST_INPUTS:
        raise invalid_value("documents", f"at most {MOST_INPUTS} in one request.")
    if (fields.max_chunks_per_doc or 1) > 1:
        raise unsupported("max_chunks_per_doc", "Slotbook cuts a long document. Split it yourself, and leave this out.")
    if body.get("chat_template_kwargs"):
        raise unsupported("chat_template_kwargs", "Slotbook does not support it for reranking. Use instruction.")
    texts = [_text_of(document, fields.rank_fields or ["text"]) for document in fields.documents]
    query, encoded = fields.query.encode(), [text.encode() for text in texts]
    if len(query) > _LONGEST_QUERY_BYTES:
        raise invalid_value("query", f"at most {_LONGEST_QUERY_BYTES} bytes.")
    if (longest := max(map(len, encoded))) > (most := _MOST_PAIR_SIZE // len(query)):
        raise invalid_value("documents", f"beside a query this long, each may have {most} bytes. Split them.")
    if longest < (fields.max_tokens_per_doc or 0):  # It would cut nothing. LangChain always sends it.
        del body["max_tokens_per_doc"]
    top_n = min(fields.top_n or len(texts), len(texts))
    returned = fields.documents if fields.return_documents else []
    return ParsedRerank(
        fields.model,
        DialectFields("rerank", body | {"documents": texts, "top_n": top_n}),
        identity=hashlib.sha256(content).digest(),
        inputs=len(texts),
        input_bytes=(len(query) + len((fields.instruction or "").encode())) * len(texts) + sum(map(len, encoded)),
        input_tokens=estimate_tokens(query) * len(texts) + sum(map(estimate_tokens, encoded)),
        top_n=top_n,
        returned=[encode({"text": one} if isinstance(one, str) else one) for one in returned],
    )


def _text_of(document: str | Json, rank_fields: list[str]) -> str:
    """Returns what the model reads. Of an object that is its one field to rank by, or a line for each of several."""
    if isinstance(document, str):
        return document
    values = {name: document[name] for name in rank_fields if name in document}
    if not values or not all(isinstance(value, str) for value in values.values()):
        raise invalid_value("documents", "give texts, or objects that have text in `text` or in their rank_fields.")
    return "\n".join(f"{name}: {value}" if len(rank_fields) > 1 else value for name, value in values.items())


class RerankHandler(PoolingHandler):
    task = endpoint = "rerank"
    _request: ParsedRerank

    async def _read(self, parts: AsyncIterator[bytes]) -> tuple[Json, Json]:
        request, content = self._request, bytearray()
        async for part in parts:
            content += part if content else part.lstrip()
            if len(content) > _ESCAPED * request.input_bytes + _RESULT_BYTES * request.inputs + _ENVELOPE_BYTES:
                raise ValueError("The answer is too long.")
        answer = orjson.loads(content)
        scores = {result["index"]: result["relevance_score"] for result in answer["results"]}
        if len(scores) < request.top_n or not all(type(at) is int and 0 <= at < request.inputs for at in scores):
            raise ValueError("The answer lacks a document, or has one that was not sent.")
        best = sorted(scores, key=lambda at: (-scores[at], at))[: request.top_n]
        results: list[Json] = [{"index": at, "relevance_score": scores[at]} for at in best]
        if request.returned:
            results = [result | {"document": request.returned[result["index"]]} for result in results]
        return {"results": results}, answer
