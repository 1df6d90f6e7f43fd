"""The two steps of OpenID Connect. A browser is sent to them, so they answer even a refusal by sending it on."""

import secrets
from typing import Annotated, Any
from urllib.parse import quote, unquote

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import RedirectResponse

from cluster.common.errors import NotFound, Refusal, Unauthenticated
from cluster.config.schema import OidcConfig
from cluster.protocol.callers import sha256
from serve_app.api.control.dependencies import TheGateway, pace
from serve_app.api.sign_in import cookies, routes
from serve_app.api.sign_in.oidc import Attempt, IdentityProvider
from serve_app.gateway.gateway import Gateway

_PATH = f"{routes.PATH}/oidc"
_CONSOLE = "/console"
_ATTEMPT = "slotbook_attempt"
_PAGE = "slotbook_page"
_LONGEST_PAGE = 2000
_ATTEMPT_LASTS_S = 600
# Lax, since the browser comes back from another site.
_OF_ATTEMPT: dict[str, Any] = {"path": _PATH, "httponly": True, "samesite": "lax"}

router = APIRouter(prefix=_PATH, tags=["sign-in"], default_response_class=RedirectResponse)


@router.get("", status_code=303)
async def begin_oidc(
    gateway: TheGateway,
    request: Request,
    page: Annotated[str, Query(description="The console's page to end at: what follows the `#`")] = "",
) -> Response:
    attempt = Attempt.new()
    try:
        url = await _provider(request).where_to_ask(_config(gateway), attempt, _redirect_uri(request))
    except Refusal as refusal:
        return _to_console(page, refusal)
    response, is_secure = RedirectResponse(url, 303), cookies.is_behind_tls(request)
    response.set_cookie(_ATTEMPT, ".".join(attempt), _ATTEMPT_LASTS_S, secure=is_secure, **_OF_ATTEMPT)
    escaped = quote(page, safe="")
    # It outlasts the attempt, so that beginning again after `oidc_expired` still leads to the page.
    response.set_cookie(_PAGE, escaped if len(escaped) <= _LONGEST_PAGE else "", secure=is_secure, **_OF_ATTEMPT)
    return response


@router.get("/callback", status_code=303)
async def finish_oidc(gateway: TheGateway, request: Request, state: str = "", code: str = "") -> Response:
    page = unquote(request.cookies.get(_PAGE, ""))
    try:
        config, attempt = _config(gateway), _attempt(request, state)
        if not code:
            raise Unauthenticated("oidc_refused", "The identity provider did not sign you in.")
        person = await _provider(request).person(config, attempt, _redirect_uri(request), code)
        await pace(gateway, f"changes by {sha256(person.subject)}")
        await gateway.ledger.sign_in_person(config.issuer, person, sha256(secret := secrets.token_urlsafe()))
    except Refusal as refusal:
        return _to_console(page, refusal)
    response = _to_console(page)
    for name in (_ATTEMPT, _PAGE):
        response.delete_cookie(name, **_OF_ATTEMPT)
    cookies.give(request, response, secret)
    return response


def _config(gateway: Gateway) -> OidcConfig:
    if not (config := gateway.snapshot.oidc):
        raise NotFound("oidc_not_configured", "This Slotbook does not offer OpenID Connect. Sign in with a key.")
    return config


def _provider(request: Request) -> IdentityProvider:
    provider: IdentityProvider = request.app.state.identity_provider
    return provider


def _redirect_uri(request: Request) -> str:
    return f"{cookies.public_url(request)}{_PATH}/callback"


def _attempt(request: Request, state: str) -> Attempt:
    """Only the browser that began it can finish it, so nobody can have another signed in as themselves."""
    parts = request.cookies.get(_ATTEMPT, "").split(".")
    if len(parts) != len(Attempt._fields) or not all(parts) or sha256(parts[0]) != sha256(state):
        raise Unauthenticated("oidc_expired", "This sign-in took too long, or was begun elsewhere. Begin again.")
    return Attempt(*parts)


def _to_console(page: str, refusal: Refusal | None = None) -> Response:
    """Anyone can write `page`, so it only ever becomes the fragment, which cannot lead away from the console."""
    query, fragment = f"?error={refusal.code}" if refusal else "", f"#{page}" if page else ""
    return RedirectResponse(f"{_CONSOLE}{query}{fragment}", 303)
