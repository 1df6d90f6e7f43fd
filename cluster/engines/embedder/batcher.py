"""Gathers the inputs of concurrent requests into batches, and runs them off the event loop."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from cluster.engines.embedder.tokenizer import Tokens

BATCH_TOKENS = 2048
"""A batch holds this many tokens, with padding. Larger ones are no faster on a CPU, and keep short requests waiting."""


@dataclass(eq=False)
class _Job:
    """The inputs of one request, and their results so far."""

    done: asyncio.Future[list[Any]]
    results: list[Any]
    pending: deque[tuple[int, Tokens]]
    """Each input waits with its position and tokens, shortest first, so that neighbours need little padding."""


class Batcher:
    """Runs one batch at a time, and takes the inputs for it from all waiting requests."""

    def __init__(self, model: Callable[[Sequence[Tokens]], Any]) -> None:
        self._model = model
        self._jobs: deque[_Job] = deque()
        self._work = asyncio.Event()
        self.batches_done = 0

    async def run(self, inputs: Sequence[Tokens]) -> list[Any]:
        """Returns a vector or a score for each input. `run_forever` must be running."""
        pending = deque(sorted(enumerate(inputs), key=lambda item: len(item[1])))
        job = _Job(asyncio.get_running_loop().create_future(), [None] * len(inputs), pending)
        self._jobs.append(job)
        self._work.set()
        return await job.done

    async def run_forever(self) -> None:
        while await self._work.wait():
            self._work.clear()
            while batch := self._next_batch():
                results = await asyncio.to_thread(self._model, [tokens for _, _, tokens in batch])
                self.batches_done += 1
                for (job, position, _), result in zip(batch, results, strict=True):
                    job.results[position] = result
                for job in {job for job, _, _ in batch}:
                    if not job.pending and not job.done.done():
                        job.done.set_result(job.results)

    def _next_batch(self) -> list[tuple[_Job, int, Tokens]]:
        """Fills a batch with inputs of similar length.

        Requests take turns to go first, so that a huge one does not hold up the rest.
        """
        self._jobs = deque(job for job in self._jobs if job.pending and not job.done.cancelled())
        batch: list[tuple[_Job, int, Tokens]] = []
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
