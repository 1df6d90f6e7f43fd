"""Tells the scheduler how much KV memory is in use on each replica that has seats and reports it."""

import asyncio
import time

from cluster.protocol.snapshot import Replica
from serve_app.routing.dispatcher import Dispatcher
from serve_app.routing.upstreams import Upstreams
from serve_app.scheduler.pool import Pool

_READ_EVERY_S = 1
_SILENT_EVERY_S = 15
"""A replica that reported nothing is asked again only after this long."""


class KvReader:
    def __init__(self, dispatcher: Dispatcher, upstreams: Upstreams) -> None:
        self._dispatcher = dispatcher
        self._upstreams = upstreams
        self._silent_until_s: dict[str, float] = {}

    async def read_forever(self) -> None:
        while True:
            now_s = time.monotonic()
            self._silent_until_s = {key: until_s for key, until_s in self._silent_until_s.items() if until_s > now_s}
            async with asyncio.TaskGroup() as readings:
                for pool in self._dispatcher.pools.values():
                    for replica in pool.route.replicas:
                        has_seats = any(booking.seat for booking in replica.bookings)
                        if has_seats and replica.id not in self._silent_until_s and pool.replicas.can_answer(replica):
                            readings.create_task(self._read(pool, replica))
            await asyncio.sleep(_READ_EVERY_S)

    async def _read(self, pool: Pool, replica: Replica) -> None:
        reading = await self._upstreams.read_kv(replica)
        if reading.used_share is not None and (tokens := reading.tokens or replica.kv_tokens):
            pool.replicas.note_kv_use(replica, round(reading.used_share * tokens))
        else:
            self._silent_until_s[replica.id] = time.monotonic() + _SILENT_EVERY_S
