"""Keeps Slotbook's stations in step with Ray's nodes, as they join, die and fall idle."""

import asyncio
import logging
import time
from collections import defaultdict
from pathlib import Path

from cluster.common.clock import utc_now
from cluster.common.errors import SlotbookError, explain
from cluster.config.schema import Config
from cluster.deploy import actors, autoscaling, ray_nodes, requirements
from cluster.deploy.node_agent import Station
from cluster.deploy.ray_nodes import RayNode
from cluster.ledger.actor import Ledger
from cluster.ledger.desks.driver import Handover
from cluster.protocol.demand import GpuDemand
from cluster.reconcile.clients import Crew

logger = logging.getLogger(__name__)

_AWAITED_S = 300
"""For a new cluster's nodes to join, before their bookings move or fail."""
_JOIN_AGAIN_S = 30
_SUPPLIED_WITHIN_S = 600
_UNSUPPLIED = "Ray's autoscaler has not added the GPUs that were asked for ten minutes ago. See `ray status`."


class Roll:
    def __init__(self, ledger: Ledger, handover: Handover, config: Config, probe: Path | None) -> None:
        self.crew = Crew(limits=config.cache)
        self._ledger = ledger
        self._handover = handover
        self._config = config
        self._probe = probe
        self._stations: dict[str, Station] = {}
        self._joining: dict[str, asyncio.Task[None]] = {}
        self._let_go: set[str] = set()
        """Nodes that Ray still has, though Slotbook is done with them."""
        self._surplus: set[str] = set()
        self._scaler = autoscaling.Scaler()
        self._asked: list[int] | None = None
        self._asked_s = 0.0
        self._awaited_until_s = time.monotonic() + _AWAITED_S

    @property
    def size(self) -> int:
        """The nodes that are to have a gateway."""
        return len(self.crew.caches)

    @property
    def is_settled(self) -> bool:
        stations = self._stations.values()
        return all(s.fault or (s.is_open and not s.is_starting) for s in stations) and not self._to_take()

    async def adopt(self) -> None:
        nodes, existing = {node.id: node for node in await ray_nodes.living()}, await asyncio.to_thread(actors.names)
        for status in self._handover.observed.devices:
            if not status.owner:
                self.crew.awaited[status.device.id] = status
            elif status.owner in existing and (node := nodes.get(actors.node_of(status.owner))):
                self._station(node).adopt(status.owner, status.device)
        await self._remove(await asyncio.to_thread(actors.reservations) - existing)  # their owners never started

    async def step(self) -> None:
        faults = tuple(filter(None, (station.fault for station in self._stations.values())))
        if self._asked and time.monotonic() - self._asked_s > _SUPPLIED_WITHIN_S:
            faults += (_UNSUPPLIED,)
        needs = await self._ledger.needs(frozenset(self._surplus), faults)  # a superseded driver gets no further
        living = await ray_nodes.living()
        self._follow({node.id: node for node in living if node.has(self._config.cluster.node_labels)})
        await self._resize(needs, living)
        existing = defaultdict(set)
        for name in await asyncio.to_thread(actors.names):
            existing[actors.node_of(name)].add(name)
        await self._remove({name for node in existing.keys() - {"", *self._stations} for name in existing[node]})
        more = self._to_take()
        for node, station in list(self._stations.items()):
            if station.is_open:
                await station.keep_up(existing[node], more.get(node, 0))
        if time.monotonic() > self._awaited_until_s:
            self.crew.awaited.clear()

    async def _remove(self, names: set[str]) -> None:
        for name in names:
            await self._ledger.confirm()
            await asyncio.to_thread(actors.remove, name)

    def _follow(self, nodes: dict[str, RayNode]) -> None:
        for gone in self._stations.keys() - nodes.keys():
            self._close(gone, "has died or left")
        self._let_go &= nodes.keys()
        for node in (node for node in nodes.values() if node.id not in self._let_go):
            (station := self._station(node)).node = node
            if node.id not in self._joining:
                # A CPU is slow, so it is sold only where there will be nothing better.
                book_cpu = not (self._config.cluster.autoscale or any(other.gpus for other in nodes.values()))
                self._joining[node.id] = asyncio.create_task(self._join(station, book_cpu))

    async def _join(self, station: Station, book_cpu: bool) -> None:
        chosen = self._config.cluster.book_cpus
        while True:
            try:
                survey = await ray_nodes.survey(station.node, self._probe)
                if reason := requirements.unfit(survey, ray_nodes.release(), self._config):
                    raise SlotbookError(reason)
                self._make_way(station, await station.settle())
                await station.open(book_cpu=book_cpu if chosen is None else chosen)
            except Exception as error:
                station.fault = f"The node {station.node.address} is not used. {explain(error)}"
                await asyncio.sleep(_JOIN_AGAIN_S)
            else:
                station.fault = None
                return logger.info("Node %s has joined", station.name)

    def _make_way(self, station: Station, name: str) -> None:
        for other in [other for other in self._stations.values() if other.name == name and other is not station]:
            if other.node.address != station.node.address:
                raise SlotbookError(
                    f"{other.node.address} is named {name} too. Start Ray there with a name of its own, as in "
                    "`--labels slotbook/node=NAME`."
                )
            self._close(other.node.id, "has been started again")  # its raylet is dead, though Ray has yet to notice
            self._let_go.add(other.node.id)
        station.name = name

    async def _resize(self, needs: GpuDemand, living: list[RayNode]) -> None:
        """What was surplus at the last step has been off sale since, unless it was booked."""
        config, holdings = self._config.cluster, [station.holding for station in self._stations.values()]
        leaving: set[str] = set()
        if config.autoscale:
            wanted, leaving = self._scaler.decide(holdings, needs, config, config.autoscale, utc_now())
            await self._ask_for(wanted, living)
        ready = self._surplus - needs.booked - needs.busy
        self._surplus = autoscaling.beyond_limits(holdings, needs, config)
        for node, station in list(self._stations.items()):
            devices = {device.id for device in station.devices.values()}
            if node in leaving and devices.isdisjoint(needs.booked | needs.busy):  # an embedder may be on its CPU
                self._surplus |= devices
                if devices <= ready:
                    self._close(node, "is idle, and is given back")
                    self._let_go.add(node)
            else:
                await station.give_back(ready & self._surplus)

    async def _ask_for(self, wanted: list[int], living: list[RayNode]) -> None:
        """A node that was given back and is still there comes first."""
        labels = self._config.cluster.node_labels
        if wanted and not self.is_settled:
            return
        if wanted and (spare := next((node for node in living if node.id in self._let_go and node.free_gpus), None)):
            self._let_go.discard(spare.id)
            return
        bundles = [*(node.gpus for node in living if node.gpus and node.has(labels)), *wanted] if wanted else []
        if bundles != self._asked:
            if wanted:
                logger.info("Asking Ray's autoscaler for %d more GPUs", sum(wanted))
            await ray_nodes.ask_for(bundles, labels)
            self._asked, self._asked_s = bundles, time.monotonic()

    def _to_take(self) -> dict[str, int]:
        return autoscaling.to_take([station.holding for station in self._stations.values()], self._config.cluster)

    def _station(self, node: RayNode) -> Station:
        if node.id not in self._stations:
            self._stations[node.id] = Station(node, self.crew, self._handover.term, self._config)
        return self._stations[node.id]

    def _close(self, node: str, why: str) -> None:
        if joining := self._joining.pop(node, None):
            joining.cancel()
        (station := self._stations.pop(node)).close()
        logger.warning("Node %s %s", station.name or station.node.address, why)
