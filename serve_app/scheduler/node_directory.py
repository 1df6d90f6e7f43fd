"""Decides which node's gateway a request should ask for slots, by the capacity that the gateways last reported.

Only one gateway on a replica's node grants the replica's slots. What the others know of its capacity is up to a
heartbeat old, so it guides their choice and promises nothing. Each of a node's several gateways counts as a node here.
"""

import hashlib
import math
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from cluster.protocol.heartbeat import Peer, SlotCapacity, gateway_name
from cluster.protocol.snapshot import Replica, Route
from serve_app.scheduler.constants import (
    AFFINITY_MARGIN,
    AFFINITY_SLOTS,
    AVOID_FAILED_S,
    PATIENCE_S,
    QUICK_S,
    REMEMBERED_PREFIXES,
)
from serve_app.scheduler.queues import (
    SPOT_QUEUE,
    BookingIndex,
    QueueId,
    batch_capacity_name,
    is_open_to,
    untrusted_capacity_name,
)
from serve_app.scheduler.request import ScheduledRequest

Capacities = Mapping[str, SlotCapacity]


class NodeDirectory:
    """Knows the other gateways. Wherever a method takes `own`, that is this gateway's capacity at this moment."""

    def __init__(self, node: str | None, number: int = 0, holds: Callable[[str], bool] = lambda _: True) -> None:
        """A gateway that is given no node is the only one, and holds every replica.

        Otherwise it has this `number` on its node, and the engines on the devices there that it `holds`.
        """
        self.node = node or ""
        self.name = self._first_name = gateway_name(self.node, number)
        """The others know this gateway by this name, which changes when it retires."""
        self.here = self.name
        """A request that has no better place goes here. Once the gateway has retired that is its node, as a peer."""
        self._holds = holds
        self._holders: dict[str, str] = {}
        """Maps devices to their gateways, on the nodes that have several."""
        self.ledger_node = self.node
        self.peers: Mapping[str, Peer] = {}
        """The other gateways, keyed by their nodes."""
        self.predecessors: list[Peer] = []
        """These gateways have retired from this node, and are finishing their streams."""
        self.knows_peers = False
        """The ledger has listed the other gateways at least once."""
        self._requested: Counter[tuple[str, str]] = Counter()
        """This gateway has asked each node for this many slots of each model since the last update."""
        self._failed_s: dict[str, float] = {}
        self._homes: OrderedDict[tuple[str, int | None], str] = OrderedDict()
        """The node on which a model's conversation last ran, for those that have left the node of their lot."""

    def update(self, peers: Mapping[str, Peer]) -> None:
        self.peers = {node: peer for node, peer in peers.items() if node != self.name}
        self._failed_s = {node: at_s for node, at_s in self._failed_s.items() if node in peers}
        self._requested.clear()
        self._holders = {device: node for node, peer in peers.items() for device in peer.devices}
        for node, peer in peers.items():
            for conversation in peer.new_conversations:
                self._homes[conversation] = node
                self._homes.move_to_end(conversation)
        while len(self._homes) > REMEMBERED_PREFIXES:
            self._homes.popitem(last=False)
        self.knows_peers = True
        self.predecessors = [p for p in peers.values() if p.retired_from == self.node and p.node != self.name]

    def rename(self, own: Peer) -> None:
        """Takes the name under which this gateway retires or is reinstated."""
        self.name, self.here = own.node, own.retired_from or own.node
        self.peers = {node: peer for node, peer in {**self.peers, self.here: own}.items() if node != self.name}

    @property
    def is_retired(self) -> bool:
        return self.name != self.here

    @property
    def live_peers(self) -> list[Peer]:
        """These peers' heartbeats reach the ledger in time."""
        return [peer for peer in self.peers.values() if not peer.overdue and peer.node != self.name]

    def note_requested(self, node: str, model: str, slots: int) -> None:
        self._requested[node, model] += slots

    def note_unreachable(self, node: str, now_s: float) -> None:
        self._failed_s[node] = now_s

    def local_route(self, route: Route) -> Route:
        """Returns the route with only the replicas that this gateway holds.

        A booking that is served elsewhere stays in it, so that its requests wait here rather than pay. It is left out
        if they have another booking here, whose streams would otherwise seem to be more than they are.
        """
        replicas = tuple(replica for replica in route.replicas if not self.node or self._is_own(replica))
        if len(replicas) == len(route.replicas):
            return route
        here = {booking for replica in replicas for booking in replica.bookings}
        served = {
            (booking.tenant, booking.keys) for booking in here if booking.active and booking.id not in route.outages
        }
        bookings = tuple(
            booking for booking in route.bookings if booking in here or (booking.tenant, booking.keys) not in served
        )
        problem = route.problem
        if problem and self._first_name != self.ledger_node and any(replica.is_provider for replica in route.replicas):
            # The model's requests go to the providers' node, and come here only if they cannot reach it.
            problem = f"The node that serves the providers of {route.model} does not answer."
        return replace(route, replicas=replicas, bookings=bookings, problem=problem)

    def is_out_of_reach(self, request: ScheduledRequest, route: Route, now_s: float) -> bool:
        """Tells whether a replica for the request is on a node that does not answer, and no other is loading."""
        queue_ids, reachable = BookingIndex(route).queues_for(request), {self.here, *self._reachable_peers(now_s)}
        allowed = filter(request.may_reach, route.replicas)
        usable = [r for r in allowed if any(is_open_to(r, queue_id, request) for queue_id in queue_ids)]
        near = [r for r in usable if not self.node or self._node_of(r) in reachable]
        return len(near) < len(usable) and not any(replica.state == "loading" for replica in near)

    def home_of(self, key: str, now_s: float) -> str:
        """Returns the one node that counts a key's requests against its rate limits."""
        peers = (self.peers[node] for node in self._reachable_peers(now_s))
        nodes = (peer.node for peer in peers if not (peer.overdue or peer.retired_from))
        return max([self.here, *nodes], key=lambda node: _rendezvous_hash(key, node))

    def ranked(self, request: ScheduledRequest, route: Route, own: Capacities, now_s: float) -> list[str]:
        """Returns the nodes that have a replica for the request, the best first, or this node if none has.

        It also notes the request's home node, which a long prompt asks first even if it is full. Only that node's
        gateway knows what is cached there, and so for how long the request should wait before it moves.
        """
        capacities = self._by_node(request, route, own, now_s)
        least = min((c.fullness for c in capacities.values() if c and c.free > 0), default=0)
        lots, answering = self._lots(request, route), {node: c for node, c in capacities.items() if c and c.slots}
        has_home = request.prefix_hashes and not request.is_batch
        request.home_node = max(answering, key=lots.__getitem__, default=None) if has_home else None

        def score(node: str) -> tuple[float, ...]:
            if not (capacity := capacities[node]):
                return (-1,)
            if node == request.home_node and not (request.moves or _is_overfull(capacity, answering.values())):
                return (3,)
            if capacity.free < request.slots:
                return (0, capacity.overflow >= request.slots, capacity.free, node == self.here)
            if capacity.fullness - least > AFFINITY_MARGIN:
                return (1, -capacity.fullness)
            return (2, lots[node], node == self.here)

        return sorted(capacities, key=score, reverse=True) or [self.here]

    def better_than(
        self, node: str, request: ScheduledRequest, route: Route, own: Capacities, now_s: float
    ) -> str | None:
        """Finds a waiting request a node with capacity, or any node that can serve it if its present one cannot."""
        by_node = self._by_node(request, route, own, now_s)
        free = {other: max(capacity.free, capacity.overflow) for other, capacity in by_node.items() if capacity}
        is_stuck = free.pop(node, None) is None
        best = max(free, key=free.__getitem__, default=None)
        fits = best is not None and free[best] >= request.slots
        # The wait doubles, since a move costs a place in a queue and free slots may be of no use, as beside a seat.
        move_after_s = min(QUICK_S * 2 ** min(request.moves, 10), PATIENCE_S)
        if request.awaited and best and (there := by_node[best]):
            move_after_s = max(move_after_s, request.awaited.worth_s(there.slots - there.free))
        return best if is_stuck or (fits and now_s - request.entered_s >= move_after_s) else None

    def free_slots(self, request: ScheduledRequest, route: Route, own: Capacities, now_s: float) -> int:
        """Returns how many slots are free for the request, on all nodes together."""
        return sum(max(0, capacity.free) for capacity in self._by_node(request, route, own, now_s).values() if capacity)

    def has_room(self, request: ScheduledRequest, route: Route, own: Capacities, now_s: float) -> bool:
        """Tells whether some node could start the request now."""
        capacities = filter(None, self._by_node(request, route, own, now_s).values())
        return any(max(capacity.free, capacity.overflow) >= request.slots for capacity in capacities)

    def _lots(self, request: ScheduledRequest, route: Route) -> Mapping[str, float]:
        """Scores the nodes for a conversation as every gateway does. Each wins in proportion to its replicas."""
        lots = defaultdict[str, float](float)
        if request.affinity is not None:
            for node, replicas in Counter(map(self._node_of, route.replicas)).items():
                lots[node] = (_rendezvous_hash(str(request.affinity), node) / 2**32) ** (1 / replicas)
        if home := self._homes.get((route.model, request.conversation)):
            lots[home] = math.inf
        return lots

    def _by_node(
        self, request: ScheduledRequest, route: Route, own: Capacities, now_s: float
    ) -> dict[str, SlotCapacity | None]:
        """Returns each node's capacity for the request, which is None if the node's replicas do not answer yet.

        A node whose heartbeat is overdue counts only if no other answers.
        """
        found: dict[str, SlotCapacity | None] = {}
        queue_ids = [SPOT_QUEUE] if request.only_replica else BookingIndex(route).queues_for(request)
        reachable = {self.here, *self._reachable_peers(now_s)}
        for replica in filter(request.may_use, route.replicas):
            if (node := self._node_of(replica)) in reachable:
                for queue_id in (q for q in queue_ids if request.only_replica or is_open_to(replica, q, request)):
                    capacity = self._capacity(node, route.model, replica, queue_id, own, request)
                    found[node] = max(filter(None, (found.get(node), capacity)), default=None)
        live = {node: capacity for node, capacity in found.items() if node == self.here or not self.peers[node].overdue}
        return live if any(live.values()) else found

    def _capacity(
        self, node: str, model: str, replica: Replica, queue_id: QueueId, own: Capacities, request: ScheduledRequest
    ) -> SlotCapacity | None:
        reported = self.peers[node].capacities if node in self.peers else own
        name = untrusted_capacity_name(model) if replica.is_untrusted else model
        names = [booking.id for booking in queue_id if booking in replica.bookings] or [name]
        if request.is_batch and batch_capacity_name(name) in reported:
            names = [batch_capacity_name(name)]
        capacity = max((reported[name] for name in names if name in reported), default=None)
        return capacity and capacity._replace(free=capacity.free - self._requested[node, model])

    def _node_of(self, replica: Replica) -> str:
        """A provider is on no node, so the gateway on the ledger's node grants its slots."""
        holder = self._holders and not replica.host and self._holders.get(min(replica.devices, default=""))
        return holder or replica.node or self.ledger_node

    def _is_own(self, replica: Replica) -> bool:
        """This goes by nothing that another gateway has said, since that may be out of date."""
        if replica.node == self.node and not replica.host:
            return self._holds(min(replica.devices, default=""))
        return (replica.node or self.ledger_node) == self._first_name

    def _reachable_peers(self, now_s: float) -> list[str]:
        return [node for node in self.peers if now_s - self._failed_s.get(node, -math.inf) >= AVOID_FAILED_S]


def _is_overfull(home: SlotCapacity, nodes: Iterable[SlotCapacity]) -> bool:
    """Tells whether another node is so much emptier that a cached prefix is not worth the difference."""
    most_free = min(home.slots, max(capacity.free for capacity in nodes))
    share = AFFINITY_MARGIN if most_free > 0 else 1  # While all nodes are full, a longer queue leaves no slot idle.
    return most_free - home.free > max(AFFINITY_SLOTS, share * home.slots)


def _rendezvous_hash(name: str, node: str) -> int:
    """Scores a node for a name. Unlike Python's own hash, the score is the same in every process."""
    return int.from_bytes(hashlib.blake2s(f"{name}\n{node}".encode(), digest_size=4).digest())
