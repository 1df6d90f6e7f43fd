"""The work of `slotbook join`, which checks what its owner typed and then serves in the foreground."""

import asyncio
import getpass
import os
import re
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from pydantic import ByteSize, TypeAdapter, ValidationError

from cluster.cli.hours import read_hours
from cluster.cli.options import NONE, listed
from cluster.cli.output import log_to_terminal, note
from cluster.cli.times import zone_named
from cluster.common.errors import SlotbookError, explain
from cluster.common.paths import Paths
from cluster.common.processes import STOP_SIGNALS
from cluster.common.proxies import exempt_loopback
from cluster.common.units import GIB, MIB
from cluster.config.engine_args import flag_name
from cluster.config.schema import CacheConfig
from cluster.deploy import state_dir
from cluster.deploy.reaper import reaping_processes
from cluster.devices.node import find_devices
from cluster.engines.adapter import on_path
from cluster.host.address import cluster_url
from cluster.host.agent import DRAIN_FOR, HostAgent
from cluster.host.folder import HostFolder, HostSettings
from cluster.host.session import HostSession
from cluster.models.hub import withhold_token
from cluster.protocol.devices import Device
from cluster.protocol.host_offer import MOST_NAMES, HostOffer
from cluster.protocol.host_policy import PERMISSIONS
from cluster.protocol.hosts import HostToken

STOP_WITHIN_S = DRAIN_FOR.seconds + 10
"""A drain that has not ended by then, as when an engine hangs in its driver, is cut short."""
_LEFT_FREE = ByteSize(2 * GIB)
_THREADS = 256
"""Owners and the cache share one pool here, in which downloads must not keep an engine from being stopped."""
_SAME_SIGNAL_S = 0.2
"""A terminal and a wrapper such as make may both pass on the same Ctrl+C."""


@dataclass(frozen=True)
class JoinOptions:
    """The command line, with None for what was not given."""

    url: str | None
    hours: list[str] | None
    timezone: str | None
    devices: list[str] | None
    allow: list[str] | None
    disk: str | None
    simulate: int | None


def run(options: JoinOptions, paths: Paths) -> None:
    """Exits with 78 on a fault that another start would not cure, so that systemd does not make one."""
    log_to_terminal()
    status = os.EX_OK
    try:
        _join(options, paths)
    except (SlotbookError, OSError) as error:
        note(f"Error: {explain(error)}")
        status = os.EX_CONFIG if isinstance(error, SlotbookError) else 1
    os._exit(status)  # Python would wait for a download or an install that cannot be cancelled.


def _join(options: JoinOptions, paths: Paths) -> None:
    folder = HostFolder(paths.state)
    known = folder.settings()
    settings = read_settings(options, known)
    devices, offered = offered_devices(HostToken.parse(settings.token).name, settings)
    offer = HostOffer(offered, hours=settings.hours, allows=settings.allows, has_vllm=bool(on_path("vllm")))
    os.environ.pop("SLOTBOOK_KEY", None)  # The engines would inherit it.
    exempt_loopback()
    if "hub-token" not in settings.allows:
        withhold_token()
    if paths.ledger.exists() or paths.bucket.exists():
        raise SlotbookError(f"{paths.state} holds a cluster's ledger. Give the host a --state-dir of its own.")
    with (
        state_dir.claim(paths, "join"),
        folder.running(),
        state_dir.run_folder(paths),
        reaping_processes(paths.workspaces),
    ):
        if not known or known.token != settings.token:  # The last membership's departure is not this one's.
            folder.wish(folder.wishes() - {"leave"})
        loop = asyncio.new_event_loop()  # asyncio.run would wait for its threads.
        loop.set_default_executor(ThreadPoolExecutor(_THREADS))
        loop.run_until_complete(_serve(devices, offer, paths, folder, settings))
    note("Stopped.")


async def _serve(
    devices: Sequence[Device], offer: HostOffer, paths: Paths, folder: HostFolder, settings: HostSettings
) -> None:
    """A first signal drains running requests, and a second one cuts them short."""
    agent = HostAgent(devices, offer, paths, CacheConfig(quota=ByteSize(settings.disk_bytes), min_free=_LEFT_FREE))
    serving, signalled_s = asyncio.create_task(HostSession(agent, folder, settings).run()), 0.0

    def on_signal() -> None:
        nonlocal signalled_s
        if not agent.circumstances.is_stopping:
            note(f"Draining for up to {DRAIN_FOR.seconds} s. Press Ctrl+C again to cut running requests short.")
            agent.begin_stopping()
            signalled_s = time.monotonic()
            asyncio.get_running_loop().call_later(STOP_WITHIN_S, serving.cancel)
        elif time.monotonic() - signalled_s > _SAME_SIGNAL_S:
            serving.cancel()

    for stop_signal in STOP_SIGNALS:
        asyncio.get_running_loop().add_signal_handler(stop_signal, on_signal)
    await asyncio.wait([serving])
    if not serving.cancelled():
        serving.result()


