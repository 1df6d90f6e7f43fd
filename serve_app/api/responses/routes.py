"""The routes under /v1/responses."""

import asyncio
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Depends, Request, Response
from starlette.types import Receive, Send

from cluster.common.chunks import Json, sse_event
from cluster.common.errors import Abandoned, Forbidden, Invalid, Refusal
from cluster.protocol.callers import Caller
from serve_app.api.bodies import Body
from serve_app.api.control.dependencies import AnyCaller
from serve_app.api.openai import routes as inference
from serve_app.api.responses.background import Background
from serve_app.api.responses.background_run import BackgroundRun
from serve_app.api.responses.kept import Name, new_response_id
from serve_app.api.responses.output import Output
from serve_app.api.responses.replies import StreamedResponse, WholeResponse
from serve_app.api.responses.translation import translate
from serve_app.common.errors import error_body
from serve_app.common.json_output import encode, send_body
from serve_app.gateway.gateway import Gateway
from serve_app.pipeline.generation import Generation
from serve_app.pipeline.options import Options
from serve_app.pipeline.replies import begin_stream, send_comment, send_json
from serve_app.pipeline.request import Request as GenerationRequest
from serve_app.pipeline.request import request_of

PATH = "/v1/responses"

_OWN_NAMES = {"messages": "input", "max_tokens": "max_output_tokens", "verbosity": "text.verbosity"}

router = APIRouter(tags=["responses"])


def _parse(content: bytes, media_hosts: Collection[str]) -> tuple[GenerationRequest, Json]:
    """Returns the chat request and the settings to echo, with every large part as JSON bytes."""
    asked = translate(content)
    echo = {name: value if isinstance(value, bool) else encode(value) for name, value in asked.echo.items()}
    with _in_own_names():
        return request_of("chat/completions", asked.chat | {"stream": asked.stream}, media_hosts), echo


@contextmanager
def _in_own_names() -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        refusal.param = _OWN_NAMES.get(refusal.param or "", refusal.param)
        raise


async def create_response(
    gateway: Gateway,
    background: Background,
    caller: Caller,
    options: Options,
    body: Body,
    receive: Receive,
    send: Send,
) -> None:
    content = await body.read()
    request, echo = await body.parse(partial(_parse, media_hosts=gateway.snapshot.limits.media_hosts), content)
    response_id = new_response_id(now := int(gateway.clock().timestamp()), caller, gateway.id)
    output = Output(response_id, now, echo)
    with _in_own_names():
        if not echo["background"]:
            del content  # Only a background run stores it, and this one may wait for minutes.
            reply = StreamedResponse(send, output) if request.stream else WholeResponse(send, output)
            generation = Generation(request, gateway.cache_salt(caller), reply)
            return await inference.serve(gateway, caller, generation, options, receive)
        name = Name.of(response_id, await inference.require_tenant(caller))
        run = BackgroundRun(gateway, caller, request, replace(options, run_id=name.id, in_background=True), output)
        run.listener, queued = asyncio.Queue() if request.stream else None, output.response
        body.count_until(background.start(name, run, content))
        if refusal := await asyncio.shield(run.accepted):
            raise refusal
    if not run.listener:
        return await send_json(send, queued, run.run.limit_headers)
    try:
        async with asyncio.timeout(gateway.snapshot.limits.run_timeout.total_seconds()):
            await begin_stream(send, run.run.limit_headers)
            return await _follow(run, receive, send)
    except TimeoutError:  # it is not reading
        return None
    finally:
        run.listener = None


async def _follow(run: BackgroundRun, receive: Receive, send: Send) -> None:
    """The run goes on if the client leaves."""
    listener = run.listener
    assert listener is not None
    leaving = asyncio.ensure_future(receive())
    leaving.add_done_callback(lambda _: listener.put_nowait(None))
    try:
        while (parts := await listener.get()) is not None:
            await (send_body(send, parts, more=True) if parts else send_comment(send))
            await asyncio.sleep(0)  # Neither call above yields while there is a backlog.
    finally:
        leaving.cancel()
    stopped = Abandoned("cancelled", "The run was cancelled, or its result could not be stored.")
    await send({"type": "http.response.body", "body": b"" if run.has_told_the_end else sse_event(error_body(stopped))})


async def _background(request: Request) -> Background:
    background: Background = request.app.state.background
    return background


async def _name(id: str, caller: AnyCaller) -> Name:
    name = Name.of(id, await inference.require_tenant(caller))
    if not name.is_open_to(caller):
        raise Forbidden("wrong_key", "This key can use only the runs that it, or a key that it made, began.")
    return name


TheBackground = Annotated[Background, Depends(_background)]
TheName = Annotated[Name, Depends(_name)]


@router.get("/responses/{id}")
async def get_response(background: TheBackground, name: TheName, stream: bool = False) -> Response:
    if stream:
        raise Invalid("unsupported_parameter", "A stream cannot be resumed. Poll without it.", param="stream")
    return Response(await background.read(name), media_type="application/json")


@router.post("/responses/{id}/cancel")
async def cancel_response(background: TheBackground, name: TheName) -> Response:
    return Response(await background.cancel(name), media_type="application/json")


@router.delete("/responses/{id}")
async def delete_response(background: TheBackground, name: TheName) -> Response:
    return Response(await background.delete(name), media_type="application/json")
