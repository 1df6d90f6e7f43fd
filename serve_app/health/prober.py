"""Probes replicas, to take those that do not answer out of their pools and to put them back when they do.

An engine is probed only once a request has found it unreachable, since its RuntimeOwner watches its process. Nothing
else watches a provider, so providers are probed all the time.
"""

import asyncio
import math
import time

from cluster.protocol.snapshot import Replica
from serve_app.routing.dispatcher import Dispatcher
from serve_app.routing.upstreams import Upstreams
from serve_app.scheduler.pool import Pool

_POLL_EVERY_S = 0.1
_DOWN_EVERY_S = 0.5
_PROVIDERS_EVERY_S = 5
_CONTEXT_EVERY_S = 60
_DEAD_AFTER_S = 30
"""A provider that has failed every probe for this long is taken to be dead."""


class Prober:
    def __init__(self, dispatcher: Dispatcher, upstreams: Upstreams) -> None:
        self.provider_faults: dict[str, str] = {}
        """The message for the operator about each provider that failed its last probe."""
        self.provider_contexts: dict[tuple[str, str], int] = {}
        """The context that each provider last reported, by its `address`."""
        self._context_due_s: dict[tuple[str, str], float] = {}
        self._dispatcher = dispatcher
        self._upstreams = upstreams
        self._probed_s: dict[str, float] = {}
        self._addresses: dict[str, tuple[str, str]] = {}
        self._in_flight: set[str] = set()
        self._failing_since_s: dict[str, float] = {}

    @property
    def has_probed_providers(self) -> bool:
        """Says whether each provider has been probed, and the context that it reported has come back in a snapshot."""
        replicas = (replica for pool in self._dispatcher.pools.values() for replica in pool.route.replicas)
        return all(
            replica.id in self._probed_s and (replica.context or replica.address not in self.provider_contexts)
            for replica in replicas
            if replica.is_provider
        )

    async def probe_forever(self) -> None:
        self._in_flight.clear()  # A failure of this loop cancels the probes that it had begun.
        async with asyncio.TaskGroup() as probes:
            while True:
                self._forget_replaced()
                for pool in self._dispatcher.pools.values():
                    for replica in self._due(pool):
                        self._in_flight.add(replica.id)
                        probes.create_task(self._probe(pool, replica))
                await asyncio.sleep(_POLL_EVERY_S)

    def _forget_replaced(self) -> None:
        """Drops the fault of a provider that the operator has removed, and has one in its place probed at once."""
        replicas = (replica for pool in self._dispatcher.pools.values() for replica in pool.route.replicas)
        earlier, self._addresses = self._addresses, {one.id: one.address for one in replicas if one.is_provider}
        for replica_id, _ in earlier.items() - self._addresses.items():
            for known in (self.provider_faults, self._probed_s, self._failing_since_s):
                known.pop(replica_id, None)

    def _due(self, pool: Pool) -> list[Replica]:
        def is_due(replica: Replica, every_s: float) -> bool:
            last_s = self._probed_s.get(replica.id, -math.inf)
            return replica.id not in self._in_flight and time.monotonic() - last_s >= every_s

        down = [replica for replica in pool.replicas.down() if replica.state == "ready"]
        up = [replica for replica in pool.route.replicas if replica.is_provider and replica not in down]
        return [r for r in down if is_due(r, _DOWN_EVERY_S)] + [r for r in up if is_due(r, _PROVIDERS_EVERY_S)]

    async def _probe(self, pool: Pool, replica: Replica) -> None:
        failing_since_s = self._failing_since_s.pop(replica.id, time.monotonic())
        try:
            fault = await self._upstreams.probe(replica)
            if fault:  # It may come back with other flags.
                self._context_due_s.pop(replica.address, None)
            elif replica.is_provider:
                await self._read_context(replica)
        except Exception as error:  # Another gateway would do no better with this replica, so the loop goes on.
            fault = f"{replica.url} cannot be probed ({type(error).__name__}). Check its url and its key."
        self._in_flight.discard(replica.id)
        if replica.is_provider and self._addresses.get(replica.id) != replica.address:
            return
        self._probed_s[replica.id] = time.monotonic()
        self._dispatcher.set_down(pool, replica, fault is not None)
        self.provider_faults.pop(replica.id, None)
        if fault and replica.is_provider:
            self.provider_faults[replica.id], self._failing_since_s[replica.id] = fault, failing_since_s
        if replica.is_provider:
            self._abort_stalled_requests(pool, replica, time.monotonic())

    async def _read_context(self, provider: Replica) -> None:
        if time.monotonic() >= self._context_due_s.get(provider.address, -math.inf):
            if context := await self._upstreams.read_context(provider):
                self.provider_contexts[provider.address] = context
            self._context_due_s[provider.address] = time.monotonic() + _CONTEXT_EVERY_S

    def _abort_stalled_requests(self, pool: Pool, provider: Replica, now_s: float) -> None:
        """Breaks off the requests on which a provider has fallen silent, since a host that dies closes no connection.

        A provider that lives may queue a request, or think, before it begins. So only answers that have begun are
        broken off there.
        """
        dead_after_s = min(_DEAD_AFTER_S, stall_s := pool.route.stall_s)
        is_dead = now_s - self._failing_since_s.get(provider.id, now_s) >= dead_after_s
        if state := pool.replicas.get(provider.id):
            for request in state.silent_requests(dead_after_s if is_dead else stall_s, now_s, begun_only=not is_dead):
                self._dispatcher.abort_upstream(request)
