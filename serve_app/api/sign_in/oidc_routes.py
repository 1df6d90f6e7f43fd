"""The two routes of OpenID Connect: one sends the browser to the provider, and the other takes it back.

A browser navigates to these routes, so even a refusal is answered with a redirect to the console, which shows it.
"""

import secrets
from typing import Annotated, Any
from urllib.parse import quote, unquote

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import RedirectResponse

from cluster.common.errors import NotFound, Refusal, Unauthenticated
from cluster.config.schema import OidcConfig
from cluster.protocol.callers import sha256
from serve_app.api import cookies
from serve_app.api.control.dependencies import TheGateway, pace
from serve_app.api.sign_in import routes
from serve_app.api.sign_in.oidc import SignInAttempt
from serve_app.gateway.gateway import Gateway

_PATH = f"{routes.PATH}/oidc"
_CONSOLE = "/console"
_ATTEMPT_COOKIE = "slotbook_attempt"
_PAGE_COOKIE = "slotbook_page"
_MAX_PAGE_LENGTH = 2000
_ATTEMPT_TTL_S = 600
# SameSite must be lax for these two cookies, since the browser comes back from another site.
_COOKIE_OPTIONS: dict[str, Any] = {"path": _PATH, "httponly": True, "samesite": "lax"}

router = APIRouter(prefix=_PATH, tags=["sign-in"], default_response_class=RedirectResponse)


@router.get("", status_code=303)
async def begin_oidc(
    gateway: TheGateway,
    request: Request,
    page: Annotated[str, Query(description="The console's page to end at: what follows the `#`")] = "",
) -> Response:
    attempt, provider = SignInAttempt.new(), request.app.state.identity_provider
    try:
        url = await provider.authorization_url(_config(gateway), attempt, _redirect_uri(request))
    except Refusal as refusal:
        return _to_console(page, refusal)
    response, is_secure = RedirectResponse(url, 303), cookies.is_behind_tls(request)
    response.set_cookie(_ATTEMPT_COOKIE, ".".join(attempt), _ATTEMPT_TTL_S, secure=is_secure, **_COOKIE_OPTIONS)
    escaped = quote(page, safe="")
    kept_page = escaped if len(escaped) <= _MAX_PAGE_LENGTH else ""
    # This cookie outlasts the attempt, so that starting again after `oidc_expired` still leads to the page.
    response.set_cookie(_PAGE_COOKIE, kept_page, secure=is_secure, **_COOKIE_OPTIONS)
    return response


@router.get("/callback", status_code=303)
async def finish_oidc(gateway: TheGateway, request: Request, state: str = "", code: str = "") -> Response:
    page, provider = unquote(request.cookies.get(_PAGE_COOKIE, "")), request.app.state.identity_provider
    try:
        config, attempt = _config(gateway), _attempt_in_cookie(request, state)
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


def _config(gateway: Gateway) -> OidcConfig:
    if not (config := gateway.snapshot.oidc):
        raise NotFound("oidc_not_configured", "This Slotbook does not offer OpenID Connect. Sign in with a key.")
    return config


def _redirect_uri(request: Request) -> str:
    return f"{cookies.public_url(request)}{_PATH}/callback"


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
