"""These dependencies hand a route its gateway, the ledger's services and the caller, and hold what routes share."""

import asyncio
import gzip
import hashlib
import io
from collections.abc import AsyncIterator
from functools import partial
from typing import Annotated, Any, Generic, Protocol, TypeVar

from fastapi import Depends, Header, Query, Request, Response
from fastapi.responses import StreamingResponse
from fastapi.security import HTTPBearer
from pydantic import AfterValidator, BaseModel, ConfigDict

from cluster.common.errors import Forbidden, RateLimited
from cluster.common.event_loop import in_slices
from cluster.control.common.bodies import BodyFormat
from cluster.control.members.terms import member_name
from cluster.control.registry import Services
from cluster.models.actor import ModelCache
from cluster.protocol.callers import Caller, ChangeContext, RateLimits, sha256
from cluster.runtime.owner import RuntimeOwner
from serve_app.common.labels import as_label
from serve_app.gateway.gateway import Gateway

Item = TypeVar("Item")


class Page(BaseModel, Generic[Item]):
    data: list[Item]
    has_more: bool = False


class Body(BaseModel):
    """Every request body derives from this model, so that a field which is not known is refused."""

    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True)


def _printable(text: str) -> str:
    if not text.isprintable():
        raise ValueError("must not hold control characters")
    return text


Label = Annotated[str, AfterValidator(_printable)]
"""A label is a name or a reason that people will read."""
AnyLabel = Annotated[Annotated[str, AfterValidator(as_label)] | None, Query()]
"""The parameter names a user or a tag, which is shortened as it was in a request."""


MemberName = Annotated[str, AfterValidator(member_name)]


class NodeFinder(Protocol):
    """Some of the operator's commands reach the actors on a node without the ledger, and find them here."""

    async def owner(self, name: str) -> RuntimeOwner: ...

    async def cache(self, owner: str) -> ModelCache: ...


async def _nodes(request: Request) -> Any:
    return request.app.state.nodes


async def _gateway(request: Request) -> Any:
    return request.app.state.gateway


TheNodes = Annotated[NodeFinder, Depends(_nodes)]
TheGateway = Annotated[Gateway, Depends(_gateway)]


async def _services(gateway: TheGateway) -> Services:
    return gateway.ledger.services


async def _caller(request: Request, _for_the_schema: Annotated[object, Depends(HTTPBearer(auto_error=False))]) -> Any:
    return request.scope["caller"]


TheServices = Annotated[Services, Depends(_services)]
AnyCaller = Annotated[Caller, Depends(_caller)]


async def _staff(caller: AnyCaller) -> None:
    if caller.tenant is not None:
        raise Forbidden("operator_key_required", "A tenant's key may not do this.")


STAFF_ONLY = [Depends(_staff)]
"""The guard admits the operator and readers. The application itself keeps a reader from every method but GET."""


async def flush_usage(gateway: TheGateway) -> None:
    """Has every gateway ship its usage, so that a route which shows money counts the runs that have just ended."""
    await gateway.flush_usage()


async def pace(gateway: Gateway, what: str, per_minute: int = 120) -> None:
    """Limits the rate of something that costs its caller nothing, but costs the ledger time or a record."""
    try:
        (await gateway.rate_limiter.acquire_one(what, RateLimits(per_minute), 0)).release(0)
    except RateLimited as refusal:
        message = f"This can be done {per_minute} times a minute. Try again shortly."
        raise RateLimited(refusal.code, message, headers=refusal.headers) from None


async def pace_change(gateway: Gateway, caller: Caller) -> None:
    await pace(gateway, f"changes by {(caller.parent or caller).key}")


async def _origin(
    request: Request, caller: AnyCaller, idempotency_key: Annotated[str | None, Header(max_length=255)] = None
) -> ChangeContext:
    """Returns who asks for a change, with the hashes by which a repeat of its `Idempotency-Key` is known."""
    if not idempotency_key:
        return ChangeContext(caller)
    content = f"{request.method} {request.url.path}?{request.url.query}\n".encode() + await request.body()
    owner = caller.parent.key if caller.member and caller.parent else caller.tenant or ""
    key_sha256 = sha256(f"{owner}\n{idempotency_key}")
    return ChangeContext(caller, key_sha256, hashlib.sha256(content).hexdigest())


Origin = Annotated[ChangeContext, Depends(_origin)]

Confirmation = Annotated[
    str | None,
    Query(max_length=64, description="From its preview. If that has changed, the code is `confirmation_outdated`"),
]
"""The parameter holds a change to what its preview showed."""

OR_CSV: dict[int | str, dict[str, Any]] = {200: {"content": {"text/csv": {}}}}

_CHUNK_BYTES = 256 * 1024
_AT_ONCE = 2


def large_response(body: bytes, format: BodyFormat = "json", name: str = "") -> Response:
    """Sends a body that the ledger compressed, decompressing it in chunks so that this gateway's streams go on.

    `name` is that of the file as which a browser saves CSV.
    """
    chunks = in_slices(iter(partial(gzip.GzipFile(fileobj=io.BytesIO(body)).read, _CHUNK_BYTES), b""), 1)
    headers = {"content-disposition": f'attachment; filename="{name}.csv"'} if format == "csv" else {}
    return StreamingResponse(chunks, media_type="text/csv" if format == "csv" else "application/json", headers=headers)


async def _in_turn(request: Request, caller: AnyCaller) -> AsyncIterator[None]:
    """Lets each tenant have two large answers made at a time, while its further requests wait.

    That bounds the memory that a tenant holds, and its share of the ledger's time.
    """
    turns: dict[str | None, asyncio.Semaphore] = request.app.state.report_turns
    async with turns.setdefault(caller.tenant, asyncio.Semaphore(_AT_ONCE)):
        yield


IN_TURN = Depends(_in_turn, scope="function")  # A turn ends before the body is sent, however slowly it is read.
