"""Keeps a gateway's background loops running, and says when one has stopped, keeps failing or is stuck.

A gateway with such a fault fails Serve's health check, and is replaced.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from cluster.common.errors import Refusal

logger = logging.getLogger(__name__)

LoopBody = Callable[[], Awaitable[None]]

_TICK_S = 1
_BROKEN_AFTER_TICKS = 20
"""A loop gets twice the longest wait for the ledger. Ticks are counted, not timed, so a paused process blames none."""
_RECOVERED_AFTER_TICKS = 5
"""An endless loop that has run for this long since its last failure is taken to work again."""


@dataclass
class _SupervisedLoop:
    job: str
    """The words that complete a sentence about the loop, such as "probing replicas"."""
    body: LoopBody
    is_due: Callable[[], bool]
    is_endless: bool
    ticks_in_body: int = 0
    ticks_without_progress: int = 0


class LoopSupervisor:
    def __init__(self) -> None:
        self.fault: str | None = None
        """What is wrong with the first loop that does not work, such as "has stopped probing replicas"."""
        self._loops: dict[asyncio.Task[None], _SupervisedLoop] = {}
        self._watchdog = asyncio.create_task(self._watch())

    def start(
        self, job: str, body: LoopBody, *, is_due: Callable[[], bool] = lambda: True, is_endless: bool = False
    ) -> None:
        """Calls `body` again and again. While `is_due` holds, it is expected to return every few seconds.

        A body that `is_endless` ends only by failing, so it counts as working once it has run for a while.
        """
        loop = _SupervisedLoop(job, body, is_due, is_endless)
        self._loops[asyncio.create_task(_keep_running(loop), name=job)] = loop

    async def close(self) -> None:
        for task in (tasks := [self._watchdog, *self._loops]):
            task.cancel()
        await asyncio.wait(tasks)

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_TICK_S)
            for loop in self._loops.values():
                loop.ticks_in_body += 1
                has_recovered = loop.is_endless and loop.ticks_in_body >= _RECOVERED_AFTER_TICKS
                loop.ticks_without_progress = 0 if has_recovered else loop.ticks_without_progress + loop.is_due()
            fault = next(filter(None, (_fault_of(loop, task) for task, loop in self._loops.items())), None)
            if fault and fault != self.fault:
                logger.error("The gateway %s.", fault)
            self.fault = fault


async def _keep_running(loop: _SupervisedLoop) -> None:
    while True:
        loop.ticks_in_body = 0
        try:
            await loop.body()
        except Refusal as error:
            logger.warning("The gateway is not %s for now: %r", loop.job, error)
        except Exception:
            logger.exception("The gateway failed at %s, and tries again", loop.job)
        else:
            loop.ticks_without_progress = 0
            continue
        loop.ticks_in_body = 0
        await asyncio.sleep(_TICK_S)


def _fault_of(loop: _SupervisedLoop, task: asyncio.Task[None]) -> str | None:
    if task.done():
        return f"has stopped {loop.job}"
    return f"is stuck or keeps failing at {loop.job}" if loop.ticks_without_progress >= _BROKEN_AFTER_TICKS else None
