"""What Ray Serve calls in a proxy or a gateway before it starts uvicorn there. Each hook returns middleware."""

import resource

from starlette.middleware import Middleware
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.config import HTTP_PROTOCOLS

from cluster.deploy.proxy_limits import OPEN_FILES
from cluster.deploy.ray_internals import NO_DISCONNECT_WATCH
from serve_app.api.header_deadline import HeaderDeadlineProtocol


def limit_connections() -> list[Middleware]:
    """Keeps connections that send nothing from using up this process's file descriptors."""
    HTTP_PROTOCOLS["auto"] = HeaderDeadlineProtocol  # type: ignore[assignment]  # Serve has no setting for it.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, OPEN_FILES)), hard))  # `ray start` leaves it low.
    return []


def middlewares() -> list[Middleware]:
    """This is the hook for the fast path, where Slotbook is Serve's only application."""
    return [*limit_connections(), Middleware(_without_disconnect_watch)]


def _without_disconnect_watch(app: ASGIApp) -> ASGIApp:
    """The gateway watches for a disconnect itself. Serve's watch would cost each request two tasks and a queue."""

    async def call(scope: Scope, receive: Receive, send: Send) -> None:
        await app({**scope, "headers": [*scope["headers"], NO_DISCONNECT_WATCH]}, receive, send)

    return call
