"""Runs three nodes with the real ledger, drivers and gateways. What Ray, Serve and systemd do is done here."""

import asyncio
import itertools
from contextlib import suppress
from datetime import timedelta
from functools import partial
from operator import attrgetter

from cluster.common.errors import Superseded, Unavailable
from cluster.common.ids import new_id
from cluster.common.paths import Paths
from cluster.control.plane.actor import Ledger
from cluster.control.registry import SCHEMA
from cluster.ledger.projection import Projection
from cluster.ledger.reader import Reader
from cluster.ledger.stores import SharedStores
from cluster.protocol.callers import OPERATOR, BootInfo, ChangeContext
from cluster.protocol.heartbeat import gateway_name
from cluster.reconcile.clients import ActorClients
from cluster.reconcile.loop import Reconciler
from serve_app.api.app import App
from serve_app.gateway.gateway import Gateway
from serve_app.gateway.node_share import NodeShare
from tests.simulation.audit import Audit
from tests.simulation.batches import FilesBucket
from tests.simulation.disks import Store
from tests.simulation.fake_actors import Cache, Owner
from tests.simulation.hosts import Host
from tests.simulation.loop import PROCESS, Broken, Process, now_s, pause
from tests.simulation.network import Network, Remote
from tests.simulation.replicas import Replicas
from tests.support.builders import gpu

HEAD = "head"
GPUS = {HEAD: 1, "one": 2, "two": 1}


class Node:
    def __init__(self, name, folder, gateways):
        self.name, self.paths = name, Paths(folder, folder, name)
        self.devices = [gpu(f"{name}-{number}", name) for number in range(GPUS[name])]
        self.generations = itertools.count(1)
        self.clock_ahead = timedelta(0)
        self.is_disk_full = 0
        self.is_up = False
        self.is_listed = False
        """Ray lists the node. It takes a while to notice that one has gone."""
        self.owners = {}
        self.actors = self.cache = None
        self.entries = [Entry(self, number) for number in range(gateways)]


class Entry:
    """A place on a node at which requests enter. One gateway after another runs there, under the same name."""

    def __init__(self, node, number):
        self.node, self.number, self.name = node, number, gateway_name(node.name, number)
        self.process = self.gateway = self.app = None

    @property
    def is_running(self):
        return self.process and not self.process.is_dead


class _Ledger(Ledger):
    def __init__(self, deployment, projection):
        self._deployment, self._projection = deployment, projection
        super().__init__(deployment.config, deployment.nodes[HEAD].paths, deployment.boot)

    def _read(self, config, paths):
        return Reader(self._deployment.store, self._projection)

    async def _keep_log(self):
        """The audit counts single runs in a store that keeps only records. Compaction has crash tests of its own."""

    async def report(self, report):
        self._deployment.audit.note_heartbeat(report)
        return await super().report(report)


