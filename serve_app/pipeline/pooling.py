"""What embedding and reranking share: a model reduces each input of a request to one result, in one whole answer."""

import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import ClassVar

from cluster.common.chunks import Json
from cluster.common.errors import Invalid
from cluster.config.models import Task
from cluster.engines.dialects.adapter import Endpoint
from cluster.engines.dialects.registry import DIALECT_ADAPTERS
from cluster.protocol.snapshot import Replica, Route
from serve_app.common.bodies import dump
from serve_app.common.prompts import PromptCount
from serve_app.common.replica_errors import read_refusal
from serve_app.common.reply import Reply
from serve_app.common.streams import TokenCount, as_count
from serve_app.common.upstream_response import UpstreamResponse
from serve_app.gateway.gateway import Gateway
from serve_app.pipeline.handler import Attempt, Demand
from serve_app.pipeline.request import DialectFields, require_task
from serve_app.scheduler.request import ScheduledRequest

MOST_INPUTS = 2048
_SPECIAL_TOKENS = 4
"""Money is held for this many tokens more in each input, which a tokenizer may add."""
_MOST_ADDED_TOKENS = 256
"""The most tokens that a replica is believed to add to each input, as an instruction before it."""


@dataclass
class PoolingRequest:
    """A request that holds no parsed part of its input, so that a worker process can return it cheaply."""

    model: str
    fields: DialectFields
    identity: bytes
    inputs: int
    input_bytes: int
    input_tokens: int
    """The count is an estimate, which is enough for a model that has no seats."""
    is_text: bool = field(default=True, kw_only=True)
    """Token ids are never cut, since nothing says which of them are the special ones that must stay."""


class PoolingHandler(ABC):
    """Implements `Handler`. The reply gets the whole answer as one chunk, so a run can always begin again."""

    task: ClassVar[Task]
    endpoint: ClassVar[Endpoint]

    _gateway: Gateway
    _replica: Replica
    _fields: Json
    """The body of the current attempt."""

    def __init__(self, request: PoolingRequest, cache_salt: str, reply: Reply) -> None:
        self.model, self.identity, self.reply = request.model, request.identity, reply
        self.labels = request.fields.labels
        self._request, self._cache_salt = request, cache_salt
        self._count: TokenCount | None = None
        self._is_truncated = False
        self._answering = request.model

    @abstractmethod
    async def _read(self, parts: AsyncIterator[bytes]) -> tuple[Json, Json]:
        """Checks an answer, and returns the results for the client and the answer's other fields."""

    def demand(self, route: Route) -> Demand:
        require_task(route, self.task)
        request = self._request
        most = min(request.input_bytes + _SPECIAL_TOKENS * request.inputs, route.context * request.inputs)
        unsuitable = request.fields.unsuitable(route.replicas)
        return Demand(1, min(request.input_tokens, most), most, most, max_tokens=0, unsuitable=unsuitable)

    async def count_prompt(self, gateway: Gateway, route: Route) -> tuple[Demand, PromptCount]:
        self._gateway = gateway
        return (demand := self.demand(route)), PromptCount(demand.input_tokens, 1)

    def upstream_request(self, scheduled: ScheduledRequest, cap: int | None) -> tuple[str, bytes]:
        self._replica, self._is_truncated = scheduled.granted_replica, False
        has_salt = DIALECT_ADAPTERS[self._replica.dialect].has_cache_salt
        salt = {"cache_salt": self._replica.own_salt(self._cache_salt)} if has_salt else {}
        self._fields = self._request.fields.for_replica(self._replica) | salt
        return self.endpoint, dump(self._fields)

    async def revise(self, body: bytes, refusal: Invalid) -> bytes | None:
        """Has the replica cut input that it found too long.

        vLLM does not say whether it has cut anything, so it is asked to only after it has refused the input whole.
        """
        adapter = DIALECT_ADAPTERS[self._replica.dialect]
        may_cut = self._request.is_text and not adapter.truncation_fields.keys() <= self._fields.keys()
        if (idle := adapter.limit_beyond_context(refusal.message)) in self._fields:
            del self._fields[idle]
        elif may_cut and refusal.code == "context_length_exceeded":
            self._fields |= adapter.truncation_fields
            self._is_truncated = True
        else:
            return None
        return dump(self._fields)

    async def relay(self, answer: UpstreamResponse, attempt: Attempt) -> None:
        if answer.status != 200:
            raise await read_refusal(answer, self._replica)
        results, rest = await self._read(_parts_of(answer, attempt.request))
        request, claimed = self._request, usage if isinstance(usage := rest.get("usage"), dict) else {}
        most = request.input_bytes + _MOST_ADDED_TOKENS * request.inputs
        counted = as_count(claimed.get("prompt_tokens") or claimed.get("total_tokens"), most)
        estimate = request.input_tokens
        if (replica := self._replica).is_untrusted:
            body = dump(self._fields | {"longest": replica.context})
            counted = await self._gateway.tokenizers.count_body(replica, self._cache_salt, body)
            estimate = min(estimate, (replica.context or estimate) * request.inputs)
        self._count = TokenCount(counted or estimate, 0, estimated=not counted, delivered=False)
        # A provider may cut input and not say so. The answer therefore never claims that nothing was cut.
        truncated = {"truncated": True} if self._is_truncated or rest.get("truncated") is True else {}
        self.reply.headers = attempt.headers
        await self.reply.add([results | {"model": self._answering} | truncated])

    def rewind(self, scheduled: ScheduledRequest) -> bool:
        return True

    def begin_again(self, model: str, route: Route) -> None:
        self._answering = model

    def count(self) -> TokenCount | None:
        return self._count

    def attempt_count(self) -> TokenCount:
        return self._count or TokenCount(self._request.input_tokens, 0, estimated=True, delivered=False)

    def usage(self) -> Json:
        return dict.fromkeys(("prompt_tokens", "total_tokens"), self._count.input_tokens) if self._count else {}


async def _parts_of(answer: UpstreamResponse, scheduled: ScheduledRequest) -> AsyncIterator[bytes]:
    """Takes each part for a sign of life. Slotbook's embedder sends a space for each batch of a long job."""
    while part := await answer.read():
        scheduled.stall_detector.note_output(scheduled, now_s := time.monotonic())
        scheduled.stall_detector.expect_output(scheduled, now_s)
        yield part
