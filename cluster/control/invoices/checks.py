"""Checks that the invoices add up, and that with what waits for the next they come to exactly the tenants' accounts."""

import sqlite3
from collections.abc import Iterator

from cluster.common.units import format_nanos
from cluster.control.common import uninvoiced
from cluster.control.common.accounts import TENANTS, AccountKind, account_nanos
from cluster.control.common.indexes import summed
from cluster.control.invoices.records import ADJUSTMENTS, issued, rounded
from cluster.ledger.state import LedgerState
from cluster.protocol.booking import NEVER

_ACCOUNTS: dict[str, AccountKind] = {
    "tokens": "spot",
    "batch_tokens": "spot",
    "adjustment": "adjustments",
    "credit_added": "credit",
}
"""Every other item is a booking's."""


def invoice_violations(state: LedgerState, db: sqlite3.Connection) -> Iterator[str]:
    for tenant in state[TENANTS]:
        waiting = uninvoiced.between(db, tenant, uninvoiced.LONG_AGO, NEVER)
        amounts: list[tuple[str, int]] = [(item, measures["nanos"]) for item, _, measures in waiting.nonzero()]
        amounts += [("adjustment", made.nanos) for made in state[ADJUSTMENTS].values() if made.tenant == tenant]
        for invoice in issued(db, tenant):
            exact, printed = (sum(getattr(line, name) for line in invoice.lines) for name in ("nanos", "rounded_nanos"))
            if (exact, printed, rounded(exact)) != (invoice.total_nanos, invoice.rounded_nanos, invoice.rounded_nanos):
                yield f"the lines of the invoice of {tenant} for {invoice.month} do not add up to its total"
            amounts += [
                *((line.item, line.nanos) for line in invoice.lines),
                ("credit_added", invoice.credit_added_nanos),
            ]
        sums = summed((_ACCOUNTS.get(item, "bookings"), nanos) for item, nanos in amounts)
        sums["credit"] *= -1
        for account in dict.fromkeys(("bookings", *_ACCOUNTS.values())):
            if sums[account] != account_nanos(state, tenant, account):
                yield f"the invoices of {tenant} do not add up to its account `{account}`"
        for item, model, measures in waiting.nonzero():
            if item in uninvoiced.TOKEN_ITEMS and measures["nanos"] < 0:
                excess = format_nanos(-measures["nanos"])
                yield f"{tenant} was invoiced {excess} too much for {model}, which its next invoice gives back"
