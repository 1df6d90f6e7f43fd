"""These routes put a booking on the waitlist, and list and withdraw its entries."""

from datetime import timedelta
from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import Field

from cluster.common.units import Duration, Time
from cluster.config.section import Count
from cluster.control.waitlist.decisions import WaitlistRequest
from cluster.control.waitlist.views import EntryView, JoinPreview
from cluster.protocol.callers import Caller
from serve_app.api.control.bookings import NewBooking
from serve_app.api.control.dependencies import AnyCaller, Confirmation, Origin, Page, TheServices

router = APIRouter(tags=["bookings"])


class NewEntry(NewBooking):
    deadline: Time | None = Field(default=None, description="With it, any window from `start` that ends by then")
    notice: Duration | None = Field(default=None, description="Book it at least this long before its start")
    max_price_nanos: Count | None = Field(default=None, ge=0, description="Without it, today's price")

    def wanted(self, caller: Caller) -> WaitlistRequest:
        return WaitlistRequest(self.request(caller), self.deadline, self.notice or timedelta(0))


@router.post("/waitlist/preview")
async def preview_entry(services: TheServices, caller: AnyCaller, body: NewEntry) -> JoinPreview:
    """On what terms it would wait, or its refusal. It changes nothing."""
    return await services.waitlist.preview(caller, body.wanted(caller))


@router.post("/waitlist", status_code=201)
async def join_waitlist(
    services: TheServices, origin: Origin, body: NewEntry, confirmation: Confirmation = None
) -> EntryView:
    """If it has room already, it is booked at once."""
    return await services.waitlist.join(origin, body.wanted(origin.caller), confirmation)


@router.get("/waitlist")
async def list_entries(
    services: TheServices,
    caller: AnyCaller,
    tenant: str | None = None,
    waiting: Annotated[bool | None, Query(description="Only those that wait, or only those that have ended")] = None,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
) -> Page[EntryView]:
    """The newest come first."""
    entries = await services.waitlist.find(caller, tenant, waiting, after, limit + 1)
    return Page(data=entries[:limit], has_more=len(entries) > limit)


@router.get("/waitlist/{id}")
async def get_entry(services: TheServices, caller: AnyCaller, id: str) -> EntryView:
    return await services.waitlist.get(caller, id)


@router.delete("/waitlist/{id}")
async def withdraw_entry(services: TheServices, origin: Origin, id: str) -> EntryView:
    return await services.waitlist.withdraw(origin, id)
