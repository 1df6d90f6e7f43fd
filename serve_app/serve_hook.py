"""The hook that Ray Serve calls in a proxy or a replica before it starts uvicorn there. It returns middleware.

Operators name `limit_connections` in Ray's environment, so its path is public. Every proxy imports this module, which
must therefore import little.
"""

from starlette.middleware import Middleware
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.config import HTTP_PROTOCOLS

from cluster.deploy.ray_internals import SERVES_OWN_PATHS, replicas_have_ports
from serve_app.api.connections import BoundedProtocol, GatewayProtocol, allow_many_files
from serve_app.api.proxied_errors import replace_serves_errors
from serve_app.api.proxied_files import pace_files

gateway_app: ASGIApp | None = None
"""A gateway sets this in its own process, before Serve calls the hook there."""


def limit_connections() -> list[Middleware]:
    """Keeps connections that send nothing from using up this process's file descriptors, and files its memory."""
    # Serve has no setting for the protocol.
    HTTP_PROTOCOLS["auto"] = GatewayProtocol if gateway_app else BoundedProtocol  # type: ignore[assignment]
    allow_many_files()
    if gateway_app:
        return [Middleware(_past_serve, gateway_app)]
    return [] if replicas_have_ports() else [Middleware(replace_serves_errors), Middleware(pace_files)]


def _past_serve(serve: ASGIApp, gateway: ASGIApp) -> ASGIApp:
    """Spares a request Serve's own counts, queue and watch for a disconnect, all of which the gateway has too."""

    async def call(scope: Scope, receive: Receive, send: Send) -> None:
        await (serve if scope["path"].startswith(SERVES_OWN_PATHS) else gateway)(scope, receive, send)

    return call
