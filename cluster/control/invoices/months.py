"""Months run from midnight to midnight in the operator's time zone, and are closed in order."""

import sqlite3
from datetime import date, datetime, time, timedelta
from zoneinfo import ZoneInfo

from cluster.control.common import uninvoiced
from cluster.control.common.accounts import TENANTS
from cluster.control.invoices.records import CLOSED_MONTHS, Period
from cluster.ledger.state import LedgerState


def parse_month(text: str) -> str:
    try:
        return f"{datetime.strptime(text.strip(), '%Y-%m'):%Y-%m}"
    except ValueError:
        raise ValueError(f"{text!r:.60} is not a month. Write one such as 2030-01") from None


def open_months(state: LedgerState, db: sqlite3.Connection, timezone: str, now: datetime) -> list[Period]:
    """Returns the months that have begun and are not closed. The last is the present one.

    Each starts where the one before it ended, so a change of the time zone leaves no hour out and counts none twice.
    """
    zone = ZoneInfo(timezone)
    if closed := state[CLOSED_MONTHS]:
        last = closed[max(closed)].value
        first_day, start = _next_month(date.fromisoformat(f"{last.month}-01")), last.end
    else:
        tenants = state[TENANTS].values()
        times = (at for tenant in tenants for at in (tenant.created_at, uninvoiced.earliest(db, tenant.name)) if at)
        first_day = min([now, *times]).astimezone(zone).date().replace(day=1)
        start = datetime.combine(first_day, time(), zone)
    periods: list[Period] = []
    while not periods or start <= now:
        end = datetime.combine(following := _next_month(first_day), time(), zone)
        periods.append(Period(month=f"{first_day:%Y-%m}", timezone=timezone, start=start, end=end))
        first_day, start = following, periods[-1].end
    return periods


def _next_month(first_day: date) -> date:
    return (first_day + timedelta(days=31)).replace(day=1)
