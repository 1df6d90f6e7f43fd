"""The cookie of a sign-in: a random secret, which the ledger knows only by its hash."""

from collections.abc import Mapping

from starlette.requests import Request, cookie_parser
from starlette.responses import Response

from cluster.common.errors import Forbidden
from cluster.ledger.decisions.sign_ins import LASTS

NAME = "slotbook_sign_in"

Headers = Mapping[bytes, bytes]


def secret_in(headers: Headers) -> str | None:
    """A key comes before a cookie. Another scheme than Bearer is meant for a proxy in front."""
    if b"cookie" not in headers or headers.get(b"authorization", b"")[:6].lower() == b"bearer":
        return None
    return cookie_parser(headers[b"cookie"].decode("latin-1")).get(NAME)


def require_own_page(headers: Headers) -> None:
    """No other origin's page can add a header without leave, which Slotbook never gives.

    SameSite alone would trust every port of this host, and every host of this domain.
    """
    if headers.get(b"x-slotbook-console") != b"1" or headers.get(b"sec-fetch-site", b"same-origin") != b"same-origin":
        message = "With a sign-in, a change must come from Slotbook's own pages, with `x-slotbook-console: 1`."
        raise Forbidden("cross_site_request", message)


def public_url(request: Request) -> str:
    """Where clients reach Slotbook, which behind a proxy is not where it listens."""
    configured: str | None = request.app.state.gateway.snapshot.limits.public_url
    is_tls = request.url.scheme == "https" or request.headers.get("x-forwarded-proto", "").startswith("https")
    return configured or f"{'https' if is_tls else 'http'}://{request.url.netloc}"


def is_behind_tls(request: Request) -> bool:
    """The browser knows best, and says so with a POST."""
    return request.headers.get("origin", public_url(request)).startswith("https:")


def give(request: Request, response: Response, secret: str) -> None:
    max_age_s = int(LASTS.total_seconds())
    response.set_cookie(NAME, secret, max_age_s, secure=is_behind_tls(request), httponly=True, samesite="strict")


def take_back(request: Request, response: Response) -> None:
    response.delete_cookie(NAME, secure=is_behind_tls(request), httponly=True, samesite="strict")