def read_settings(options: JoinOptions, known: HostSettings | None) -> HostSettings:
    """With a URL, the command line is the whole offer. Without one, it changes the last offer."""
    if options.url is not None:
        url = cluster_url(options.url)
        settings = HostSettings(url, _token(known.token if known and known.url == url else None))
    elif known:
        settings = replace(known, token=_token(known.token))
    else:
        raise SlotbookError("This machine has not joined yet. Give the URL that `slotbook host add` printed.")
    changes: dict[str, Any] = {}
    if options.hours:
        is_all = _is_only(options.hours, "all")
        changes["hours"] = None if is_all else read_hours(options.hours, zone_named(options.timezone).key)
    elif options.timezone:
        raise SlotbookError("--timezone is the zone of --hours, so give those too.")
    if options.devices:
        changes["devices"] = None if _is_only(options.devices, "all") else tuple(listed(options.devices) or ())
    if options.allow:
        changes["allows"] = () if _is_only(options.allow, NONE) else _permissions(listed(options.allow) or ())
    if options.disk is not None:
        changes["disk_bytes"] = _size(options.disk)
    if options.simulate is not None:
        changes["simulate"] = options.simulate
    return replace(settings, **changes)


def offered_devices(name: str, settings: HostSettings) -> tuple[list[Device], tuple[str, ...] | None]:
    """Returns this machine's devices, and the ids of those on offer, or None if all are."""
    if settings.devices is None:
        return find_devices(name, settings.simulate), None
    *gpus, cpu = find_devices(name, settings.simulate)
    # CUDA_VISIBLE_DEVICES hides GPUs without changing the numbers of the others.
    numbers = sorted(filter(str.isdecimal, re.split(r"[, ]+", os.environ.get("CUDA_VISIBLE_DEVICES", ""))), key=int)
    numbers = numbers if len(numbers) == len(gpus) and not settings.simulate else list(map(str, range(len(gpus))))
    names = {"cpu": cpu, **dict(zip(numbers, gpus, strict=True)), **{one.id.lower(): one for one in (*gpus, cpu)}}
    if unknown := [typed for typed in settings.devices or [""] if typed.lower() not in names]:
        choices = ", ".join(f"{number} ({gpu.type})" for number, gpu in zip(numbers, gpus, strict=True))
        raise SlotbookError(f"This machine has no device {unknown[0]!r:.60}. It has cpu{', ' * bool(gpus)}{choices}.")
    offered = tuple(sorted({names[typed.lower()].id for typed in settings.devices}))
    return [*gpus, replace(cpu, bookable=not gpus or offered == (cpu.id,))], offered


def _token(remembered: str | None) -> str:
    """The token is taken out of the environment, which the engines would inherit."""
    text = os.environ.pop("SLOTBOOK_JOIN_TOKEN", "").strip() or remembered
    if not (text or sys.stdin.isatty()):
        raise SlotbookError("Set SLOTBOOK_JOIN_TOKEN to the token that `slotbook host add` printed.")
    return str(HostToken.parse(text or getpass.getpass("Paste the token that `slotbook host add` printed: ")))


def _is_only(values: list[str], word: str) -> bool:
    return [value.strip().lower() for value in values] == [word]


def _permissions(typed: Sequence[str]) -> tuple[str, ...]:
    allows = tuple(sorted({flag_name(one if one.startswith("-") else one.lower()) for one in typed}))
    for one in allows:
        if len(allows) > MOST_NAMES or not (one in PERMISSIONS or re.fullmatch(r"--?[a-zA-Z][\w.-]{0,99}", one)):
            choices = "".join(f"\n  {name}: {meaning}" for name, meaning in PERMISSIONS.items())
            raise SlotbookError(f"--allow takes a flag as in --allow=--dtype, or one of these:{choices}")
    return allows


def _size(typed: str) -> int:
    with suppress(ValidationError):
        if (size := TypeAdapter(ByteSize).validate_python(typed.strip())) >= MIB:
            return int(size)
    raise SlotbookError(f"--disk needs a size with its unit, such as 200GiB, and not {typed!r:.40}.")
