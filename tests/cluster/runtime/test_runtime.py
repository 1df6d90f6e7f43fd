import asyncio
import threading
from contextlib import contextmanager
from itertools import count
from types import SimpleNamespace

import pytest
import wakepy

from cluster.common.errors import Conflict
from cluster.common.units import GIB
from cluster.protocol.devices import DeviceLost, DeviceTelemetry
from cluster.reconcile.housekeeping import housekeeping_steps
from cluster.runtime.device_lock import DeviceClosed, DeviceLock
from cluster.runtime.engine_registry import EngineRecord, EngineRegistry
from cluster.runtime.local_device import LocalDevice, Quarantine
from cluster.runtime.memory import MemoryUsage
from cluster.runtime.owner import RuntimeOwner
from cluster.runtime.restarts import RestartBudget
from tests.support.builders import actual_state, after, booking, engine, gpu, model, target_state
from tests.support.waiting import eventually

A, B, C = map(gpu, "abc")


async def queued(lock, *holders):
    waiters = [asyncio.create_task(lock.acquire(holder)) for holder in holders]
    await asyncio.sleep(0)
    return waiters


async def test_waiters_are_served_in_order_and_releasing_twice_does_nothing():
    lock = DeviceLock()
    await lock.acquire("first")
    second, cancelled, third = await queued(lock, "second", "cancelled", "third")
    cancelled.cancel()
    lock.release("first")
    lock.release("first")
    await second
    assert not third.done()
    lock.release("second")
    await third
    lock.release("third")
    assert lock.holder is None


async def test_a_waiter_cancelled_as_its_turn_comes_passes_it_on():
    lock = DeviceLock()
    await lock.acquire("first")
    unlucky, next_one = await queued(lock, "unlucky", "next")
    lock.release("first")
    unlucky.cancel()
    await next_one
    lock.release("next")
    assert lock.holder is None


async def test_closing_wakes_the_waiters_and_refuses_newcomers():
    lock = DeviceLock()
    await lock.acquire("first")
    (waiter,) = await queued(lock, "waiter")
    lock.close("It is quarantined.")
    for attempt in (waiter, lock.acquire("newcomer")):
        with pytest.raises(DeviceClosed, match="quarantined"):
            await attempt


@pytest.mark.parametrize(
    ("seconds", "loads", "allowed"),
    [(1, True, 5), (30, True, 10), (300, False, 5)],
    ids=["quick crashes", "rare crashes", "slow loads that all fail"],
)
def test_at_most_five_restarts_in_two_minutes(seconds, loads, allowed):
    restarts, outcomes = RestartBudget(), []
    for crash in range(10):
        outcomes.append(restarts.allow(after(seconds=crash * seconds)))
        if loads:
            restarts.became_ready()
    assert outcomes == [True] * allowed + [False] * (10 - allowed)


def reading(used_gib, **processes):
    return DeviceTelemetry(
        used_gib * GIB, processes={int(pid[1:]): gib and gib * GIB for pid, gib in processes.items()}
    )


@pytest.mark.parametrize(
    ("loaded", "after_stop", "missing_gib"),
    [
        (reading(9, p1=1, p7=8), reading(1, p1=1), 0),
        (reading(9, p1=1, p7=8), reading(9, p1=1), 8),
        (reading(9, p1=1, p900=8), reading(9, p1=1, p900=8), 8),
        (reading(9, p1=None, p7=None), reading(5, p1=None), 4),
        (reading(9, p1=1, p7=8), reading(12, p1=12), 0),
        (reading(15, p1=7, p7=8), reading(7, p1=7), 0),
        (reading(17, p1=9, p7=8), reading(8), 8),
    ],
    ids=[
        "freed",
        "leaked",
        "the host's ids",
        "no sizes",
        "a stranger grew since",
        "a stranger grew during the load",
        "leaked, and as much was freed by another",
    ],
)
def test_whether_an_engines_memory_came_back(loaded, after_stop, missing_gib):
    before = reading(1, p1=1)
    usage = MemoryUsage(before, before).loaded(loaded, {7})
    assert (usage.size_bytes, usage.missing_bytes(after_stop)) == (8 * GIB, missing_gib * GIB)


def test_two_sets_never_share_a_gpu(tmp_path):
    registry = EngineRegistry(tmp_path)
    registry.register(first := EngineRecord(engine(model("x", gpus=2), A, B), None, {}))
    for rival in (engine(model("y", gpus=2), C, B), engine(model("z"), B)):
        with pytest.raises(Conflict, match="b is taken"):
            registry.register(EngineRecord(rival, None, {}))
    registry.register(EngineRecord(engine(model("z"), C), None, {}))  # the refused set took nothing
    registry.remove(first)
    assert [entry.status.spec.id for entry in registry.records()] == ["z@c"]


@pytest.mark.parametrize(("every_s", "readings"), [(1, 5), (1 / 16, 14)])
async def test_a_device_is_lost_only_when_its_readings_keep_failing(paths, monkeypatch, every_s, readings):
    async def fails(local):
        raise DeviceLost("It does not answer.")

    owner = RuntimeOwner(A, paths, None)
    monkeypatch.setattr(LocalDevice, "read", fails)
    monkeypatch.setattr("cluster.runtime.owner.time", SimpleNamespace(monotonic=count(0, every_s).__next__))
    assert [(await owner.report()).state for _ in range(readings)] == ["ready"] * (readings - 1) + ["lost"]


async def test_clearing_a_quarantine_does_not_clear_one_that_began_meanwhile(paths, monkeypatch):
    async def read(local):
        local.save_quarantine(second)
        return reading(9)

    first = Quarantine("It leaked.", "first", MemoryUsage(reading(9), reading(9)))
    second = Quarantine("It leaked again.", "second", MemoryUsage(reading(1), reading(1)))
    (local := LocalDevice(A, paths)).save_quarantine(first)
    monkeypatch.setattr(LocalDevice, "read", read)
    with pytest.raises(Conflict, match="stays in quarantine"):
        await local.clear_quarantine()
    assert local.quarantine == second


async def test_the_node_stays_awake_for_a_booking(paths, monkeypatch):
    awake = threading.Event()

    @contextmanager
    def running(on_fail):
        awake.set()
        yield
        awake.clear()

    monkeypatch.setattr(wakepy.keep, "running", running)
    owner = RuntimeOwner(A, paths, None)
    for bookings, condition in [([booking(model(), A)], awake.is_set), ([], lambda: not awake.is_set())]:
        (step,) = housekeeping_steps(target_state(model(), bookings=bookings), actual_state([await owner.report()]))
        await owner.note_booking(step.booked)
        await owner.report()
        await eventually(condition)
