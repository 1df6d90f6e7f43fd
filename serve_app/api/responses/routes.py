"""Serves /v1/responses, and the routes that read, cancel and delete a background run."""

import asyncio
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request, Response

from cluster.common.chunks import Json, sse_event
from cluster.common.errors import Abandoned, Forbidden, Invalid, Refusal
from cluster.ledger.stores import Store
from serve_app.api.control.dependencies import AnyCaller
from serve_app.api.protocol import ApiProtocol, ClientCall, ClientReply, EventStream, RunRoute
from serve_app.api.responses import shapes
from serve_app.api.responses.background import BackgroundRun, BackgroundRuns, EventQueue
from serve_app.api.responses.output import ResponseBuilder, encode_events
from serve_app.api.responses.store import RunKey, RunStore, new_response_id
from serve_app.api.responses.translation import ResponseRequest, translate
from serve_app.common.bodies import KEEP_ALIVE, begin_stream, encode, send_body, send_json
from serve_app.common.errors import error_body
from serve_app.gateway.gateway import Gateway
from serve_app.pipeline.authorise import require_tenant
from serve_app.pipeline.generation import GenerationHandler
from serve_app.pipeline.request import GenerationRequest, request_of
from serve_app.pipeline.run import Run

_OWN_NAMES = {"messages": "input", "max_tokens": "max_output_tokens", "verbosity": "text.verbosity"}
"""Maps each field of a chat that this protocol calls something else to its name here."""

_EXAMPLE = {"model": "smol", "input": "Hi"}
_CREATE = RunRoute("/v1/responses", "create_response", ResponseRequest, _EXAMPLE, shapes.Response, shapes.ResponseEvent)

router = APIRouter(prefix="/v1", tags=["responses"])


class ResponsesProtocol(ApiProtocol):
    run_routes = (_CREATE,)
    router = router

    def __init__(self, gateway: Gateway, run_store: Store) -> None:
        super().__init__(gateway, run_store)
        self.background = BackgroundRuns(gateway, RunStore(run_store))

    async def serve(self, call: ClientCall) -> None:
        gateway, caller, content = self.gateway, call.caller, await call.body.read()
        request, echo = await call.body.parse(partial(_parse, media_hosts=gateway.snapshot.config.media_hosts), content)
        response_id = new_response_id(now := int(gateway.clock().timestamp()), caller, gateway.id)
        builder = ResponseBuilder(response_id, now, echo)
        with _in_own_names():
            if echo["background"]:
                key = RunKey.of(response_id, require_tenant(caller))
                options = call.options._replace(run_id=response_id, in_background=True)
                await self._start(call, key, BackgroundRun(gateway, caller, request, options, builder), content)
            else:
                del content  # Only a background run stores it, and this one may wait for minutes.
                reply = (StreamedResponse if request.stream else WholeResponse)(call.send, builder)
                handler = GenerationHandler(request, gateway.cache_salt(caller), reply)
                await Run(gateway, caller, handler, call.options).serve(call.receive)

    async def _start(self, call: ClientCall, key: RunKey, run: BackgroundRun, content: bytes) -> None:
        """Answers once a background run is stored and queued: with its Response so far, or with its stream."""
        queued = run.builder.response
        call.body.keep_until(self.background.start(key, run, content))
        if refusal := await asyncio.shield(run.accepted):
            raise refusal
        if not run.listener:
            return await send_json(call.send, queued, run.context.limit_headers)
        try:
            with suppress(TimeoutError):  # The client is not reading.
                async with asyncio.timeout(self.gateway.snapshot.config.run_timeout.total_seconds()):
                    await _follow(call, run, run.listener)
        finally:
            run.listener = None
        return None


@dataclass
class StreamedResponse(EventStream):
    """Sends the events that each chunk causes."""

    builder: ResponseBuilder

    def opening(self) -> list[bytes]:
        return encode_events(self.builder.opening())

    def events(self, chunks: list[Json]) -> list[bytes]:
        return encode_events(self.builder.add(chunks))

    def ping(self) -> list[bytes]:
        return [KEEP_ALIVE]

    def closing(self, usage: Json) -> list[bytes]:
        return encode_events(self.builder.finish(usage, int(time.time())))

    def failure(self, refusal: Refusal) -> list[bytes]:
        return encode_events(self.builder.fail(refusal, None))


@dataclass
class WholeResponse(ClientReply):
    """Sends the Response once it is whole."""

    builder: ResponseBuilder

    async def add(self, chunks: list[Json]) -> None:
        self.builder.add(chunks)

    async def finish(self, usage: Json) -> None:
        self.builder.finish(usage, int(time.time()))
        await send_json(self.send, self.builder.response, self.headers)

    def reset(self) -> bool:
        self.builder.reset()
        return True


def _parse(content: bytes, media_hosts: Collection[str]) -> tuple[GenerationRequest, Json]:
    """Returns the chat request and the settings to echo, with every large part as JSON bytes."""
    chat, settings = translate(content)
    echo = {name: value if isinstance(value, bool) else encode(value) for name, value in settings.items()}
    with _in_own_names():
        return request_of("chat/completions", chat, media_hosts), echo


@contextmanager
def _in_own_names() -> Iterator[None]:
    """Makes a refusal name the field that the client sent, and not the chat's field that it was translated into."""
    try:
        yield
    except Refusal as refusal:
        refusal.param = _OWN_NAMES.get(refusal.param or "", refusal.param)
        raise


async def _follow(call: ClientCall, run: BackgroundRun, listener: EventQueue) -> None:
    """Streams a background run's events to the client that started it. The run goes on if the client leaves."""
    await begin_stream(call.send, run.context.limit_headers)
    disconnect = asyncio.ensure_future(call.receive())
    disconnect.add_done_callback(lambda _: listener.put_nowait(None))
    try:
        while (parts := await listener.get()) is not None:
            await send_body(call.send, parts, more=True)
            await asyncio.sleep(0)  # Neither call above yields while there is a backlog.
    finally:
        disconnect.cancel()
    stopped = Abandoned("cancelled", "The run was cancelled, or its result could not be stored.")
    await send_body(call.send, [] if run.has_streamed_the_end else [sse_event(error_body(stopped))])


async def _background_runs(request: Request) -> Any:
    return request.app.state.protocols[ResponsesProtocol].background


async def _run_key(id: str, caller: AnyCaller) -> RunKey:
    key = RunKey.of(id, require_tenant(caller))
    if not key.is_open_to(caller):
        raise Forbidden("wrong_key", "This key can use only the runs that it, or a key that it made, began.")
    return key


TheRuns = Annotated[BackgroundRuns, Depends(_background_runs)]
TheRunKey = Annotated[RunKey, Depends(_run_key)]


@router.get("/responses/{id}", response_model=shapes.Response)
async def get_response(runs: TheRuns, key: TheRunKey, stream: bool = False) -> Response:
    if stream:
        raise Invalid("unsupported_parameter", "A stream cannot be resumed. Poll without it.", param="stream")
    return Response(await runs.read(key), media_type="application/json")


@router.post("/responses/{id}/cancel", response_model=shapes.Response)
async def cancel_response(runs: TheRuns, key: TheRunKey) -> Response:
    return Response(await runs.cancel(key), media_type="application/json")


@router.delete("/responses/{id}", response_model=shapes.DeletedResponse)
async def delete_response(runs: TheRuns, key: TheRunKey) -> Response:
    return Response(await runs.delete(key), media_type="application/json")
