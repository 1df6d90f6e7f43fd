"""The ledger records the operator's adjustments, the closing of each month, and its invoices."""

import sqlite3
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Literal

from pydantic import Field

from cluster.common.units import Instant, format_nanos
from cluster.control.common import uninvoiced
from cluster.control.common.accounts import transfer
from cluster.control.tenants import CreditAdded
from cluster.ledger.records import Event
from cluster.ledger.schema import Feature, Summary
from cluster.ledger.state import ChangedRows, LedgerState, Stamped, Status, TableSpec
from cluster.protocol.records import Stored

CENT = 10_000_000
"""An invoice is printed to this many nanos."""


def rounded(nanos: int) -> int:
    """Rounds to the nearest cent. A half goes away from zero, so that a charge and its refund cancel."""
    return (abs(nanos) + CENT // 2) // CENT * CENT * (1 if nanos > 0 else -1)


class Period(Stored):
    month: str
    timezone: str
    start: Instant = Field(description="The end of the month before, even if that was closed in another time zone")
    end: Instant = Field(description="Not included")


class InvoiceLine(Stored):
    kind: Literal["booking", "tokens", "fee", "credit", "adjustment", "rounding"]
    item: Literal[uninvoiced.Item, "adjustment", "rounding"]
    subject: str = Field(description="The model of tokens, or the id of a booking or an adjustment")
    text: str
    late: bool = Field(default=False, description="It belongs to a month that was closed without it")
    requests: int = 0
    input_tokens: int = 0
    cached_input_tokens: int = 0
    output_tokens: int = 0
    time_ms: int = 0
    nanos: int = Field(description="Exact, and negative if it is in the tenant's favour")
    rounded_nanos: int = Field(description="As it is printed, with two decimals")


class Invoice(Period):
    tenant: str
    cost_centre: str | None
    prepaid: bool
    issuer: str | None
    currency: str | None
    lines: tuple[InvoiceLine, ...]
    total_nanos: int = Field(description="The exact sum of the lines")
    rounded_nanos: int = Field(description="That sum with two decimals. The lines' rounded_nanos add up to it")
    credit_added_nanos: int = Field(description="What a prepaid tenant paid in. It is not among the lines")
    balance_nanos: int | None = Field(description="What a prepaid tenant had left at the end; null for a metered one")


class AdjustmentMade(Stored):
    """The operator charges a tenant, or with a negative amount refunds it, on the invoice of an open month."""

    type: Literal["adjustment_made"] = "adjustment_made"
    adjustment: str
    tenant: str
    month: str
    nanos: int
    reason: str


class InvoiceIssued(Stored):
    type: Literal["invoice_issued"] = "invoice_issued"
    invoice: Invoice


class MonthClosed(Stored):
    """The month's invoices come before this event, in the same change."""

    type: Literal["month_closed"] = "month_closed"
    period: Period


InvoiceEvent = AdjustmentMade | InvoiceIssued | MonthClosed

ADJUSTMENTS = TableSpec("adjustments", str, AdjustmentMade, in_snapshot=False)
"""An adjustment stays here until an invoice lists it."""
CLOSED_MONTHS = TableSpec("closed_months", str, Stamped[Period], in_snapshot=False)
INVOICED_BALANCES = TableSpec("invoiced_balances", str, int, in_snapshot=False)
"""Each tenant's invoices so far add up to this much credit less charges."""

_SQL = "CREATE TABLE IF NOT EXISTS invoices (tenant, month, invoice BLOB, PRIMARY KEY (tenant, month));"


def issued(db: sqlite3.Connection, tenant: str, month: str | None = None) -> Iterator[Invoice]:
    """Yields a tenant's invoices of all closed months, or of one."""
    query = "SELECT invoice FROM invoices WHERE tenant = ? AND month = coalesce(?, month) ORDER BY month"
    return (Invoice.model_validate_json(invoice) for (invoice,) in db.execute(query, (tenant, month)).fetchall())


def _apply(state: LedgerState, event: InvoiceEvent, at: datetime, author: str) -> None:
    match event:
        case AdjustmentMade():
            transfer(state, event.tenant, "available", "adjustments", event.nanos)
            state[ADJUSTMENTS].put(event.adjustment, event)
        case InvoiceIssued(invoice=invoice):
            balance = state[INVOICED_BALANCES].get(invoice.tenant, 0)
            state[INVOICED_BALANCES].put(invoice.tenant, balance + invoice.credit_added_nanos - invoice.total_nanos)
            for line in invoice.lines:
                if line.item == "adjustment":
                    state[ADJUSTMENTS].put(line.subject, None)
        case MonthClosed():
            state[CLOSED_MONTHS].put(event.period.month, Stamped(at, author, event.period))


def _project(db: sqlite3.Connection, events: Sequence[Event], changed: ChangedRows) -> None:
    for event in events:
        if isinstance(event, CreditAdded):
            # An event has no time of its own, but every record sets the status to its time.
            at = next(table[key].changed_at for table, key in changed if table.spec.value is Status)
            uninvoiced.add(db, event.tenant, at, _credit_added(event.nanos))
        elif isinstance(event, InvoiceIssued):
            invoice = event.invoice
            db.execute(
                "INSERT INTO invoices VALUES (?, ?, ?)", (invoice.tenant, invoice.month, invoice.model_dump_json())
            )
            uninvoiced.subtract(db, invoice.tenant, charges_on(invoice), invoice.end)


def _credit_added(nanos: int) -> uninvoiced.Charges:
    charges = uninvoiced.Charges()
    charges["credit_added", ""]["nanos"] = nanos
    return charges


def charges_on(invoice: Invoice) -> uninvoiced.Charges:
    """Returns what an invoice takes out of what is uninvoiced."""
    charges = _credit_added(invoice.credit_added_nanos)
    for line in invoice.lines:
        if line.item != "adjustment" and line.item != "rounding":
            charges[line.item, line.subject].update(line.model_dump(include={"nanos", *uninvoiced.QUANTITIES}))
    return charges


def _summarize(event: AdjustmentMade | MonthClosed, *_: object) -> Summary:
    match event:
        case AdjustmentMade():
            action, amount = "Charged" if event.nanos > 0 else "Refunded", format_nanos(abs(event.nanos))
            return event.tenant, f"{action} {event.tenant} {amount} on its invoice for {event.month}: {event.reason}"
        case MonthClosed(period=period):
            return period.month, f"Closed the month {period.month}, in the time zone {period.timezone}"


FEATURE = Feature(
    InvoiceEvent,
    _apply,
    [ADJUSTMENTS, CLOSED_MONTHS, INVOICED_BALANCES],
    _summarize,
    routine=InvoiceIssued,
    sql=uninvoiced.SQL + _SQL,
    project=_project,
)
