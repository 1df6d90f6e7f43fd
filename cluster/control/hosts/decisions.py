"""These decisions add, change and remove hosts, and find the host that a token stands for."""

import re

from cluster.common.errors import Conflict, Invalid, NotFound, Unauthenticated
from cluster.common.ids import new_id, stable_hash
from cluster.control.devices import DRAINS, FORMER_HOSTS, devices_of
from cluster.control.hosts.records import (
    HOSTS,
    Host,
    HostAdded,
    HostChanged,
    HostRemoved,
    HostTokenSet,
)
from cluster.control.nodes import DrainUndone
from cluster.ledger.state import Events, LedgerState
from cluster.protocol.hosts import HOST_NAME

DEFAULT_SHARE_PERCENT = 70
"""The rest pays for what the operator bears: the endpoint, the idle time of other devices, and unpaid invoices."""
MOST_HOSTS = 1000


def find_host(state: LedgerState, name: str) -> Host:
    if name not in state[HOSTS]:
        raise NotFound("host_not_found", f"There is no host {name[:128]!r}. `slotbook host list` lists them.")
    return state[HOSTS][name]


def add_host(
    state: LedgerState,
    name: str,
    sha256: str,
    *,
    trusted: bool = False,
    share_percent: int = DEFAULT_SHARE_PERCENT,
    is_single_use: bool = False,
    gpu_type: str = "",
) -> Events:
    """Adds a host. A single-use token works only for the first machine that shows it."""
    if not re.fullmatch(HOST_NAME, name):
        message = "name: use up to 63 letters, digits, _ and -, starting with a letter or digit."
        raise Invalid("invalid_value", message, param="name")
    # Files are named after hosts, and some file systems ignore case.
    if taken := next((other for other in state[HOSTS] if other.lower() == name.lower()), None):
        message = f"A host named {taken} exists. For a new token, run `slotbook host token {taken}`."
        raise Conflict("host_exists", message, param="name")
    if devices_of(state, name) and name not in state[FORMER_HOSTS]:
        raise Conflict("host_exists", f"{name} names a node of the cluster. Choose another name.", param="name")
    if len(state[HOSTS]) >= MOST_HOSTS:
        raise Conflict("limit_exceeded", f"There are {MOST_HOSTS} hosts already. Remove one first.")
    terms = {"trusted": trusted, "share_percent": share_percent, "is_single_use": is_single_use}
    yield HostAdded(host=name, id=new_id("host"), sha256=sha256, gpu_type=gpu_type, **terms)


def change_host(
    state: LedgerState, name: str, trusted: bool | None, share_percent: int | None, gpu_type: str | None
) -> Events:
    """Changes the terms that are not None."""
    host = find_host(state, name)
    trusted = host.trusted if trusted is None else trusted
    share_percent = host.share_percent if share_percent is None else share_percent
    gpu_type = host.gpu_type if gpu_type is None else gpu_type
    if (trusted, share_percent, gpu_type) != (host.trusted, host.share_percent, host.gpu_type):
        yield HostChanged(host=name, trusted=trusted, share_percent=share_percent, gpu_type=gpu_type)


def remove_host(state: LedgerState, name: str, *, has_left: bool = False) -> Events:
    """Removes a host. Its devices are then out of service, so its bookings move or fail as a lost node's do."""
    find_host(state, name)
    if name in state[DRAINS]:
        yield DrainUndone(node=name)
    yield HostRemoved(host=name, has_left=has_left)


def host_with_token(state: LedgerState, token_sha256: str, machine_sha256: str) -> Host:
    hashes = token_sha256, stable_hash(token_sha256, machine_sha256)
    if host := next((host for host in state[HOSTS].values() if host.sha256 in hashes), None):
        return host
    message = "This token is wrong, was replaced, or was used by another machine. Ask the operator for a new one."
    raise Unauthenticated("invalid_host_token", message)


def spend_token(state: LedgerState, token_sha256: str, machine_sha256: str) -> Events:
    """Binds a single-use token to the machine that shows it.

    The machine has its half of the lasting secret already, so no reply can be lost that it would need to come back.
    """
    if (host := host_with_token(state, token_sha256, machine_sha256)).is_single_use:
        yield HostTokenSet(host=host.name, sha256=stable_hash(token_sha256, machine_sha256), is_exchange=True)
