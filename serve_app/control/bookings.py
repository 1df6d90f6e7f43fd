"""Bookings, and what they and spot tokens have cost."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query
from pydantic import BeforeValidator, Field

from cluster.ledger.projection import Dimension
from cluster.ledger.views import BookingView, UsageView
from cluster.units import Duration
from serve_app.control.dependencies import AnyCaller, Body, Page, TheAsk, TheGateway, TheLedger

router = APIRouter(tags=["bookings"])


def _only_now(start: object) -> None:
    if start is not None:
        raise ValueError("a booking starts now, so leave this out")


class NewBooking(Body):
    kind: Literal["gpu"] = "gpu"
    model: str
    duration: Duration
    start: Annotated[None, BeforeValidator(_only_now)] = None
    tenant: str | None = Field(default=None, description="For the operator, who books on a tenant's behalf")


@router.post("/bookings", status_code=201)
async def book(ledger: TheLedger, ask: TheAsk, body: NewBooking) -> BookingView:
    return await ledger.book(ask, ask.caller.acting_for(body.tenant), body.model, body.duration)


@router.get("/bookings")
async def list_bookings(
    ledger: TheLedger,
    caller: AnyCaller,
    tenant: str | None = None,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
) -> Page[BookingView]:
    bookings = await ledger.bookings(caller, caller.scope(tenant), after, limit + 1)
    return Page(data=bookings[:limit], has_more=len(bookings) > limit)


@router.get("/bookings/{id}")
async def get_booking(ledger: TheLedger, caller: AnyCaller, id: str) -> BookingView:
    return await ledger.booking(caller, id)


@router.delete("/bookings/{id}")
async def cancel(ledger: TheLedger, ask: TheAsk, id: str) -> BookingView:
    return await ledger.cancel(ask, id)


@router.get("/usage")
async def usage(
    gateway: TheGateway,
    caller: AnyCaller,
    tenant: str | None = None,
    model: str | None = None,
    group_by: Annotated[tuple[Dimension, ...], Query(max_length=3)] = (),
) -> UsageView:
    filters: dict[Dimension, str | None] = {"tenant": caller.scope(tenant), "model": model}
    await gateway.flush_usage()
    return await gateway.ledger.usage({key: value for key, value in filters.items() if value is not None}, group_by)
