"""A tenant chooses which workspace its booking of bare GPUs runs. The choice is kept until the booking ends."""

import sqlite3
from collections.abc import Iterable, Iterator
from datetime import datetime
from typing import Literal

from cluster.booking.calendar import Calendar
from cluster.common.errors import NotFound, Refusal
from cluster.config.workspaces import WorkspaceConfig
from cluster.control.bookings.records import LIVE_BOOKINGS, BookingEnded
from cluster.control.devices import blocked_devices
from cluster.ledger.schema import Feature, Summary
from cluster.ledger.state import LedgerState, TableSpec
from cluster.protocol.actual_state import ActualState
from cluster.protocol.booking import Booking
from cluster.protocol.engines import DeviceStatus
from cluster.protocol.records import Stored
from cluster.protocol.workspaces import WorkspaceChoice, WorkspaceSpec


class WorkspaceChosen(Stored):
    type: Literal["workspace_chosen"] = "workspace_chosen"
    booking: str
    workspace: WorkspaceChoice | None
    """None stops the booking's workspace."""
    change: str = ""
    """Each choice after the sale has an id of its own, so that choosing the same again restarts the workspace."""


WORKSPACES = TableSpec("workspaces", str, WorkspaceChosen, in_snapshot=False)


def _apply(state: LedgerState, event: WorkspaceChosen | BookingEnded, at: datetime, author: str) -> None:
    if isinstance(event, WorkspaceChosen) and event.workspace:
        state[WORKSPACES].put(event.booking, event)
    elif event.booking in state[WORKSPACES]:
        state[WORKSPACES].put(event.booking, None)


def _summarize(event: WorkspaceChosen, state: LedgerState, db: sqlite3.Connection) -> Summary:
    action = f"Chose the workspace {event.workspace.name} for" if event.workspace else "Stopped the workspace of"
    return event.booking, f"{action} booking {event.booking}"


FEATURE = Feature(WorkspaceChosen, _apply, [WORKSPACES], _summarize, also_applies=BookingEnded)


def definition_of(defined: Iterable[WorkspaceConfig], tenant: str, choice: WorkspaceChoice) -> WorkspaceConfig:
    """Returns the chosen workspace, or refuses it or its parameters. One that is for other tenants does not exist."""
    allowed = {workspace.name: workspace for workspace in defined if workspace.is_open_to(tenant)}
    if choice.name not in allowed:
        message = f"There is no workspace {choice.name!r:.70}. {tenant} may use {', '.join(allowed) or 'none'}."
        raise NotFound("workspace_not_found", message, param="workspace")
    allowed[choice.name].with_defaults(choice.parameters)
    return allowed[choice.name]


def revision_of(state: LedgerState, booking: Booking, now: datetime) -> str | None:
    """Returns the revision of the workspace that the booking should run, or None if it should run none.

    It runs none while any of its devices is under maintenance.
    """
    chosen = state[WORKSPACES].get(booking.id)
    if chosen and booking.is_active and blocked_devices(state, now).isdisjoint(booking.devices):
        return f"{booking.id}/{chosen.change}"
    return None


def workspace_end(state: LedgerState, booking_id: str, revision: str, now: datetime) -> datetime | None:
    """Returns when a workspace must stop, or None if it must stop now."""
    booking = state[LIVE_BOOKINGS].get(booking_id)
    return booking.end if booking and revision_of(state, booking, now) == revision else None


def by_node(booking: Booking, actual: ActualState) -> list[list[DeviceStatus]]:
    """Groups the booking's devices by node, in the order of the nodes' ranks. Those that are gone are left out."""
    nodes: dict[str, list[DeviceStatus]] = {}
    for status in filter(None, map(actual.by_id.get, booking.devices)):
        nodes.setdefault(status.device.node, []).append(status)
    return list(nodes.values())


def workspaces_to_start(
    state: LedgerState, defined: Iterable[WorkspaceConfig], actual: ActualState, now: datetime
) -> Iterator[WorkspaceSpec]:
    """Yields each node's part of a workspace that should run and does not. The other nodes wait for the first."""
    for booking in state[Calendar].agenda(now).bare:
        revision = revision_of(state, booking, now)
        if not (revision and booking.bare) or now >= booking.end or actual.out_of_service(booking.devices):
            continue
        choice, head, nodes = state[WORKSPACES][booking.id].workspace, None, by_node(booking, actual)
        assert choice
        try:
            config = definition_of(defined, booking.tenant, choice)
        except Refusal:  # A reload has taken it away, which its tenant is shown.
            continue
        for rank, statuses in enumerate(nodes):
            devices, there = tuple(status.device for status in statuses), statuses[0].workspace
            there = there if there and there.revision == revision and there.state != "stopping" else None
            is_free = not any(device.id in actual.workspace_devices for device in devices)
            is_given = all(one.allocation and one.allocation.is_ready_for(booking.id) for one in statuses)
            if is_given and statuses[0].state == "ready" and (is_free or (there and head not in (None, there.head))):
                yield WorkspaceSpec(
                    booking=booking.id,
                    revision=revision,
                    tenant=booking.tenant,
                    config=config,
                    parameters=config.with_defaults(choice.parameters),
                    devices=devices,
                    end=booking.end,
                    grace=booking.bare.grace,
                    rank=rank,
                    nodes=len(nodes),
                    head=head,
                )
            if not (head := head or (there.head if there and there.state != "failed" else None)):
                break
