"""These routes show the records of recent requests. Each node keeps its own, so a gateway asks all the others."""

import asyncio
from contextlib import suppress
from datetime import datetime
from itertools import compress
from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import BaseModel, Field, TypeAdapter, computed_field

from cluster.common.errors import NotFound, Refusal, Unavailable
from cluster.common.event_loop import in_slices
from cluster.common.units import Duration, Time, format_duration
from cluster.config.section import ANY_CASE
from cluster.protocol.callers import Caller
from cluster.protocol.heartbeat import Peer, node_of_gateway
from cluster.protocol.records import Tier
from serve_app.api.control.dependencies import IN_TURN, AnyCaller, AnyLabel, MemberName, Page, TheGateway
from serve_app.common.request_record import AttemptRecord, RequestOutcome, request_id_for
from serve_app.gateway.gateway import Gateway
from serve_app.metrics.request_log import RequestQuery

router = APIRouter(tags=["requests"], dependencies=[IN_TURN])

_PEERS_WITHIN_S = 5


class Fallback(BaseModel):
    model: str
    error: str


class RequestView(BaseModel):
    """Every field has a default, since a record may come from another release."""

    id: str
    at: datetime = Field(description="When it arrived. Times in seconds are counted from then")
    endpoint: str
    gateway: str | None = Field(default=None, description="The node that it came through")
    outcome: RequestOutcome
    status: int | None = Field(default=None, description="The HTTP status, or that of a stream's error event")
    error: str | None = Field(default=None, description="The error's code. Its message may quote text, and is not kept")
    tenant: str | None = None
    key: str | None = Field(default=None, description="Null if its key was missing, wrong or expired")
    key_name: str | None = None
    member: str | None = None
    user: str = ""
    tags: list[str] = []
    requested_model: str | None = Field(default=None, description="The name that the client sent")
    model: str | None = Field(default=None, description="The model that answered, or was last tried")
    fallbacks: list[Fallback] = Field(default=[], description="The models that were given up before that one")
    tier: Tier | None = None
    booking: str | None = None
    overflow: str | None = Field(default=None, description="Why its tenant's seat did not take it")
    attempts: list[AttemptRecord] = Field(default=[], description="Each wait for slots, and the time in them")
    first_token_s: float | None = None
    duration_s: float = 0
    tokens_per_s: float | None = None
    paused_s: float = Field(default=0, description="Lost between attempts, after a preemption or a failure")
    slow_reader_s: float = Field(default=0, description="Spent waiting for the client to read")
    max_tokens: int | None = None
    input_tokens: int = 0
    cached_input_tokens: int = 0
    output_tokens: int = 0
    estimated: bool = Field(default=False, description="The replica gave no counts of tokens")
    charged_nanos: int = 0
    response_id: str | None = Field(default=None, description="Of a request to /v1/responses")
    trace_id: str | None = None

    @computed_field(description="Those that it was sent to, in order")  # type: ignore[prop-decorator]
    @property
    def replicas(self) -> list[str]:
        return [attempt.replica for attempt in self.attempts if attempt.replica]

    @computed_field(description="All its waits for slots together")  # type: ignore[prop-decorator]
    @property
    def queue_s(self) -> float:
        return sum(map(_waited_s, self.attempts))

    @computed_field(description="That of its longest wait")  # type: ignore[prop-decorator]
    @property
    def queue_reason(self) -> str:
        waits = [attempt for attempt in self.attempts if attempt.queue_reason != "none"]
        return max(waits, key=_waited_s).queue_reason if waits else "none"


class RequestPage(Page[RequestView]):
    unreachable: list[str] = Field(description="These nodes did not answer, so their requests are missing")


_RECORDS = TypeAdapter(list[RequestView])


@router.get("/requests")
async def list_requests(
    gateway: TheGateway,
    caller: AnyCaller,
    id: Annotated[str | None, Query(description="An x-request-id, which a client may have sent more than once")] = None,
    tenant: str | None = None,
    key: str | None = None,
    member: MemberName | None = None,
    model: Annotated[str | None, Query(description="The one that was asked for, or the one that answered")] = None,
    user: AnyLabel = None,
    tag: AnyLabel = None,
    outcome: Annotated[RequestOutcome | None, ANY_CASE] = None,
    status: Annotated[int | None, Query(ge=100, le=599)] = None,
    slower_than: Annotated[Duration | None, Query(description="It took longer than this in all")] = None,
    first_token_after: Annotated[Duration | None, Query(description="Its first token took longer than this")] = None,
    since: Time | None = None,
    before: Annotated[Time | None, Query(description="For the next page, give the last `at` of this one")] = None,
    limit: Annotated[int, Query(ge=1, le=200)] = 50,
) -> RequestPage:
    query = RequestQuery(
        limit=limit + 1,
        id=id and _as_stored(id),
        tenant=caller.scope(tenant, for_members=True),
        key=key,
        member=caller.member_scope(member),
        model=model,
        user=user,
        tag=tag,
        outcome=outcome,
        status=status,
        slower_than_s=slower_than and slower_than.total_seconds(),
        first_token_after_s=first_token_after and first_token_after.total_seconds(),
        since=since,
        before=before,
    )
    found, unreachable = await _search(gateway, caller, query)
    return RequestPage(data=found[:limit], has_more=len(found) > limit, unreachable=unreachable)


@router.get("/requests/{id:path}")
async def get_request(gateway: TheGateway, caller: AnyCaller, id: str) -> RequestView:
    """The newest request that had this `x-request-id`."""
    found, unreachable = await _search(gateway, caller, RequestQuery(limit=1, id=_as_stored(id), tenant=caller.tenant))
    if found:
        return found[0]
    if unreachable:
        message = f"The request may have come through {', '.join(unreachable[:5])}, which does not answer. Try again."
        raise Unavailable("node_unreachable", message)
    kept_for = format_duration(gateway.snapshot.config.keep_requests_for)
    message = f"This key can see no request with the id {id[:80]!r}. Requests are kept for at most {kept_for}."
    raise NotFound("request_not_found", message)


async def _search(gateway: Gateway, caller: Caller, query: RequestQuery) -> tuple[list[RequestView], list[str]]:
    """Returns the records that the caller may see, the newest first, and the nodes that did not answer."""
    query.owner = caller.acts_as if caller.is_restricted else None
    body, directory = query.model_dump_json(exclude_none=True).encode(), gateway.directory

    async def ask(peer: Peer) -> bytes | None:
        with suppress(Refusal):
            return await gateway.peers.call(peer, "requests", body, _PEERS_WITHIN_S)
        return None

    peers = [peer for peer in directory.peers.values() if peer.gateway != gateway.id]
    nodes = [directory.node, *(peer.retired_from or node_of_gateway(peer.node) for peer in peers)]
    answers = await asyncio.gather(gateway.request_log.search(query), *map(ask, peers))
    found: dict[tuple[datetime, str], RequestView] = {}  # During an upgrade, a node's two gateways read one file.
    async for node, answer in in_slices(zip(nodes, answers, strict=True), 1):
        for record in _RECORDS.validate_json(answer or b"[]"):
            found[record.at, record.id], record.gateway = record, node
    answered = compress(nodes, answers)
    return [found[at_and_id] for at_and_id in sorted(found, reverse=True)], sorted({*nodes} - {*answered})


def _as_stored(given: str) -> str:
    return request_id_for(given.strip().encode(errors="replace"))


def _waited_s(attempt: AttemptRecord) -> float:
    return (attempt.ended_s if attempt.started_s is None else attempt.started_s) - attempt.queued_s
