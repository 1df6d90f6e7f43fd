"""Taking devices out of service for a time, draining nodes, and what is held up."""

from typing import Annotated

from fastapi import APIRouter, Response
from pydantic import Field

from cluster.common.units import Duration, Time
from cluster.ledger.views.bookings import BookingView
from cluster.ledger.views.maintenance import DrainPreview, MaintenancePreview, MaintenanceView
from cluster.ledger.views.nodes import NodeView
from serve_app.api.control.confirmation import Confirmation
from serve_app.api.control.dependencies import STAFF_ONLY, AnyCaller, Body, Label, Page, TheAsk, TheLedger

router = APIRouter(tags=["fleet"], dependencies=STAFF_ONLY)


class NewMaintenance(Body):
    devices: tuple[str, ...] = Field(min_length=1, max_length=1000, description="Ids of devices, or names of nodes")
    duration: Duration
    start: Time | None = Field(default=None, description="Without it, now")
    reason: Annotated[Label, Field(max_length=200)] | None = None
    dry_run: bool = Field(default=False, description="Only show what it would affect")


@router.post(
    "/maintenance", status_code=201, responses={200: {"model": MaintenancePreview, "description": "A dry run"}}
)
async def block(
    ledger: TheLedger, ask: TheAsk, body: NewMaintenance, response: Response, confirmation: Confirmation = None
) -> MaintenancePreview | MaintenanceView:
    response.status_code = 200 if body.dry_run else 201
    return await ledger.block(
        ask, body.devices, body.start, body.duration, body.reason, confirmation, dry_run=body.dry_run
    )


@router.get("/maintenance")
async def list_blocks(ledger: TheLedger) -> Page[MaintenanceView]:
    return Page(data=await ledger.blocks())


@router.delete("/maintenance/{id}", status_code=204)
async def unblock(ledger: TheLedger, ask: TheAsk, id: str) -> None:
    await ledger.unblock(ask, id)


@router.get("/nodes")
async def list_nodes(ledger: TheLedger) -> Page[NodeView]:
    return Page(data=await ledger.nodes())


@router.get("/nodes/{name}")
async def get_node(ledger: TheLedger, name: str) -> NodeView:
    return await ledger.node(name)


@router.post("/nodes/{name}/drain/preview")
async def preview_drain(ledger: TheLedger, caller: AnyCaller, name: str) -> DrainPreview:
    """Which bookings draining it would move, and which would stay. It changes nothing."""
    return await ledger.preview_drain(caller, name)


@router.post("/nodes/{name}/drain")
async def drain_node(ledger: TheLedger, ask: TheAsk, name: str, confirmation: Confirmation = None) -> NodeView:
    await ledger.set_drained(ask, name, confirmation, drained=True)
    await ledger.until_observed()  # by then what can move has moved, and an engine that was just starting shows
    return await ledger.node(name)


@router.delete("/nodes/{name}/drain")
async def undo_drain(ledger: TheLedger, ask: TheAsk, name: str) -> NodeView:
    await ledger.set_drained(ask, name, drained=False)
    return await ledger.node(name)


@router.get("/delays")
async def list_delays(ledger: TheLedger) -> Page[BookingView]:
    """The bookings that have taken their devices and are not being served."""
    return Page(data=await ledger.delays())
