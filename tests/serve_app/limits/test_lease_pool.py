from concurrent.futures import Future

from cluster.protocol.callers import QuotaKey
from serve_app.limits.lease_pool import HoldRequest, LeasePool


def test_a_hold_settles_once_and_for_no_more_than_it_holds():
    leases, balance = LeasePool(lambda: None), QuotaKey("balance", "acme")
    leases.top_up({balance: 100}, 0)
    first, second = leases.reserve([balance], 60), leases.reserve([balance], 40)
    assert leases.reserve([balance], 1) is None
    assert [leases.settle(first, 10), leases.settle(first, 10), leases.free(balance)] == [10, 0, 50]
    leases.give_back(["acme"])
    assert leases.unspent() == {balance: 40}
    assert leases.settle(second, 999) == 40


def test_a_hold_is_of_every_bound_or_of_none():
    leases, bounds = LeasePool(lambda: None), [QuotaKey("balance", "acme"), QuotaKey("spend", "acme", "key", "2030-01")]
    leases.top_up({bounds[0]: 100}, 0)
    leases.top_up({bounds[1]: 10}, 0)
    assert (leases.reserve(bounds, 11), leases.free(bounds[0])) == (None, 100)
    leases.settle(leases.reserve(bounds, 10), 4)
    assert list(map(leases.free, bounds)) == [96, 6]


def test_what_a_replica_counts_beyond_a_hold_is_taken_from_what_is_free():
    leases, balance = LeasePool(lambda: None), QuotaKey("balance", "acme")
    leases.top_up({balance: 100}, 0)
    assert [leases.settle(leases.reserve([balance], 10), nanos) for nanos in (70, 70)] == [70, 30]


def test_requests_without_a_limit_share_a_balance_that_is_too_small_for_one_whole_context():
    leases, balance = LeasePool(lambda: None), QuotaKey("balance", "acme")
    holds = [Future() for _ in range(7)]
    for hold in holds:
        leases.enqueue(HoldRequest([balance], 1, 131_072, 0, hold, enough=4096))
    leases.wanted()
    leases.top_up({balance: 96_000}, 0)
    assert [hold.result().nanos for hold in holds if hold.done()] == [48_000, 24_000, 12_000, 6000, 4096]


def test_of_the_idle_leases_only_the_hundred_that_were_used_last_are_kept():
    leases, balances = LeasePool(lambda: None), [QuotaKey("balance", f"tenant-{number}") for number in range(300)]
    leases.top_up(dict.fromkeys(balances, 100), 0)
    running = leases.reserve(balances[:1], 10)
    leases.settle(leases.reserve(balances[1:2], 10), 5)
    for now_s in (60, 120, 180):
        leases.give_back_idle(now_s)
    assert leases.unspent() == {balances[0]: 100, balances[1]: 95} | dict.fromkeys(balances[-99:], 100)
    assert leases.settle(running, 10) == 10
