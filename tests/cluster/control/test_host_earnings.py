"""Hosts earn their share of what their devices were paid, and the operator records payouts."""

import csv
import gzip
import io
import os
import random
from contextlib import suppress
from dataclasses import replace

import pytest

from cluster.common.errors import Conflict, NotFound, Refusal
from cluster.control.bookings.records import LIVE_BOOKINGS
from cluster.control.common.sums import ReportQuery
from cluster.control.host_accounts import HOST_ACCOUNTS, HOST_DAYS
from cluster.control.hosts.earnings.records import PAYOUTS
from cluster.control.plane.integrity import violations
from cluster.control.registry import SCHEMA
from cluster.ledger.projection import Projection
from cluster.ledger.reader import Reader
from cluster.ledger.stores import Folder
from cluster.protocol.devices import DeviceTelemetry
from tests.support.builders import gpu, run
from tests.support.locations import FIXTURES
from tests.support.world import AS_ACME, AS_OPERATOR, MINUTE, booking_in


async def with_hosts(world, shares, own="", **config):
    """Each host has one device, whose id is its name."""
    w = await world(own, **config)
    for name, percent in shares.items():
        await w.services.hosts.add(AS_OPERATOR, name, trusted=True, share_percent=percent)
        w.devices.append(gpu(name, node=name))
    await w.look()
    return w


async def lines(w, host, *names):
    return [tuple(getattr(line, name) for name in names) for line in (await w.services.earnings.statement(host)).lines]


def spot(w, device, nanos, **changes):
    return run(**{"replica": f"m@{device}", "nanos": nanos, "at": w.clock()} | changes)


def require_sound(w):
    replayed = Reader(Folder(w.paths.ledger), Projection(SCHEMA))
    assert (replayed.state.differences(w.state), violations(w.state)) == ([], [])
    assert w.ledger.plane.reader.projection.restore().differences(w.state) == []


async def test_a_host_that_takes_over_a_gpu_earns_nothing_of_its_earlier_work(world):
    w = await with_hosts(world, {"x": 70, "y": 50})
    late = spot(w, "x", 1000)
    await w.run(minutes=1)
    await w.services.hosts.remove(AS_OPERATOR, "x")
    w.devices[0] = gpu("x", node="y")
    await w.look()
    await w.run(minutes=1)
    await w.ship(late, spot(w, "x", 10))
    assert [await lines(w, host, "earned_nanos") for host in "xy"] == [[(700,)], [(5,)]]
    require_sound(w)


