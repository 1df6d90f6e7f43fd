"""Serves, on a host, a request that has come through the tunnel for one of its engines."""

import re
from collections.abc import Awaitable, Callable

import aiohttp
import orjson

from cluster.common.errors import Forbidden, Refusal
from cluster.common.units import MIB
from cluster.tunnel.messages import ANSWER_HEAD, ENGINE_PATHS, REQUEST_HEAD, AnswerHead
from cluster.tunnel.multiplexer import Stream
from cluster.tunnel.values import read_sized

FindSocket = Callable[[str, int, bytes], Awaitable[str | None]]

_MOST_BODY_BYTES = 256 * MIB
_JSON = "application/json"
_UNREAD_METRICS = re.compile(rb"^(#|[\w:]+_bucket\{).*\n", re.MULTILINE)
"""Most of vLLM's metrics are comments and histograms, which would fill a slow link if sent each second."""


async def serve_engine_request(stream: Stream, socket_for: FindSocket) -> None:
    """Passes the answer on as it comes. If the engine breaks it off, the stream is left to be reset."""
    try:
        request, body = await REQUEST_HEAD.read(stream), await read_sized(stream, _MOST_BODY_BYTES)
        if request.path not in ENGINE_PATHS:
            raise Forbidden("host_refuses", "A host passes no requests for that path to its engines.")
        socket = await socket_for(request.engine, request.generation, body)
    except Refusal as refusal:
        await ANSWER_HEAD.write(stream, AnswerHead(400, _JSON))
        await stream.write(orjson.dumps({"error": {"code": refusal.code, "message": refusal.message}}))
        return stream.end()
    if not (socket and await _relay(stream, socket, request.path, body)):
        await ANSWER_HEAD.write(stream, AnswerHead("unreachable"))
    return stream.end()


async def _relay(stream: Stream, socket: str, path: str, body: bytes) -> bool:
    """Says whether the engine could be reached. Each request has its own connection, whose end stops the engine."""
    headers = {"content-type": _JSON, "accept-encoding": "identity"}
    try:
        async with (
            aiohttp.ClientSession(connector=aiohttp.UnixConnector(socket), timeout=aiohttp.ClientTimeout()) as session,
            session.request(
                ENGINE_PATHS[path], f"http://engine{path}", data=body or None, headers=headers, allow_redirects=False
            ) as answer,
        ):
            await ANSWER_HEAD.write(stream, AnswerHead(answer.status, answer.content_type))
            if path == "/metrics":
                await stream.write(_UNREAD_METRICS.sub(b"", await answer.read()))
            while data := await answer.content.readany():
                await stream.write(data)
    except aiohttp.ClientConnectorError:
        return False
    except aiohttp.ClientError as error:
        raise ConnectionResetError from error
    return True
