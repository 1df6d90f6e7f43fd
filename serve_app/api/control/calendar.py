"""The calendar, a few devices at a time."""

from datetime import timedelta
from typing import Annotated

from fastapi import APIRouter, Query, Response

from cluster.common.errors import Invalid
from cluster.common.units import Time
from cluster.control.calendar import CalendarQuery, CalendarView
from serve_app.api.control.dependencies import AnyCaller, TheServices

router = APIRouter()

_LONGEST = timedelta(days=32)


@router.get("/calendar", response_model=CalendarView)
async def calendar(
    services: TheServices,
    caller: AnyCaller,
    start: Time,
    end: Time,
    search: Annotated[str, Query(max_length=200, description="Words of a device's node, id or type")] = "",
    offset: Annotated[int, Query(ge=0, le=1_000_000)] = 0,
    limit: Annotated[int, Query(ge=1, le=50)] = 25,
) -> Response:
    if not start < end <= start + _LONGEST:
        raise Invalid("invalid_value", f"The end must follow the start, by at most {_LONGEST.days} days.", param="end")
    page = await services.calendar.page(caller, CalendarQuery(start, end, search, offset, limit))
    return Response(page, media_type="application/json")
