"""Steps the batch in real time."""

import asyncio

from cluster.engines.simulator.batch import RunningBatch, Sequence

_MOST_LATE_S = 0.25
"""A longer delay is not made up for, because a real engine that was held up sends no such burst afterwards."""


class Stepper:
    """Keeps the engine's own time, so that a busy event loop makes tokens late without making the engine slower."""

    def __init__(self, batch: RunningBatch) -> None:
        self.batch = batch
        self.stuck = False
        """While this is set the simulator answers health checks, but generates nothing."""
        self.is_sleeping = False
        self.most_at_once = 0
        self._arrived_s: dict[Sequence, float] = {}
        self._work = asyncio.Event()

    @property
    def waiting(self) -> int:
        return len(self.batch.waiting) + len(self._arrived_s)

    def add(self, sequence: Sequence) -> None:
        self._arrived_s[sequence] = asyncio.get_running_loop().time()
        self.most_at_once = max(self.most_at_once, len(self.batch.running) + self.waiting)
        self._work.set()

    def abort(self, sequence: Sequence) -> None:
        if self._arrived_s.pop(sequence, None) is None:
            self.batch.abort(sequence)

    def sleep(self) -> None:
        self.is_sleeping = True
        self.batch.pool.forget_unused()

    def wake(self) -> None:
        self.is_sleeping = False
        self._work.set()

    async def step_forever(self) -> None:
        loop, batch, due_s = asyncio.get_running_loop(), self.batch, 0.0
        while True:
            while self.stuck or self.is_sleeping or not (batch.running or self.waiting):
                self._work.clear()
                await self._work.wait()
            if not (batch.running or batch.waiting):
                due_s = max(due_s, min(self._arrived_s.values()))
            due_s = max(due_s, loop.time() - _MOST_LATE_S)
            # A step that is being made up for must not serve a request that came after its time.
            for sequence in [one for one, arrived_s in self._arrived_s.items() if arrived_s <= due_s]:
                del self._arrived_s[sequence]
                batch.add(sequence)
            seconds = batch.schedule()
            due_s = due_s + seconds if seconds else loop.time()
            await asyncio.sleep(due_s - loop.time())
            batch.finish_step()