async def test_a_share_is_of_the_days_sum_and_a_change_of_it_reaches_no_earlier_work(world):
    w = await with_hosts(world, {"x": 70}, own="a")
    early = spot(w, "x", 1000)
    await w.ship(*[spot(w, "x", 1)] * 10, spot(w, "a", 500), spot(w, "x", 30, tier="batch", model="adapter"))
    w.lost.add("a")
    await w.look()
    booking = await w.active(minutes=10)
    await w.run(minutes=4)
    await w.services.hosts.change(AS_OPERATOR, "x", share_percent=50)
    assert (await w.services.earnings.statement("x")).accruing_nanos == 4 * MINUTE * 70 // 100
    await w.run(minutes=7)
    await w.ship(early, spot(w, "x", 200))

    assert await lines(w, "x", "share_percent", "booking_nanos", "spot_nanos", "batch_nanos", "earned_nanos") == [
        (50, 6 * MINUTE, 200, 0, 3 * MINUTE + 100),
        (70, 4 * MINUTE, 1010, 30, (4 * MINUTE + 1040) * 70 // 100),
    ]
    report = await w.services.reports.earnings(ReportQuery({}, ("node",)))
    by_node = {group.group["node"]: (group.earned_nanos, group.host_share_nanos) for group in report.groups}
    earned = (await w.services.earnings.statement("x")).earned_nanos
    assert by_node == {"node": (500, 0), "x": ((await w.statement(booking)).charged_nanos + 1240, earned)}
    require_sound(w)


@pytest.mark.parametrize("late", ["no", "after the end", "after the state has dropped it"])
async def test_a_seat_that_moved_pays_each_host_for_its_time_and_docks_the_one_that_missed(world, late):
    w = await with_hosts(world, {"x": 100, "y": 100})
    await w.profile()
    before = {name: sum(paid for (paid,) in await lines(w, name, "paid_nanos")) for name in "xy"}
    booking = await w.active(rate=60)  # It costs 0.01 a minute.
    (first,), (second,) = booking.devices, {"x", "y"} - set(booking.devices)
    miss = spot(w, first, 0, tier="seat", booking=booking.id, missed_ms=60_000)
    await w.run(minutes=2)
    w.dead.add(first)
    await w.run(minutes=4 if late == "no" else 9 if late == "after the end" else 60)
    await w.services.tenants.create(AS_OPERATOR, "other", None)
    await w.ship(miss)
    await w.run(minutes=9)

    ended = booking_in(w.ledger.plane.reader, booking.id)
    assert ended.devices == (second,)
    assert (await lines(w, first, "credit_nanos"), await lines(w, second, "credit_nanos")) == ([(-(10**7),)], [(0,)])
    paid = {name: (await lines(w, name, "paid_nanos"))[0][0] - before[name] for name in "xy"}
    assert paid[first] == pytest.approx(10**7, abs=10**6)
    assert paid[first] + paid[second] == ended.settled_nanos
    report = await w.services.reports.earnings(ReportQuery({}, ("node",)))
    assert {one.group["node"]: one.earned_nanos - before[one.group["node"]] for one in report.groups} == paid
    require_sound(w)


async def test_a_cancellation_fee_is_shared_and_the_refunded_time_is_not(world):
    w = await with_hosts(world, {"x": 50}, capacity={"cancel_fee_percent": 10, "cancel_notice": "1d"})
    await w.services.bookings.cancel(AS_ACME, (await w.book(at=60, minutes=10)).id)
    assert await lines(w, "x", "booking_nanos", "cancellation_nanos", "earned_nanos") == [(0, MINUTE, MINUTE // 2)]


async def test_a_continued_run_pays_each_host_its_part_of_what_the_tenant_could_pay(world):
    w = await with_hosts(world, {"x": 100, "y": 100})
    await w.services.tenants.create(AS_OPERATOR, "poor", 500)
    await w.ship(spot(w, "x", 1000, tenant="poor", moved_nanos={"y": 800}))
    assert (await lines(w, "x", "spot_nanos"), await lines(w, "y", "spot_nanos")) == ([(100,)], [(400,)])
    report = await w.services.reports.earnings(ReportQuery({}, ("device",)))
    assert [group.spot_nanos for group in report.groups] == [100, 400]


async def test_a_removed_host_keeps_its_statement_and_the_next_of_its_name_starts_from_nothing(world):
    w = await with_hosts(world, {"x": 50})
    old, late = (await w.services.earnings.statement("x")).id, spot(w, "x", 20)
    await w.ship(spot(w, "x", 100))
    w.clock.advance(seconds=1)
    await w.services.hosts.remove(AS_OPERATOR, "x")
    assert (await w.services.earnings.statement("x")).owed_nanos == 50
    w.clock.advance(seconds=1)
    await w.services.hosts.add(AS_OPERATOR, "x", trusted=True, share_percent=100)
    await w.ship(late, spot(w, "x", 7))
    await w.services.earnings.record_payout(AS_OPERATOR, old, 10, "last")

    assert [(a.id == old, a.owed_nanos) for a in await w.services.earnings.accounts()] == [(True, 50), (False, 7)]
    assert (await w.services.earnings.statement("x")).payouts == ()
    require_sound(w)


async def test_a_payout_counts_once_and_is_corrected_by_a_further_record(world):
    w = await with_hosts(world, {"x": 100})
    earnings = w.services.earnings
    await w.ship(spot(w, "x", 5 * 10**9))
    w.clock.advance(days=1)
    wrong = await earnings.record_payout(AS_OPERATOR, "x", 40 * 10**9, "=January")
    assert await earnings.record_payout(AS_OPERATOR, "x", 40 * 10**9, "=January") == wrong
    with pytest.raises(Conflict, match=wrong.payout.id):
        await earnings.record_payout(AS_OPERATOR, "x", 4 * 10**9, "=January")
    reversal = await earnings.reverse_payout(AS_OPERATOR, "x", wrong.payout.id)
    assert await earnings.reverse_payout(AS_OPERATOR, "x", wrong.payout.id) == reversal
    with pytest.raises(NotFound):
        await earnings.reverse_payout(AS_OPERATOR, "x", reversal.payout.id)
    assert (await earnings.record_payout(AS_OPERATOR, "x", 4 * 10**9, "=January")).account.owed_nanos == 10**9

    text = gzip.decompress(await earnings.statement_csv("x", w.clock().date(), None)).decode()
    assert [(row["item"], row["reference"], float(row["amount"])) for row in csv.DictReader(io.StringIO(text))] == [
        ("opening", "", 5),
        ("payout", "'=January", -40),
        ("reversal", "'=January", 40),
        ("payout", "'=January", -4),
    ]
    entries, _ = await w.services.audit.page(2, None, None)
    assert [entry.summary for entry in entries] == [
        "Recorded a payout of 4.00 to the host x: =January",
        "Reversed the payout of 40.00 to the host x: =January",
    ]


async def test_verifying_finds_a_nano_that_is_counted_twice(world):
    w = await with_hosts(world, {"x": 100})
    await w.ship(spot(w, "x", 100))
    ((key, day),), (account,) = w.state[HOST_DAYS].items(), w.state[HOST_ACCOUNTS].values()
    with w.state.trial():
        w.state[HOST_DAYS].put(key, day.plus(("x",), "spot", 1))
        assert "what hosts and other devices were paid is not what tenants were charged" in violations(w.state)
    w.state[HOST_ACCOUNTS].put(account.id, replace(account, paid_out_nanos=1))
    assert violations(w.state) == ["the account of the host x is not the sum of its statement"]


@pytest.mark.parametrize("seed", range(int(os.environ.get("SLOTBOOK_TEST_EXAMPLES", "3"))))
async def test_statements_sum_to_the_ledger_whatever_happens(world, seed):
    """The report's sums come from the projection, which knows nothing of hosts' accounts."""
    dice, fees = random.Random(seed), {"cancel_fee_percent": 33, "cancel_notice": "1d"}
    w = await with_hosts(world, {"x": 70, "y": 33}, own="a", capacity=fees, prices={"gpu_hour": "1.000000007"})
    await w.profile()
    w.clock.now = w.clock().replace(hour=23, minute=45)
    earnings, seats, earlier = w.services.earnings, [], [w.clock()]

    async def owed():
        return [(await earnings.statement(name)).owed_nanos for name in "xy"]

    for step in range(50):
        host, live = dice.choice("xy"), list(w.state[LIVE_BOOKINGS])
        with suppress(Refusal):
            match dice.choice(["book", "book", "cancel", "spot", "miss", "share", "cut", "pay"]):
                case "book":
                    made = await w.book(minutes=dice.randint(2, 15), rate=dice.choice([None, 20, 20]))
                    seats += [made.id] * (made.kind == "seat")
                case "cancel" if live:
                    await w.services.bookings.cancel(AS_ACME, dice.choice(live))
                case "spot":
                    moved = {dice.choice("axy"): dice.randrange(999)}
                    await w.ship(spot(w, host, dice.randint(999, 9999), moved_nanos=moved, at=dice.choice(earlier)))
                case "miss" if seats:
                    missed = {"booking": dice.choice(seats), "missed_ms": dice.randint(1, 99_999)}
                    await w.ship(spot(w, host, 0, tier="seat", at=dice.choice(earlier), **missed))
                case "share":
                    before = await owed()
                    await w.services.hosts.change(AS_OPERATOR, host, share_percent=dice.randint(0, 100))
                    assert await owed() == before
                case "cut":
                    w.dead = {host} - w.dead
                case "pay":
                    await earnings.record_payout(AS_OPERATOR, host, dice.randint(1, 10**6), str(step))
        await w.run(dice.randint(1, 90), step_s=10)
        earlier.append(w.clock())
        for name in "xy":
            shown, report = (
                await earnings.statement(name),
                await w.services.reports.earnings(ReportQuery({"node": name})),
            )
            assert shown.earned_nanos + shown.accruing_nanos == report.host_share_nanos
            if not w.state[LIVE_BOOKINGS]:
                assert sum(line.paid_nanos for line in shown.lines) == report.earned_nanos
            assert (await earnings.statement(name, w.clock().date())).owed_nanos == shown.owed_nanos
        assert violations(w.state) == []

    for booking in list(w.state[LIVE_BOOKINGS]):
        await w.services.bookings.cancel(AS_OPERATOR, booking)
    for name in "xy":
        report = await w.services.reports.earnings(ReportQuery({"node": name}))
        assert sum(paid for (paid,) in await lines(w, name, "paid_nanos")) == report.earned_nanos > 0
    require_sound(w)


async def test_a_bare_gpu_is_as_busy_as_it_was_measured_to_be_during_its_booking_and_after(world):
    w = await world("a")
    booking = await w.bare(minutes=10)
    await w.run(5)
    w.readings["a"] = DeviceTelemetry(utilization_percent=50)
    await w.run(minutes=5)
    assert 100 < (await w.services.reports.earnings(ReportQuery({}))).busy_s <= 155
    await w.run(minutes=10)
    measured_s = sum((use.end - use.start).total_seconds() for use in (await w.statement(booking)).gpu_use)
    assert (await w.services.reports.earnings(ReportQuery({}))).busy_s == measured_s / 2 > 250


def test_a_log_with_hosts_earnings_opens():
    state = Reader(Folder(FIXTURES / "ledger-format-1-host-earnings"), Projection(SCHEMA)).state
    accounts = {one.name: (one.earned_nanos, one.paid_out_nanos) for one in state[HOST_ACCOUNTS].values()}
    assert (accounts, sum(map(len, state[PAYOUTS].values())), violations(state)) == (
        {"x": (7000139, 1000000), "y": (34833813, 0)},
        3,
        [],
    )
