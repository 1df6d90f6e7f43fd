"""The command `up`, which serves in the foreground on a Ray head of its own.

It checks everything that it can and fetches the models before it starts Ray, so that a mistake is reported at once.
With `--read-only` it only serves reports from a ledger, without Ray.
"""

import asyncio
import importlib
import os
import signal
import tempfile
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cluster.cli.fetching import install_and_fetch
from cluster.cli.ledger_work import find, open_for_serving, require_ledger
from cluster.cli.local_server import LocalServer, client_url, local_servers
from cluster.cli.output import log_to_terminal, note, say, this_command
from cluster.common.clock import utc_now
from cluster.common.errors import SlotbookError
from cluster.common.paths import RUN_FOLDERS, Paths, expand_user
from cluster.common.processes import STOP_SIGNALS
from cluster.common.units import format_size
from cluster.config.file import load_config
from cluster.config.models import ModelConfig
from cluster.config.schema import Config
from cluster.config.secrets import require_secrets
from cluster.config.tls import with_port
from cluster.control.bookings.records import LIVE_BOOKINGS
from cluster.control.common.accounts import TENANTS
from cluster.control.devices import DEVICES
from cluster.control.hosts.records import HOSTS, is_host
from cluster.control.keys.records import KEYS
from cluster.control.models.catalog import Catalog
from cluster.control.plane.certificates import tls_url
from cluster.control.provider_keys import PROVIDER_KEYS
from cluster.deploy import preflight, state_dir
from cluster.deploy.ray_head import EmbeddedHead, embedded_head
from cluster.deploy.reaper import reaping_processes
from cluster.devices.node import find_devices, read_devices
from cluster.ledger.state import LedgerState
from cluster.models.prepare import ModelFit, check_fit
from cluster.models.store import ModelStore
from cluster.protocol.booking import NO_MODEL
from cluster.protocol.callers import sha256
from cluster.protocol.devices import Device
from cluster.protocol.verification import provider_device

if TYPE_CHECKING:
    from cluster.deploy.driver import EmbeddedDriver

_APPLICATION = "serve_app.read_only"
"""This module is imported by name, because `cluster` must not depend on `serve_app`."""


def run(
    config_file: Path | None,
    state_folder: Path | None,
    host: str,
    port: int,
    simulate: int,
    tls_port: int | None = None,
) -> None:
    """Locks the state directory and the port, prepares, starts Ray, and serves until a stop signal."""
    for stop_signal in STOP_SIGNALS:
        signal.signal(stop_signal, signal.default_int_handler)
    log_to_terminal()
    config, paths, command = load_config(config_file), Paths.find(state_folder), this_command()
    file = (
        str(expand_user(config_file).absolute()) if config_file else None
    )  # Starting Ray changes the working directory.
    host = preflight.listening_address(host)
    with state_dir.claim(paths), state_dir.run_folder(paths), preflight.claim_port(host, port) as claims:
        if tls := with_port(config.tls, tls_port):
            preflight.claim_tls_port(tls, claims, port)
        preflight.require_free_disk(paths.run)
        state = open_for_serving(config, paths)
        operator_key, key_place = state_dir.operator_key(paths, make=state.status.operator_key is None)
        devices = find_devices(_own_name(paths, state), simulate, book_cpu=config.cluster.book_cpus is not False)
        models, has_no_tenants = _models_to_serve(config, state), not state[TENANTS]
        has_hosts = bool(state[HOSTS] or config.rent)
        _print_warnings(config, state, devices, operator_key)
        require_secrets(config, models, state[PROVIDER_KEYS])
        del state  # The state may be large, and the ledger's actor reads its own copy.
        _fetch_required(models, ModelStore(paths.models, config.cache), paths, devices, has_hosts=has_hosts)

        server = LocalServer(client_url(host, port), str(paths.state), os.getpid())
        gpus = sum(device.kind != "cpu" for device in devices)
        note("Starting Ray")
        with (
            reaping_processes(paths.workspaces),
            embedded_head(paths, port, claims, gpus=gpus) as head,
        ):
            # This imports Ray, which must not happen before the head's settings are in the environment.
            from cluster.deploy.driver import EmbeddedDriver

            boot = server.register(
                paths.run,
                operator_key,
                node=devices[0].node,
                dashboard=head.dashboard,
                config_file=file,
                tls_port=tls_port,
            )
            greeting = _summary(server, head.dashboard, key_place, paths, devices)
            if tls:
                greeting += f"  Over TLS        {tls_url(tls, config.gateway.public_url)}"
                greeting += "\n" if tls.certificate else f" (clients must trust what `{command} certificate` prints)\n"
            greeting += _next_commands(command, server, models, has_no_tenants)
            driver = EmbeddedDriver(config, paths, devices, boot, host)
            asyncio.run(_serve(driver, head, host, port, lambda: say(greeting)))
    note("Stopped.")


async def _serve(
    driver: "EmbeddedDriver", head: EmbeddedHead, host: str, port: int, on_ready: Callable[[], None]
) -> None:
    """Starts the driver and waits. A first signal drains running requests, and a second one cuts them short."""
    signalled = asyncio.Event()
    for stop_signal in STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(stop_signal, signalled.set)
    try:
        if await _run_until_signal(signalled, driver.start(host, port)):
            on_ready()
            await _run_until_signal(signalled, _raise_on_failure(head, driver))
        note("Draining. Press Ctrl+C again to cut running requests short.")
        await asyncio.sleep(0.2)  # A terminal and a wrapper such as make may both pass on the same Ctrl+C.
        signalled.clear()
        await _run_until_signal(signalled, driver.drain())
    finally:
        if head.lost():
            driver.abandon()
        else:
            await driver.stop()
        for stop_signal in STOP_SIGNALS:  # Nothing is left to cut short, and the clean-up must finish.
            asyncio.get_running_loop().remove_signal_handler(stop_signal)
            signal.signal(stop_signal, signal.SIG_IGN)


