"""The command `up --read-only`, which serves reports from a ledger without Ray."""

import asyncio
import importlib
import os
import signal
import tempfile
from contextlib import suppress
from pathlib import Path

from cluster.cli.ledger_work import find, require_ledger
from cluster.cli.local_server import LocalServer, client_url
from cluster.cli.output import log_to_terminal, note, say
from cluster.common.paths import RUN_FOLDERS, Paths
from cluster.config.file import load_config
from cluster.config.schema import Config
from cluster.deploy import preflight, state_dir

_APPLICATION = "serve_app.read_only"
"""This module is imported by name, because `cluster` must not depend on `serve_app`."""


def serve_read_only(config_file: Path | None, state: Path | None, host: str, port: int) -> None:
    """Serves until Ctrl+C. It neither locks nor writes the state directory, which may be in use or be a backup."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    log_to_terminal()
    paths, host = Paths.find(state), preflight.listening_address(host)
    config = load_config(config_file) if config_file else Config(ledger=find(None, paths))
    store = require_ledger(config.ledger, paths)
    preflight.require_free_port(host, port)
    operator_key, _ = state_dir.operator_key(paths, make=False)
    server = LocalServer(client_url(host, port), str(paths.state), os.getpid(), read_only=True)
    greeting = f"Slotbook is ready, read-only, at {server.url}, with the ledger in {store}. Ctrl+C stops."
    with tempfile.TemporaryDirectory(prefix=RUN_FOLDERS.name, dir=RUN_FOLDERS.parent) as folder:
        boot = server.register(Path(folder), operator_key)
        serve = importlib.import_module(_APPLICATION).serve
        with suppress(KeyboardInterrupt):
            asyncio.run(serve(config, paths, boot, host, port, lambda: say(greeting)))
    note("Stopped.")
