"""These tests cover balances, budgets, leases and reports."""

import asyncio
import gzip
from datetime import date, timedelta

import pytest

from cluster.booking.recurrence import Recurrence
from cluster.common.errors import Forbidden, OutOfFunds
from cluster.control.common import sums
from cluster.control.common.bodies import as_csv
from cluster.control.plane.actor import Ledger
from cluster.protocol.callers import ChangeContext, QuotaKey, sha256
from cluster.protocol.heartbeat import Heartbeat
from cluster.protocol.reconcile import ReconcileStatus
from cluster.protocol.records import UsageShipped
from tests.support.builders import NOW, actual_state, after, gpu, run
from tests.support.world import AS_OPERATOR, BERLIN, MINUTE

BALANCE = QuotaKey("balance", "paid")
END_OF_MONTH = (30 * 24 + 12) * 60


async def accounts(w, tenant):
    return {
        account.account: account.nanos // MINUTE
        for account in await w.services.reports.accounts(tenant)
        if account.nanos
    }


async def key_of(w, tenant, **limits):
    made = await w.services.keys.create(AS_OPERATOR, tenant, None, **limits)
    return ChangeContext((await w.ledger.watch(None)).callers[sha256(made.key)])


async def test_a_booking_holds_its_price_accrues_it_and_settles_once(world):
    w = await world()
    await w.services.tenants.create(AS_OPERATOR, "paid", 100 * MINUTE)
    booking = await w.active(tenant="paid")
    await w.run(minutes=4)
    tenant = await w.services.tenants.get("paid")
    assert (tenant.balance_nanos, tenant.available_nanos) == (96 * MINUTE, 90 * MINUTE)
    assert await accounts(w, "paid") == {"credit": -100, "available": 90, "held": 10}
    for _ in range(2):
        await w.services.bookings.cancel(AS_OPERATOR, booking.id)
        await w.run(minutes=1)
        assert await accounts(w, "paid") == {"credit": -100, "available": 96, "bookings": 4}


async def test_a_prepaid_tenant_cannot_book_extend_or_repeat_beyond_its_balance(world):
    w = await world()
    await w.services.tenants.create(AS_OPERATOR, "paid", 25 * MINUTE)
    with pytest.raises(OutOfFunds, match=r"costs 1\.80, and the balance of paid has 1\.50 left"):
        await w.book(at=60, tenant="paid", repeat=Recurrence(BERLIN, count=3))
    booking = await w.book(at=60, minutes=20, tenant="paid")
    with pytest.raises(OutOfFunds):
        await w.services.bookings.extend(AS_OPERATOR, booking.id, timedelta(minutes=6))
    await w.services.bookings.extend(AS_OPERATOR, booking.id, timedelta(minutes=5))
    assert await accounts(w, "paid") == {"credit": -25, "held": 25}


async def test_a_budget_is_for_each_month_and_counts_bookings_and_tokens(world):
    w = await world()
    await w.services.tenants.change(AS_OPERATOR, "acme", monthly_nanos=30 * MINUTE)
    await w.ship(run(nanos=10 * MINUTE))
    await w.book(at=END_OF_MONTH - 20, minutes=45)
    with pytest.raises(OutOfFunds, match=r"the budget of acme for 2030-01 has 0\.00 left"):
        await w.book(at=60, minutes=1)
    with pytest.raises(OutOfFunds, match=r"2030-02 has 0\.30 left"):
        await w.book(at=END_OF_MONTH + 600, minutes=6)
    await w.services.tenants.change(AS_OPERATOR, "acme", monthly_nanos=None)
    await w.book(at=60)


async def test_a_keys_budget_and_models_bind_its_bookings(world):
    w = await world()
    limited, free = await key_of(w, "acme", monthly_nanos=15 * MINUTE, models=("m",)), await key_of(w, "acme")
    await w.book(at=60, origin=limited)
    with pytest.raises(OutOfFunds, match=f"budget of key {limited.caller.key}"):
        await w.book(at=600, origin=limited)
    with pytest.raises(Forbidden, match="may use only m"):
        await w.book("other", at=600, minutes=1, origin=limited)
    with pytest.raises(Forbidden, match="only the bookings that it made"):
        await w.services.bookings.extend(limited, (await w.book(at=600, origin=free)).id, timedelta(hours=1))
    with pytest.raises(Forbidden, match="cancel only"):
        await w.services.bookings.cancel(limited, (await w.book(at=900, origin=free)).id)
    with pytest.raises(Forbidden, match="only itself"):
        await w.services.keys.revoke(limited, free.caller.key)


