"""Decides how many GPUs Slotbook takes on each node, how many more it asks for, and which nodes it gives back.

These decisions are pure, and the node manager carries them out.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from cluster.config.schema import AutoscaleConfig, ClusterConfig
from cluster.protocol.demand import GpuDemand, Spells


@dataclass(frozen=True)
class NodeGpus:
    """Counts one node's GPUs by who has them."""

    node_id: str
    devices: tuple[str, ...] = ()
    """Slotbook holds the GPUs with these ids."""
    starting: int = 0
    """Slotbook holds this many more, whose owners have not answered yet."""
    free: int = 0
    """Nobody has reserved this many."""
    is_head: bool = False

    @property
    def held(self) -> int:
        return len(self.devices) + self.starting


def gpus_to_take(nodes: Sequence[NodeGpus], config: ClusterConfig) -> dict[str, int]:
    """Returns how many free GPUs to take on each node. It fills nodes in turn, as a model may need several together."""
    left, taken = _limit(config.max_gpus) - sum(node.held for node in nodes), {}
    for node in sorted(nodes, key=lambda node: (-node.held, -node.free, node.node_id)):
        if (count := min(node.free, _limit(config.gpus_per_node) - node.held, left)) > 0:
            taken[node.node_id], left = count, left - count
    return taken


def gpus_over_limit(nodes: Sequence[NodeGpus], demand: GpuDemand, config: ClusterConfig) -> set[str]:
    """Returns the GPUs to give back after a limit was lowered. Idle ones go first, then those with no booking."""

    def keep_rank(device: str) -> tuple[bool, bool]:
        return device in demand.booked, device in demand.busy

    def excess(devices: Sequence[str], limit: int | None) -> set[str]:
        return set(sorted(devices, key=keep_rank)[: max(0, len(devices) - _limit(limit))])

    found = {device for node in nodes for device in excess(node.devices, config.gpus_per_node)}
    return found | excess([d for node in nodes for d in node.devices if d not in found], config.max_gpus)


class Autoscaler:
    """Remembers how long queues have lasted and nodes have been idle, so that a brief spell resizes nothing."""

    def __init__(self) -> None:
        self._queued, self._idle = Spells(), Spells()

    def decide(
        self,
        nodes: Sequence[NodeGpus],
        demand: GpuDemand,
        config: ClusterConfig,
        rules: AutoscaleConfig,
        now: datetime,
    ) -> tuple[list[int], set[str]]:
        """Returns the groups of GPUs to ask for beyond those held, and the nodes to give back."""
        queued_for = self._queued.note(demand.for_queues, now)
        queued = [gpus for model, gpus in demand.for_queues.items() if queued_for[model] >= rules.queued_for]
        wants, held = [*demand.for_bookings, *queued], sum(node.held for node in nodes)
        in_use = demand.booked | demand.busy
        idle = [n for n in nodes if n.devices and not (n.is_head or n.starting or in_use.intersection(n.devices))]
        # No node counts as idle while GPUs are wanted. Otherwise a node that cannot meet the want would be given back
        # and asked for again, for ever.
        idle = [] if wants else idle
        idle_for = self._idle.note((node.node_id for node in idle), now)
        usable = {node.node_id: node.held - len(demand.unusable.intersection(node.devices)) for node in nodes}
        leaving, on_sale = set(), sum(usable.values())
        for node in idle:
            is_spare = on_sale - usable[node.node_id] >= rules.min_gpus
            if is_spare and idle_for[node.node_id] >= rules.idle_for:
                leaving.add(node.node_id)
                held, on_sale = held - node.held, on_sale - usable[node.node_id]
        asked = _unmet(wants, [node.starting + len(set(node.devices) - in_use - demand.unusable) for node in nodes])
        asked += [1] * (rules.min_gpus - on_sale - sum(asked))
        return _within(asked, _limit(config.max_gpus) - held, _limit(config.gpus_per_node)), leaving


def _unmet(wants: list[int], unused: list[int]) -> list[int]:
    """Drops the wants that a node's unused GPUs could meet. If those GPUs do not help, more of the same will not."""
    unmet = []
    for want in sorted(wants, reverse=True):
        if fitting := [count for count in unused if count >= want]:
            unused[unused.index(min(fitting))] -= want
        else:
            unmet.append(want)
    return unmet


def _within(wants: list[int], in_all: int, per_node: int) -> list[int]:
    """Keeps the wants, in order, that stay within the limits for the whole cluster and for one node."""
    kept: list[int] = []
    for want in wants:
        if want <= min(per_node, in_all - sum(kept)):
            kept.append(want)
    return kept


def _limit(configured: int | None) -> int:
    return 1 << 30 if configured is None else configured
