"""What routes are handed: the gateway, the ledger and the caller."""

import hashlib
from typing import Annotated, Generic, Protocol, TypeVar

from fastapi import Depends, Header, Request
from fastapi.security import HTTPBearer
from pydantic import AfterValidator, BaseModel, ConfigDict

from cluster.common.errors import Forbidden, RateLimited
from cluster.control.actor import services_of
from cluster.control.registry import Services
from cluster.models.actor import ModelCache
from cluster.protocol.callers import Caller, ChangeContext, RateLimits, sha256
from cluster.runtime.owner import RuntimeOwner
from serve_app.gateway.gateway import Gateway

Item = TypeVar("Item")


class Page(BaseModel, Generic[Item]):
    data: list[Item]
    has_more: bool = False


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True)


def _printable(text: str) -> str:
    if not text.isprintable():
        raise ValueError("must not hold control characters")
    return text


Label = Annotated[str, AfterValidator(_printable)]


class Nodes(Protocol):
    """The actors that the operator's commands reach without the ledger."""

    async def owner(self, name: str) -> RuntimeOwner: ...

    async def cache(self, owner: str) -> ModelCache: ...


async def _nodes(request: Request) -> Nodes:
    nodes: Nodes = request.app.state.nodes
    return nodes


async def _gateway(request: Request) -> Gateway:
    gateway: Gateway = request.app.state.gateway
    return gateway


TheNodes = Annotated[Nodes, Depends(_nodes)]
TheGateway = Annotated[Gateway, Depends(_gateway)]


async def _services(gateway: TheGateway) -> Services:
    return services_of(gateway.ledger)


async def _caller(
    request: Request, _for_the_schema: Annotated[object, Depends(HTTPBearer(auto_error=False))]
) -> Caller:
    caller: Caller = request.scope["caller"]
    return caller


TheServices = Annotated[Services, Depends(_services)]
AnyCaller = Annotated[Caller, Depends(_caller)]


async def _staff(caller: AnyCaller) -> None:
    if caller.tenant is not None:
        raise Forbidden("operator_key_required", "A tenant's key may not do this.")


STAFF_ONLY = [Depends(_staff)]
"""The operator, and readers. The application itself keeps a reader from every method but GET."""


async def flush_usage(gateway: TheGateway) -> None:
    """For a route that shows money, so that it counts the runs that have just ended."""
    await gateway.flush_usage()


async def pace(gateway: Gateway, what: str, per_minute: int = 120) -> None:
    """For what costs its caller nothing, and the ledger time or a record."""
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
    if not idempotency_key:
        return ChangeContext(caller)
    content = hashlib.sha256(
        f"{request.method} {request.url.path}?{request.url.query}\n".encode() + await request.body()
    )
    return ChangeContext(caller, sha256(f"{caller.tenant or ''}\n{idempotency_key}"), content.hexdigest())


Origin = Annotated[ChangeContext, Depends(_origin)]
