"""These routes give hosts' statements, and record payouts to their owners."""

from typing import Annotated

from fastapi import APIRouter, Depends, Response
from pydantic import Field, field_validator

from cluster.common.units import Amount, to_nanos
from cluster.control.hosts.earnings.service import HostAccountView, PayoutView
from cluster.protocol.earnings import HostStatement
from serve_app.api.control.dependencies import (
    OR_CSV,
    STAFF_ONLY,
    Body,
    Label,
    Origin,
    Page,
    TheServices,
    flush_usage,
    large_response,
)
from serve_app.api.control.reports import Days, Format

router = APIRouter(tags=["hosts"], dependencies=[*STAFF_ONLY, Depends(flush_usage)])


class NewPayout(Body):
    amount: Amount
    reference: Annotated[Label, Field(min_length=1, max_length=200)] = Field(
        description="Such as the transfer's number. The owner sees it, and a repeat of it records nothing"
    )

    @field_validator("amount")
    @classmethod
    def _is_something(cls, amount: Amount) -> Amount:
        if not amount:
            raise ValueError("give more than 0")
        return amount


@router.get("/host-accounts")
async def list_host_accounts(services: TheServices) -> Page[HostAccountView]:
    return Page(data=await services.earnings.accounts())


@router.get("/hosts/{name}/statement", response_model=HostStatement, responses=OR_CSV)
async def host_statement(
    services: TheServices, name: str, days: Days, format: Format = "json"
) -> HostStatement | Response:
    """`name` may be an id, by which a removed host is found once another has its name."""
    if format == "json":
        return await services.earnings.statement(name, *days)
    return large_response(await services.earnings.statement_csv(name, *days), format, f"host-{name}")


@router.post("/hosts/{name}/payouts", status_code=201)
async def record_payout(services: TheServices, origin: Origin, name: str, body: NewPayout) -> PayoutView:
    return await services.earnings.record_payout(origin, name, to_nanos(body.amount), body.reference)


@router.post("/hosts/{name}/payouts/{id}/reverse")
async def reverse_payout(services: TheServices, origin: Origin, name: str, id: str) -> PayoutView:
    return await services.earnings.reverse_payout(origin, name, id)
