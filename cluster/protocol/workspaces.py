"""Describes a workspace: as its tenant chooses it, as one node is to run it, and as that node's owner reports it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Literal

from cluster.config.workspaces import WorkspaceConfig
from cluster.protocol.devices import Device

WorkspaceState = Literal["starting", "running", "exited", "failed", "stopping"]
"""A workspace has `failed` if Slotbook could not run its command, and has `exited` once its command has."""


@dataclass(frozen=True)
class WorkspaceChoice:
    """A tenant picks one of the configuration's workspaces, and gives its parameters. The ledger stores this."""

    name: str
    parameters: dict[str, str] = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class WorkspaceHead:
    """A workspace's first node picks these at each start, and its other nodes are told them."""

    host: str
    port: int
    secret: str = field(repr=False)


@dataclass(frozen=True)
class WorkspaceSpec:
    """All that an owner needs to run one node's part of a workspace."""

    booking: str
    revision: str
    """This changes whenever its tenant has the workspace start anew."""
    tenant: str
    config: WorkspaceConfig
    parameters: Mapping[str, str]
    devices: tuple[Device, ...]
    """The booking has these devices on this node. The owner of the first runs the workspace."""
    end: datetime
    grace: timedelta
    rank: int = 0
    nodes: int = 1
    head: WorkspaceHead | None = None
    """It is None on the first node."""


@dataclass(frozen=True)
class WorkspaceStatus:
    """An owner reports one node's part of a workspace from its start until it has been stopped."""

    booking: str
    revision: str
    device_ids: tuple[str, ...]
    state: WorkspaceState
    since: datetime
    grace: timedelta
    host: str
    port: int
    head: WorkspaceHead
    url: str | None = field(default=None, repr=False)
    exit_code: int | None = None
    """It is negative for a signal."""
    error: str | None = None
