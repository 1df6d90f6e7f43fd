"""Serves /v1/responses and /v1/responses/compact, and the routes that read, cancel and delete a stored response."""

import asyncio
from contextlib import suppress
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request, Response

from cluster.common.chunks import sse_event
from cluster.common.errors import Abandoned, Invalid
from cluster.ledger.stores import SharedStores
from serve_app.api.control.dependencies import AnyCaller
from serve_app.api.protocol import ApiProtocol, ClientCall, RunRoute
from serve_app.api.responses import shapes
from serve_app.api.responses.background import BackgroundRun, BackgroundRuns, EventQueue
from serve_app.api.responses.compaction import COMPACT_PATH, CompactedReply, CompactRequest
from serve_app.api.responses.output import ResponseBuilder
from serve_app.api.responses.replies import StreamedResponse, WholeResponse
from serve_app.api.responses.request import ParsedRequest, in_own_names, read_request
from serve_app.api.responses.retention import Retention
from serve_app.api.responses.store import RunKey, RunStore, new_response_id
from serve_app.api.responses.translation import ResponseRequest
from serve_app.common.bodies import begin_stream, send_body, send_json
from serve_app.common.errors import error_body
from serve_app.gateway.gateway import Gateway
from serve_app.pipeline.generation import GenerationHandler
from serve_app.pipeline.run import Run

_EXAMPLE = {"model": "smol", "input": "Hi"}
_CREATE = RunRoute("/v1/responses", "create_response", ResponseRequest, _EXAMPLE, shapes.Response, shapes.ResponseEvent)
_COMPACT = RunRoute(COMPACT_PATH, "compact_conversation", CompactRequest, _EXAMPLE, shapes.CompactedResponse)

router = APIRouter(prefix="/v1", tags=["responses"])


class ResponsesProtocol(ApiProtocol):
    run_routes = (_CREATE, _COMPACT)
    router = router

    def __init__(self, gateway: Gateway, stores: SharedStores) -> None:
        super().__init__(gateway, stores)
        self._retention = Retention(gateway, RunStore(stores.runs))
        self.background = BackgroundRuns(gateway, self._retention)

    async def serve(self, call: ClientCall) -> None:
        gateway = self.gateway
        response_id = new_response_id(now := int(gateway.clock().timestamp()), call.caller, gateway.id)
        call.options.record.response_id = response_id
        parsed = await read_request(call, response_id, self._retention, gateway.snapshot.config)
        builder = ResponseBuilder(response_id, now, parsed.echo, parsed.form)
        serve = self._start_in_background if parsed.echo["background"] else self._answer
        with in_own_names():
            await serve(call, response_id, parsed, builder)

    async def _answer(
        self, call: ClientCall, response_id: str, parsed: ParsedRequest, builder: ResponseBuilder
    ) -> None:
        keep = None
        if parsed.stored_input:
            keep = partial(self._retention.keep, RunKey.for_caller(response_id, call.caller), parsed.stored_input)
        reply: StreamedResponse | WholeResponse
        if parsed.standing is not None:
            reply = CompactedReply(call.send, builder, keep, parsed.standing)
        elif parsed.request.stream:
            reply = StreamedResponse(call.send, builder, keep, own_headers=parsed.headers, writer=call.writer)
        else:
            reply = WholeResponse(call.send, builder, keep, own_headers=parsed.headers)
        handler = GenerationHandler(parsed.request, self.gateway.cache_salt(call.caller), reply)
        try:
            await Run(self.gateway, call.caller, handler, call.options).serve(call.receive)
        except asyncio.CancelledError:
            if isinstance(reply, StreamedResponse):
                reply.note_cancelled()
            raise

    async def _start_in_background(
        self, call: ClientCall, response_id: str, parsed: ParsedRequest, builder: ResponseBuilder
    ) -> None:
        """Answers once the run is stored and queued: with its Response so far, or with its stream."""
        assert parsed.stored_input
        key, queued = RunKey.for_caller(response_id, call.caller), builder.response
        options = call.options._replace(run_id=response_id, in_background=True)
        run = BackgroundRun(self.gateway, call.caller, parsed.request, options, builder)
        options.record._background = task = self.background.start(key, run, parsed.stored_input)
        call.body.keep_until(task)
        if refusal := await asyncio.shield(run.accepted):
            raise refusal
        headers = run.context.limit_headers | parsed.headers
        if not run.listener:
            return await send_json(call.send, queued, headers)
        try:
            with suppress(TimeoutError):  # The client is not reading.
                async with asyncio.timeout(self.gateway.snapshot.config.run_timeout.total_seconds()):
                    await begin_stream(call.send, headers)
                    await _follow(call, run, run.listener)
        finally:
            run.listener = None
        return None


async def _follow(call: ClientCall, run: BackgroundRun, listener: EventQueue) -> None:
    """Streams a background run's events to the client that started it. The run goes on if the client leaves."""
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
    return RunKey.for_caller(id, caller)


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
