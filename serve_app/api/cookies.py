"""The sign-in cookie, and the checks that keep other sites from using it.

The cookie holds a random secret, of which the ledger stores only the hash. The routes in `sign_in` set it, and
`app.py` reads it.
"""

from collections.abc import Mapping

from starlette.requests import Request, cookie_parser
from starlette.responses import Response

from cluster.common.errors import Forbidden
from cluster.control.sign_ins import SIGN_IN_LASTS
from serve_app.pipeline.authorise import keys_in

NAME = "slotbook_sign_in"
CONSOLE_HEADER = b"x-slotbook-console"

RawHeaders = Mapping[bytes, bytes]
"""A request's headers as ASGI gives them, with names in lower case."""


def sign_in_secret(headers: RawHeaders) -> str | None:
    """Returns the secret in the request's cookie, or None if it has none or also carries an API key."""
    if b"cookie" not in headers or keys_in(headers):
        return None
    return cookie_parser(headers[b"cookie"].decode("latin-1")).get(NAME)


def require_same_origin(headers: RawHeaders) -> None:
    """Refuses a request that does not come from one of Slotbook's own pages.

    A page of another origin cannot add this header unless CORS allows it, and Slotbook never does. SameSite alone
    is not enough, since it trusts every port of this host and every host of this domain.
    """
    if headers.get(CONSOLE_HEADER) != b"1" or headers.get(b"sec-fetch-site", b"same-origin") != b"same-origin":
        message = "With a sign-in, a change must come from Slotbook's own pages, with `x-slotbook-console: 1`."
        raise Forbidden("cross_site_request", message)


def public_url(request: Request) -> str:
    """Returns the address at which clients reach Slotbook, which behind a proxy is not where it listens."""
    configured: str | None = request.app.state.gateway.snapshot.config.public_url
    is_tls = request.url.scheme == "https" or request.headers.get("x-forwarded-proto", "").startswith("https")
    return configured or f"{'https' if is_tls else 'http'}://{request.url.netloc}"


def is_behind_tls(request: Request) -> bool:
    """Tells whether the browser uses HTTPS. The `Origin` header of a POST is the most reliable sign of that."""
    return request.headers.get("origin", public_url(request)).startswith("https:")


def set_sign_in(request: Request, response: Response, secret: str) -> None:
    max_age_s = int(SIGN_IN_LASTS.total_seconds())
    response.set_cookie(NAME, secret, max_age_s, secure=is_behind_tls(request), httponly=True, samesite="strict")


def delete_sign_in(request: Request, response: Response) -> None:
    response.delete_cookie(NAME, secure=is_behind_tls(request), httponly=True, samesite="strict")
