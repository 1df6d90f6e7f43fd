"""The Ledger class itself, on a real log and a fake clock, without Ray."""

import asyncio
from datetime import timedelta

import pytest

from cluster.config import Config
from cluster.errors import Conflict, NotFound, OutOfFunds
from cluster.evidence import Checks
from cluster.ledger.actor import Ledger
from cluster.ledger.callers import OPERATOR, Ask, Caller, sha256
from cluster.ledger.messages import Report
from cluster.ledger.records import UsageShipped
from cluster.reconcile.state import Load, Outlook
from tests.support.builders import FakeClock, engine, gpu, model, observed, run
from tests.support.waiting import eventually

A, B, M = gpu("a"), gpu("b"), model()
FLEET = observed([A, B], [engine(M, A), engine(M, B)], [M])
ASK = Ask(OPERATOR)
HALF_HOUR = timedelta(minutes=30)


async def open_ledger(paths, clock):
    ledger = Ledger(Config(prices={"gpu_hour": "2"}, models=[M]), paths, [], clock)
    await ledger.observe(FLEET, Outlook())
    return ledger


async def activate(ledger, booking):
    """As a gateway would that keeps the replica for the booking."""
    loads = {f"m@{booking.devices[0]}": Load(1, booking=booking.id, checks=Checks(model_check="passed"))}
    await ledger.report(Report("g", loads=loads))
    await ledger.observe(FLEET, Outlook())


async def test_of_many_racing_bookings_exactly_as_many_succeed_as_there_are_devices(paths):
    ledger = await open_ledger(paths, FakeClock())
    await ledger.create_tenant(ASK, "acme", None)
    outcomes = await asyncio.gather(
        *(ledger.book(ASK, "acme", "m", HALF_HOUR) for _ in range(200)), return_exceptions=True
    )
    assert sorted(o.devices for o in outcomes if not isinstance(o, Conflict)) == [["a"], ["b"]]


async def test_a_booking_reads_active_only_once_the_gateways_know(paths):
    ledger = await open_ledger(paths, FakeClock())
    await ledger.create_tenant(ASK, "acme", None)
    booking = await ledger.book(ASK, "acme", "m", HALF_HOUR)
    await ledger.report(Report("behind", (await ledger.watch(None)).version))
    await activate(ledger, booking)
    assert (await ledger.booking(OPERATOR, booking.id)).state == "verifying"
    await ledger.report(Report("behind", (await ledger.watch(None)).version))
    assert (await ledger.booking(OPERATOR, booking.id)).state == "active"


async def test_a_booking_that_ended_while_the_ledger_was_down_is_settled_once(paths):
    ledger = await open_ledger(paths, FakeClock())
    await ledger.create_tenant(ASK, "acme", 5 * 10**9)
    booking = await ledger.book(ASK, "acme", "m", HALF_HOUR)
    await activate(ledger, booking)

    later = FakeClock()
    later.advance(days=2)
    for _ in range(2):
        ledger = await open_ledger(paths, later)
        ended = await ledger.cancel(ASK, booking.id)
        assert (ended.state, ended.charged_nanos) == ("completed", 10**9)
        usage = await ledger.usage({"tenant": "acme"}, ())
        assert (usage.charged_nanos, usage.balance_nanos) == (10**9, 4 * 10**9)


async def test_bookings_end_with_no_reconciler(paths):
    ledger = await open_ledger(paths, clock := FakeClock())
    await ledger.create_tenant(ASK, "acme", None)
    booking = await ledger.book(ASK, "acme", "m", HALF_HOUR)
    await activate(ledger, booking)
    clock.advance(minutes=30)

    async def state():
        return (await ledger.booking(OPERATOR, booking.id)).state == "completed"

    assert await eventually(state)


async def test_leases_and_bookings_never_promise_the_same_money(paths):
    ledger = await open_ledger(paths, FakeClock())
    await ledger.create_tenant(ASK, "acme", 10**9 + 1000)
    await ledger.book(ASK, "acme", "m", HALF_HOUR)
    with pytest.raises(OutOfFunds):
        await ledger.book(ASK, "acme", "m", HALF_HOUR)
    _, first = await ledger.report(Report("one", wanted={"acme": 600}))
    _, second = await ledger.report(Report("two", wanted={"acme": 600}))
    assert first["acme"] >= 600
    assert first["acme"] + second["acme"] == 1000

    spent = UsageShipped(journal="j", first=0, runs=(run(nanos=400),))
    await ledger.report(Report("two"))
    assert await ledger.report(Report("one", usage=spent, leased={"acme": 400}, wanted={"acme": 999})) == (
        True,
        {"acme": 600},
    )


async def test_a_repeated_request_changes_nothing_even_after_a_restart(paths):
    ledger = await open_ledger(paths, FakeClock())
    await ledger.create_tenant(ASK, "acme", None)
    ask = Ask(OPERATOR, "idempotency", "body")
    first = await ledger.create_key(ask, "acme", None)

    ledger = await open_ledger(paths, FakeClock())
    again = await ledger.create_key(ask, "acme", None)
    assert (again.id, again.key, len(await ledger.keys("acme"))) == (first.id, None, 1)
    with pytest.raises(Conflict, match="different request"):
        await ledger.create_key(Ask(OPERATOR, "idempotency", "another body"), "acme", None)


async def test_keys_are_stored_hashed(paths):
    ledger = await open_ledger(paths, FakeClock())
    await ledger.create_tenant(ASK, "acme", None)
    key = await ledger.create_key(ASK, "acme", None)
    stored = b"".join(path.read_bytes() for path in paths.state.rglob("*") if path.is_file())
    assert sha256(key.key).encode() in stored
    assert key.key.encode() not in stored
    with pytest.raises(NotFound):
        await ledger.revoke_key(Ask(Caller("k", "rival")), key.id)
