"""Runs one real gateway, with its ledger, reconciler and engines, without Ray. It has a thread, so tests may block."""

import asyncio
import os
import shutil
import socket
import threading
from concurrent.futures import Future
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace
from datetime import timedelta
from unittest import mock

import uvicorn
from fastapi import APIRouter, FastAPI

from cluster.common.clock import utc_now
from cluster.common.ids import new_id
from cluster.config.schema import Config, LedgerConfig
from cluster.control.plane.actor import Ledger
from cluster.ledger.stores import SharedStores
from cluster.models.actor import ModelCache
from cluster.protocol.callers import BootInfo, sha256
from cluster.reconcile.clients import ActorClients
from cluster.reconcile.loop import Reconciler
from cluster.runtime.owner import RuntimeOwner
from cluster.runtime.workspace import WorkspaceContext
from serve_app.api.app import App
from serve_app.api.listener import uvicorn_config
from serve_app.api.tls_listener import TlsListener
from serve_app.gateway.gateway import Gateway
from tests.support.server import Server
from tests.support.waiting import PATIENCE_S, eventually

OPERATOR_KEY = "operator"

_ROUTES = {}


def build_app(gateway, nodes, paths):
    """Builds a gateway's App from routes that FastAPI has analysed only once, which saves most of a test's start.

    Gateways can share routes, because a route finds its gateway through the request.
    """

    def include_router(api, router, prefix=""):
        if (key := (id(router), prefix)) not in _ROUTES:
            (analysed := APIRouter()).include_router(router, prefix=prefix)
            _ROUTES[key] = analysed.routes
        api.router.routes.extend(_ROUTES[key])

    with mock.patch.object(FastAPI, "include_router", include_router):
        return App(gateway, nodes, SharedStores.open(LedgerConfig(), paths))


class Standalone:
    """It can be stopped, and started again on the same port."""

    http, tenant, devices, model, engines = Server.http, Server.tenant, Server.devices, Server.model, Server.engines
    dashboard = config_file = None
    clock_offset = timedelta(0)
    """The ledger's clock, which everything else follows, is this far ahead of the real one."""

    def __init__(self, paths, devices, **config):
        self.paths, self.config, self._devices = paths, Config(**config), devices
        self.port, self.local_key, self._thread = 0, None, None

    def __enter__(self):
        return self.start()

    def __exit__(self, *error):
        self.stop()

    def start(self):
        listener, started = socket.create_server(("127.0.0.1", self.port)), Future()
        self.port, self._stopping = listener.getsockname()[1], threading.Event()
        self.url = f"http://127.0.0.1:{self.port}"
        self._thread = threading.Thread(target=lambda: asyncio.run(self._run(listener, started)), daemon=True)
        self._thread.start()
        started.result(PATIENCE_S)
        self.api = self.http(OPERATOR_KEY)
        return self

    def stop(self):
        self._stopping.set()
        self._thread.join(PATIENCE_S)

    def env(self, key=OPERATOR_KEY):
        """For the client commands."""
        return os.environ | {"SLOTBOOK_URL": self.url, "SLOTBOOK_KEY": key, "NO_PROXY": "127.0.0.1"}

    @contextmanager
    def without_driver(self):
        self._loop.call_soon_threadsafe(self._reconciling.cancel)
        yield
        self._loop.call_soon_threadsafe(self._reconcile)

    def restart_owner(self, device):
        """Replaces an owner that runs a workspace and no engine, as if its process had died."""

        async def restart():
            (old := self._clients.owners[device])._workspace._task.cancel()
            old._workspace._claims.close()
            self._clients.owners[device] = self._owner(device, old._context.paths, old._context.cache)

        asyncio.run_coroutine_threadsafe(restart(), self._loop).result(PATIENCE_S)

    def _reconcile(self):
        self._reconciling = asyncio.create_task(self.reconciler.run())

    async def owner(self, name):
        return next(owner for device, owner in self._clients.owners.items() if device.id == name)

    async def cache(self, owner):
        return self._clients.caches[next(device.node for device in self._devices if device.id == owner)]

    def _build_nodes(self, ledger):
        """Returns the actors and the gateways, of which the first is the public one."""
        node, cache = self._devices[0].node, ModelCache(self._devices, self.paths, self.config.cache)
        owners = {device: self._owner(device, self.paths, cache) for device in self._devices}
        return ActorClients(owners, {node: cache}), [Gateway(ledger, self.paths, node)]

    def _owner(self, device, paths, cache):
        return RuntimeOwner(device, paths, cache, device.id, WorkspaceContext(self._ledger))

    async def _run(self, listener, started):
        try:
            async with self._serving(listener):
                started.set_result(None)
                await asyncio.to_thread(self._stopping.wait)
        except Exception as error:
            if started.done():
                raise
            started.set_exception(error)

    @asynccontextmanager
    async def _serving(self, listener):
        paths, node, self.local_key = self.paths, self._devices[0].node, new_id("local")
        boot = BootInfo(new_id("boot"), sha256(OPERATOR_KEY), sha256(self.local_key), node, dashboard=self.dashboard)
        boot = replace(boot, config_file=self.config_file and str(self.config_file))
        ledger = Ledger(self.config, paths, boot, lambda: utc_now() + self.clock_offset)
        self._ledger, self._loop = ledger, asyncio.get_running_loop()
        self._clients, gateways = self._build_nodes(ledger)
        self.reconciler = Reconciler(ledger, self._clients)
        self._reconcile()
        gateway = gateways[0]
        app, *_ = [build_app(one, self, paths) for one in gateways]  # Each App adds its peer methods.
        self.tls = TlsListener(gateway, app)
        server = uvicorn.Server(uvicorn_config(app, timeout_graceful_shutdown=1))
        serving = asyncio.create_task(server.serve([listener]))
        try:
            await eventually(lambda: server.started and gateway.is_ready)
            yield
        finally:
            server.should_exit = True
            self.tls.stop()
            await serving
            self._reconciling.cancel()
            await asyncio.gather(*(one.close() for one in gateways))
            await asyncio.gather(*(owner.close() for owner in self._clients.owners.values()), ledger.close())
            shutil.rmtree(paths.run, ignore_errors=True)
