"""Starts, replaces and removes Slotbook's actors on one node of an existing cluster."""

import asyncio
import logging
import time
from contextlib import suppress
from functools import partial
from itertools import count

from cluster.common.build import BUILD
from cluster.common.errors import SlotbookError, Superseded, explain
from cluster.common.event_loop import within
from cluster.common.logs import logged
from cluster.config.schema import ClusterConfig, Config
from cluster.deploy import actors, ray_nodes
from cluster.deploy.autoscaling import NodeGpus
from cluster.deploy.node_actors import RuntimeOwner
from cluster.deploy.node_identity import NodeIdentity, register_node
from cluster.deploy.ray_nodes import RayNode
from cluster.devices.node import cpu_of
from cluster.models.actor import ModelCache
from cluster.protocol.devices import Device
from cluster.reconcile.clients import ActorClients

logger = logging.getLogger(__name__)

_START_WITHIN_S = 120
_PAUSE_S = 30
"""The agent waits this long after an owner failed to start, and between two starts of the cache."""


def sample_devices(node: str, config: ClusterConfig, *, has_gpus: bool) -> list[Device]:
    """Returns one made-up device of each kind on a node. The choice of a model's engine and files needs no more."""
    cpu = Device("", node, "cpu", "", 0, bookable=not has_gpus)
    return [Device("", node, "simulated" if config.simulate else "gpu", "", 0), cpu] if has_gpus else [cpu]


