"""Checks ports and disks before Ray starts, so that a refusal is quick and leaves nothing running."""

import errno
import shutil
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cluster.common.errors import SlotbookError
from cluster.common.ports import PortClaims
from cluster.common.units import MIB, format_size
from cluster.config.tls import TlsConfig

_LEAST_FREE_BYTES = 16 * MIB


def listening_address(host: str) -> str:
    return "127.0.0.1" if host == "localhost" else host


def require_free_port(host: str, port: int, host_key: str = "--host", port_key: str = "--port") -> None:
    """Raises unless the address can be listened on. The error names the flags or keys that set it."""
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
    """Claims the endpoint's port against other starting Slotbooks, and gives the claims for Ray's ports to join."""
    require_free_port(host, port)
    with PortClaims() as claims:
        if not claims.claim(host, port):
            raise SlotbookError(f"Another Slotbook is starting on port {port}. Stop it, or choose another with --port.")
        yield claims


def claim_tls_port(tls: TlsConfig, claims: PortClaims, plain_port: int) -> None:
    """Gateways share this port with their successors, and so would not notice that another Slotbook has it."""
    require_free_port(tls.host, tls.port, "tls.host", "--tls-port or tls.port")
    if tls.port == plain_port or not claims.claim(tls.host, tls.port):
        raise SlotbookError(f"TLS needs a port of its own, and {tls.port} is taken. Change --tls-port or tls.port.")


def require_free_disk(folder: Path) -> int:
    """Returns the free bytes, or raises. On a full disk Ray hangs for a minute, and then does not say why."""
    free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free
    if free < _LEAST_FREE_BYTES:
        raise SlotbookError(f"The disk of {folder} is full, with {format_size(free)} free. Free some space.")
    return free
