"""Devices and models, for the operator."""

from fastapi import APIRouter

from cluster.ledger.fleet_views import DeviceView, ModelView
from serve_app.control.dependencies import OPERATOR_ONLY, Page, TheLedger

router = APIRouter(tags=["fleet"], dependencies=OPERATOR_ONLY)


@router.get("/devices")
async def list_devices(ledger: TheLedger) -> Page[DeviceView]:
    return Page(data=await ledger.devices())


@router.get("/models")
async def list_models(ledger: TheLedger) -> Page[ModelView]:
    return Page(data=await ledger.models())
