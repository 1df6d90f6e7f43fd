"""The routes that sign a browser in with an API key or by OpenID Connect, sign it out, and tell it who it is.

They are served without authentication, so each route checks for itself what it is given.
"""

import secrets
from contextlib import suppress
from typing import Annotated, Any, Self
from urllib.parse import quote, unquote

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import RedirectResponse
from pydantic import BaseModel, Field

from cluster.common.errors import NotFound, Refusal, Unauthenticated
from cluster.config.schema import OidcConfig
from cluster.protocol.callers import Caller, sha256
from cluster.protocol.records import Role
from cluster.protocol.snapshot import Snapshot
from serve_app.api import cookies
from serve_app.api.control.dependencies import Body, TheGateway, pace, pace_change
from serve_app.api.sign_in.oidc import SignInAttempt
from serve_app.gateway.gateway import Gateway
from serve_app.pipeline.authorise import authenticate, caller_with, keys_in

PATH = "/api/v1/sign-in"
_OIDC_PATH = f"{PATH}/oidc"
_CONSOLE = "/console"
_ATTEMPT_COOKIE = "slotbook_attempt"
_PAGE_COOKIE = "slotbook_page"
_MAX_PAGE_LENGTH = 2000
_ATTEMPT_TTL_S = 600
# SameSite must be lax for these two cookies, since the browser comes back from another site.
_COOKIE_OPTIONS: dict[str, Any] = {"path": _OIDC_PATH, "httponly": True, "samesite": "lax"}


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
    may_book: bool
    member: str | None
    sees_all: bool = Field(description="False for a member who is no admin")
    acts_as: str = Field(description="A restricted key may act on what has this among its `owner_keys`")

    @classmethod
    def of(cls, caller: Caller, snapshot: Snapshot) -> Self:
        may_change = not caller.is_reader and not snapshot.read_only
        may_be_a_maker = snapshot.config.made_keys > 0 and (not caller.parent or caller.acts_as_member)
        return cls(
            role=caller.role,
            tenant=caller.tenant,
            key=caller.key,
            name=caller.name,
            restricted=caller.is_restricted,
            may_change=may_change,
            may_make_keys=may_change and (not caller.tenant or may_be_a_maker),
            may_book=may_change and caller.may_book,
            member=caller.member,
            sees_all=not caller.only_member,
            acts_as=caller.acts_as,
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
        return SignInView.of(gateway, authenticate(gateway, keys_in(dict(request.headers.raw)), secret))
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


# OpenID Connect has two routes: one sends the browser to the provider, and the other takes it back. A browser navigates
# to them, so even a refusal is answered with a redirect to the console, which shows it.


@router.get("/oidc", status_code=303, response_class=RedirectResponse)
async def begin_oidc(
    gateway: TheGateway,
    request: Request,
    page: Annotated[str, Query(description="The console's page to end at: what follows the `#`")] = "",
) -> Response:
    attempt, provider = SignInAttempt.new(), request.app.state.identity_provider
    try:
        url = await provider.authorization_url(_oidc_config(gateway), attempt, _redirect_uri(request))
    except Refusal as refusal:
        return _to_console(page, refusal)
    response, is_secure = RedirectResponse(url, 303), cookies.is_behind_tls(request)
    response.set_cookie(_ATTEMPT_COOKIE, ".".join(attempt), _ATTEMPT_TTL_S, secure=is_secure, **_COOKIE_OPTIONS)
    escaped = quote(page, safe="")
    kept_page = escaped if len(escaped) <= _MAX_PAGE_LENGTH else ""
    # This cookie outlasts the attempt, so that starting again after `oidc_expired` still leads to the page.
    response.set_cookie(_PAGE_COOKIE, kept_page, secure=is_secure, **_COOKIE_OPTIONS)
    return response


@router.get("/oidc/callback", status_code=303, response_class=RedirectResponse)
async def finish_oidc(gateway: TheGateway, request: Request, state: str = "", code: str = "") -> Response:
    page, provider = unquote(request.cookies.get(_PAGE_COOKIE, "")), request.app.state.identity_provider
    try:
        config, attempt = _oidc_config(gateway), _attempt_in_cookie(request, state)
        if not code:
            raise Unauthenticated("oidc_refused", "The identity provider did not sign you in.")
        person = await provider.fetch_person(config, attempt, _redirect_uri(request), code)
        await pace(gateway, f"changes by {sha256(person.subject)}")
        secret = secrets.token_urlsafe()
        await gateway.ledger.services.sign_ins.with_oidc(config.issuer, person, sha256(secret))
    except Refusal as refusal:
        return _to_console(page, refusal)
    response = _to_console(page)
    for name in (_ATTEMPT_COOKIE, _PAGE_COOKIE):
        response.delete_cookie(name, **_COOKIE_OPTIONS)
    cookies.set_sign_in(request, response, secret)
    return response


def _oidc_config(gateway: Gateway) -> OidcConfig:
    if not (config := gateway.snapshot.oidc):
        raise NotFound("oidc_not_configured", "This Slotbook does not offer OpenID Connect. Sign in with a key.")
    return config


def _redirect_uri(request: Request) -> str:
    return f"{cookies.public_url(request)}{_OIDC_PATH}/callback"


def _attempt_in_cookie(request: Request, state: str) -> SignInAttempt:
    """Returns the attempt that this browser began, if it is the one that `state` names.

    Only the browser that began an attempt can finish it, so nobody can trick another person into being signed in to the
    attacker's account.
    """
    parts = request.cookies.get(_ATTEMPT_COOKIE, "").split(".")
    if len(parts) != len(SignInAttempt._fields) or not all(parts) or sha256(parts[0]) != sha256(state):
        raise Unauthenticated("oidc_expired", "This sign-in took too long, or was begun elsewhere. Begin again.")
    return SignInAttempt(*parts)


def _to_console(page: str, refusal: Refusal | None = None) -> Response:
    """Redirects to the console. Anyone can choose `page`, so it only becomes the fragment, which leads nowhere else."""
    query, fragment = f"?error={refusal.code}" if refusal else "", f"#{page}" if page else ""
    return RedirectResponse(f"{_CONSOLE}{query}{fragment}", 303)