class NodeAgent:
    """Keeps one node's model cache, the owner of its CPU, and an owner for each GPU that Slotbook takes there.

    It runs in the driver, not on the node. Each actor that answers is added to the reconciler's clients.
    """

    _identity: NodeIdentity
    """`register` sets this, and comes before `open`."""

    def __init__(self, node: RayNode, clients: ActorClients, term: int, config: Config) -> None:
        self.node = node
        self.name: str | None = None
        self.devices: dict[str, Device] = {}
        """Each owner that has answered has its device here, under the owner's name."""
        self.fault: str | None = None
        """A fault tells the operator why the node, or one of its GPUs, is not used."""
        self._clients = clients
        self._term = term
        self._config = config
        self.is_open = False
        self._cpu: Device | None = None
        self._cpu_owner = actors.owner_name(node.id, "cpu")
        self._cache_name = actors.cache_name(self._cpu_owner)
        self._starting: dict[str, asyncio.Task[None]] = {}
        self._paused_until_s = self._cache_again_s = 0.0

    @property
    def is_starting(self) -> bool:
        return bool(self._starting)

    @property
    def gpu_counts(self) -> NodeGpus:
        gpus = tuple(device.id for device in self.devices.values() if device.kind != "cpu")
        starting = sum(name not in self.devices and name != self._cpu_owner for name in self._starting)
        # Ray's count of free GPUs lags behind the owners that are starting, so it is not trusted meanwhile.
        may_take = self.is_open and not self._starting and time.monotonic() >= self._paused_until_s
        return NodeGpus(self.node.id, gpus, starting, self.node.free_gpus * may_take, self.node.is_head)

    def adopt(self, owner: str, device: Device) -> None:
        """Takes over an owner as the last driver knew it, so that its device is not lost if it is slow to answer."""
        self.name = device.node
        self._add_owner(owner, device, actors.find(owner, self._term))
        with suppress(ValueError):  # There may be no cache until `open` starts one.
            self._clients.caches[device.node] = actors.find(self._cache_name, self._term)

    async def register(self) -> str:
        """Gives the node its name and folders, and returns the name."""
        self._identity = await ray_nodes.run_on(self.node, register_node, self._config.cluster)
        return self._identity.node

    async def open(self, *, book_cpu: bool) -> None:
        """Starts the node's cache and the owner of its CPU. From then on its GPUs may be taken."""
        self._cpu = await ray_nodes.run_on(self.node, cpu_of, self._identity.node, book_cpu and not self.node.gpus)
        await self._start_cache()
        self.is_open = True
        if self._cpu_owner not in self.devices:
            self._start(self._cpu_owner)

    async def start_missing(self, existing: set[str], more_gpus: int) -> None:
        """Starts the actors that the node lacks, and owners for `more_gpus` further GPUs.

        `existing` has the names of the node's actors that Ray knows. One whose constructor failed is not among them.
        """
        for name in self.devices.keys() - existing - self._starting.keys():
            self._start(name)  # Its placement group still keeps its GPU.
        known = self.devices.keys() | self._starting.keys()
        is_paused = time.monotonic() < self._paused_until_s
        wanted = set() if is_paused else {self._cpu_owner, *filter(actors.is_owner, existing)}
        unused = (name for n in count() if (name := actors.owner_name(self.node.id, f"gpu-{n}")) not in known | wanted)
        for name in [*(wanted - known), *(next(unused) for _ in range(more_gpus))]:
            self._start(name)
        if self._cache_name not in existing and time.monotonic() >= self._cache_again_s:
            await self._start_cache()

    async def upgrade(self) -> None:
        """Replaces those of the node's actors that another build runs. The new owners adopt the engines."""
        cache = {self._cache_name: self._clients.caches[self._identity.node]}
        owners = {name: self._clients.owners[device] for name, device in self.devices.items()}
        outdated = [name for name, actor in (cache | owners).items() if await actor.build() != BUILD]
        for name in outdated:
            await actors.kill(name)
            await self._start_cache() if name in cache else self._start(name)
        if outdated:
            await asyncio.gather(*self._starting.values())
            logger.info("The actors on %s are upgraded", self.name)

    async def give_back(self, device_ids: set[str]) -> None:
        """Removes the owners of those of these devices that are on this node, which frees the GPUs for others."""
        for name in [name for name, device in self.devices.items() if device.id in device_ids]:
            logger.info("Giving %s back to Ray", self.devices[name].id)
            self._drop_owner(name)
            await asyncio.to_thread(actors.remove, name)

    def close(self) -> None:
        """Stops using the node. The node manager then removes its actors, as it does all that have no agent."""
        for task in self._starting.values():
            task.cancel()
        for device in self.devices.values():
            self._clients.owners.pop(device, None)
        self._clients.caches.pop(self.name or "", None)

    async def _start_cache(self) -> None:
        identity, self._cache_again_s = self._identity, time.monotonic() + _PAUSE_S
        devices = sample_devices(identity.node, self._config.cluster, has_gpus=bool(self.node.gpus))
        cache_class = logged(ModelCache, identity.paths, "cache")
        start = partial(actors.start, cache_class, self._cache_name, node_id=self.node.id, term=self._term)
        cache = await asyncio.to_thread(start, devices, identity.paths, self._config.cache)
        self._clients.caches[identity.node] = cache

    def _start(self, name: str) -> None:
        if name in self._starting:
            return
        self._starting[name] = asyncio.create_task(self._start_owner(name))
        self._starting[name].add_done_callback(lambda _: self._starting.pop(name))

    async def _start_owner(self, name: str) -> None:
        """Starts or finds the named owner, and waits until it reports its device. One that does not is removed."""
        owner_class = logged(RuntimeOwner, self._identity.paths, f"owner-{name.rpartition(':')[2]}")
        cpu = self._cpu if name == self._cpu_owner else None
        arguments = (name, self._identity, cpu, self._config.cluster.simulate)
        try:
            start = partial(actors.start, num_gpus=0 if cpu else 1, node_id=self.node.id, term=self._term)
            owner = await asyncio.to_thread(start, owner_class, name, *arguments)
            self._add_owner(name, (await within(_START_WITHIN_S, owner.report())).device, owner)
            self.fault = None
        except (SlotbookError, TimeoutError) as error:
            cause = str(error.__cause__ or "").strip().rpartition("\n")[2] or explain(error)
            self.fault = f"An owner did not start on {self.name}. {cause}"
            self._paused_until_s = time.monotonic() + _PAUSE_S
            if not isinstance(error, Superseded):
                self._drop_owner(name)
                await asyncio.to_thread(actors.remove, name)

    def _add_owner(self, name: str, device: Device, owner: RuntimeOwner) -> None:
        self._drop_owner(name)
        self.devices[name], self._clients.owners[device] = device, owner
        self._clients.awaited.pop(device.id, None)

    def _drop_owner(self, name: str) -> None:
        if device := self.devices.pop(name, None):
            self._clients.owners.pop(device, None)
