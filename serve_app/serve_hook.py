"""The hooks that Ray Serve calls in a proxy or a gateway before it starts uvicorn there. Each returns middleware.

Operators name `limit_connections` in Ray's environment, so its path is public. Every proxy imports this module, which
must therefore import little.
"""

import resource

from starlette.middleware import Middleware
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.config import HTTP_PROTOCOLS

from cluster.deploy.proxy_limits import OPEN_FILES
from cluster.deploy.ray_internals import NO_DISCONNECT_WATCH, replicas_have_ports
from serve_app.api.header_deadline import HeaderDeadlineProtocol
from serve_app.api.proxied_files import pace_files


def limit_connections() -> list[Middleware]:
    """Keeps connections that send nothing from using up this process's file descriptors, and files its memory."""
    HTTP_PROTOCOLS["auto"] = HeaderDeadlineProtocol  # type: ignore[assignment]  # Serve has no setting for it.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, OPEN_FILES)), hard))  # `ray start` leaves it low.
    return [] if replicas_have_ports() else [Middleware(pace_files)]


def middlewares() -> list[Middleware]:
    """Sets up a gateway on the fast path of `slotbook up`, where Slotbook is Serve's only application."""
    return [*limit_connections(), Middleware(_without_disconnect_watch)]


def _without_disconnect_watch(app: ASGIApp) -> ASGIApp:
    """Turns off Serve's watch for a disconnect, which costs each request two tasks and a queue.

    The gateway watches for a disconnect itself.
    """

    async def call(scope: Scope, receive: Receive, send: Send) -> None:
        await app({**scope, "headers": [*scope["headers"], NO_DISCONNECT_WATCH]}, receive, send)

    return call
