"""Waits for a condition. The bounds only keep a failure from hanging, and measure nothing."""

import asyncio
import inspect
import time

PATIENCE_S = 120
DOWNLOAD_PATIENCE_S = 500


def until(condition, patience_s=PATIENCE_S):
    """Returns the condition's first true value."""
    deadline, asked_s = time.monotonic() + patience_s, time.thread_time()
    while not (result := condition()):
        assert time.monotonic() < deadline, f"never true: {inspect.getsource(condition).strip()}"
        # A costly condition, such as a scan of all processes, must leave the CPU to the work that it waits for.
        time.sleep(min(max(0.05, 5 * (time.thread_time() - asked_s)), 1))
        asked_s = time.thread_time()
    return result


async def eventually(condition):
    """Returns the first true value of the condition, which may be a coroutine function."""
    deadline = time.monotonic() + PATIENCE_S
    while not (result := await value if inspect.isawaitable(value := condition()) else value):
        assert time.monotonic() < deadline, f"never true: {inspect.getsource(condition).strip()}"
        await asyncio.sleep(0.05 if inspect.isawaitable(value) else 0.01)  # A coroutine usually sends a request.
    return result
