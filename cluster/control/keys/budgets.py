"""Spending is bounded by a tenant's balance and monthly budget, and by the budgets of a key and its parent."""

from collections import Counter
from collections.abc import Mapping

from cluster.control.accounts import TALLIES, TENANTS, account_nanos, add_to_tallies
from cluster.control.keys.records import KEYS
from cluster.ledger.state import LedgerState
from cluster.protocol.callers import QuotaKey

THIS_MONTH = "Spent in this UTC month, and held for the bookings in it"


def funds_left(state: LedgerState, quota: QuotaKey) -> int | None:
    """Returns what is left of a balance or budget once every live booking has run, or None if there is no bound."""
    tenant = state[TENANTS][quota.tenant]
    if quota.kind == "balance":
        return account_nanos(state, tenant.name, "available") if tenant.prepaid else None
    bounded = state[KEYS].get(quota.key) if quota.key else tenant
    budget = bounded.monthly_nanos if bounded else None
    return None if budget is None else budget - state[TALLIES].get(quota, 0)


def toward_parents(state: LedgerState, counts: Mapping[QuotaKey, int]) -> Counter[QuotaKey]:
    """Returns what these amounts add to the tallies of parent keys, since what a key spends, its parent spends too."""
    added: Counter[QuotaKey] = Counter()
    for quota, nanos in counts.items():
        if (key := state[KEYS].get(quota.key)) and key.maker:
            added[quota._replace(key=key.maker)] += nanos
    return added


def count_spending(state: LedgerState, changes: Mapping[QuotaKey, int]) -> None:
    """Adds these amounts to their tallies, and to those of the parent keys."""
    add_to_tallies(state, changes)
    add_to_tallies(state, toward_parents(state, changes))
