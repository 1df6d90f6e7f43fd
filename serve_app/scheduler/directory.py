"""Which node's gateway a request should ask for slots, by what the gateways last said of their room."""

import hashlib
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from cluster.protocol.heartbeat import Peer, SlotCapacity
from cluster.protocol.snapshot import Replica, Route
from serve_app.scheduler.choice import BUSIER_BY
from serve_app.scheduler.lanes import SPOT, Holds, Lane, is_open_to
from serve_app.scheduler.request import ScheduledRequest

Rooms = Mapping[str, SlotCapacity]

_SHUNNED_S = 1
_FIRST_MOVE_AFTER_S, _LAST_MOVES_AFTER_S = 0.2, 8
"""Twice as long each time. Free slots may be of no use, as beside a seat, and a move costs its place in a queue."""


class Directory:
    def __init__(self, node: str | None) -> None:
        """With no node it is the only gateway, and holds every replica."""
        self.node = node or ""
        self.ledger_node = self.node
        self.peers: Mapping[str, Peer] = {}
        """The others, by node."""
        self.has_heard = False
        self._taken: Counter[tuple[str, str]] = Counter()
        """By node and model: the slots that this gateway has asked for since the rooms were heard."""
        self._failed_s: dict[str, float] = {}

    def hear(self, peers: Mapping[str, Peer]) -> None:
        self.peers = {node: peer for node, peer in peers.items() if node != self.node}
        self._failed_s = {node: at_s for node, at_s in self._failed_s.items() if node in peers}
        self._taken.clear()
        self.has_heard = True

    @property
    def punctual(self) -> list[Peer]:
        return [peer for peer in self.peers.values() if not peer.overdue]

    def count(self, node: str, model: str, slots: int) -> None:
        self._taken[node, model] += slots

    def shun(self, node: str, now_s: float) -> None:
        self._failed_s[node] = now_s

    def own_part(self, route: Route) -> Route:
        """A booking that is served elsewhere stays in it, so that its requests wait here rather than pay.

        Not so if they have another here, whose streams would then seem to be more than they are.
        """
        replicas = tuple(replica for replica in route.replicas if not self.node or self._holder(replica) == self.node)
        if len(replicas) == len(route.replicas):
            return route
        here = {hold for replica in replicas for hold in replica.holds}
        served = {(hold.tenant, hold.keys) for hold in here if hold.active and hold.booking not in route.outages}
        holds = tuple(hold for hold in route.holds if hold in here or (hold.tenant, hold.keys) not in served)
        problem = route.problem
        if problem and self.node != self.ledger_node and any(replica.is_provider for replica in route.replicas):
            # Its requests go to the providers' node, and come here only if they cannot.
            problem = f"The node that serves the providers of {route.model} does not answer."
        return replace(route, replicas=replicas, holds=holds, problem=problem)

    def is_out_of_reach(self, request: ScheduledRequest, route: Route, now_s: float) -> bool:
        """Whether a replica for it is on a node whose gateway does not answer, and no other is loading."""
        lanes, reachable = Holds(route).lanes(request), {self.node, *self._in_reach(now_s)}
        usable = [r for r in route.replicas if any(is_open_to(r, lane, request) for lane in lanes)]
        near = [r for r in usable if not self.node or self._holder(r) in reachable]
        return len(near) < len(usable) and not any(replica.state == "loading" for replica in near)

    def home_of(self, key: str, now_s: float) -> str:
        """The one node that counts a key's requests against its limits."""
        nodes = (node for node in self._in_reach(now_s) if not self.peers[node].overdue)
        return max([self.node, *nodes], key=lambda node: _draw(key, node))

    def ranked(self, request: ScheduledRequest, route: Route, own: Rooms, now_s: float) -> list[str]:
        """The nodes with a replica for it, the best first; this one if there is none."""
        capacities = self._rooms(request, route, own, now_s)
        least = min((room.fullness for room in capacities.values() if room and room.free > 0), default=0)

        def merit(node: str) -> tuple[float, ...]:
            if not (room := capacities[node]):
                return (-1,)
            if room.free < request.slots:
                return (0, room.overflow >= request.slots, room.free, node == self.node)
            if room.fullness - least > BUSIER_BY:
                return (1, -room.fullness)
            # Every gateway draws the same node for a conversation, whose prefix is then cached there.
            return (2, node == self.node if request.conversation is None else _draw(str(request.conversation), node))

        return sorted(capacities, key=merit, reverse=True) or [self.node]

    def better_than(self, node: str, request: ScheduledRequest, route: Route, own: Rooms, now_s: float) -> str | None:
        """For a request that waits: a node with room for it, or one that can serve it at all if its own cannot."""
        capacities = {other: room for other, room in self._rooms(request, route, own, now_s).items() if room}
        is_stuck = capacities.pop(node, None) is None
        roomiest = max(
            capacities, key=lambda other: max(capacities[other].free, capacities[other].overflow), default=None
        )
        has_room = (
            roomiest is not None and max(capacities[roomiest].free, capacities[roomiest].overflow) >= request.slots
        )
        patience_s = min(_FIRST_MOVE_AFTER_S * 2 ** min(request.moves, 10), _LAST_MOVES_AFTER_S)
        return roomiest if is_stuck or (has_room and now_s - request.entered_s >= patience_s) else None

    def free_for(self, request: ScheduledRequest, route: Route, own: Rooms, now_s: float) -> int:
        """Slots, on all nodes."""
        return sum(max(0, room.free) for room in self._rooms(request, route, own, now_s).values() if room)

    def _rooms(
        self, request: ScheduledRequest, route: Route, own: Rooms, now_s: float
    ) -> dict[str, SlotCapacity | None]:
        """None for a node whose replicas do not answer yet. One that is overdue counts only if no other answers."""
        found: dict[str, SlotCapacity | None] = {}
        lanes = [SPOT] if request.only_replica else Holds(route).lanes(request)
        reachable = {self.node, *self._in_reach(now_s)}
        for replica in filter(request.may_use, route.replicas):
            if (node := self._holder(replica)) in reachable:
                for lane in (lane for lane in lanes if request.only_replica or is_open_to(replica, lane, request)):
                    room = self._room(node, route.model, replica, lane, own)
                    found[node] = max(filter(None, (found.get(node), room)), default=None)
        surer = {node: room for node, room in found.items() if node == self.node or not self.peers[node].overdue}
        return surer if any(surer.values()) else found

    def _room(self, node: str, model: str, replica: Replica, lane: Lane, own: Rooms) -> SlotCapacity | None:
        capacities = own if node == self.node else self.peers[node].capacities
        names = [hold.booking for hold in lane if hold in replica.holds] or [model]
        room = max((capacities[name] for name in names if name in capacities), default=None)
        return room and room._replace(free=room.free - self._taken[node, model])

    def _holder(self, replica: Replica) -> str:
        return replica.node or self.ledger_node

    def _in_reach(self, now_s: float) -> list[str]:
        return [node for node in self.peers if now_s - self._failed_s.get(node, -math.inf) >= _SHUNNED_S]


def _draw(name: str, node: str) -> int:
    """The same in every process, unlike Python's own hash."""
    return int.from_bytes(hashlib.blake2s(f"{name}\n{node}".encode(), digest_size=4).digest())
