"""A gateway whose loops do not work is not ready and asks to be replaced. An absent ledger is not its fault."""

import asyncio
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from cluster.common.errors import Unavailable
from serve_app.gateway import gateway as gateway_module
from serve_app.gateway import ledger_link, supervisor
from serve_app.gateway.gateway import Gateway
from tests.support.waiting import eventually
from tests.support.world import AS_OPERATOR


class Ticks:
    """Stands in for the loops' clock, so that a test says when a second has passed."""

    def __init__(self):
        self._next = asyncio.Event()

    def __getattr__(self, name):
        return getattr(asyncio, name)

    async def sleep(self, seconds):
        await self._next.wait()

    async def advance(self, count):
        for _ in range(count):
            ticked, self._next = self._next, asyncio.Event()
            ticked.set()
            await asyncio.sleep(0.005)


@asynccontextmanager
async def serving(w, monkeypatch):
    monkeypatch.setattr(supervisor, "asyncio", ticks := Ticks())
    monkeypatch.setattr(ledger_link, "_RETRY_AFTER_S", 0.001)
    monkeypatch.setattr(ledger_link, "_HEARTBEAT_EVERY_S", 0.001)
    gateway = Gateway(SimpleNamespace(watch_changes=w.ledger.watch_changes, report=w.ledger.report), w.paths, "node")
    try:
        await eventually(lambda: gateway.is_ready)
        yield gateway, ticks
    finally:
        vars(gateway.upstreams).pop("keep_only", None)  # Closing calls it too.
        await gateway.close()


async def test_a_gateway_follows_a_ledger_that_sends_only_whole_snapshots_and_then_its_successor(world, monkeypatch):
    w = await world()
    async with serving(w, monkeypatch) as (gateway, _):
        earlier = SimpleNamespace(watch=w.ledger.watch, report=w.ledger.report)
        for gateway.ledger in (earlier, w.ledger):
            key = await w.services.keys.create(AS_OPERATOR, "acme", None)
            await eventually(lambda key=key: key.id in gateway.snapshot.callers_by_id)
            await w.services.keys.revoke(AS_OPERATOR, key.id)
            await eventually(lambda: not gateway.snapshot.callers)
            assert (gateway.snapshot.keyring is None) == (gateway.ledger is earlier)


def fail(*_):
    raise KeyError("a bug")


def stop(*_):
    raise asyncio.CancelledError


async def hang(*_):
    await asyncio.Event().wait()


async def refuse(*_):
    raise Unavailable("restarting", "The ledger is restarting.")


async def crash(*_):
    fail()


@pytest.mark.parametrize(
    ("part", "method", "harm", "fault"),
    [
        ("dispatcher", "update", fail, "keeps failing at applying snapshots"),
        ("dispatcher", "update", stop, "has stopped applying snapshots"),
        ("upstreams", "keep_only", hang, "is stuck or keeps failing at applying snapshots"),
        ("ledger", "watch_changes", refuse, "applying snapshots"),
        ("dispatcher", "loads", fail, "keeps failing at reporting to the ledger"),
        ("prober", "_due", fail, "keeps failing at probing replicas"),
    ],
)
async def test_a_gateway_whose_loop_does_not_work_is_not_ready_and_asks_to_be_replaced(
    world, monkeypatch, part, method, harm, fault
):
    w = await world()
    async with serving(w, monkeypatch) as (gateway, ticks):

        async def has_the_fault():
            w.ledger.plane.publisher.publish(handovers=w.ledger.plane.publisher.snapshot.handovers + 1)
            await ticks.advance(5)
            return fault in (gateway.fault or "")

        assert gateway.fault is None
        setattr(getattr(gateway, part), method, harm)
        await eventually(has_the_fault)
        assert not gateway.is_ready
        with pytest.raises(Unavailable, match="being replaced"):
            gateway.require_accepting(booked=True)
        delattr(getattr(gateway, part), method)  # Closing the gateway may need it.


async def test_a_snapshot_that_could_not_be_applied_is_applied_again(world, monkeypatch):
    w = await world()
    async with serving(w, monkeypatch) as (gateway, ticks):
        gateway.dispatcher.update = fail
        version = w.ledger.plane.publisher.publish(routes={})
        await eventually(lambda: gateway.snapshot.version == version)
        del gateway.dispatcher.update
        await ticks.advance(1)
        await eventually(lambda: gateway.dispatcher.models() == [])


@pytest.mark.parametrize("absence", [refuse, hang, crash])
async def test_an_absent_ledger_does_not_get_a_gateway_replaced(world, monkeypatch, absence):
    monkeypatch.setattr(gateway_module, "_IN_CONTACT_S", 0.01)
    async with serving(await world(), monkeypatch) as (gateway, ticks):
        monkeypatch.setattr(ledger_link, "_ANSWER_WITHIN_S", 0.001)
        asked = asyncio.Event()
        gateway.ledger.watch_changes, gateway.ledger.report = absence, lambda report: asked.set() or absence()
        for _ in range(25):
            asked.clear()
            await asked.wait()
            await ticks.advance(1)
        gateway.require_accepting(booked=False)
        assert (gateway.fault, gateway.is_ready) == (None, True)
