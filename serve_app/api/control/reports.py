"""These routes give statements, usage, earnings and accounts, as JSON or CSV."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from datetime import date
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Query, Response
from pydantic import BeforeValidator

from cluster.common.errors import Invalid
from cluster.config.section import ANY_CASE
from cluster.control.common import bodies, sums
from cluster.control.reports import views
from cluster.control.reports.statement import StatementView
from cluster.protocol.records import Tier
from serve_app.api.control.dependencies import (
    IN_TURN,
    OR_CSV,
    STAFF_ONLY,
    AnyCaller,
    AnyLabel,
    MemberName,
    Page,
    TheServices,
    flush_usage,
    large_response,
)

router = APIRouter(tags=["reports"], dependencies=[Depends(flush_usage)], responses=OR_CSV)

Format = Annotated[bodies.BodyFormat, ANY_CASE]

_COMMAS = BeforeValidator(lambda values: [part.strip().lower() for value in values for part in value.split(",")])


async def _days(
    first: Annotated[date | None, Query(alias="from", description="The first day, in UTC")] = None,
    last: Annotated[date | None, Query(alias="to", description="The last day, which is included")] = None,
) -> tuple[date | None, date | None]:
    if first and last and last < first:
        raise Invalid("invalid_value", f"The last day, {last}, is before the first, {first}.", param="to")
    return first, last


Days = Annotated[tuple[date | None, date | None], Depends(_days)]


@router.get("/bookings/{id}/statement", response_model=StatementView)
async def statement(
    services: TheServices, caller: AnyCaller, id: str, format: Format = "json"
) -> StatementView | Response:
    report = await services.reports.statement(caller, id)
    if format == "json":
        return report
    heading = {"booking": report.id, "tenant": report.tenant, "model": report.model}
    notes = [
        {"item": "note", "text": note, "start": None, "seconds": None, "nanos": 0}
        for note in (*report.summary, *([report.advice.text] if report.advice else []), *report.notes)
    ]
    rows = [heading | row for row in (*map(asdict, report.lines), *notes)]
    body = await bodies.as_csv([*heading, "item", "text", "start", "seconds", "nanos"], rows)
    return large_response(body, format, report.id)


@router.get("/usage", response_model=views.UsageView, dependencies=[IN_TURN])
async def usage(
    services: TheServices,
    caller: AnyCaller,
    days: Days,
    tenant: str | None = None,
    member: MemberName | None = None,
    key: str | None = None,
    model: str | None = None,
    tier: Annotated[Literal[Tier, "bare"] | None, ANY_CASE] = None,
    user: AnyLabel = None,
    tag: AnyLabel = None,
    group_by: Annotated[tuple[views.UsageDimension, ...], _COMMAS, Query(max_length=10)] = (),
    format: Format = "json",
) -> Response:
    tenant, member = caller.scope(tenant, for_members=True), caller.member_scope(member)
    query = _query(group_by, days, tenant=tenant, member=member, key=key, model=model, tier=tier, user=user)
    query = replace(query, tag=tag)
    return large_response(await services.reports.usage_body(query, format), format, "usage")


@router.get("/earnings", response_model=views.EarningsView, dependencies=[*STAFF_ONLY, IN_TURN])
async def earnings(
    services: TheServices,
    days: Days,
    node: str | None = None,
    device: str | None = None,
    group_by: Annotated[tuple[views.EarningsDimension, ...], _COMMAS, Query(max_length=3)] = ("node", "device"),
    format: Format = "json",
) -> Response:
    query = _query(group_by, days, node=node, device=device)
    return large_response(await services.reports.earnings_body(query, format), format, "earnings")


@router.get("/accounts", response_model=Page[views.AccountView], dependencies=[IN_TURN])
async def accounts(
    services: TheServices, caller: AnyCaller, tenant: str | None = None, format: Format = "json"
) -> Response:
    return large_response(await services.reports.accounts_body(caller.scope(tenant), format), format, "accounts")


def _query(by: Sequence[str], days: tuple[date | None, date | None], **only: str | None) -> sums.ReportQuery:
    given = {name: value for name, value in only.items() if value is not None}
    return sums.ReportQuery(given, tuple(dict.fromkeys(by)), *days)
