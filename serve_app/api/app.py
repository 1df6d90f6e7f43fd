"""The ASGI application. Generation goes straight to its handler; FastAPI serves everything else."""

import asyncio
import logging
from functools import partial

from starlette.requests import ClientDisconnect
from starlette.types import Message, Receive, Scope, Send

from cluster.common.errors import Forbidden, Refusal, Unavailable
from cluster.common.logs import REQUEST_ID
from cluster.ledger.stores import Store
from cluster.protocol.callers import Caller
from cluster.protocol.snapshot import READ_ONLY
from serve_app.api.authentication import authenticate
from serve_app.api.bodies import SMALL_BYTES, Bodies, Body, read_body
from serve_app.api.control import feeds, scrape
from serve_app.api.control.dependencies import Nodes
from serve_app.api.fastapi_app import build_api
from serve_app.api.openai import routes as inference
from serve_app.api.responses import routes as responses
from serve_app.api.responses.background import Background
from serve_app.api.responses.kept import KeptRuns
from serve_app.api.sign_in import routes as sign_in
from serve_app.common.errors import error_response, status_of
from serve_app.common.json_input import require_within_limits
from serve_app.common.json_output import send_body
from serve_app.gateway.gateway import Gateway
from serve_app.pipeline.options import Options, request_id_of

logger = logging.getLogger(__name__)

RUN_PATHS = {*inference.ENDPOINTS, responses.PATH}
_KEYLESS_PATHS = (sign_in.PATH, feeds.PATH)
"""What lies under these checks a secret of its own."""
_PRIVATE = [(b"cache-control", b"no-store"), (b"x-content-type-options", b"nosniff")]
_CONTROL_VALUES = 4096
"""FastAPI describes every wrong value of a body before the first is refused."""
_CONTROL_WITHIN_S = 30
_DOWNLOAD_WITHIN_S = 600


class App:
    def __init__(self, gateway: Gateway, nodes: Nodes, run_store: Store) -> None:
        self._gateway = gateway
        self._background = Background(gateway, KeptRuns(run_store))
        self._bodies = Bodies()
        self._api = build_api(gateway, nodes, self._background)
        gateway.peer_methods["metrics"] = partial(scrape.answer_peer, gateway)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not scope["path"].startswith(("/v1/", "/api/", scrape.PATH)):
            return await self._api(scope, receive, send)
        try:
            return await self._serve(scope, receive, send)
        except ClientDisconnect:
            return None
        except Refusal as error:
            refusal = error
        except TimeoutError:
            refusal = Unavailable("timeout", "The request took too long. Try again shortly.")
        except Exception:
            logger.exception("A request failed")
            raise
        if scope["path"] in RUN_PATHS:
            self._gateway.metrics.errors[status_of(refusal)] += 1
        return await error_response(refusal)(scope, receive, send)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = dict(scope["headers"])
        REQUEST_ID.set(request_id := request_id_of(headers))
        if scope["path"].startswith(_KEYLESS_PATHS):
            return await self._control(scope, receive, send)
        # The key comes first, so that a stranger's body is not read.
        caller = authenticate(self._gateway, scope["method"], headers, even_cut_off=scope["path"] == scrape.PATH)
        if scope["method"] != "GET" and self._gateway.snapshot.read_only:
            raise Forbidden(*READ_ONLY)
        if scope["method"] != "GET" and caller.is_reader:
            raise Forbidden("reader_key", "A reader's key may look at everything, and change nothing.")
        if scope["method"] == "POST" and scope["path"] in RUN_PATHS:
            options, size = Options.of(request_id, headers), int(headers.get(b"content-length", 0))
            return await self._run(caller, scope["path"], options, size, receive, send)
        return await self._control({**scope, "caller": caller}, receive, send)

    async def _control(self, scope: Scope, receive: Receive, send: Send) -> None:
        require_within_limits(body := await read_body(receive, SMALL_BYTES), _CONTROL_VALUES)
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        async def send_privately(message: Message) -> None:
            """A cache in front knows to leave alone what was asked for with a key, but not with a cookie."""
            if message["type"] == "http.response.start":
                deadline.reschedule(asyncio.get_running_loop().time() + _DOWNLOAD_WITHIN_S)
                return await send({**message, "headers": [*message["headers"], *_PRIVATE]})
            return await send_body(send, [message.get("body", b"")], more=message.get("more_body", False))

        async with asyncio.timeout(_CONTROL_WITHIN_S) as deadline:
            return await self._api(scope, replay, send_privately)

    async def _run(
        self, caller: Caller, path: str, options: Options, declared_size: int, receive: Receive, send: Send
    ) -> None:
        gateway = self._gateway
        await inference.require_payer(caller, options)
        with Body(self._bodies, caller.tenant, gateway.snapshot.limits, receive, declared_size) as body:
            if path == responses.PATH:
                await responses.create_response(gateway, self._background, caller, options, body, receive, send)
            else:
                await inference.create(gateway, caller, path, options, body, receive, send)
