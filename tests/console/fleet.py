"""Runs Slotbook with several nodes inside this process, for the console to show."""

import shutil
import socket
from dataclasses import replace
from itertools import groupby

from cluster.models.actor import ModelCache
from cluster.reconcile.clients import ActorClients
from cluster.runtime.owner import RuntimeOwner
from cluster.runtime.workspace import WorkspaceContext
from serve_app.gateway.gateway import Gateway
from tests.support.standalone import Standalone


class Owner(RuntimeOwner):
    """Makes up a temperature and a power draw from the memory in use, since a simulated GPU has no sensors."""

    async def _read(self):
        reading = await super()._read()
        load = reading.used_bytes / self._device.memory_bytes
        return replace(reading, temperature_c=round(34 + 44 * load), power_w=68 + 330 * load)


class Fleet(Standalone):
    """Gives each node its own model cache and gateway."""

    dashboard = "http://127.0.0.1:8265"

    def paths_of(self, node):
        return replace(self.paths, node=node)

    def stop(self):
        super().stop()
        for node in self._clients.caches:
            shutil.rmtree(self.paths_of(node).run, ignore_errors=True)

    def _build_nodes(self, ledger):
        clients = ActorClients()
        for node, its_devices in groupby(self._devices, lambda device: device.node):
            devices, paths = list(its_devices), self.paths_of(node)
            clients.caches[node] = cache = ModelCache(devices, paths, self.config.cache)
            clients.owners |= {device: self._owner(device, paths, cache) for device in devices}
        return clients, self._gateways(ledger, list(clients.caches))

    def _owner(self, device, paths, cache):
        return Owner(device, paths, cache, device.id, WorkspaceContext(self._ledger), memory_returns_within_s=1)

    def _gateways(self, ledger, nodes):
        return [Gateway(ledger, self.paths_of(node), node, socket.create_server(("127.0.0.1", 0))) for node in nodes]
