"""Takes replicas that do not answer out of their pools, and puts them back when they do."""

import asyncio
import time

from cluster.ledger.messages import Replica
from serve_app.admission.pool import Pool
from serve_app.dispatcher import Dispatcher
from serve_app.upstreams import Upstreams

_DOWN_EVERY_S = 0.5
_PROVIDERS_EVERY_S = 5


class Prober:
    def __init__(self, dispatcher: Dispatcher, upstreams: Upstreams) -> None:
        self._dispatcher = dispatcher
        self._upstreams = upstreams
        self._probed_s: dict[str, float] = {}
        self._under_way: set[str] = set()
        self.provider_faults: dict[str, str] = {}

    @property
    def has_probed_providers(self) -> bool:
        replicas = (replica for pool in self._dispatcher.pools.values() for replica in pool.route.replicas)
        return all(replica.id in self._probed_s for replica in replicas if replica.is_provider)

    async def probe_forever(self) -> None:
        async with asyncio.TaskGroup() as probes:
            while True:
                for pool in self._dispatcher.pools.values():
                    for replica in self._due(pool):
                        self._under_way.add(replica.id)
                        probes.create_task(self._probe(pool, replica))
                await asyncio.sleep(0.1)

    def _due(self, pool: Pool) -> list[Replica]:
        def is_due(replica: Replica, every_s: float) -> bool:
            last_s = self._probed_s.get(replica.id)
            return replica.id not in self._under_way and (last_s is None or time.monotonic() - last_s >= every_s)

        down = [replica for replica in pool.members.down() if replica.state == "ready"]
        well = [replica for replica in pool.route.replicas if replica.is_provider and replica not in down]
        return [r for r in down if is_due(r, _DOWN_EVERY_S)] + [r for r in well if is_due(r, _PROVIDERS_EVERY_S)]

    async def _probe(self, pool: Pool, replica: Replica) -> None:
        fault = await self._upstreams.fault(replica)
        self._probed_s[replica.id] = time.monotonic()
        self._under_way.discard(replica.id)
        self._dispatcher.set_down(pool, replica, fault is not None)
        self.provider_faults.pop(replica.id, None)
        if fault and replica.is_provider:
            self.provider_faults[replica.id] = fault
