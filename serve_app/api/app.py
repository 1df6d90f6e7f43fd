"""The ASGI application, which checks each request's key and hands the request on.

A request that runs a model goes straight to its protocol, since FastAPI would add to its latency. FastAPI serves
everything else.
"""

import asyncio
import logging
import re
import time
from collections.abc import Mapping
from functools import partial
from typing import cast

from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from cluster.common.errors import Forbidden, Refusal, Unavailable
from cluster.common.ids import new_id
from cluster.common.logs import REQUEST_ID, TRACEPARENT
from cluster.common.units import MIB, parse_duration
from cluster.control.batches.files import UPLOAD_WITHIN
from cluster.ledger.stores import SharedStores
from cluster.protocol.callers import Caller
from cluster.protocol.hosts import TUNNEL_PATH
from cluster.protocol.snapshot import READ_ONLY
from serve_app.api import cookies
from serve_app.api.batches.routes import BatchesProtocol
from serve_app.api.batches.running.runner import BatchRunner
from serve_app.api.control import feeds, litellm, members, scrape
from serve_app.api.control.dependencies import NodeFinder
from serve_app.api.fastapi_app import build_api
from serve_app.api.protocol import ClientCall
from serve_app.api.proxied_files import FILES_PATH
from serve_app.api.registry import PROTOCOLS, RUN_PATHS
from serve_app.api.sign_in import routes as sign_in
from serve_app.common.bodies import (
    SMALL_BYTES,
    BodyLimiter,
    BodyWriter,
    RunBody,
    read_body,
    require_within_limits,
    send_body,
)
from serve_app.common.errors import error_response, invalid_value, status_of, unexpected
from serve_app.common.labels import LABEL_HEADERS, as_label, labels_in_headers
from serve_app.common.request_record import USABLE_ID, RequestRecord, request_id_for
from serve_app.gateway.gateway import Gateway
from serve_app.hosts.endpoint import TunnelEndpoint
from serve_app.pipeline.authorise import authenticate, keys_in, require_payer
from serve_app.pipeline.context import RunOptions

logger = logging.getLogger(__name__)

_MODEL_PATHS = ("/v1/", "/v2/")
_ANSWERED_PATHS = (*_MODEL_PATHS, "/api/", scrape.PATH)
_KEYLESS_PATHS = (sign_in.PATH, feeds.PATH)
"""The routes under these check a secret of their own."""
_PRIVATE = [(b"cache-control", b"no-store"), (b"x-content-type-options", b"nosniff")]
_CONTROL_VALUES = 4096
"""A control request may hold few values, since FastAPI describes every wrong one before the first is refused."""
_UPLOAD_BYTES = 6 * MIB
"""A request of this size holds a roster, or LiteLLM's price list, in Base64."""
_CONTROL_WITHIN_S = 30
_DOWNLOAD_WITHIN_S = 600
_FILE_WITHIN_S = UPLOAD_WITHIN.total_seconds()
_SECONDS = re.compile(r"[0-9]{0,9}\.?[0-9]{1,20}")


