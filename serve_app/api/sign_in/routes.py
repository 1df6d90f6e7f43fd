"""The routes that sign a browser in with an API key, sign it out, and tell it who it is.

They are served without authentication, so each route checks for itself what it is given.
"""

import secrets
from contextlib import suppress
from typing import Annotated, Self

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field

from cluster.common.errors import Unauthenticated
from cluster.protocol.callers import Caller, sha256
from cluster.protocol.records import Role
from cluster.protocol.snapshot import Snapshot
from serve_app.api import cookies
from serve_app.api.control.dependencies import Body, TheGateway, pace_change
from serve_app.gateway.gateway import Gateway
from serve_app.pipeline.authorise import authenticate, caller_with

PATH = "/api/v1/sign-in"

router = APIRouter(prefix=PATH, tags=["sign-in"])


class SignInBody(Body):
    key: Annotated[str, Field(min_length=1, max_length=4096)]


class CallerView(BaseModel):
    role: Role
    tenant: str | None
    key: str = Field(description="The id of the key as which the caller acts")
    name: str | None = Field(description="The name of that key")
    restricted: bool = Field(description="Whether the key may act only on itself and on what it made")
    may_change: bool = Field(description="False for a reader, and for everyone on a read-only server")
    may_make_keys: bool

    @classmethod
    def of(cls, caller: Caller, snapshot: Snapshot) -> Self:
        may_change = not caller.is_reader and not snapshot.read_only
        return cls(
            role=caller.role,
            tenant=caller.tenant,
            key=caller.key,
            name=caller.name,
            restricted=caller.is_restricted,
            may_change=may_change,
            may_make_keys=may_change and (not caller.tenant or (snapshot.config.made_keys > 0 and not caller.parent)),
        )


class SignInView(BaseModel):
    oidc: bool = Field(description="Whether OpenID Connect is offered")
    caller: CallerView | None

    @classmethod
    def of(cls, gateway: Gateway, caller: Caller | None) -> Self:
        snapshot = gateway.snapshot
        return cls(oidc=snapshot.oidc is not None, caller=caller and CallerView.of(caller, snapshot))


@router.get("")
async def who_is_asking(gateway: TheGateway, request: Request) -> SignInView:
    secret = cookies.sign_in_secret(dict(request.headers.raw))
    with suppress(Unauthenticated):
        return SignInView.of(gateway, authenticate(gateway, request.headers.get("authorization", ""), secret))
    return SignInView.of(gateway, None)


@router.post("")
async def sign_in(gateway: TheGateway, request: Request, response: Response, body: SignInBody) -> SignInView:
    """Signs a browser in with a key, and sets the cookie.

    The body must be JSON, which another site's page cannot send, so such a page cannot sign its visitors in to an
    account of its own.
    """
    await pace_change(gateway, caller_with(gateway, gateway.snapshot, body.key))
    secret = secrets.token_urlsafe()
    caller = await gateway.ledger.services.sign_ins.with_key(sha256(body.key), sha256(secret))
    await _end_current_sign_in(gateway, request)
    cookies.set_sign_in(request, response, secret)
    return SignInView.of(gateway, caller)


@router.delete("")
async def sign_out(gateway: TheGateway, request: Request, response: Response) -> SignInView:
    if cookies.NAME in request.cookies:
        cookies.require_same_origin(dict(request.headers.raw))
    await _end_current_sign_in(gateway, request)
    cookies.delete_sign_in(request, response)
    return SignInView.of(gateway, None)


async def _end_current_sign_in(gateway: Gateway, request: Request) -> None:
    """Ends the sign-in that the request's cookie names, if there is one."""
    if current := gateway.snapshot.sign_ins.get(hashed := sha256(request.cookies.get(cookies.NAME, ""))):
        await gateway.ledger.services.sign_ins.sign_out(current.caller, hashed)
    elif cookies.NAME in request.cookies:
        # A gateway that is cut off from the ledger may just not have heard of this sign-in.
        gateway.require_contact()
