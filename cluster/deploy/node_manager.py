"""Keeps Slotbook in step with Ray's nodes as they join, die and fall idle."""

import asyncio
import logging
import time
from collections import defaultdict, deque
from pathlib import Path

from cluster.common.build import BUILD
from cluster.common.clock import utc_now
from cluster.common.errors import SlotbookError, Unavailable, explain
from cluster.common.event_loop import within
from cluster.config.schema import Config
from cluster.control.plane.actor import Ledger
from cluster.control.plane.deployment import Handover
from cluster.deploy import actors, autoscaling, ray_nodes, requirements
from cluster.deploy.node_agent import NodeAgent
from cluster.deploy.ray_nodes import RayNode
from cluster.protocol.demand import GpuDemand
from cluster.protocol.reconcile import AWAITED_FOR_S
from cluster.reconcile.clients import ActorClients

logger = logging.getLogger(__name__)

_JOIN_AGAIN_S = 30
_UPGRADED_WITHIN_S = 150
_SUPPLIED_WITHIN_S = 600
_NAME_IT = "Start Ray there with a name of its own, as in `--labels slotbook/node=NAME`."
_NOT_SUPPLIED = "Ray's autoscaler has not added the GPUs that were asked for ten minutes ago. See `ray status`."


class NodeManager:
    """Keeps a node agent for each usable node, and carries out the decisions of `autoscaling`."""

    def __init__(self, ledger: Ledger, handover: Handover, config: Config, probe: Path | None) -> None:
        self.clients = ActorClients(limits=config.cache)
        self._ledger = ledger
        self._handover = handover
        self._config = config
        self._probe = probe
        self._agents: dict[str, NodeAgent] = {}
        self._joining: dict[str, asyncio.Task[None]] = {}
        self._released: set[str] = set()
        """Ray still has these nodes, though Slotbook is done with them. A new driver takes them again."""
        self._surplus: set[str] = set()
        """These devices are to be given back once they are off sale and empty."""
        self._autoscaler = autoscaling.Autoscaler()
        self._requested: list[int] | None = None
        self._requested_s = 0.0
        self._awaited_until_s = time.monotonic() + AWAITED_FOR_S

    @property
    def size(self) -> int:
        """Counts the nodes in use, each of which is to have a gateway."""
        return len(self.clients.caches)

    @property
    def is_settled(self) -> bool:
        """Says whether every node has either joined or failed to, and no free GPU is left to take."""
        agents = self._agents.values()
        return all(agent.fault or (agent.is_open and not agent.is_starting) for agent in agents) and not self._to_take()

    async def until_settled(self) -> None:
        """Waits until the nodes are settled, and at least one is in use."""
        while not (self.size and self.is_settled):
            await asyncio.sleep(0.1)

    async def adopt(self) -> None:
        """Takes over the owners that the last driver left, and awaits the booked devices that have none yet."""
        nodes = {node.id: node for node in await ray_nodes.alive_nodes()}
        existing = await asyncio.to_thread(actors.names)
        for status in self._handover.observed.devices:
            if status.device.node in self._handover.observed.hosts:
                continue
            if not status.owner:
                self.clients.awaited[status.device.id] = status
            elif status.owner in existing and (node := nodes.get(actors.node_of(status.owner))):
                self._agent_for(node).adopt(status.owner, status.device)
        # The owners of these reservations never started.
        await self._remove(await asyncio.to_thread(actors.reservations) - existing)

    async def upgrade(self) -> None:
        """Has each node in turn replace its actors of another build, and returns to a node that does not answer."""
        waiting = deque(self._agents)
        while waiting:
            try:
                if (agent := self._agents.get(node := waiting.popleft())) and agent.is_open:
                    await within(_UPGRADED_WITHIN_S, agent.upgrade())
            except (Unavailable, TimeoutError):
                waiting.append(node)
                await asyncio.sleep(1)

    async def step(self) -> None:
        """Follows Ray's list of nodes, resizes the cluster, removes stray actors and starts missing ones."""
        faults = tuple(filter(None, (agent.fault for agent in self._agents.values())))
        if self._requested and time.monotonic() - self._requested_s > _SUPPLIED_WITHIN_S:
            faults += (_NOT_SUPPLIED,)
        # A superseded driver gets no further than this call.
        demand = await self._ledger.session.withhold_and_get_demand(frozenset(self._surplus), faults)
        alive = await ray_nodes.alive_nodes()
        self._sync_nodes({node.id: node for node in alive if node.has(self._config.cluster.node_labels)})
        await self._resize(demand, alive)
        existing = defaultdict(set)
        for name in await asyncio.to_thread(actors.names):
            existing[actors.node_of(name)].add(name)
        await self._remove({name for node in existing.keys() - {"", *self._agents} for name in existing[node]})
        more = self._to_take()
        for node, agent in list(self._agents.items()):
            if agent.is_open:
                await agent.start_missing(existing[node], more.get(node, 0))
        if time.monotonic() > self._awaited_until_s:
            self.clients.awaited.clear()

    async def _remove(self, names: set[str]) -> None:
        """Removes actors, checking before each that this driver has not been superseded.

        Ray's own calls take no term. If the driver is paused between the check and the call, the new driver undoes what
        it does.
        """
        for name in names:
            await self._ledger.check_term()
            await asyncio.to_thread(actors.remove, name)

    def _sync_nodes(self, nodes: dict[str, RayNode]) -> None:
        """Closes the agents of nodes that have gone, and begins to join the new ones."""
        for gone in self._agents.keys() - nodes.keys():
            self._close(gone, "has died or left")
        self._released &= nodes.keys()
        for node in (node for node in nodes.values() if node.id not in self._released):
            (agent := self._agent_for(node)).node = node
            if node.id not in self._joining:
                # A CPU is slow, so it is sold only where there will be nothing better.
                may_grow = self._config.cluster.autoscale or self._config.rent
                book_cpu = not (may_grow or any(other.gpus for other in nodes.values()))
                self._joining[node.id] = asyncio.create_task(self._join(agent, book_cpu))

    async def _join(self, agent: NodeAgent, book_cpu: bool) -> None:
        """Inspects, registers and opens a node, and tries again for as long as that fails."""
        chosen = self._config.cluster.book_cpus
        while True:
            try:
                report = await ray_nodes.inspect_node(agent.node, self._probe)
                if reason := requirements.why_unusable(report, BUILD, self._config):
                    raise SlotbookError(reason)
                if (name := await agent.register()) in (await self._ledger.target_state()).hosts:
                    raise SlotbookError(f"A host is named {name} too. {_NAME_IT}")
                self._claim_name(agent, name)
                await agent.open(book_cpu=book_cpu if chosen is None else chosen)
            except Exception as error:
                agent.fault = f"The node {agent.node.address} is not used. {explain(error)}"
                await asyncio.sleep(_JOIN_AGAIN_S)
            else:
                agent.fault = None
                return logger.info("Node %s has joined", agent.name)

    def _claim_name(self, agent: NodeAgent, name: str) -> None:
        """Gives the agent its node's name, which an earlier run of that same node may still have."""
        for other in [other for other in self._agents.values() if other.name == name and other is not agent]:
            if other.node.address != agent.node.address:
                raise SlotbookError(f"{other.node.address} is named {name} too. {_NAME_IT}")
            self._close(other.node.id, "has been started again")  # Its raylet is dead, though Ray has yet to notice.
            self._released.add(other.node.id)
        agent.name = name

    async def _resize(self, demand: GpuDemand, alive: list[RayNode]) -> None:
        """Asks for more GPUs, and gives back surplus ones.

        Giving back takes two steps. A device that was surplus at the last step has been off sale since, so it is safe
        to give back now unless it was booked before that or still runs an engine.
        """
        config, nodes = self._config.cluster, [agent.gpu_counts for agent in self._agents.values()]
        leaving: set[str] = set()
        if config.autoscale:
            wanted, leaving = self._autoscaler.decide(nodes, demand, config, config.autoscale, utc_now())
            await self._request_gpus(wanted, alive)
        ready = self._surplus - demand.booked - demand.busy
        self._surplus = autoscaling.gpus_over_limit(nodes, demand, config)
        for node, agent in list(self._agents.items()):
            devices = {device.id for device in agent.devices.values()}
            # The node's CPU counts too, since an embedder may be running there.
            if node in leaving and devices.isdisjoint(demand.booked | demand.busy):
                self._surplus |= devices
                if devices <= ready:
                    self._close(node, "is idle, and is given back")
                    self._released.add(node)
            else:
                await agent.give_back(ready & self._surplus)

    async def _request_gpus(self, wanted: list[int], alive: list[RayNode]) -> None:
        """Asks Ray's autoscaler for the `wanted` GPUs, unless a node that was given back is still there to be taken."""
        labels = self._config.cluster.node_labels
        if wanted and not self.is_settled:
            return
        if wanted and (spare := next((node for node in alive if node.id in self._released and node.free_gpus), None)):
            self._released.discard(spare.id)
            return
        bundles = [*(node.gpus for node in alive if node.gpus and node.has(labels)), *wanted] if wanted else []
        if bundles != self._requested:
            if wanted:
                logger.info("Asking Ray's autoscaler for %d more GPUs", sum(wanted))
            await ray_nodes.request_gpus(bundles, labels)
            self._requested, self._requested_s = bundles, time.monotonic()

    def _to_take(self) -> dict[str, int]:
        return autoscaling.gpus_to_take([agent.gpu_counts for agent in self._agents.values()], self._config.cluster)

    def _agent_for(self, node: RayNode) -> NodeAgent:
        if node.id not in self._agents:
            self._agents[node.id] = NodeAgent(node, self.clients, self._handover.term, self._config)
        return self._agents[node.id]

    def _close(self, node: str, why: str) -> None:
        if joining := self._joining.pop(node, None):
            joining.cancel()
        (agent := self._agents.pop(node)).close()
        logger.warning("Node %s %s", agent.name or agent.node.address, why)
