"""Real gateways on a real ledger, without Ray."""

import asyncio
import random

import pytest

from cluster.common.clock import utc_now
from cluster.common.errors import Moved, NotFound, OutOfFunds, Unavailable
from cluster.control.common.accounts import account_nanos
from cluster.control.keys.records import funds_left
from cluster.ledger.stores import Folder
from cluster.protocol.callers import Caller, QuotaKey
from serve_app.api.responses.background import BackgroundRuns
from serve_app.api.responses.retention import Retention
from serve_app.api.responses.store import RunKey, RunStore, new_response_id
from serve_app.common.errors import error_response
from serve_app.common.request_record import RequestRecord
from serve_app.limits import lease_pool
from serve_app.pipeline.context import RunContext, RunOptions
from serve_app.pipeline.handler import Demand
from serve_app.pipeline.reserve import Reservation
from serve_app.pipeline.schedule import RunScheduler
from serve_app.routing.router import LocalSlotLease
from tests.support.builders import NOW, run
from tests.support.nodes import gateways
from tests.support.world import AS_OPERATOR

BALANCE = [QuotaKey("balance", "paid")]


async def test_requests_racing_on_three_gateways_spend_a_balance_to_its_end_and_no_further(world):
    w, rng = await world(), random.Random(1)
    await w.services.tenants.create(AS_OPERATOR, "paid", 10_000)

    async def spend(gateway):
        with pytest.raises(OutOfFunds):
            while True:
                hold = await gateway.hold_balance(BALANCE, 100, 300)
                await asyncio.sleep(rng.random() / 200)
                charged = gateway.lease_pool.settle(hold, rng.randint(20, 300))
                gateway.journal.append(dict(run("paid", charged, at=utc_now())))

    async with gateways(w, 3) as racing:
        await asyncio.gather(*(spend(gateway) for gateway in racing * 8))
        await spend(racing[0])
        await asyncio.gather(*(gateway.flush_usage() for gateway in racing))
    assert 0 <= funds_left(w.state, BALANCE[0]) < 100


async def test_a_request_waits_for_money_that_a_running_one_gives_back(world):
    w = await world()
    await w.services.tenants.create(AS_OPERATOR, "paid", 100)
    async with gateways(w, 1) as (gateway,):
        first = await gateway.hold_balance(BALANCE, 10, 500)
        second = asyncio.create_task(gateway.hold_balance(BALANCE, 60, 60))
        while not gateway.lease_pool._waiting or not gateway.lease_pool._waiting[0].is_sent:
            await asyncio.sleep(0)
        gateway.lease_pool.settle(first, 0)
        assert (first.nanos, (await second).nanos) == (100, 60)


@pytest.mark.parametrize("count", [1, 2])
async def test_a_request_that_waited_too_long_for_held_money_may_retry_at_any_gateway(world, monkeypatch, count):
    monkeypatch.setattr(lease_pool, "_WAIT_FOR_REFUNDS_S", 0)
    w = await world()
    await w.services.tenants.create(AS_OPERATOR, "paid", 100)
    async with gateways(w, count) as started:
        await started[0].hold_balance(BALANCE, 10, 500)
        refusals = await asyncio.gather(
            *(started[-1].hold_balance(BALANCE, n, n) for n in (100, 101)), return_exceptions=True
        )
    assert [error_response(refusal).headers["x-should-retry"] for refusal in refusals] == ["true", "false"]


async def test_a_request_gives_up_on_nodes_that_it_cannot_reach_after_the_queue_timeout(world, monkeypatch):
    attempts = []

    async def enter(lease, *_, **__):
        attempts.append(lease)
        assert len(attempts) <= 3
        lease.request.arrived_s -= 25
        raise Moved.away()

    monkeypatch.setattr(LocalSlotLease, "enter", enter)
    async with gateways(await world(), 1) as (gateway,):
        route, demand = gateway.router.routes["m"], Demand(1, 1, 1, 1, 1)
        context = RunContext(
            gateway,
            Caller("key", "acme"),
            None,
            RunOptions("run", RequestRecord("run", NOW, "", 0)),
            route,
            demand,
            NOW,
        )
        with pytest.raises(Unavailable, match="took this request in 60 s"):
            await RunScheduler(context, Reservation(context), None, None, None).schedule()
    assert len(attempts) == 3


async def test_background_runs_expire_and_one_that_nobody_runs_reads_failed(world, paths):
    w, kept = await world(), RunStore(Folder(paths.background_runs))
    old, recent = (
        RunKey.of(new_response_id(int(NOW.timestamp()) - hours * 3600, Caller("key"), "gateway_0123abcd"), "acme")
        for hours in (25, 23)
    )
    for name in (old, recent):
        kept.accept(name, b"{}", {"status": "queued"})
    (paths.background_runs / ".torn.tmp").write_text("A prompt")
    assert len(list(kept.files())) == 4
    async with gateways(w, 1) as (gateway,):
        background = BackgroundRuns(gateway, Retention(gateway, kept))
        with pytest.raises(NotFound, match="at most 1d"):
            await background.read(old)
        assert b'"status":"failed"' in await background.read(recent)
        while kept.accepted(old):
            await asyncio.sleep(0.01)
    assert {path.name for path in paths.background_runs.iterdir()} == {
        recent.file(kind) for kind in ("input", "request", "result")
    }


async def test_a_damaged_journal_is_among_the_faults(world, paths):
    w = await world()
    paths.journals.mkdir()
    (paths.journals / "journal_1.jsonl").write_bytes(b"noise\n" + run().model_dump_json().encode() + b"\n")
    async with gateways(w, 1):
        assert (account_nanos(w.state, "acme", "spot"), len(faults := await w.services.devices.faults())) == (100, 1)
    assert "journal_1.* is damaged" in faults[0]
