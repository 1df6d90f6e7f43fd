"""Holds a seat's answer down to its rate. The replica is read at full speed, so admission knows its lead."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from cluster.common.chunks import Json
from serve_app.scheduler.request import TokenProgress

WriteChunks = Callable[[list[Json]], Awaitable[None]]

_ABOVE_RATE = 1.03
_EARLY_S = 0.01
"""Tokens go out a little fast and a little early, so that a timer that fires late still keeps the promise."""


@asynccontextmanager
async def pacing(write: WriteChunks, progress: TokenProgress, tokens_per_s: float) -> AsyncIterator[WriteChunks]:
    """Gives a function that queues chunks, and writes each when it is due.

    The block ends once all are written, even if the replica broke off. The model's context bounds what can wait here.
    """
    progress.pace = pace = tokens_per_s * _ABOVE_RATE
    backlog: asyncio.Queue[tuple[float, list[Json]] | None] = asyncio.Queue()

    async def write_when_due(chunks: list[Json]) -> None:
        backlog.put_nowait((progress.first_s + (progress.tokens - progress.first_tokens) / pace - _EARLY_S, chunks))

    async def write_backlog() -> None:
        while item := await backlog.get():
            await asyncio.sleep(item[0] - time.monotonic())
            await write(item[1])

    async def drain() -> None:
        backlog.put_nowait(None)
        await writing

    writing = asyncio.create_task(write_backlog())
    try:
        yield write_when_due
    except Exception:
        await drain()
        raise
    else:
        await drain()
    finally:
        writing.cancel()
