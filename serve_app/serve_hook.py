"""Middleware that Ray Serve puts in front of its own handling of a request."""

from starlette.middleware import Middleware
from starlette.types import ASGIApp, Receive, Scope, Send

_UNWATCHED = (b"x-request-disconnect-disabled", b"?1")


def middlewares() -> list[Middleware]:
    return [Middleware(_unwatched)]


def _unwatched(app: ASGIApp) -> ASGIApp:
    """The gateway watches for a disconnect itself. Serve's watch would cost each request two tasks and a queue."""

    async def call(scope: Scope, receive: Receive, send: Send) -> None:
        await app({**scope, "headers": [*scope["headers"], _UNWATCHED]}, receive, send)

    return call
