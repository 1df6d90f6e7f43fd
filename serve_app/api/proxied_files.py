"""Keeps files from piling up in Serve's own proxy, which runs this as middleware.

That proxy tells neither side to wait. It reads an upload as fast as it comes, and has the gateway put a download into
Ray's object store as fast as it can, which stalls every stream once that is full. HAProxy has neither fault.
"""

import asyncio
import re

from starlette.datastructures import MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

FILES_PATH = "/v1/files"
PART_HEADER, SIZE_HEADER = "x-slotbook-part", "x-slotbook-file-size"
"""A download that names a part gets a few parts from there on. Its answer names the next one, and the file's size."""

_CONTENT_PATH = re.compile(rf"{FILES_PATH}/[^/]+/content")
_UPLOAD_BYTES_PER_S = 32 * 2**20
"""A gateway can be expected to fetch an upload this fast."""


def pace_files(app: ASGIApp) -> ASGIApp:
    async def call(scope: Scope, receive: Receive, send: Send) -> None:
        async def receive_paced() -> Message:
            message = await receive()
            await asyncio.sleep(len(message.get("body", b"")) / _UPLOAD_BYTES_PER_S)
            return message

        if scope.get("method") == "GET" and _CONTENT_PATH.fullmatch(scope["path"]):
            return await _download_in_parts(app, scope, receive, send)
        return await app(scope, receive_paced if scope.get("path") == FILES_PATH else receive, send)

    return call


async def _download_in_parts(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    """Asks for the next parts only once the client has taken the last. If that fails, the download is cut short."""
    part: str | None = "0"
    await receive()
    while part is not None and (answer := await _fetch(app, scope, receive, part)):
        start, *bodies = answer
        headers = MutableHeaders(scope=start)
        if part == "0":
            if SIZE_HEADER in headers:
                headers["content-length"] = headers[SIZE_HEADER]
            await send(start)
        elif start["status"] != 200:
            return
        part = headers.get(PART_HEADER)
        for message in bodies:
            await send({**message, "more_body": message.get("more_body") or part is not None})


async def _fetch(app: ASGIApp, scope: Scope, receive: Receive, part: str) -> list[Message]:
    """Returns the messages of one answer, of which there are none if the client has left."""
    unread, answer = [{"type": "http.request"}], list[Message]()

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    async def keep(message: Message) -> None:
        answer.append(message)

    MutableHeaders(scope=(asking := {**scope}))[PART_HEADER] = part
    await app(asking, replay, keep)
    return answer
