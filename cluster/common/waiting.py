"""In place of asyncio.wait_for, which in Python 3.11 loses a cancellation that comes together with the result."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

T = TypeVar("T")


async def within(seconds: float, work: Awaitable[T]) -> T:
    async with asyncio.timeout(seconds):
        return await work
