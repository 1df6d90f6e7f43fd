"""Serves /v1/rerank, and /v2/rerank, which Cohere's newer client calls. Each takes the fields of both."""

from dataclasses import dataclass
from typing import Literal

from fastapi import APIRouter
from pydantic import BaseModel, Field

from cluster.common.chunks import Json
from serve_app.api.openai.shapes import InputUsage
from serve_app.api.protocol import ApiProtocol, ClientCall, PoolingReply, RunRoute
from serve_app.pipeline.request_schema import RerankRequest
from serve_app.pipeline.rerank import RerankHandler, parse_rerank
from serve_app.pipeline.run import Run

_EXAMPLE = {"model": "reranker", "query": "Which animals purr?", "documents": ["Dogs bark.", "Cats purr."]}


class RerankResult(BaseModel):
    index: int = Field(description="The document's place in the request")
    relevance_score: float
    document: Json | None = Field(default=None, description="Only with `return_documents`")


class Ranking(BaseModel):
    id: str
    model: str
    results: list[RerankResult] = Field(description="The most relevant comes first")
    truncated: Literal[True] | None = Field(default=None, description="A document was cut to fit beside the query")
    usage: InputUsage
    meta: Json = Field(description="The tokens again, where Cohere's clients look for them")


class CohereProtocol(ApiProtocol):
    run_routes = (
        RunRoute("/v1/rerank", "rerank", RerankRequest, _EXAMPLE, Ranking),
        RunRoute("/v2/rerank", "rerank_v2", RerankRequest, _EXAMPLE, Ranking),
    )
    router = APIRouter()

    async def serve(self, call: ClientCall) -> None:
        request = await call.body.parse(parse_rerank, await call.body.read())
        reply = RankingReply(call.send, call.options.run_id)
        handler = RerankHandler(request, self.gateway.cache_salt(call.caller), reply)
        await Run(self.gateway, call.caller, handler, call.options).serve(call.receive)


@dataclass
class RankingReply(PoolingReply):
    request_id: str

    def whole(self, usage: Json) -> Json:
        tokens = {"input_tokens": usage["prompt_tokens"]}
        self.answer |= {"id": self.request_id, "meta": {"billed_units": tokens, "tokens": tokens}}
        return super().whole(usage)
