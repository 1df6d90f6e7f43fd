"""Keeps an event loop responsive: it bounds waits, slices long work, and shortens the garbage collector's pauses."""

import asyncio
import gc
from collections.abc import AsyncIterator, Awaitable, Iterable
from typing import TypeVar

T = TypeVar("T")

_OBJECTS_BETWEEN_COLLECTIONS = 200_000


async def within(seconds: float, work: Awaitable[T]) -> T:
    """Awaits `work`, or raises TimeoutError after `seconds`.

    Use it in place of `asyncio.wait_for`, which in Python 3.11 loses a cancellation that arrives together with the
    result.
    """
    async with asyncio.timeout(seconds):
        return await work


async def in_slices(items: Iterable[T], size: int = 100) -> AsyncIterator[T]:
    """Yields the items, and lets the loop run after every `size` of them, so that streams and sales go on meanwhile.

    A slice should take a few milliseconds. A thread would not help: it holds the GIL, for which the loop then waits
    5 ms after each of its system calls.
    """
    for count, item in enumerate(items, 1):
        yield item
        if count % size == 0:
            await asyncio.sleep(0)


def collect_rarely() -> None:
    """Raises the garbage collector's threshold, for a process that makes many short-lived objects at each step.

    With the default threshold, those objects set off a scan of every booking at each step.
    """
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)


def freeze_loaded_objects() -> None:
    """Keeps the modules and the application out of later collections, which would stall streams to scan them."""
    gc.collect()
    gc.freeze()
