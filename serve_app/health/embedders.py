"""Tells a busy embedder or reranker from one that has stalled.

vLLM sends nothing until the last of a request's inputs is done, which can take longer than `stall_timeout`. Its count
of prompt tokens rises with each input, though.
"""

import asyncio
import time

from serve_app.routing.dispatcher import Dispatcher
from serve_app.routing.upstreams import Upstreams
from serve_app.scheduler.replica_state import ReplicaState

_READ_EVERY_S = 1


async def watch_embedders(dispatcher: Dispatcher, upstreams: Upstreams) -> None:
    counts: dict[ReplicaState, float] = {}
    while True:
        await asyncio.sleep(_READ_EVERY_S)
        silent = [
            replica
            for pool in dispatcher.pools.values()
            if pool.route.task != "generate"
            for replica in pool.replicas
            if not replica.info.is_provider and replica.stall_detector.silent_s(time.monotonic()) > 0
        ]
        readings = await asyncio.gather(*(upstreams.read_kv(replica.info) for replica in silent))
        earlier, counts = counts, {}
        for replica, reading in zip(silent, readings, strict=True):
            # A reading that failed counts no tokens, and so says nothing.
            count = counts[replica] = reading.prompt_tokens or earlier.get(replica, 0)
            if count > earlier.get(replica, count):
                replica.stall_detector.note_progress(time.monotonic())
