"""Takes each ticket to the gateway that holds a replica for it, and on to another if it waits or must make way."""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from cluster.common.errors import Abandoned
from cluster.protocol.snapshot import Replica, Route
from serve_app.peers.client import Peers
from serve_app.peers.remote_stay import RemoteSlotLease
from serve_app.routing.dispatcher import Dispatcher, Interrupt
from serve_app.routing.slot_lease import LocalSlotLease, SlotLease
from serve_app.routing.upstreams import Upstreams
from serve_app.scheduler.isolation import isolated
from serve_app.scheduler.lanes import SPOT, is_open_to
from serve_app.scheduler.request import PreemptionCause, ScheduledRequest

_LOOK_EVERY_S = 0.1


class _Visit(NamedTuple):
    node: str
    model: str
    interrupt: Interrupt


class Router:
    def __init__(self, dispatcher: Dispatcher, upstreams: Upstreams, peers: Peers) -> None:
        self.routes: Mapping[str, Route] = {}
        """With every node's replicas."""
        self._dispatcher = dispatcher
        self._upstreams = upstreams
        self._peers = peers
        self._directory = peers.directory
        self._visits: dict[SlotLease, _Visit] = {}
        dispatcher.is_out_of_reach = self._is_out_of_reach

    def route(self, model: str) -> Route:
        return self.routes[self._dispatcher.pool(model).route.model]

    def is_booked(self, model: str, request: ScheduledRequest) -> bool:
        return self._dispatcher.pool(model).is_booked(request)

    def has_another_replica(self, model: str, failed: ScheduledRequest) -> bool:
        """One that answers now."""
        pool, request = self._dispatcher.pool(model), failed.fresh_copy(avoid=failed.avoid | {failed.granted.id})
        elsewhere = self._directory.better_than(self._directory.node, request, self.routes[model], {}, time.monotonic())
        return elsewhere is not None or pool.has_replica_for(request)

    def is_draining(self, model: str, replica: Replica) -> bool:
        replicas = self.routes[model].replicas if model in self.routes else ()
        return any(now.id == replica.id and now.state in ("draining", "stopping") for now in replicas)

    def nodes_for(self, model: str, request: ScheduledRequest) -> list[str]:
        """The best first."""
        pool = self._dispatcher.pool(model)
        if not self._directory.peers:
            return [self._directory.node]
        return self._directory.ranked(request, self.routes[model], pool.capacities(now_s := time.monotonic()), now_s)

    def open(self, node: str, model: str, request: ScheduledRequest, interrupt: Interrupt) -> SlotLease:
        """It must then be closed."""
        lease: SlotLease
        request.entered_s = time.monotonic()
        if peer := self._directory.peers.get(node):
            lease = RemoteSlotLease(self._peers, peer, model, request)
            self._directory.count(node, model, request.slots)
        else:
            lease = LocalSlotLease(self._dispatcher, self._upstreams, self._dispatcher.pool(model), request)
        self._visits[lease] = _Visit(node if peer else self._directory.node, model, interrupt)
        return lease

    def close(self, lease: SlotLease) -> asyncio.Task[None] | None:
        if (visit := self._visits.pop(lease, None)) and visit.node != self._directory.node:
            self._directory.count(visit.node, visit.model, -lease.request.slots)
        return lease.release()

    async def look_after(self) -> None:
        await asyncio.sleep(_LOOK_EVERY_S)
        now_s, limit_s = time.monotonic(), self._dispatcher.limits.slow_reader_timeout.total_seconds()
        for lease, visit in self._visits.items():
            with isolated(visit.interrupt):
                if lease.request.progress.held_up_s(now_s) > limit_s:
                    visit.interrupt(Abandoned("slow_reader", f"The answer has waited {limit_s:g} s in all to be read."))
        if self._directory.peers:
            self._move_waiting(now_s)
        for model in {visit.model for visit in self._visits.values()} & self.routes.keys():
            self._move_running(self.routes[model], now_s)

    def _is_out_of_reach(self, model: str, request: ScheduledRequest) -> bool:
        return model in self.routes and self._directory.is_out_of_reach(request, self.routes[model], time.monotonic())

    def _move_waiting(self, now_s: float) -> None:
        """The longest waiting first, and no more of them than there is room for."""
        waiting = [
            lease for lease in self._visits if not lease.request.replica and self._visits[lease].model in self.routes
        ]
        capacities = {
            model: self._dispatcher.pools[model].capacities(now_s) for model in {self._visits[s].model for s in waiting}
        }
        promised: list[tuple[str, str, int]] = []
        for lease in sorted(waiting, key=lambda lease: lease.request.arrived_s):
            (node, model, interrupt), slots = self._visits[lease], lease.request.slots
            with isolated(interrupt):
                if better := self._directory.better_than(
                    node, lease.request, self.routes[model], capacities[model], now_s
                ):
                    self._directory.count(better, model, slots)
                    promised.append((better, model, slots))
                    lease.recall()
        for node, model, slots in promised:  # each is counted again when it gets there
            self._directory.count(node, model, -slots)

    def _move_running(self, route: Route, now_s: float) -> None:
        """Off replicas that are being cleared, as far as others have room. The rest may yet finish where they are."""
        if not (clearing := {replica.id: cause for replica in route.replicas if (cause := _cleared_for(replica))}):
            return
        staying = replace(
            route, replicas=tuple(r for r in route.replicas if r.id not in clearing and r.state == "ready")
        )
        capacities, moved = self._dispatcher.pools[route.model].capacities(now_s), 0
        for lease in [lease for lease in self._visits if lease.request.is_preemptible and not lease.request.hold]:
            if (replica := lease.request.granted).id in clearing:
                with isolated(self._visits[lease].interrupt):
                    rest = lease.request.fresh_copy(weights=replica.weights)
                    if self._directory.free_for(rest, staying, capacities, now_s) > moved:
                        moved += 1
                        lease.pause(clearing[replica.id])


def _cleared_for(replica: Replica) -> PreemptionCause | None:
    if replica.state == "draining":
        return "drain"
    is_about_to_begin = not replica.holds or replica.is_changing
    return "booking" if is_about_to_begin and not is_open_to(replica, SPOT) else None