class App:
    """One gateway's HTTP interface. It turns a refusal that is raised anywhere below it into the answer."""

    def __init__(self, gateway: Gateway, nodes: NodeFinder | None, stores: SharedStores) -> None:
        self._gateway = gateway
        self._protocols = {protocol: protocol(gateway, stores) for protocol in PROTOCOLS}
        self._body_limiter = BodyLimiter()
        self._tunnels = TunnelEndpoint(gateway)
        self._api = build_api(gateway, nodes, self._protocols)
        self._answer_with_cors = CORSMiddleware(
            self._answer, ["*"], ["GET", "POST", "DELETE"], ["*"], expose_headers=["*"], max_age=7200
        )
        gateway.peer_methods["metrics"] = partial(scrape.answer_peer, gateway)
        BatchRunner(gateway, cast(BatchesProtocol, self._protocols[BatchesProtocol]).store, self._serve_for_batch)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket" and scope["path"] == TUNNEL_PATH:
            return await self._tunnels(scope, receive, send)
        if scope["type"] != "http" or not scope["path"].startswith(_ANSWERED_PATHS):
            return await self._api(scope, receive, send)
        if scope["path"].startswith(_MODEL_PATHS) and _may_cross_origins(dict(scope["headers"])):
            return await self._answer_with_cors(scope, receive, send)
        return await self._answer(scope, receive, send)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, headers, record = scope["path"], dict(scope["headers"]), None
        REQUEST_ID.set(request_id := _request_id(headers))
        if scope["method"] == "POST" and path in RUN_PATHS:
            record = RequestRecord(request_id, self._gateway.clock(), path, time.monotonic())
            self._gateway.request_log.recent.append(record)
        try:
            return await self._serve(scope, receive, send, headers, record)
        except ClientDisconnect:
            return None
        except Refusal as refusal:
            return await self._refusal(refusal, path, record)(scope, receive, send)
        except TimeoutError:
            timeout = Unavailable("timeout", "The request took too long. Try again shortly.")
            return await self._refusal(timeout, path, record)(scope, receive, send)
        except Exception:
            logger.exception("A request failed")
            # If an answer has begun, the server refuses this one and closes the connection.
            return await self._refusal(unexpected(), path, record)(scope, receive, send)
        finally:
            if record:
                _end(record)

    def _refusal(self, refusal: Refusal, path: str, record: RequestRecord | None) -> Response:
        """Counts and records a refusal, and returns the answer that gives it."""
        if not (protocol := RUN_PATHS.get(path)):
            return error_response(refusal)
        self._gateway.metrics.errors[status_of(refusal)] += 1
        response = self._protocols[protocol].error_response(refusal)
        if record:
            _note_refusal(record, refusal, response.status_code)
        return response

    async def _serve(
        self, scope: Scope, receive: Receive, send: Send, headers: Mapping[bytes, bytes], record: RequestRecord | None
    ) -> None:
        writer = BodyWriter(*scope["connection"]) if "connection" in scope else None
        if writer and writer.flow.write_paused:  # Or a run would hold its slots while an earlier answer lies unread.
            await writer.flow.drain()
        if (path := scope["path"]).startswith(_KEYLESS_PATHS):
            return await self._serve_with_fastapi(scope, receive, send)
        caller = self._caller(scope["method"], path, headers)  # The key comes first, so no stranger's body is read.
        if not record:
            return await self._serve_with_fastapi({**scope, "caller": caller}, receive, send)
        self._note_caller(record, caller, headers)
        options, size = _run_options(record, headers), int(headers.get(b"content-length", 0))
        require_payer(caller, options)
        body = RunBody(
            self._body_limiter, caller.tenant, self._gateway.snapshot.config, receive, size, _encoding(headers)
        )
        try:
            call = ClientCall(path, headers, caller, options, body, receive, send, writer)
            return await self._protocols[RUN_PATHS[path]].serve(call)
        finally:
            body.release()

    async def _serve_for_batch(self, call: ClientCall) -> None:
        """Serves and records a request that came in a batch's file, and raises its refusal."""
        REQUEST_ID.set((record := call.options.record).id)
        self._gateway.request_log.recent.append(record)
        self._note_caller(record, call.caller, call.headers)
        try:
            await self._protocols[RUN_PATHS[call.path]].serve(call)
        except Refusal as refusal:
            _note_refusal(record, refusal, status_of(refusal))
            raise
        finally:
            record.tier = "batch"
            _end(record)

    def _note_caller(self, record: RequestRecord, caller: Caller, headers: Mapping[bytes, bytes]) -> None:
        """Records who sent a request, and gives it its place in a trace."""
        record.tenant, record.key, record.key_name, record.tags = caller.tenant, caller.key, caller.name, caller.tags
        record.parent_key, tracer = caller.parent.key if caller.parent else None, self._gateway.tracer
        record.member = caller.member
        TRACEPARENT.set(tracer.begin(record, headers.get(b"traceparent", b"")) if tracer.url else "")
        if not LABEL_HEADERS.isdisjoint(headers):
            record.user, tags = labels_in_headers(headers)
            record.tags = tuple(sorted({*caller.tags, *tags}))

    def _caller(self, method: str, path: str, headers: Mapping[bytes, bytes]) -> Caller:
        """Returns who is calling, and refuses any method but GET if they or this gateway may only read."""
        secret = cookies.sign_in_secret(headers) if b"cookie" in headers else None
        if secret and method != "GET":
            cookies.require_same_origin(headers)
        caller = authenticate(self._gateway, keys_in(headers), secret, even_cut_off=path == scrape.PATH)
        if method != "GET" and self._gateway.snapshot.read_only:
            raise Forbidden(*READ_ONLY)
        if method != "GET" and caller.is_reader:
            raise Forbidden("reader_key", "A reader's key may look at everything, and change nothing.")
        return caller

    async def _serve_with_fastapi(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Bounds the body and the time, which FastAPI does not."""
        is_upload = (scope["method"], scope["path"]) == ("POST", FILES_PATH)  # Its route reads and bounds its body.
        unread: list[Message] = (
            [] if is_upload else [{"type": "http.request", "body": await _small_body(scope, receive)}]
        )
        send_within_s = _FILE_WITHIN_S if scope["path"].startswith(FILES_PATH) else _DOWNLOAD_WITHIN_S

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        async def send_privately(message: Message) -> None:
            """A cache in front knows to leave alone what was asked for with a key, but not with a cookie."""
            if message["type"] == "http.response.start":
                deadline.reschedule(asyncio.get_running_loop().time() + send_within_s)
                return await send({**message, "headers": [*message["headers"], *_PRIVATE]})
            return await send_body(send, [message.get("body", b"")], more=message.get("more_body", False))

        async with asyncio.timeout(_FILE_WITHIN_S if is_upload else _CONTROL_WITHIN_S) as deadline:
            return await self._api(scope, replay, send_privately)


async def _small_body(scope: Scope, receive: Receive) -> bytes:
    is_admins = "caller" in scope and not scope["caller"].is_restricted
    has_files = is_admins and scope["path"].endswith(members.UPLOAD_PATHS + litellm.UPLOAD_PATHS)
    most_bytes = _UPLOAD_BYTES if has_files else SMALL_BYTES
    body = await read_body(receive, _encoding(dict(scope["headers"])), most_bytes)
    require_within_limits(body, _CONTROL_VALUES)
    return body


def _may_cross_origins(headers: Mapping[bytes, bytes]) -> bool:
    """Any page may use a key that it has, but none may use the console's cookie or ask to send its header."""
    if b"origin" not in headers or cookies.sign_in_secret(headers):
        return False
    return cookies.CONSOLE_HEADER not in headers.get(b"access-control-request-headers", b"").lower()


def _encoding(headers: Mapping[bytes, bytes]) -> str:
    return headers.get(b"content-encoding", b"").decode("latin-1").strip().lower()


def _request_id(headers: Mapping[bytes, bytes]) -> str:
    if not (given := headers.get(b"x-request-id")):
        return new_id("req")
    return given.decode() if USABLE_ID.fullmatch(given) else request_id_for(given)


def _note_refusal(record: RequestRecord, refusal: Refusal, status: int) -> None:
    record.status, record.error = status, refusal.code
    record.requested_model = record.requested_model and as_label(record.requested_model)
    if record.outcome in ("running", "completed"):
        record.outcome = "failed" if status_of(refusal) >= 500 else "refused"


def _end(record: RequestRecord) -> None:
    """Closes a request's record, or has that done when its background run ends."""
    if (task := record._background) and not task.done():
        return task.add_done_callback(lambda _: _end(record))
    record.duration_s, record._has_ended = time.monotonic() - record._arrived_s, True
    record.outcome = "abandoned" if record.outcome == "running" else record.outcome
    record._so_far = record._background = None  # These would hold on to the prompt.
    return None


def _run_options(record: RequestRecord, headers: Mapping[bytes, bytes]) -> RunOptions:
    timeout = headers.get(b"x-slotbook-timeout")
    timeout_s = _seconds(timeout.decode("latin-1")) if timeout else None
    if (continuation := headers.get(b"x-slotbook-continuation", b"on").strip().lower()) not in (b"on", b"off"):
        raise invalid_value("x-slotbook-continuation", "give on or off.")
    return RunOptions(
        record.id,
        record,
        timeout_s,
        replica=headers.get(b"x-slotbook-replica", b"").decode("latin-1") or None,
        may_continue=continuation == b"on",
        booking=headers.get(b"x-slotbook-booking", b"").decode("latin-1") or None,
    )


def _seconds(text: str) -> float:
    try:
        return parse_duration(float(text) if _SECONDS.fullmatch(text) else text[:41]).total_seconds()
    except ValueError as error:
        raise invalid_value("x-slotbook-timeout", f"{error}.") from None
