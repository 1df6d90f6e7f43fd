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
from cluster.clock import utc_now
from cluster.config import Config, ModelConfig
from cluster.config_file import load_config
from cluster.devices.device import Device
from cluster.devices.node import find_devices
from cluster.errors import SlotbookError
from cluster.janitor import janitor
from cluster.ledger.callers import new_secret, sha256
from cluster.ledger.catalog import read_catalog
from cluster.ledger.log import Log
from cluster.ledger.writer import read_books
from cluster.models.store import ModelStore
from cluster.paths import Paths
from cluster.ray_head import Head, embedded_head, has_fast_path
from cluster.units import format_size

if TYPE_CHECKING:
    from cluster.driver import Driver

# A closed terminal stops it too, unless it runs under nohup.
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, *[signal.SIGHUP] * (signal.getsignal(signal.SIGHUP) != signal.SIG_IGN))


def run(config_file: Path | None, state: Path | None, host: str, port: int, simulate: int) -> None:
    for stop_signal in _STOP_SIGNALS:
        signal.signal(stop_signal, signal.default_int_handler)
    _log_to_terminal()
    config, paths, command = load_config(config_file), Paths.find(state), this_command()
    with state_dir.claim(paths), state_dir.run_folder(paths):
        host = preflight.listening_address(host)
        preflight.require_free_port(host, port)
        operator_key, key_place = state_dir.operator_key(paths)
        preflight.require_room(paths.run)
        state_dir.keep_node_name(paths)
        devices = find_devices(state_dir.node_name(paths), simulate)
        models, is_new = _read_ledger(config, paths, devices)
        preflight.require_provider_keys(models)
        _fetch_required(models, ModelStore(paths.models, config.cache), paths, devices)

        server = LocalServer(_url(host, port), new_secret(), str(paths.state), os.getpid())
        gpus = sum(device.kind != "cpu" for device in devices)
        if not has_fast_path(host):
            note("Serving through Ray Serve's slower proxy. The fast path needs Linux and --host 127.0.0.1 or 0.0.0.0.")
        note("Starting Ray")
        with janitor(), embedded_head(paths, host, port, gpus=gpus, longest_run=config.gateway.run_timeout) as head:
            from cluster.driver import Driver  # it imports Ray, which must come after Ray's settings

            server.announce(paths)
            greeting = _summary(server, head.dashboard, key_place, paths, devices)
            greeting += _next_commands(command, server, models, is_new)
            driver = Driver(config, paths, devices, {sha256(operator_key), sha256(server.key)})
            asyncio.run(_serve(driver, head, host, port, lambda: say(greeting)))
    note("Stopped.")


async def _serve(driver: "Driver", head: Head, host: str, port: int, on_ready: Callable[[], None]) -> None:
    signalled = asyncio.Event()
    for stop_signal in _STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(stop_signal, signalled.set)
    try:
        if await _unless(signalled, driver.start(host, port)):
            on_ready()
            await _unless(signalled, _watch(head))
        note("Draining. Press Ctrl+C again to cut running requests short.")
        await asyncio.sleep(0.2)  # a terminal and a wrapper such as make may both pass on one signal
        signalled.clear()
        await _unless(signalled, driver.drain())
    finally:
        if not head.lost():
            await driver.stop()
        for stop_signal in _STOP_SIGNALS:  # nothing is left to hurry, and the clean-up must finish
            asyncio.get_running_loop().remove_signal_handler(stop_signal)
            signal.signal(stop_signal, signal.SIG_IGN)


async def _watch(head: Head) -> None:
    while not (lost := head.lost()):
        await asyncio.sleep(1)
    raise SlotbookError(
        f"Ray's {lost} died, so Slotbook has stopped. Nothing stored was lost: start it again, and check the "
        "system's log for a lack of memory."
    )


async def _unless(signalled: asyncio.Event, work: Coroutine[Any, Any, None]) -> bool:
    """Whether the work finished before a signal came."""
    working, waiting = asyncio.create_task(work), asyncio.create_task(signalled.wait())
    await asyncio.wait([working, waiting], return_when=asyncio.FIRST_COMPLETED)
    waiting.cancel()
    if working.cancel():
        return False
    working.result()
    return True


def _read_ledger(config: Config, paths: Paths, devices: Sequence[Device]) -> tuple[list[ModelConfig], bool]:
    """The file's models that no command has replaced or removed, and whether there is no tenant yet."""
    books = read_books(Log(paths.ledger))
    offered = read_catalog(config.models, books).models
    for booking in (booking for booking in books.live.values() if booking.end > utc_now()):
        if missing := {booking.model, *booking.devices} - {*offered, *(device.id for device in devices)}:
            note(
                f"Warning: booking {booking.id} of {booking.tenant} will fail, since this start has no {min(missing)}. "
                "To keep it, press Ctrl+C now, and start as before or with another --state-dir."
            )
    kept = [offered[m.name] for m in config.models if m.name in offered and offered[m.name].source == m.source]
    return kept, not books.tenants


def _fetch_required(models: Sequence[ModelConfig], store: ModelStore, paths: Paths, devices: Sequence[Device]) -> None:
    """All are checked before any is downloaded. One that does not fit is reported once serving starts."""
    statuses = preflight.survey(devices, paths)
    required = [model for model in models if model.runs_engines and model.min_replicas]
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


def _next_commands(command: str, server: LocalServer, models: Sequence[ModelConfig], is_new: bool) -> str:
    lines = [f"export SLOTBOOK_URL={server.url}"] if len(local_servers()) > 1 else []
    if is_new and (model := next((model for model in models if model.task == "generate"), None)):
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
