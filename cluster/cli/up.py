"""slotbook up"""

import asyncio
import logging
import os
import signal
from collections.abc import Callable, Coroutine, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cluster import preflight, state_dir
from cluster.cli.fetching import make_ready
from cluster.cli.local_server import LocalServer, local_servers
from cluster.cli.output import note, plain, say, this_command
from cluster.config import Config
from cluster.config_file import load_config
from cluster.devices.device import Device
from cluster.devices.node import find_devices
from cluster.janitor import janitor
from cluster.ledger.callers import new_secret, sha256
from cluster.ledger.log import Log
from cluster.ledger.writer import read_books
from cluster.models.store import ModelStore
from cluster.paths import Paths
from cluster.ray_head import embedded_head, has_fast_path
from cluster.units import format_size

if TYPE_CHECKING:
    from cluster.driver import Driver

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def run(config_file: Path | None, state: Path | None, host: str, port: int, simulate: int) -> None:
    for stop_signal in _STOP_SIGNALS:
        signal.signal(stop_signal, signal.default_int_handler)
    _log_to_terminal()
    config, paths, command = load_config(config_file), Paths.find(state), this_command()
    preflight.require_provider_keys(config)
    with state_dir.claim(paths), state_dir.run_folder(paths):
        host = preflight.listening_address(host)
        preflight.require_free_port(host, port)
        operator_key, key_place = state_dir.operator_key(paths)
        is_new = not read_books(Log(paths.ledger)).tenants  # it also refuses a damaged log
        state_dir.keep_node_name(paths)
        devices = find_devices(state_dir.node_name(paths), simulate)
        _fetch_required(config, paths, devices)

        server = LocalServer(_url(host, port), new_secret(), str(paths.state), os.getpid())
        gpus = sum(device.kind != "cpu" for device in devices)
        if not has_fast_path(host):
            note("Serving through Ray Serve's slower proxy. The fast path needs Linux and --host 127.0.0.1 or 0.0.0.0.")
        note("Starting Ray")
        with janitor(), embedded_head(paths, host, gpus=gpus, longest_run=config.gateway.run_timeout) as dashboard:
            from cluster.driver import Driver  # it imports Ray, which must come after Ray's settings

            server.announce(paths)
            greeting = _summary(server, dashboard, key_place, paths, devices)
            greeting += _next_commands(command, server, config, is_new)
            driver = Driver(config, paths, devices, {sha256(operator_key), sha256(server.key)})
            asyncio.run(_serve(driver, host, port, lambda: say(greeting)))
    note("Stopped.")


async def _serve(driver: "Driver", host: str, port: int, on_ready: Callable[[], None]) -> None:
    signalled = asyncio.Event()
    for stop_signal in _STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(stop_signal, signalled.set)
    try:
        if await _unless(signalled, driver.start(host, port)):
            on_ready()
            await signalled.wait()
        note("Draining. Press Ctrl+C again to cut running requests short.")
        await asyncio.sleep(0.2)  # a terminal and a wrapper such as make may both pass on one signal
        signalled.clear()
        await _unless(signalled, driver.drain())
    finally:
        await driver.stop()
        for stop_signal in _STOP_SIGNALS:  # nothing is left to hurry, and the clean-up must finish
            asyncio.get_running_loop().remove_signal_handler(stop_signal)
            signal.signal(stop_signal, signal.SIG_IGN)


async def _unless(signalled: asyncio.Event, work: Coroutine[Any, Any, None]) -> bool:
    """Whether the work finished before a signal came."""
    working, waiting = asyncio.create_task(work), asyncio.create_task(signalled.wait())
    await asyncio.wait([working, waiting], return_when=asyncio.FIRST_COMPLETED)
    waiting.cancel()
    if working.cancel():
        return False
    working.result()
    return True


def _fetch_required(config: Config, paths: Paths, devices: Sequence[Device]) -> None:
    """All are checked before any is downloaded. One that does not fit is reported once serving starts."""
    store, statuses = ModelStore(paths.models), preflight.survey(devices, paths)
    required = [model for model in config.models if model.runs_engines and model.min_replicas]
    for model, fitting in [(model, preflight.fit(model, store, statuses)) for model in required]:
        if isinstance(fitting, preflight.Fitting):
            make_ready(model, fitting, store, paths)


def _url(host: str, port: int) -> str:
    reachable = {"0.0.0.0": "127.0.0.1", "::": "127.0.0.1"}.get(host, host)
    return f"http://[{reachable}]:{port}" if ":" in reachable else f"http://{reachable}:{port}"


def _summary(server: LocalServer, dashboard: str, key_place: str, paths: Paths, devices: Sequence[Device]) -> str:
    kinds = [f"{device.type} ({format_size(device.memory_bytes)})" for device in devices]
    return f"""
Slotbook is ready.

  Endpoint        {server.url}/v1
  Ray dashboard   {dashboard} (its token is in {paths.ray_token})
  Operator's key  in {key_place}
  Devices         {", ".join(f"{kinds.count(kind)} x {kind}" for kind in dict.fromkeys(kinds))}
"""


def _next_commands(command: str, server: LocalServer, config: Config, is_new: bool) -> str:
    lines = [f"export SLOTBOOK_URL={server.url}"] if len(local_servers()) > 1 else []
    if is_new and config.models:
        model = config.models[0]
        body = f'{{"model": "{model.name}", "messages": [{{"role": "user", "content": "Say hello."}}]}}'
        lines += [
            f"{command} tenant create demo",
            f"export OPENAI_BASE_URL={server.url}/v1 OPENAI_API_KEY=$({command} key create demo)",
            *([f"{command} book {model.name} --duration 30m --tenant demo"] if model.runs_engines else []),
            'curl -i $OPENAI_BASE_URL/chat/completions -H "Authorization: Bearer $OPENAI_API_KEY" \\',
            f"  -H 'Content-Type: application/json' -d '{body}'",
        ]
    else:
        lines += [f"{command} status", f"{command} bookings"]
    listed = "".join(f"  {line}\n" for line in [*lines, f"{command} usage"])
    return f"\nNext, in another terminal:\n\n{listed}\nCtrl+C drains and stops."


def _log_to_terminal() -> None:
    class Plain(logging.Formatter):
        def format(self, record: logging.LogRecord) -> str:
            return plain(super().format(record))

    handler = logging.StreamHandler()
    handler.setFormatter(Plain("%(asctime)s %(message)s", "%H:%M:%S"))
    logger = logging.getLogger("cluster")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
