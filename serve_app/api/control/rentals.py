"""These routes show the operator what is rented and why, and end a rental."""

from typing import Annotated

from fastapi import APIRouter, Query

from cluster.control.rentals.service import RentalsView, RentalView
from serve_app.api.control.dependencies import STAFF_ONLY, Origin, TheServices

router = APIRouter(tags=["hosts"], dependencies=STAFF_ONLY)


@router.get("/rentals")
async def list_rentals(services: TheServices, limit: Annotated[int, Query(ge=1, le=1000)] = 100) -> RentalsView:
    return await services.rentals.all(limit)


@router.delete("/rentals/{name}")
async def end_rental(services: TheServices, origin: Origin, name: str) -> RentalView:
    """Drains its machine, which is then stopped. It is refused while the machine has a booking."""
    return await services.rentals.end(origin, name)