@pytest.mark.parametrize("bound", [BALANCE, QuotaKey("spend", "paid", "", "2030-01")])
async def test_leases_and_bookings_never_promise_the_same_money(world, bound):
    w = await world()
    amount = 10 * MINUTE + 1000
    credit, budget = (amount, None) if bound == BALANCE else (None, amount)
    await w.services.tenants.create(AS_OPERATOR, "paid", credit, monthly_nanos=budget)
    await w.book(tenant="paid")
    first, second = [
        (await w.ledger.report(Heartbeat(name, wanted={bound: 600}))).granted[bound] for name in ("one", "two")
    ]
    assert (first >= 600, first + second) == (True, 1000)

    spent = UsageShipped(journal="j", first=0, runs=(run("paid", nanos=400),))
    await w.ledger.report(Heartbeat("two"))
    answer = await w.ledger.report(Heartbeat("one", usage=spent, leased={bound: 400}, wanted={bound: 999}))
    assert (answer.recorded, answer.granted) == (True, {bound: 600})
    with pytest.raises(OutOfFunds):
        await w.book(tenant="paid", minutes=1 / 600_000)


async def test_usage_is_grouped_and_filtered_with_bookings_on_the_days_that_they_ran(world):
    w = await world()
    w.load_s = 3
    await w.ship(run(), run(key="k2", nanos=7), run(model="other", at=after(days=1), nanos=1))
    await w.book(at=12 * 60 - 4)
    await w.run(minutes=12 * 60 + 2)
    for booked_minutes in (2, 6):
        by_day = await w.usage("day", "tier")
        assert [(*g["group"].values(), g["requests"], g["charged_nanos"]) for g in by_day.groups] == [
            ("2030-01-01", "gpu", 0, 4 * MINUTE),
            ("2030-01-01", "spot", 2, 107),
            ("2030-01-02", "gpu", 0, booked_minutes * MINUTE),
            ("2030-01-02", "spot", 1, 1),
        ]
        assert (await w.usage(first=date(2030, 1, 2), model="m")).charged_nanos == booked_minutes * MINUTE
        await w.run(minutes=10)
    assert ((await w.usage(key="k2")).charged_nanos, (await w.usage(last=date(2029, 1, 1))).requests) == (7, 0)


async def test_sums_stay_exact_past_64_bits(world):
    w = await world()
    await w.ship(*(run(nanos=10**18 - 1, at=after(days=-day)) for day in range(20)))
    assert (await w.usage()).charged_nanos == 20 * (10**18 - 1)


async def test_earnings_and_utilisation_go_to_the_devices_that_did_the_work(world):
    w = await world([gpu("a"), gpu("b"), gpu("c", node="far")])
    w.load_s = 3
    await w.book("pair", at=10, minutes=15)
    await w.ship(run(replica="m@c", busy_ms=360_000), run(model="pair", replica="pair@a", devices=("a", "b"), nanos=7))
    await w.run(minutes=60)
    report = await w.services.reports.earnings(sums.ReportQuery({}, ("node", "device")))
    assert [
        (*g.group.values(), g.booking_nanos, g.spot_nanos, g.booked_percent, g.busy_percent) for g in report.groups
    ] == [
        ("far", "c", 0, 100, 0, 10),
        ("node", "a", 15 * MINUTE, 4, 25, 0),
        ("node", "b", 15 * MINUTE, 3, 25, 0),
    ]
    assert report.earned_nanos == (await w.usage()).charged_nanos
    assert (await w.services.reports.earnings(sums.ReportQuery({"node": "far"}))).known_s == 3600


async def test_in_csv_a_name_that_looks_like_a_formula_stays_text_and_a_credit_stays_a_number():
    names = ["=1+1", " +cmd", "-2", "@SUM(A1)", 'say "a,b"']
    lines = await as_csv(["name", "at", "charged_nanos"], [{"name": n, "at": NOW, "charged_nanos": -5} for n in names])
    heading, *rows = gzip.decompress(lines).decode().splitlines()
    assert (heading, rows[0]) == ("name,at,charged_nanos,charged", "'=1+1,2030-01-01T12:00:00+00:00,-5,-0.000000005")
    assert [row.partition(",2030")[0] for row in rows[1:]] == ["' +cmd", "'-2", "'@SUM(A1)", '"say ""a,b"""']


async def test_a_ledger_that_has_restarted_sells_nothing_until_it_knows_the_leases(world):
    w = await world()
    await w.services.tenants.create(AS_OPERATOR, "paid", 10 * MINUTE)
    w.ledger = Ledger(w.config, w.paths, w.boot, w.clock)
    await w.ledger.observe(actual_state(w.devices), ReconcileStatus())
    booking = asyncio.create_task(w.book(tenant="paid"))
    await w.services.tenants.add_credit(AS_OPERATOR, "paid", 1)
    await w.ledger.report(Heartbeat("gateway", leased={BALANCE: MINUTE}))
    with pytest.raises(OutOfFunds):
        await booking
