"""These routes take devices out of service for a time, drain nodes, and list the bookings that are held up."""

from typing import Annotated

from fastapi import APIRouter, Response
from pydantic import Field

from cluster.common.units import Duration, Time
from cluster.control.bookings.views import BookingView
from cluster.control.maintenance import MaintenancePreview, MaintenanceView
from cluster.control.nodes import DrainPreview, NodeView
from serve_app.api.control.dependencies import (
    STAFF_ONLY,
    AnyCaller,
    Body,
    Confirmation,
    Label,
    Origin,
    Page,
    TheServices,
)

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
    services: TheServices, origin: Origin, body: NewMaintenance, response: Response, confirmation: Confirmation = None
) -> MaintenancePreview | MaintenanceView:
    response.status_code = 200 if body.dry_run else 201
    return await services.maintenance.schedule(
        origin, body.devices, body.start, body.duration, body.reason, confirmation, dry_run=body.dry_run
    )


@router.get("/maintenance")
async def list_blocks(services: TheServices) -> Page[MaintenanceView]:
    return Page(data=await services.maintenance.all())


@router.delete("/maintenance/{id}", status_code=204)
async def unblock(services: TheServices, origin: Origin, id: str) -> None:
    await services.maintenance.end(origin, id)


@router.get("/nodes")
async def list_nodes(services: TheServices) -> Page[NodeView]:
    return Page(data=await services.nodes.all())


@router.get("/nodes/{name}")
async def get_node(services: TheServices, name: str) -> NodeView:
    return await services.nodes.get(name)


@router.post("/nodes/{name}/drain/preview")
async def preview_drain(services: TheServices, caller: AnyCaller, name: str) -> DrainPreview:
    """Which bookings draining it would move, and which would stay. It changes nothing."""
    return await services.nodes.preview_drain(caller, name)


@router.post("/nodes/{name}/drain")
async def drain_node(services: TheServices, origin: Origin, name: str, confirmation: Confirmation = None) -> NodeView:
    await services.nodes.drain(origin, name, confirmation)
    # After this wait, what can move has moved, and an engine that was just starting shows.
    await services.devices.until_observed()
    return await services.nodes.get(name)


@router.delete("/nodes/{name}/drain")
async def undo_drain(services: TheServices, origin: Origin, name: str) -> NodeView:
    await services.nodes.undo_drain(origin, name)
    return await services.nodes.get(name)


@router.get("/delays")
async def list_delays(services: TheServices) -> Page[BookingView]:
    """The bookings that have taken their devices and are not being served."""
    return Page(data=await services.bookings.delayed())