class Deployment:
    def __init__(self, setup, rng, folder):
        self.setup, self.config, self.rng = setup, setup.config, rng
        self.network = Network(rng)
        self.nodes = {name: Node(name, folder, 1 + (name == setup.with_sibling)) for name in GPUS}
        self.entries = {entry.name: entry for node in self.nodes.values() for entry in node.entries}
        self.hosts = [Host(self, folder)] * setup.has_host
        if self.hosts:
            self.nodes[HEAD].devices = self.nodes["one"].devices = []
        self.store = Store(rng, lambda: self.audit.read_on())
        self.files = FilesBucket(rng, self.store)
        self.audit = Audit(self)
        self.replicas = Replicas(self.entries, self.hosts, self.audit, rng, reasons=not setup.is_continuable)
        self.boot = BootInfo("boot", node=HEAD, secret=b"secret")
        self.ports, self.drivers = {}, []
        self.ledger = self.ledger_process = None
        self.operator = Process(HEAD)

    def start(self):
        self.start_ledger()
        for node in self.nodes.values():
            self.start_node(node)
        self.start_driver()

    @property
    def machines(self):
        return [*self.nodes.values(), *self.hosts]

    def remote_ledger(self, term=None):
        return Remote(self.network, lambda: (self.ledger_process, self.ledger), term)

    async def change(self, method, *arguments, **keywords):
        """The operator asks again under one Idempotency-Key, until there is an answer."""

        async def until_answered():
            ask, since_s = ChangeContext(OPERATOR, new_id("idempotency")), now_s()
            while now_s() - since_s < 300:
                with suppress(Unavailable):
                    return await attrgetter(method)(self.remote_ledger().services)(ask, *arguments, **keywords)
                await pause(1)
            raise Broken(f"hanging: {method} was never answered")

        return await self.operator.spawn(until_answered())

    def start_ledger(self):
        """The ledger starts from its checkpoint, or else replays the log from the first record."""
        self.store.land()
        projection = self.ledger._projection if self.ledger and self.rng.random() < 0.7 else Projection(SCHEMA)
        self.ledger_process = Process(HEAD)
        self.ledger = self.ledger_process.call(_Ledger, self, projection)
        self.audit.note_new_ledger()

    def start_node(self, node):
        node.clock_ahead = timedelta(seconds=self.rng.choice([0, 7, -90, 40 * 86400]) * (node.name != HEAD))
        node.is_up = node.is_listed = True
        node.actors, node.cache = Process(node.name), Cache(node.paths)
        node.owners = {d: Owner(d, node.paths, node.generations, self.remote_ledger()) for d in node.devices}
        node.paths.run.mkdir(exist_ok=True)
        for device in reversed(node.devices):  # So a sibling is dealt the device that the planner uses first.
            NodeShare(node.paths.run, count=len(node.entries)).holds(device.id)
        self.start_gateway(node.entries[0])

    def kill_node(self, node):
        node.is_up, node.owners = False, {}
        node.actors.kill()
        self.kill_gateway(node.entries[0])

    def start_gateway(self, entry):
        """A node's first gateway starts its sibling, and replaces it."""
        node, first = entry.node, entry.node.entries[0]
        if node.is_up and not entry.is_running and (entry is first or first.is_running):
            process = entry.process = Process(node.name, entry.name)
            build = partial(Gateway, share=NodeShare(node.paths.run, entry.number, len(node.entries)))
            entry.gateway = process.call(build, self.remote_ledger(), node.paths, node.name, self.ports.__setitem__)
            entry.app = process.call(App, entry.gateway, None, SharedStores(None, self.files))
            self.audit.watch_journal(entry)
            for sibling in node.entries[1:]:
                self.start_gateway(sibling)

    def kill_gateway(self, entry):
        """A sibling dies with its node's first gateway."""
        for dying in [entry] if entry.number else entry.node.entries:
            dying.process.kill()

    def start_driver(self):
        self.drivers = [*self.live_drivers, process := Process(HEAD)]
        process.spawn(self._drive()).add_done_callback(lambda task: task.cancelled() or task.result())

    @property
    def live_drivers(self):
        return [process for process in self.drivers if not process.is_dead]

    async def _drive(self):
        with suppress(Superseded, Unavailable):
            handover = await self.remote_ledger().session.take_over(self.config, None)
            self._refresh_clients(clients := ActorClients(), handover.term)
            following = asyncio.create_task(self._follow_nodes(clients, handover.term))
            await Reconciler(self.remote_ledger(handover.term), clients, handover.observed).run()
            following.cancel()
        PROCESS.get().kill()

    async def _follow_nodes(self, clients, term):
        while True:
            await pause(1)
            self._refresh_clients(clients, term)

    def _refresh_clients(self, clients, term):
        def owner(node, device):
            return node.actors, node.owners.get(device)

        listed, remote = [node for node in self.nodes.values() if node.is_listed], partial(Remote, self.network)
        clients.caches.clear()
        clients.owners.clear()
        for node in listed:
            clients.caches[node.name] = remote(lambda node=node: (node.actors, node.cache), term)
            clients.owners.update({device: remote(partial(owner, node, device), term) for device in node.devices})
