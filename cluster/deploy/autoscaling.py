"""How many GPUs Slotbook takes on each node, how many more it asks for, and which nodes it gives back."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from cluster.config.cluster import AutoscaleConfig, ClusterConfig
from cluster.protocol.demand import GpuDemand


@dataclass(frozen=True)
class NodeGpus:
    """One node's GPUs."""

    node_id: str
    devices: tuple[str, ...] = ()
    """Slotbook's."""
    starting: int = 0
    """Slotbook's too, but not yet heard from."""
    free: int = 0
    """Nobody's."""
    is_head: bool = False

    @property
    def held(self) -> int:
        return len(self.devices) + self.starting


def gpus_to_take(nodes: Sequence[NodeGpus], config: ClusterConfig) -> dict[str, int]:
    """By node. Nodes are filled one by one, since a model on several GPUs needs them together."""
    left, taken = _limit(config.max_gpus) - sum(node.held for node in nodes), {}
    for node in sorted(nodes, key=lambda node: (-node.held, -node.free, node.node_id)):
        if (count := min(node.free, _limit(config.gpus_per_node) - node.held, left)) > 0:
            taken[node.node_id], left = count, left - count
    return taken


def gpus_over_limit(nodes: Sequence[NodeGpus], demand: GpuDemand, config: ClusterConfig) -> set[str]:
    """The devices to give back, once a limit has been lowered: the free ones first, then those with no booking."""

    def keep_rank(device: str) -> tuple[bool, bool]:
        return device in demand.booked, device in demand.busy

    def excess(devices: Sequence[str], limit: int | None) -> set[str]:
        return set(sorted(devices, key=keep_rank)[: max(0, len(devices) - _limit(limit))])

    found = {device for node in nodes for device in excess(node.devices, config.gpus_per_node)}
    return found | excess([d for node in nodes for d in node.devices if d not in found], config.max_gpus)


class Autoscaler:
    def __init__(self) -> None:
        self._queued_since: dict[str, datetime] = {}
        self._idle_since: dict[str, datetime] = {}

    def decide(
        self,
        nodes: Sequence[NodeGpus],
        demand: GpuDemand,
        config: ClusterConfig,
        rules: AutoscaleConfig,
        now: datetime,
    ) -> tuple[list[int], set[str]]:
        """The GPUs to ask for beyond those held, and the nodes to give back."""
        self._queued_since = {model: self._queued_since.get(model, now) for model in demand.for_queues}
        queued = [demand.for_queues[m] for m, since in self._queued_since.items() if now - since >= rules.queued_for]
        wants, held = [*demand.for_bookings, *queued], sum(node.held for node in nodes)
        in_use = demand.booked | demand.busy
        idle = [h for h in nodes if h.devices and not (h.is_head or h.starting or in_use.intersection(h.devices))]
        # While anything is wanted none is idle, or a node of no use to it would be given back and asked for in turn.
        self._idle_since = {h.node_id: self._idle_since.get(h.node_id, now) for h in idle if not wants}
        usable = {h.node_id: h.held - len(demand.unusable.intersection(h.devices)) for h in nodes}
        leaving, on_sale = set(), sum(usable.values())
        for node in idle if not wants else ():
            is_spare = on_sale - usable[node.node_id] >= rules.min_gpus
            if is_spare and now - self._idle_since[node.node_id] >= rules.idle_for:
                leaving.add(node.node_id)
                held, on_sale = held - node.held, on_sale - usable[node.node_id]
        asked = _unmet(wants, [h.starting + len(set(h.devices) - in_use - demand.unusable) for h in nodes])
        asked += [1] * (rules.min_gpus - on_sale - sum(asked))
        return _within(asked, _limit(config.max_gpus) - held, _limit(config.gpus_per_node)), leaving


def _unmet(wants: list[int], unused: list[int]) -> list[int]:
    """A want that unused GPUs would meet, and do not, is not for more of the same."""
    unmet = []
    for want in sorted(wants, reverse=True):
        if fitting := [count for count in unused if count >= want]:
            unused[unused.index(min(fitting))] -= want
        else:
            unmet.append(want)
    return unmet


def _within(wants: list[int], in_all: int, per_node: int) -> list[int]:
    kept: list[int] = []
    for want in wants:
        if want <= min(per_node, in_all - sum(kept)):
            kept.append(want)
    return kept


def _limit(configured: int | None) -> int:
    return 1 << 30 if configured is None else configured
