"""The operator reads hosts' statements and records payouts here."""

from collections.abc import Iterator
from dataclasses import asdict
from datetime import date, datetime, timedelta
from typing import Any, get_args

from pydantic import BaseModel, Field

from cluster.booking.calendar import Calendar
from cluster.common.ids import new_id
from cluster.control.common import bodies
from cluster.control.common.service import Service
from cluster.control.devices import DEVICES
from cluster.control.host_accounts import HOST_ACCOUNTS, DaysByHost, HostAccount, HostDay, PaidItem, accruing
from cluster.control.hosts.earnings.records import PAYOUTS, find_account, record_payout, reverse_payout
from cluster.ledger.state import LedgerState
from cluster.protocol.booking import Booking
from cluster.protocol.callers import ChangeContext
from cluster.protocol.earnings import EarningsLine, HostStatement, Payout

_AMOUNTS = (*(f"{item}_nanos" for item in get_args(PaidItem)), "paid_nanos")
_OWNER_SEES = timedelta(days=92)
_OWNER_HEARS_EVERY = timedelta(seconds=20)


class HostAccountView(BaseModel):
    id: str
    name: str
    added_at: datetime
    removed_at: datetime | None
    earned_nanos: int
    paid_out_nanos: int
    owed_nanos: int = Field(description="Negative if more was paid out than earned")


class PayoutView(BaseModel):
    payout: Payout
    account: HostAccountView


class EarningsService(Service):
    async def accounts(self) -> list[HostAccountView]:
        """Leaves out removed hosts that never earned anything and were never paid, as rented ones are."""
        found = self.state[HOST_ACCOUNTS].values()
        shown = (one for one in found if not one.removed_at or one.earned_nanos or one.id in self.state[PAYOUTS])
        return [_account_view(one) for one in sorted(shown, key=lambda one: (one.name, one.added_at))]

    async def statement(self, host: str, first: date | None = None, last: date | None = None) -> HostStatement:
        return statement_of(self.state, find_account(self.state, host), self.context.clock(), first, last)

    async def statement_csv(self, host: str, first: date | None, last: date | None) -> bytes:
        """The last column of amounts adds up to what is owed."""
        shown = await self.statement(host, first, last)
        columns = ["host", "day", "item", "reference", "share_percent", *_AMOUNTS, "nanos"]
        blank = {"host": shown.host, "day": first, "reference": None, "share_percent": None} | dict.fromkeys(
            _AMOUNTS, 0
        )
        return await bodies.as_csv(columns, (blank | row for row in _csv_rows(shown)))

    async def record_payout(self, origin: ChangeContext, host: str, nanos: int, reference: str) -> PayoutView:
        account, name = find_account(self.state, host), new_id("payout")
        await self.context.change(
            origin, name, lambda state, now: record_payout(state, account, name, nanos, reference)
        )
        made = [
            one for one in self.state[PAYOUTS].get(account.id, ()) if (one.reference, one.nanos) == (reference, nanos)
        ]
        return self._payout_view(account, made[-1])

    async def reverse_payout(self, origin: ChangeContext, host: str, payout_id: str) -> PayoutView:
        account, name = find_account(self.state, host), new_id("payout")
        await self.context.change(origin, name, lambda state, now: reverse_payout(state, account, name, payout_id))
        return self._payout_view(account, next(p for p in self.state[PAYOUTS][account.id] if p.reverses == payout_id))

    def _payout_view(self, account: HostAccount, payout: Payout) -> PayoutView:
        return PayoutView(payout=payout, account=_account_view(self.state[HOST_ACCOUNTS][account.id]))


class OwnerStatements:
    """Decides when a tunnel carries its host's statement, which is seldom, so that an idle host costs little."""

    def __init__(self) -> None:
        self._sent: HostStatement | None = None
        self._made_at: datetime | None = None

    def changed(self, state: LedgerState, host_id: str, now: datetime) -> HostStatement | None:
        if self._made_at and now - self._made_at < _OWNER_HEARS_EVERY:
            return None
        earlier, self._made_at = self._sent, now
        self._sent = statement_of(state, state[HOST_ACCOUNTS][host_id], now, (now - _OWNER_SEES).date())
        return None if self._sent == earlier else self._sent


def statement_of(
    state: LedgerState, account: HostAccount, now: datetime, first: date | None = None, last: date | None = None
) -> HostStatement:
    first, last = first or date.min, last or date.max
    days, payouts = state[DaysByHost][account.id], state[PAYOUTS].get(account.id, ())
    lines = tuple(_line(days[key]) for key in sorted(key for key in days if first <= key.day <= last))
    listed = tuple(one for one in payouts if first <= one.at.date() <= last)
    opening = sum(day.earned_nanos for key, day in days.items() if key.day < first)
    opening -= sum(one.nanos for one in payouts if one.at.date() < first)
    earned, paid_out = sum(line.earned_nanos for line in lines), sum(one.nanos for one in listed)
    active = (booking for booking in state[Calendar].due(now) if _has_run_on(state, booking, account.name))
    so_far = sum(day.earned_nanos for day in accruing(state, active, now) if day.key.host == account.id)
    owed = opening + earned - paid_out
    return HostStatement(account.name, account.id, opening, earned, paid_out, owed, so_far, lines, listed)


def _has_run_on(state: LedgerState, booking: Booking, node: str) -> bool:
    seen = (state[DEVICES].get(assignment.devices[0]) for assignment in booking.assignments)
    return booking.is_active and any(one and one.value.node == node for one in seen)


def _line(day: HostDay) -> EarningsLine:
    paid = {f"{item}_nanos": day.by_item.get(item, 0) for item in get_args(PaidItem)}
    return EarningsLine(
        day.key.day, day.key.share_percent, **paid, paid_nanos=day.paid_nanos, earned_nanos=day.earned_nanos
    )


def _account_view(account: HostAccount) -> HostAccountView:
    return HostAccountView(**asdict(account), owed_nanos=account.earned_nanos - account.paid_out_nanos)


def _csv_rows(statement: HostStatement) -> Iterator[dict[str, Any]]:
    if statement.opening_nanos:
        yield {"item": "opening", "nanos": statement.opening_nanos}
    for line in statement.lines:
        yield asdict(line) | {"item": "earned", "nanos": line.earned_nanos}
    for one in statement.payouts:
        item = "reversal" if one.reverses else "payout"
        yield {"item": item, "day": one.at.date(), "reference": one.reference, "nanos": -one.nanos}
