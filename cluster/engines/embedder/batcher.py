"""Gathers the inputs of concurrent requests into batches, and runs them off the event loop."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

BATCH_TOKENS = 2048
"""A batch holds this many tokens, with padding. Larger ones are no faster on a CPU, and keep short requests waiting."""


@dataclass(eq=False)
class _Job:
    """The inputs of one request, and their vectors so far."""

    done: asyncio.Future[list[Any]]
    vectors: list[Any]
    pending: deque[tuple[int, list[int]]]
    """Each input waits with its position and token ids, shortest first, so that neighbours need little padding."""


class Batcher:
    """Runs one batch at a time, and takes the inputs for it from all waiting requests."""

    def __init__(self, embed: Callable[[Sequence[list[int]]], Any]) -> None:
        self._embed = embed
        self._jobs: deque[_Job] = deque()
        self._work = asyncio.Event()
        self.batches_done = 0

    async def embed(self, inputs: Sequence[list[int]]) -> list[Any]:
        """Returns a vector for each list of token ids. `run_forever` must be running."""
        pending = deque(sorted(enumerate(inputs), key=lambda item: len(item[1])))
        job = _Job(asyncio.get_running_loop().create_future(), [None] * len(inputs), pending)
        self._jobs.append(job)
        self._work.set()
        return await job.done

    async def run_forever(self) -> None:
        while await self._work.wait():
            self._work.clear()
            while batch := self._next_batch():
                vectors = await asyncio.to_thread(self._embed, [ids for _, _, ids in batch])
                self.batches_done += 1
                for (job, position, _), vector in zip(batch, vectors, strict=True):
                    job.vectors[position] = vector
                for job in {job for job, _, _ in batch}:
                    if not job.pending and not job.done.done():
                        job.done.set_result(job.vectors)

    def _next_batch(self) -> list[tuple[_Job, int, list[int]]]:
        """Fills a batch with inputs of similar length.

        Requests take turns to go first, so that a huge one does not hold up the rest.
        """
        self._jobs = deque(job for job in self._jobs if job.pending and not job.done.cancelled())
        batch: list[tuple[_Job, int, list[int]]] = []
        longest = tokens = 0
        for job in self._jobs:
            while job.pending:
                length = len(job.pending[0][1])
                padded = max(longest, length) * (len(batch) + 1)
                if batch and (padded > BATCH_TOKENS or padded > 1.25 * (tokens + length) + 32):
                    break
                batch.append((job, *job.pending.popleft()))
                longest, tokens = max(longest, length), tokens + length
        self._jobs.rotate(-1)
        return batch
