"""What `up` and `doctor` establish before Ray starts, so that a refusal is quick and leaves nothing running."""

import errno
import os
import shutil
import socket
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from cluster.common.errors import SlotbookError
from cluster.common.paths import Paths
from cluster.common.ports import PortClaims
from cluster.common.units import MIB, format_size
from cluster.config.schema import EngineName, ModelConfig, OidcConfig
from cluster.devices.node import gauge_for
from cluster.devices.placement_map import Floor
from cluster.models.prepare import inspect_for
from cluster.models.store import ModelStore
from cluster.protocol.devices import Device, DeviceLost
from cluster.protocol.engine_choice import devices_for, engine_for
from cluster.protocol.engines import DeviceStatus
from cluster.protocol.facts import Facts

_LEAST_FREE_BYTES = 16 * MIB


@dataclass(frozen=True)
class Fitting:
    """Where a model would run if it had the node to itself."""

    device: Device
    engine: EngineName
    facts: Facts | None
    need_bytes: int


def listening_address(host: str) -> str:
    return "127.0.0.1" if host == "localhost" else host


def require_free_port(host: str, port: int, host_key: str = "--host", port_key: str = "--port") -> None:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise SlotbookError(
                f"Port {port} on {host} is in use. Stop the program that has it, or choose another with {port_key}."
            ) from None
        raise SlotbookError(
            f"Cannot listen on {host} port {port}: {error.strerror.split(' (')[0] if error.strerror else error}. "
            f"Give {host_key} an address of this machine, and {port_key} a number from 1024 up."
        ) from None


@contextmanager
def claim_port(host: str, port: int) -> Iterator[PortClaims]:
    """Claims the endpoint's port. Ray's own ports join the claims that it gives."""
    require_free_port(host, port)
    with PortClaims() as claims:
        if not claims.claim(host, port):
            raise SlotbookError(f"Another Slotbook is starting on port {port}. Stop it, or choose another with --port.")
        yield claims


def require_room(folder: Path) -> int:
    """Returns the free bytes. On a full disk Ray hangs for a minute, and then does not say why."""
    free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free
    if free < _LEAST_FREE_BYTES:
        raise SlotbookError(f"The disk of {folder} is full, with {format_size(free)} free. Free some space.")
    return free


def require_provider_keys(models: Iterable[ModelConfig]) -> None:
    for model in models:
        for name in filter(None, (provider.api_key_env for provider in model.providers)):
            if not name.isidentifier():  # quite possibly the key itself, so it is not repeated
                raise SlotbookError(
                    f"The api_key_env of model {model.name} must name an environment variable, not hold the key."
                )
            key = os.environ.get(name, "").strip()
            if not (key and key.isascii() and key.isprintable()):
                raise SlotbookError(
                    f"A provider of model {model.name} takes its key from {name}, which is not set to one. "
                    "Export it, or remove api_key_env."
                )


def require_oidc_secret(oidc: OidcConfig | None) -> None:
    # The name is not repeated: a client's secret often looks just like one.
    if oidc and oidc.client_secret_env and not os.environ.get(oidc.client_secret_env, "").strip():
        raise SlotbookError(
            "oidc.client_secret_env must name an environment variable that holds the client's secret, and the one "
            "that it names is not set. Export it, or for a public client remove the key."
        )


def survey(devices: Sequence[Device], paths: Paths) -> list[DeviceStatus]:
    def status(device: Device) -> DeviceStatus:
        try:
            reading = gauge_for(device, paths.run).read()
        except DeviceLost as error:
            return DeviceStatus(device, "lost", str(error))
        return DeviceStatus(device, reading=reading, foreign_bytes=reading.used_bytes or 0)

    return list(map(status, devices))


def fit(model: ModelConfig, store: ModelStore, statuses: Sequence[DeviceStatus]) -> Fitting | str:
    """Or else why it does not fit. Raises for a model that is wrong as configured."""
    usable = [status.device for status in statuses if status.state == "ready"]
    facts = inspect_for(store, model, usable)
    devices = devices_for(model, usable, facts)
    floor = Floor(replace(status, engines=()) for status in statuses)
    if (placement := floor.place(model, facts, devices)) is None:
        return floor.why_not(model, facts, devices, ())
    device = placement.spec.devices[0]
    return Fitting(device, engine_for(model, device, facts), facts, placement.spec.footprint.total_bytes)
