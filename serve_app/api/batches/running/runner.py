"""Keeps as many of the batches' requests open at this gateway as the scheduler has room for.

Every gateway runs a share of every batch, since one core could not meter the tokens of a whole cluster. They divide a
batch by lot among the nodes that the ledger has lately heard from, and need no other agreement.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from cluster.common.event_loop import within
from cluster.common.units import MIB
from cluster.protocol.callers import Caller
from cluster.protocol.heartbeat import node_of_gateway
from cluster.protocol.snapshot import Snapshot
from serve_app.api.batches.running.batch import ActiveBatch, Shared
from serve_app.api.batches.running.order import choose_active
from serve_app.api.batches.running.request import Endpoints
from serve_app.api.batches.store import FileStore
from serve_app.api.protocol import ClientCall
from serve_app.common.bodies import BodyLimiter
from serve_app.gateway.gateway import Gateway

_LOOK_EVERY_S, _LOOK_AT_MOST_EVERY_S = 0.1, 0.005
_CHOOSE_EVERY_S = 5
_MOST_OPEN, _MOST_OPENED_AT_ONCE = 4096, 32
_MOST_FINISHED_BYTES = 64 * MIB
"""Nothing more is sent while this much waits for the store or the ledger."""
_IN_CONTACT_S = 5
"""The other gateways take over the share of one that the ledger has not heard for about this long."""


class BatchRunner:
    def __init__(self, gateway: Gateway, store: FileStore, serve: Callable[[ClientCall], Awaitable[None]]) -> None:
        self._gateway = gateway
        self._shared = Shared(Endpoints(gateway, store, serve, BodyLimiter()))
        self._active: dict[str, tuple[ActiveBatch, asyncio.Task[None]]] = {}
        self._chosen: dict[str, Caller | None] = {}
        """The batches to work on, in their order, each with the key that made it."""
        self._chosen_for: object = None
        self._followed: object = None
        gateway.run_housekeeping(self._run_while_there_are_batches)

    async def _run_while_there_are_batches(self) -> None:
        await self._gateway.has_batches.wait()
        try:
            while self._gateway.has_batches.is_set():
                self._shared.has_room.clear()
                self._follow(self._gateway.last_snapshot)
                self._fill()
                await asyncio.sleep(_LOOK_AT_MOST_EVERY_S)
                with suppress(TimeoutError):
                    await within(_LOOK_EVERY_S, self._shared.has_room.wait())
        finally:
            tasks, self._active = [task for _, task in self._active.values()], {}
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    def _follow(self, snapshot: Snapshot) -> None:
        """Takes up and leaves batches, and tells each what has changed."""
        if (basis := (snapshot.version, time.monotonic() // _LOOK_EVERY_S)) == self._followed:
            return
        self._followed, nodes = basis, self._working_nodes(snapshot)
        if (basis := (snapshot.version, time.monotonic() // _CHOOSE_EVERY_S)) != self._chosen_for:
            chosen = choose_active(snapshot.batches.values(), self._gateway.clock())
            callers = snapshot.callers_by_id
            self._chosen, self._chosen_for = {one.terms.id: callers.get(one.terms.key) for one in chosen}, basis
        for name in self._chosen if nodes else ():
            if name not in self._active:
                batch = ActiveBatch(self._shared, snapshot.batches[name].terms)
                self._active[name] = batch, asyncio.create_task(batch.work())
        for name, (batch, task) in list(self._active.items()):
            if task.done():
                del self._active[name]
            elif published := snapshot.batches.get(name):
                batch.update(published.stop, self._chosen.get(name), nodes if name in self._chosen else ())
            elif not task.cancelling():
                task.cancel()

    def _working_nodes(self, snapshot: Snapshot) -> Sequence[str]:
        """Returns the nodes whose gateways run batches, or none if this gateway is not to."""
        gateway, directory = self._gateway, self._gateway.directory
        if not gateway.is_ready or directory.is_retired or (directory.live_peers and gateway.is_node_released):
            return ()
        peers = (peer.node for peer in directory.live_peers if not peer.retired_from)
        return sorted({directory.here, *(name for name in peers if node_of_gateway(name) in snapshot.nodes)})

    def _fill(self) -> None:
        """Gives each tenant's room at each model to the first of its batches that has a request to send."""
        is_behind = sum(batch.results.finished_bytes for batch, _ in self._active.values()) >= _MOST_FINISHED_BYTES
        if is_behind or self._gateway.ledger_silence_s > _IN_CONTACT_S:
            return
        queues = defaultdict[tuple[str, str], list[ActiveBatch]](list)
        for batch in (self._active[name][0] for name in self._chosen if name in self._active):
            if batch.model:
                queues[batch.model, batch.terms.tenant].append(batch)
        for (model, tenant), batches in queues.items():
            window = min(self._gateway.router.batch_window(model, tenant), _MOST_OPEN // len(queues))
            room = min(window - sum(len(batch.open) for batch in batches), _MOST_OPENED_AT_ONCE)
            for batch in batches:
                while room > 0 and batch.send_next():
                    room -= 1
                    self._shared.has_room.set()
