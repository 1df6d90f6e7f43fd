"""Runs three nodes' gateways with their peer ports, on a real ledger, reconciler and simulators, without Ray."""

import asyncio
import shutil
import socket
from collections import Counter
from contextlib import asynccontextmanager
from dataclasses import replace
from datetime import timedelta
from operator import attrgetter

import httpx
import uvicorn

from cluster.common.clock import utc_now
from cluster.common.errors import Unavailable
from cluster.config.schema import CacheConfig, Config
from cluster.control.plane.actor import Ledger
from cluster.models.actor import ModelCache
from cluster.protocol.callers import BootInfo, sha256
from cluster.reconcile.clients import ActorClients
from cluster.reconcile.loop import Reconciler
from cluster.runtime.owner import RuntimeOwner
from serve_app.api.listener import uvicorn_config
from serve_app.gateway.gateway import Gateway
from tests.support.builders import gpu
from tests.support.server import HI
from tests.support.standalone import build_app
from tests.support.waiting import PATIENCE_S, eventually

NODES = ("head", "one", "two")


class LedgerLink:
    """Passes a gateway's calls on to the ledger, until a test cuts it."""

    def __init__(self, ledger):
        self.ledger, self.is_cut = ledger, False

    def __getattr__(self, name):
        return _Linked(self, name)


class _Linked:
    """A method of the ledger, or a part on the way to one, such as `services`."""

    def __init__(self, link, path):
        self._link, self._path = link, path

    def __getattr__(self, name):
        return _Linked(self._link, f"{self._path}.{name}")

    async def __call__(self, *arguments, **keywords):
        if self._link.is_cut:
            raise Unavailable("restarting", "It is cut off.")
        return await attrgetter(self._path)(self._link.ledger)(*arguments, **keywords)


class Nodes:
    """The nodes `one` and `two` have a GPU each. The clock of `two` is forty days ahead."""

    def __init__(self, paths, config, with_gpus=NODES[1:]):
        self.paths = {node: replace(paths, node=node) for node in NODES}
        self.ledger = Ledger(config, paths, BootInfo("boot", sha256("operator"), node="head"))
        self.clients, self.gateways, self.servers, self.urls = ActorClients(), {}, {}, {}
        for node, count in Counter(with_gpus).items():
            devices = [gpu(f"gpu-{node}{number or ''}", node) for number in range(count)]
            self.clients.caches[node] = ModelCache(devices, self.paths[node], CacheConfig())
            for device in devices:
                self.clients.owners[device] = RuntimeOwner(device, self.paths[node], self.clients.caches[node])
        self.reconciling = asyncio.create_task(Reconciler(self.ledger, self.clients).run())
        self.http = httpx.AsyncClient(timeout=PATIENCE_S, trust_env=False, limits=httpx.Limits(max_connections=None))

    def start(self, node, share=None):
        public, peer = (socket.create_server(("127.0.0.1", 0)) for _ in range(2))
        ahead = timedelta(days=40 * (node == "two"))
        gateway = Gateway(LedgerLink(self.ledger), self.paths[node], node, peer, lambda: utc_now() + ahead, share)
        settings = uvicorn_config(build_app(gateway, None, self.paths[node]))
        settings.timeout_keep_alive = PATIENCE_S  # By default it closes a connection just when httpx last reuses one.
        server = uvicorn.Server(settings)
        name = gateway.directory.name
        self.gateways[name], self.urls[name] = gateway, f"http://127.0.0.1:{public.getsockname()[1]}"
        self.servers[name] = server, asyncio.create_task(server._serve([public]))
        return gateway

    async def stop(self, node):
        await self.gateways.pop(node).close()
        server, serving = self.servers.pop(node)
        server.should_exit = server.force_exit = True
        await serving

    async def until_acquainted(self):
        await eventually(
            lambda: all(g.is_ready and len(g.directory.live_peers) == len(NODES) - 1 for g in self.gateways.values())
        )

    def request(self, node, method, path, key="operator", **keywords):
        headers = {"authorization": f"Bearer {key}"}
        return self.http.build_request(method, self.urls[node] + path, headers=headers, **keywords)

    async def call(self, *arguments, **keywords):
        return await self.http.send(self.request(*arguments, **keywords))

    async def key(self, tenant, credit=None, **limits):
        await self.call("head", "POST", "/api/v1/tenants", json={"name": tenant, "credit": credit})
        return (await self.call("head", "POST", f"/api/v1/tenants/{tenant}/keys", json=limits)).json()["key"]

    async def chat(self, node, key, max_tokens=3, model="m", stream=False, **fields):
        """A stream is returned once it is generating."""
        body = {"model": model, "messages": HI, "max_tokens": max_tokens, "stream": stream, **fields}
        return await self.http.send(self.request(node, "POST", "/v1/chat/completions", key, json=body), stream=stream)

    async def usage(self, tenant, **query):
        return (await self.call("head", "GET", "/api/v1/usage", params={"tenant": tenant, **query})).json()

    def metric(self, name, *labels):
        """Sums the gateways' samples of a counter that have these label values.

        It asks each gateway directly, since a scrape leaves out a peer that is slow, as any may be on a busy machine.
        """
        samples = (sample for g in self.gateways.values() for sample in g.metrics.samples(g.dispatcher.models()))
        return sum(sample.value for sample in samples if sample.name == name and set(labels) <= set(sample.labels))

    def slots_in_use(self):
        return {node: sum(load.running for load in g.dispatcher.loads().values()) for node, g in self.gateways.items()}


@asynccontextmanager
async def running_nodes(paths, *models, with_gpus=NODES[1:], **config):
    """Starts the three nodes with these models, and yields them once their gateways know each other."""
    nodes = Nodes(paths, Config(models=models, **config), with_gpus)
    try:
        for node in NODES:
            nodes.start(node)
        await nodes.until_acquainted()
        yield nodes
    finally:
        await nodes.http.aclose()
        nodes.reconciling.cancel()
        await asyncio.gather(*map(nodes.stop, list(nodes.gateways)))
        await asyncio.gather(*(owner.close() for owner in nodes.clients.owners.values()), nodes.ledger.close())
        for own in nodes.paths.values():
            shutil.rmtree(own.run, ignore_errors=True)


@asynccontextmanager
async def gateways(w, count):
    """Yields this many gateways on a `World`'s ledger once they are ready. They have no ports."""
    started = [Gateway(w.ledger, w.paths) for _ in range(count)]
    try:
        while not all(gateway.is_ready for gateway in started):
            await asyncio.sleep(0.01)
        yield started
    finally:
        for gateway in started:
            await gateway.close()
