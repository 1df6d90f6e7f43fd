"""Long work on an event loop, a slice at a time, so that streams and sales go on meanwhile.

A thread would not do: it holds the GIL, for which the loop then waits 5 ms after each of its system calls.
"""

import asyncio
from collections.abc import AsyncIterator, Iterable
from typing import TypeVar

T = TypeVar("T")


async def in_slices(items: Iterable[T], size: int = 100) -> AsyncIterator[T]:
    """Lets the loop run after every `size` items, which together should take a few milliseconds."""
    for count, item in enumerate(items, 1):
        yield item
        if count % size == 0:
            await asyncio.sleep(0)