async def _raise_on_failure(head: EmbeddedHead, driver: "EmbeddedDriver") -> None:
    """Runs until one of Ray's processes dies or the driver cannot go on, and then raises."""
    while not (lost := head.lost()):
        if driver.fatal:
            raise SlotbookError(driver.fatal)
        await asyncio.sleep(1)
    raise SlotbookError(
        f"Ray's {lost} died, so Slotbook has stopped. Nothing stored was lost: start it again, and check the "
        "system's log for a lack of memory."
    )


async def _run_until_signal(signalled: asyncio.Event, work: Coroutine[Any, Any, None]) -> bool:
    """Runs `work`, and cancels it if a signal comes first. Returns whether it finished."""
    working, waiting = asyncio.create_task(work), asyncio.create_task(signalled.wait())
    await asyncio.wait([working, waiting], return_when=asyncio.FIRST_COMPLETED)
    waiting.cancel()
    if working.cancel():
        return False
    working.result()
    return True


def _own_name(paths: Paths, state: LedgerState) -> str:
    nodes = {seen.value.node for seen in state[DEVICES].values()}
    state_dir.keep_node_name(paths, {node for node in nodes if not is_host(state, node)})
    if (name := state_dir.node_name(paths)) in state[HOSTS]:
        raise SlotbookError(f"This node is named {name}, as a host is. Write another name into {paths.state / 'node'}.")
    return name


def _models_to_serve(config: Config, state: LedgerState) -> list[ModelConfig]:
    """Returns those of the file's models that no command has replaced or removed."""
    offered = Catalog(config.models, state).models
    return [offered[m.name] for m in config.models if m.name in offered and offered[m.name].source == m.source]


def _print_warnings(config: Config, state: LedgerState, devices: Sequence[Device], operator_key: str | None) -> None:
    """Warns of bookings that this start would fail, of seats that would be free, and of a revoked operator's key."""
    models = Catalog(config.models, state).models
    providers = (provider_device(provider) for model in models.values() for provider in model.providers)
    present, now = {NO_MODEL, *models, *providers, *(device.id for device in devices)}, utc_now()
    present |= {device for device, seen in state[DEVICES].items() if seen.value.node in state[HOSTS]}
    stranded = [
        b for b in state[LIVE_BOOKINGS].values() if b.end > now and not present.issuperset([b.model, *b.devices])
    ]
    if stranded:
        first, others = stranded[0], f" and {len(stranded) - 1} more" if stranded[1:] else ""
        note(
            f"Warning: booking {first.id} of {first.tenant}{others} will fail, since this start has no "
            f"{min({first.model, *first.devices} - present)}; each moves to an equal device if it "
            "can. To keep them, press Ctrl+C now, and start as before or with another --state-dir."
        )
    for model in models.values():
        prices = model.prices
        is_bookable = model.runs_engines or any(provider.exclusive for provider in model.providers)
        has_prices = prices.input_mtok or prices.output_mtok or "seat_tok_s_hour" in prices.model_fields_set
        if model.task == "generate" and is_bookable and not has_prices and any(config.prices.gpu_hour.values()):
            note(f"Warning: seats on {model.name} are free, since it has no prices. Set its prices.seat_tok_s_hour.")
    if operator_key and any(key.revoked_at and key.sha256 == sha256(operator_key) for key in state[KEYS].values()):
        note("Warning: the operator's key that this start was given has been revoked, and stays so.")


def _fetch_required(
    models: Sequence[ModelConfig], store: ModelStore, paths: Paths, devices: Sequence[Device], *, has_hosts: bool
) -> None:
    """Fetches the models that are always kept loaded.

    All of them are checked before any is downloaded. One that does not fit is reported once serving starts, and so
    is any fault where there are hosts, which may run what this machine cannot.
    """
    if has_hosts:
        return
    statuses = read_devices(devices, paths)
    required = [model for model in models if model.runs_engines and model.min_replicas]
    for model, fitting in [(model, check_fit(model, store, statuses)) for model in required]:
        if isinstance(fitting, ModelFit):
            install_and_fetch(model, fitting, store, paths)


def _summary(server: LocalServer, dashboard: str, key_place: str, paths: Paths, devices: Sequence[Device]) -> str:
    kinds = [f"{device.type} ({format_size(device.memory_bytes)})" for device in devices]
    return f"""
Slotbook is ready.

  Endpoint        {server.url}/v1
  Console         {server.url}/console
  Ray dashboard   {dashboard} (its token is in {paths.ray_token})
  Operator's key  {key_place}
  Devices         {", ".join(f"{kinds.count(kind)} x {kind}" for kind in dict.fromkeys(kinds))}
"""


def _next_commands(command: str, server: LocalServer, models: Sequence[ModelConfig], has_no_tenants: bool) -> str:
    """Suggests what to type next. On a ledger without tenants, the commands lead to a first request."""
    lines = [f"export SLOTBOOK_URL={server.url}"] if sum(not other.read_only for other in local_servers()) > 1 else []
    if has_no_tenants and (model := next((model for model in models if model.task == "generate"), None)):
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
