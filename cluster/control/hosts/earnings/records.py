"""The operator records payouts to hosts' owners. Slotbook moves no money itself.

This feature also opens an account for each host, and follows its share.
"""

from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime
from typing import Literal

from cluster.common.errors import Conflict, NotFound
from cluster.common.units import format_nanos
from cluster.control.common.accounts import ACCOUNTS
from cluster.control.common.indexes import summed
from cluster.control.host_accounts import (
    HOST_ACCOUNTS,
    HOST_DAYS,
    PAID_ELSEWHERE,
    SHARES,
    HostAccount,
    Share,
)
from cluster.control.hosts.records import HostAdded, HostChanged, HostRemoved
from cluster.ledger.schema import Feature, Summary
from cluster.ledger.state import Events, LedgerState, TableSpec
from cluster.protocol.earnings import Payout
from cluster.protocol.records import Stored

_MOST_PAYOUTS = 5000

# Records


class PayoutRecorded(Stored):
    type: Literal["payout_recorded"] = "payout_recorded"
    payout: str
    account: str
    """The id of the host."""
    nanos: int
    reference: str
    reverses: str | None = None


PAYOUTS = TableSpec("payouts", str, tuple[Payout, ...], in_snapshot=False)
"""Each host's payouts are kept under its id."""
_HostEvent = HostAdded | HostChanged | HostRemoved


def _apply(state: LedgerState, event: PayoutRecorded | _HostEvent, at: datetime, author: str) -> None:
    accounts = state[HOST_ACCOUNTS]
    if isinstance(event, PayoutRecorded):
        account, payout = (
            accounts[event.account],
            Payout(event.payout, at, event.nanos, event.reference, event.reverses),
        )
        accounts.put(account.id, replace(account, paid_out_nanos=account.paid_out_nanos + event.nanos))
        state[PAYOUTS].put(account.id, (*state[PAYOUTS].get(account.id, ()), payout))
        return
    shares = state[SHARES].get(event.host, ())
    match event:
        case HostAdded():
            accounts.put(event.id, HostAccount(event.id, event.host, at))
            if shares and shares[-1].is_removed:  # What was admitted since then can only be this host's work.
                shares, at = shares[:-1], shares[-1].since
            shares = (*shares, Share(at, event.id, event.share_percent))
        case HostChanged() if event.share_percent != shares[-1].percent:
            shares = (*shares, Share(at, shares[-1].host, event.share_percent))
        case HostRemoved() if shares:
            accounts.put(shares[-1].host, replace(accounts[shares[-1].host], removed_at=at))
            shares = (*shares, Share(at, shares[-1].host, 0, is_removed=True))
    state[SHARES].put(event.host, shares)


def _summarize(event: PayoutRecorded, state: LedgerState, _: object) -> Summary:
    name, action = state[HOST_ACCOUNTS][event.account].name, "Reversed the" if event.reverses else "Recorded a"
    return name, f"{action} payout of {format_nanos(abs(event.nanos))} to the host {name}: {event.reference}"


FEATURE = Feature(
    PayoutRecorded,
    _apply,
    [SHARES, HOST_ACCOUNTS, HOST_DAYS, PAID_ELSEWHERE, PAYOUTS],
    _summarize,
    also_applies=_HostEvent,
)

# Decisions


def find_account(state: LedgerState, host: str) -> HostAccount:
    """Takes a host's id, or a name, which stands for the last host that had it."""
    shares = state[SHARES].get(host)
    if not (account := state[HOST_ACCOUNTS].get(host) or (shares and state[HOST_ACCOUNTS][shares[-1].host])):
        raise NotFound("host_not_found", f"There was never a host {host[:128]!r}. `slotbook host earnings` lists them.")
    return account


def standing_payout(state: LedgerState, account: HostAccount, reference: str) -> Payout | None:
    """Returns the payout with this reference, unless it has been reversed."""
    last = next((one for one in reversed(state[PAYOUTS].get(account.id, ())) if one.reference == reference), None)
    return last if last and not last.reverses else None


def record_payout(state: LedgerState, account: HostAccount, payout_id: str, nanos: int, reference: str) -> Events:
    """Records nothing if this payout stands already, so that a repeated command cannot count it twice."""
    if not (earlier := standing_payout(state, account, reference)):
        if len(state[PAYOUTS].get(account.id, ())) >= _MOST_PAYOUTS:
            raise Conflict("limit_exceeded", f"{account.name} has {_MOST_PAYOUTS} payouts. Remove it and add it again.")
        yield PayoutRecorded(payout=payout_id, account=account.id, nanos=nanos, reference=reference)
    elif earlier.nanos != nanos:
        message = f"A payout of {format_nanos(earlier.nanos)} has this reference. Reverse {earlier.id}, or use another."
        raise Conflict("payout_exists", message, param="reference")


def reverse_payout(state: LedgerState, account: HostAccount, reversal_id: str, payout_id: str) -> Events:
    """Takes a payout back by a further record, unless that has been done."""
    payouts = state[PAYOUTS].get(account.id, ())
    if not (payout := next((one for one in payouts if one.id == payout_id and not one.reverses), None)):
        raise NotFound("payout_not_found", f"{account.name} has no such payout. Its statement lists them.")
    if not any(one.reverses == payout_id for one in payouts):
        terms = {"nanos": -payout.nanos, "reference": payout.reference, "reverses": payout_id}
        yield PayoutRecorded.model_validate({"payout": reversal_id, "account": account.id, **terms})


# Checks


def earnings_violations(state: LedgerState) -> Iterator[str]:
    """Proves that every nano which tenants were charged went to exactly one host or to none, and each host's totals."""
    days = state[HOST_DAYS].values()
    charged = sum(nanos for account, nanos in state[ACCOUNTS].items() if account.kind in ("bookings", "spot"))
    if sum(day.paid_nanos for day in days) + state[PAID_ELSEWHERE].get("", 0) != charged:
        yield "what hosts and other devices were paid is not what tenants were charged"
    for day in days:
        if sum(nanos for _, nanos in day.by_devices) != day.paid_nanos:
            yield f"what the devices of {day.key.host} were paid on {day.key.day} does not add up"
    earned = summed((day.key.host, day.earned_nanos) for day in days)
    for account in state[HOST_ACCOUNTS].values():
        paid_out = sum(payout.nanos for payout in state[PAYOUTS].get(account.id, ()))
        if (account.earned_nanos, account.paid_out_nanos) != (earned[account.id], paid_out):
            yield f"the account of the host {account.name} is not the sum of its statement"
