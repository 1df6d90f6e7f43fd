"""Replaces the errors that Serve's own proxy makes up, as middleware there. HAProxy has rules that do the same."""

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from cluster.deploy.proxy_answers import API_PATHS, NO_GATEWAY, RETRY_AFTER_S, SERVES_STATUSES


def replace_serves_errors(app: ASGIApp) -> ASGIApp:
    async def call(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not scope["path"].startswith(API_PATHS):
            return await app(scope, receive, send)
        root_path, is_answered = scope.get("root_path"), False

        def is_ours() -> bool:
            """The proxy notes here the prefix of any other application that it picks."""
            return scope.get("root_path") == root_path

        async def send_unless_serves(message: Message) -> None:
            nonlocal is_answered
            if message["type"] == "http.response.start":
                is_answered = not (is_ours() and _is_serves(message))
            if is_answered:
                await send(message)

        await app(scope, receive, send_unless_serves)
        if is_ours() and not is_answered:  # The proxy sends nothing at all when a gateway dies.
            headers = {"retry-after": str(RETRY_AFTER_S)}
            await Response(NO_GATEWAY, 503, headers, "application/json")(scope, receive, send)
        return None

    return call


def _is_serves(start: Message) -> bool:
    return start["status"] in SERVES_STATUSES and Headers(scope=start).get("content-type", "").startswith("text/plain")
