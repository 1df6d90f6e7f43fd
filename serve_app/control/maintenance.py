"""Taking devices out of service for a time."""

from typing import Annotated

from fastapi import APIRouter, Response
from pydantic import Field

from cluster.ledger.views.maintenance import MaintenanceView
from cluster.units import Duration, Time
from serve_app.control.dependencies import STAFF_ONLY, Body, Label, Page, TheAsk, TheLedger

router = APIRouter(tags=["fleet"], dependencies=STAFF_ONLY)


class NewMaintenance(Body):
    devices: tuple[str, ...] = Field(min_length=1, max_length=1000, description="Ids of devices, or names of nodes")
    duration: Duration
    start: Time | None = Field(default=None, description="Without it, now")
    reason: Annotated[Label, Field(max_length=200)] | None = None
    dry_run: bool = Field(default=False, description="Only show what it would affect")


@router.post("/maintenance", status_code=201)
async def block(ledger: TheLedger, ask: TheAsk, body: NewMaintenance, response: Response) -> MaintenanceView:
    response.status_code = 200 if body.dry_run else 201
    return await ledger.block(ask, body.devices, body.start, body.duration, body.reason, dry_run=body.dry_run)


@router.get("/maintenance")
async def list_blocks(ledger: TheLedger) -> Page[MaintenanceView]:
    return Page(data=await ledger.blocks())


@router.delete("/maintenance/{id}", status_code=204)
async def unblock(ledger: TheLedger, ask: TheAsk, id: str) -> None:
    await ledger.unblock(ask, id)
