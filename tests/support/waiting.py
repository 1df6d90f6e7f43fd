"""Waiting for a condition. The bound only keeps a failure from hanging; it measures nothing."""

import asyncio
import inspect
import time

PATIENCE_S = 120


def until(condition, patience_s=PATIENCE_S):
    deadline = time.monotonic() + patience_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"never true: {inspect.getsource(condition).strip()}"
        time.sleep(0.05)
    return result


async def eventually(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not (result := await value if inspect.isawaitable(value := condition()) else value):
        assert time.monotonic() < deadline, f"never true: {inspect.getsource(condition).strip()}"
        await asyncio.sleep(0.01)
    return result
