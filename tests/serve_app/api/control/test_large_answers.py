"""The control routes write their large bodies a slice at a time. Work is counted in calls, so nothing is timed."""

import asyncio
import sys
from contextlib import asynccontextmanager

import httpx
import pytest

from cluster.common.errors import Invalid
from cluster.config.schema import LedgerConfig
from cluster.control.keys import service as key_service
from cluster.control.reports import service as report_service
from cluster.ledger.stores import SharedStores
from cluster.protocol.callers import sha256
from loadtest.stalls import large_ledger
from serve_app.api.app import App
from serve_app.gateway.gateway import Gateway
from tests.support.builders import NOW, run
from tests.support.waiting import eventually
from tests.support.world import AS_OPERATOR, MINUTE

MOST_CALLS_IN_A_TURN = 60_000


@asynccontextmanager
async def operator_of(w):
    await w.open(operator_sha256=sha256("key"))
    gateway = Gateway(w.ledger, w.paths, "node")
    transport = httpx.ASGITransport(App(gateway, None, SharedStores.open(LedgerConfig(), w.paths)))
    await eventually(lambda: gateway.link.snapshot and not gateway.is_cut_off)
    async with httpx.AsyncClient(
        transport=transport, base_url="http://test", headers={"authorization": "Bearer key"}
    ) as client:
        yield client
    await gateway.close()


async def most_calls_in_a_turn(request):
    calls, most, answer = 0, 0, asyncio.ensure_future(request)

    def count(frame, event, argument):
        nonlocal calls
        calls += event in ("call", "c_call")

    sys.setprofile(count)
    try:
        while not answer.done():
            await asyncio.sleep(0)
            calls, most = 0, max(most, calls)
    finally:
        sys.setprofile(None)
    assert answer.result().is_success, answer.result().text
    return most


async def test_no_route_holds_the_loop_for_its_whole_body(world, paths):
    large_ledger.fill(paths, NOW, share=0.05)
    async with operator_of(await world()) as operator:
        await operator.get("/api/v1/faults")  # FastAPI does some work for its first request only
        found = {route: await most_calls_in_a_turn(operator.get(route)) for route in large_ledger.routes(NOW)}
    assert {route: calls for route, calls in found.items() if calls > MOST_CALLS_IN_A_TURN} == {}


async def test_a_booking_that_ends_while_a_report_is_read_counts_once(world):
    w = await world()
    booking = await w.active()
    await w.run(minutes=2)
    report = asyncio.ensure_future(w.usage())
    await asyncio.sleep(0)
    await w.services.bookings.cancel(AS_OPERATOR, booking.id)
    assert (await report).charged_nanos == (await w.usage()).charged_nanos == 2 * MINUTE


async def test_a_report_past_its_bound_is_refused_and_keys_come_in_pages(world, monkeypatch):
    monkeypatch.setattr(report_service, "MOST_GROUPS", 2)
    monkeypatch.setattr(key_service, "KEYS_IN_A_PAGE", 2)
    w = await world()
    ids = [(await w.services.keys.create(AS_OPERATOR, "acme", None)).id for _ in range(3)]
    await w.ship(*(run("acme", key=key) for key in ids))
    with pytest.raises(Invalid, match="may have 2 rows"):
        await w.usage("key")
    async with operator_of(w) as operator:
        pages = [(await operator.get(f"/api/v1/keys?role=Tenant{after}")).json() for after in ("", f"&after={ids[1]}")]
        usage = await operator.get("/api/v1/usage?format=CSV&group_by=Model&tier=SPOT")
    assert [([key["id"] for key in page["data"]], page["has_more"]) for page in pages] == [
        (ids[:2], True),
        (ids[2:], False),
    ]
    assert usage.text.splitlines()[1].startswith("m,3,")
