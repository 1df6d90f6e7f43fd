"""Turns a workspace's definition into the commands that one node runs: their arguments, account and environment."""

import os
import pwd
import socket
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from cluster.common import processes
from cluster.common.errors import SlotbookError
from cluster.common.logged_command import LoggedCommand
from cluster.common.ports import PortClaims
from cluster.config.workspaces import filled
from cluster.engines.adapter import gpu_environment
from cluster.protocol.workspaces import WorkspaceSpec, WorkspaceStatus

PORTS = range(28000, 29000)
"""These lie apart from Ray's and Serve's ports, and from those that the system gives to outgoing connections."""


def free_port(claims: PortClaims, host: str) -> int:
    """Claims a port among the node's owners, since a workspace may take minutes to listen on it."""
    for port in PORTS:
        with suppress(OSError), socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            probe.bind(("", port))
            if claims.claim(host, port):
                return port
    raise SlotbookError(f"A workspace needs a free port from {PORTS[0]} to {PORTS[-1]}, and there is none.")


def _values(spec: WorkspaceSpec, status: WorkspaceStatus, mark: str) -> dict[str, object]:
    return {
        **spec.parameters,
        "id": f"{spec.booking}-{mark[:6]}",
        "booking": spec.booking,
        "tenant": spec.tenant,
        "devices": ",".join(status.device_ids),
        "gpus": len(spec.devices),
        "host": status.host,
        "port": status.port,
        "rank": spec.rank,
        "nodes": spec.nodes,
        "head_host": status.head.host,
        "head_port": status.head.port,
        "secret": status.head.secret,
    }


def url_for(spec: WorkspaceSpec, status: WorkspaceStatus, mark: str) -> str | None:
    """Only the first node has an address for the tenant."""
    host = socket.gethostname() if status.host in ("0.0.0.0", "::") else status.host
    values = _values(spec, status, mark) | {"host": f"[{host}]" if ":" in host else host}
    return filled(spec.config.url, values) if spec.config.url and not spec.rank else None


def command_for(
    arguments: Sequence[str], spec: WorkspaceSpec, status: WorkspaceStatus, mark: str, log: Path, exit_file: Path
) -> LoggedCommand:
    """Builds the environment from nothing, so that no secret of Slotbook's can be in it, whatever its name."""
    values, account = _values(spec, status, mark), _account(spec)
    environment = {
        "PATH": os.environ.get("PATH", os.defpath),
        "LANG": "C.UTF-8",
        "PYTHONUNBUFFERED": "1",  # Otherwise a job's output reaches its log only in blocks.
        "HOME": account.pw_dir,
        "SHELL": account.pw_shell,
        "USER": account.pw_name,
        **{name: filled(value, values) for name, value in spec.config.env.items()},
        **gpu_environment(spec.devices),
    }
    marks = processes.mark(processes.WORKSPACE_MARK, mark)
    marks[processes.RUN_MARK] = os.environ.get(processes.RUN_MARK, "")
    is_other = account.pw_uid != os.getuid()
    return LoggedCommand(
        [filled(argument, values) for argument in arguments],
        environment,
        marks,
        str(log),
        str(exit_file),
        user=account.pw_uid if is_other else None,
        groups=[account.pw_gid, *os.getgrouplist(account.pw_name, account.pw_gid)] if is_other else None,
    )


def _account(spec: WorkspaceSpec) -> pwd.struct_passwd:
    config, node = spec.config, spec.devices[0].node
    name = config.user and filled(config.user, {"tenant": spec.tenant})
    try:
        account = pwd.getpwnam(name) if name else pwd.getpwuid(os.getuid())
    except KeyError:
        raise SlotbookError(f"There is no account {name or os.getuid()} on {node}. Ask the operator for it.") from None
    if config.isolation == "user" and account.pw_uid in (0, os.getuid()):
        raise SlotbookError(f"The account {name} could read Slotbook's secrets on {node}. Tell the operator.")
    if os.getuid() not in (0, account.pw_uid):
        raise SlotbookError(f"Slotbook is not root on {node}, so it cannot run a command as {name}. Tell the operator.")
    return account
