"""These routes give invoices, make adjustments and close months."""

from typing import Annotated, Self

from fastapi import APIRouter, Depends, Response
from pydantic import AfterValidator, Field, model_validator

from cluster.common.units import Amount, to_nanos
from cluster.control.invoices.months import parse_month
from cluster.control.invoices.service import AdjustmentView, Closing, InvoiceView, MonthView
from serve_app.api.control.dependencies import (
    IN_TURN,
    OR_CSV,
    STAFF_ONLY,
    AnyCaller,
    Body,
    Confirmation,
    Label,
    Origin,
    Page,
    TheServices,
    flush_usage,
    large_response,
)
from serve_app.api.control.reports import Format

router = APIRouter(tags=["invoices"], dependencies=[Depends(flush_usage)])

Month = Annotated[str, AfterValidator(parse_month)]


class NewAdjustment(Body):
    charge: Amount | None = None
    refund: Amount | None = None
    reason: Annotated[Label, Field(min_length=1, max_length=200, description="The invoice shows it")]
    month: Month | None = Field(default=None, description="An open month, such as 2030-01; null for the present one")

    @model_validator(mode="after")
    def _has_one_amount(self) -> Self:
        if bool(self.charge) == bool(self.refund):
            raise ValueError("give either `charge` or `refund`, of more than 0")
        return self


@router.get("/months")
async def list_months(services: TheServices) -> Page[MonthView]:
    return Page(data=await services.invoices.months())


@router.post("/months/{month}/close/preview", dependencies=STAFF_ONLY)
async def preview_closing(services: TheServices, caller: AnyCaller, month: Month) -> Closing:
    return await services.invoices.preview_closing(caller, month)


@router.post("/months/{month}/close", dependencies=STAFF_ONLY)
async def close_month(
    services: TheServices, origin: Origin, month: Month, confirmation: Confirmation = None
) -> MonthView:
    return await services.invoices.close(origin, month, confirmation)


@router.get("/invoices", response_model=Page[InvoiceView], responses=OR_CSV, dependencies=[IN_TURN])
async def list_invoices(
    services: TheServices, caller: AnyCaller, month: Month, tenant: str | None = None, format: Format = "json"
) -> Response:
    tenant = caller.scope(tenant)
    body = await services.invoices.invoices_body(month, tenant, format)
    return large_response(body, format, f"invoice-{month}-{tenant}" if tenant else f"invoices-{month}")


@router.get("/tenants/{name}/invoices/{month}", dependencies=[IN_TURN])
async def get_invoice(services: TheServices, caller: AnyCaller, name: str, month: Month) -> InvoiceView:
    return await services.invoices.invoice(month, caller.acting_for(name))


@router.post("/tenants/{name}/adjustments", status_code=201, dependencies=STAFF_ONLY)
async def adjust(services: TheServices, origin: Origin, name: str, body: NewAdjustment) -> AdjustmentView:
    nanos = sum(sign * to_nanos(amount) for sign, amount in ((1, body.charge), (-1, body.refund)) if amount)
    return await services.invoices.adjust(origin, name, nanos, body.reason, body.month)
