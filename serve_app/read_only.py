"""Serves the API over a ledger that is only read, in one process and without Ray."""

import asyncio
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import uvicorn

from cluster.common.paths import Paths
from cluster.config.schema import Config
from cluster.control.plane.read_only import ReadOnlyLedger
from cluster.ledger.stores import Folder, SharedStores
from cluster.protocol.callers import BootInfo
from serve_app.api.app import App
from serve_app.api.listener import uvicorn_config
from serve_app.gateway.gateway import Gateway


async def serve(
    config: Config, paths: Paths, boot: BootInfo, host: str, port: int, on_ready: Callable[[], None]
) -> None:
    """Serves until it is stopped, and calls `on_ready` once requests can be answered."""
    ledger = ReadOnlyLedger(config, paths, boot)
    # The gateway gets an empty folder, which leaves the real usage journals to a ledger that can book them.
    with tempfile.TemporaryDirectory() as empty:
        gateway = Gateway(ledger, replace(paths, state=Path(empty)))
        stores = SharedStores(Folder(Path(empty)), Folder(Path(empty)))
        app = App(gateway, None, stores)  # Only changes need the nodes' actors, and it refuses them all.
        serving = asyncio.create_task((server := uvicorn.Server(uvicorn_config(app, host=host, port=port))).serve())
        try:
            while not (serving.done() or (server.started and gateway.is_ready)):
                await asyncio.sleep(0.05)
            if not serving.done():
                on_ready()
            await serving
        finally:
            await gateway.close()
            await ledger.close()
