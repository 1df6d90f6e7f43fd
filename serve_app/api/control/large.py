"""Sends the large bodies that the ledger writes, without stalling this gateway's streams."""

import asyncio
import gzip
import io
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

from fastapi import Depends, Request, Response
from fastapi.responses import StreamingResponse

from cluster.common.event_loop import in_slices
from cluster.control.common.bodies import BodyFormat
from serve_app.api.control.dependencies import AnyCaller

OR_CSV: dict[int | str, dict[str, Any]] = {200: {"content": {"text/csv": {}}}}

_CHUNK_BYTES = 256 * 1024
_AT_ONCE = 2


def large_response(body: bytes, format: BodyFormat = "json", name: str = "") -> Response:
    """Decompresses a body as it is sent. `name` is that of the file as which a browser saves CSV."""
    chunks = in_slices(iter(partial(gzip.GzipFile(fileobj=io.BytesIO(body)).read, _CHUNK_BYTES), b""), 1)
    headers = {"content-disposition": f'attachment; filename="{name}.csv"'} if format == "csv" else {}
    return StreamingResponse(chunks, media_type="text/csv" if format == "csv" else "application/json", headers=headers)


async def _in_turn(request: Request, caller: AnyCaller) -> AsyncIterator[None]:
    """A tenant's further requests wait, which bounds the memory that it holds and its share of the ledger's time."""
    turns: dict[str | None, asyncio.Semaphore] = request.app.state.report_turns
    async with turns.setdefault(caller.tenant, asyncio.Semaphore(_AT_ONCE)):
        yield


IN_TURN = Depends(_in_turn, scope="function")  # a turn ends before the body is sent, however slowly it is read
