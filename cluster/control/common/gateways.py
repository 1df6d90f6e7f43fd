"""The registry holds what the ledger knows of the gateways. None of it is stored, since each heartbeat says it all."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from cluster.booking.usage import debits_of_runs
from cluster.protocol.callers import QuotaKey
from cluster.protocol.heartbeat import LEASE_S, Heartbeat, Peer, node_of_gateway
from cluster.protocol.reconcile import ReplicaLoad
from cluster.protocol.snapshot import SnapshotVersion

_OVERDUE_AFTER = timedelta(seconds=1)
_LIVE_FOR = timedelta(seconds=3)
_LEASED_FOR = timedelta(seconds=LEASE_S + 10)
_LEASE_SHARE = 4
"""A lease is what was asked for plus this fraction of what is free, so that gateways rarely have to ask."""


@dataclass
class _KnownGateway:
    heartbeat: Heartbeat
    heard_at: datetime
    leased: Counter[QuotaKey]
    unspent: Counter[QuotaKey]


class GatewayRegistry:
    """The registry keeps each gateway's last heartbeat, and the money that each holds on lease."""

    def __init__(
        self, epoch: str, toward_parents: Callable[[Counter[QuotaKey]], Counter[QuotaKey]] = lambda _: Counter()
    ) -> None:
        self._toward_parents = toward_parents
        self.epoch = epoch
        """The epoch is part of every snapshot's version, and differs after each restart of the ledger."""
        self._known: dict[str, _KnownGateway] = {}
        self._on_node: dict[str | None, set[str]] = {}
        self.provider_contexts: dict[tuple[str, str], int] = {}
        """The context that each provider last reported outlasts the gateway that heard it."""
        self.handovers = 0
        """The count rises when a node seems to have two gateways, which makes for a new snapshot.

        Only the gateway that is alive can then report that snapshot's version.
        """

    def has_heard_all(self, nodes: Iterable[str]) -> bool:
        """Says whether the leases of these nodes' gateways are known, and those of every gateway's siblings.

        A heartbeat from before the gateway saw this ledger may lack what the previous ledger granted, so it does not
        count.
        """
        heartbeats = [known.heartbeat for known in self._known.values()]
        siblings = (name for heartbeat in heartbeats if heartbeat.peer for name in heartbeat.peer.siblings or ())
        return {heartbeat.node for heartbeat in heartbeats if self._recency(heartbeat) > 0} >= {*nodes, *siblings}

    def record_heartbeat(self, heartbeat: Heartbeat, now: datetime) -> bool:
        """Keeps a heartbeat. It returns False, and changes nothing, for one that is stale or repeated."""
        known = self._known.get(heartbeat.gateway)
        if known and known.heartbeat.number and heartbeat.number <= known.heartbeat.number:
            return False
        if heartbeat.node and not self._replace_rivals(heartbeat, is_new=not known):
            return False
        leased, unspent = Counter(heartbeat.leased), Counter(heartbeat.unspent)
        leased += self._toward_parents(leased - unspent)  # A journal knows only the key that spent.
        self._known[heartbeat.gateway] = _KnownGateway(heartbeat, now, leased, unspent)
        self.provider_contexts |= heartbeat.provider_contexts
        return True

    def expire(self, now: datetime) -> None:
        """Forgets the gateways that have been silent for longer than a lease lasts."""
        self._known = {name: known for name, known in self._known.items() if now - known.heard_at < _LEASED_FOR}

    def release_recorded(self, heartbeat: Heartbeat) -> None:
        """Takes a heartbeat's usage out of its gateway's leases, once the ledger state has that usage."""
        if (known := self._known.get(heartbeat.gateway)) and known.heartbeat is heartbeat:
            paid = debits_of_runs(heartbeat.usage.runs if heartbeat.usage else ())
            known.leased -= paid + self._toward_parents(paid)

    def leased(self, quota: QuotaKey, *, besides: str | None = None) -> int:
        """Returns the nanos that gateways hold, or have spent without the ledger having booked them."""
        return sum(known.leased[quota] for name, known in self._known.items() if name != besides)

    def unspent(self, quota: QuotaKey, *, besides: str) -> int:
        return sum(known.unspent[quota] for name, known in self._known.items() if name != besides)

    def grant(self, gateway: str, quota: QuotaKey, wanted: int, left: int, *, sparingly: bool) -> int:
        """Leases a gateway some of what is `left`. With `sparingly` it gets no more than it wants."""
        if gateway not in self._known:
            return 0
        free = max(0, left - self.leased(quota))
        granted = min(free, wanted if sparingly else wanted + free // _LEASE_SHARE)
        self._known[gateway].leased[quota] += granted
        self._known[gateway].unspent[quota] += granted
        return granted

    def live(self, now: datetime) -> list[Heartbeat]:
        return [known.heartbeat for known in self._known.values() if now - known.heard_at < _LIVE_FOR]

    def peers(self, now: datetime, nodes_in_use: Collection[str]) -> dict[str, Peer]:
        """Returns each node's gateway. An overdue one stays while its lease lasts, as others may still reach it.

        A retired one stands in for its successor until that has started, so that the node never seems to be gone.
        """
        found: dict[str, Peer] = {}
        for known in sorted(self._known.values(), key=lambda known: known.heard_at):
            if (peer := known.heartbeat.peer) and known.heartbeat.version:
                if (age := now - known.heard_at) < _LIVE_FOR:
                    found[peer.node] = peer
                elif age.total_seconds() < LEASE_S and node_of_gateway(peer.node) in nodes_in_use:
                    found[peer.node] = replace(peer, overdue=True)
        for name, peer in list(found.items()):
            if peer.retired_from and peer.retired_from not in found:
                found[peer.retired_from] = found.pop(name)
            elif peer.overdue and _is_left_over(peer, found):
                del found[name]
        return found

    def all_know(self, version: SnapshotVersion, now: datetime, *, besides: str | None = None) -> bool:
        """Says whether every live gateway works from this snapshot or a later one."""
        heartbeats = (heartbeat for heartbeat in self.live(now) if heartbeat.gateway != besides)
        return all(heartbeat.version is None or heartbeat.version.covers(version) for heartbeat in heartbeats)

    def loads(self, now: datetime) -> Mapping[str, ReplicaLoad]:
        """Returns each replica's load. The replicas of an overdue gateway count as silent since its heartbeat."""
        loads: dict[str, ReplicaLoad] = {}
        for known in reversed(self._known.values()):
            if (age := now - known.heard_at) < _OVERDUE_AFTER:
                loads |= known.heartbeat.loads
            elif age < _LIVE_FOR:
                reported = known.heartbeat.loads.items()
                loads |= {name: replace(load, silent_s=load.silent_s + age.total_seconds()) for name, load in reported}
        return loads

    def provider_faults(self, now: datetime) -> dict[str, str]:
        return {replica: fault for heartbeat in self.live(now) for replica, fault in heartbeat.provider_faults.items()}

    def faults(self, now: datetime) -> list[str]:
        return [fault for heartbeat in self.live(now) for fault in heartbeat.faults]

    def waiting_s(self, now: datetime) -> Mapping[str, float]:
        """Returns, for each model, the longest time that a spot request has waited at any gateway."""
        return _longest(heartbeat.waiting_s for heartbeat in self.live(now))

    def batch_backlog_s(self, now: datetime) -> Mapping[str, float]:
        return _longest(heartbeat.batch_backlog_s for heartbeat in self.live(now))

    def opted_in_waiting_s(self, now: datetime) -> Mapping[str, float]:
        return _longest(heartbeat.opted_in_waiting_s for heartbeat in self.live(now))

    def opted_in_backlog_s(self, now: datetime) -> Mapping[str, float]:
        return _longest(heartbeat.opted_in_backlog_s for heartbeat in self.live(now))

    def _replace_rivals(self, heartbeat: Heartbeat, *, is_new: bool) -> bool:
        """Drops the gateways that this one has replaced on its node, or returns False if it was itself replaced.

        A node has one gateway at a time, so one that has seen a later snapshot than another came after it. The order in
        which heartbeats arrive proves nothing, since that of a dead gateway may come last.
        """
        names = self._on_node.get(heartbeat.node, set()) - {heartbeat.gateway}
        known = (self._known[name].heartbeat for name in names if name in self._known)
        rivals = [other for other in known if other.node == heartbeat.node]  # A retired gateway has another name.
        if heartbeat.version and any(self._recency(rival) > self._recency(heartbeat) for rival in rivals):
            return False
        for rival in rivals:  # If the rival is dead, this gateway has its journal, and so all that it spent.
            if rival.version and self._recency(rival) < self._recency(heartbeat):
                del self._known[rival.gateway]
        self._on_node[heartbeat.node] = {heartbeat.gateway, *(rival.gateway for rival in rivals)}
        self.handovers += bool(rivals) and is_new
        return True

    def _recency(self, heartbeat: Heartbeat) -> int:
        return heartbeat.version.number if heartbeat.version and heartbeat.version.epoch == self.epoch else 0


def _is_left_over(peer: Peer, peers: Mapping[str, Peer]) -> bool:
    """Says whether its node has begun again with fewer gateways, to which this one's engines now belong."""
    first = peers.get(node_of_gateway(peer.node), peer)
    return first is not peer and not first.retired_from and peer.node not in (first.siblings or ())


def _longest(waits: Iterable[Mapping[str, float]]) -> dict[str, float]:
    longest: dict[str, float] = {}
    for by_model in filter(None, waits):
        for model, waited_s in by_model.items():
            if model not in longest or waited_s > longest[model]:
                longest[model] = waited_s
    return longest
