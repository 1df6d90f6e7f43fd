import asyncio
import threading
from contextlib import contextmanager

import pytest
import wakepy

from cluster.common.errors import Conflict
from cluster.common.units import GIB
from cluster.protocol.devices import DeviceLost, DeviceTelemetry
from cluster.reconcile.upkeep import upkeep
from cluster.runtime.memory import Share
from cluster.runtime.owner import RuntimeOwner
from cluster.runtime.place import Place, PlaceClosed
from cluster.runtime.restarts import Restarts
from cluster.runtime.roster import Entry, Roster
from cluster.runtime.site import Site
from tests.support.builders import after, booking, desired, engine, gpu, model, observed
from tests.support.waiting import eventually

A, B, C = map(gpu, "abc")


async def queued(place, count):
    waiters = [asyncio.create_task(place.acquire()) for _ in range(count)]
    await asyncio.sleep(0)
    return waiters


async def test_waiters_are_served_in_order_and_releasing_twice_does_nothing():
    place = Place()
    first = await place.acquire()
    second, cancelled, third = await queued(place, 3)
    cancelled.cancel()
    first.release()
    first.release()
    token = await second
    assert not third.done()
    token.release()
    (await third).release()
    assert not place.is_held


async def test_a_waiter_cancelled_as_its_turn_comes_passes_it_on():
    place = Place()
    first = await place.acquire()
    unlucky, next_one = await queued(place, 2)
    first.release()
    unlucky.cancel()
    (await next_one).release()
    assert not place.is_held


async def test_closing_wakes_the_waiters_and_refuses_newcomers():
    place = Place()
    await place.acquire()
    (waiter,) = await queued(place, 1)
    place.close("It is quarantined.")
    for attempt in (waiter, place.acquire()):
        with pytest.raises(PlaceClosed, match="quarantined"):
            await attempt


@pytest.mark.parametrize(
    ("seconds", "loads", "allowed"),
    [(1, True, 5), (30, True, 10), (300, False, 5)],
    ids=["quick crashes", "rare crashes", "slow loads that all fail"],
)
def test_at_most_five_restarts_in_two_minutes(seconds, loads, allowed):
    restarts, outcomes = Restarts(), []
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
    share = Share(before, before).loaded(loaded, {7})
    assert (share.size_bytes, share.missing_bytes(after_stop)) == (8 * GIB, missing_gib * GIB)


def test_two_sets_never_share_a_gpu(tmp_path):
    roster = Roster(tmp_path)
    roster.enrol(first := Entry(engine(model("x", gpus=2), A, B), None, {}))
    for rival in (engine(model("y", gpus=2), C, B), engine(model("z"), B)):
        with pytest.raises(Conflict, match="b is taken"):
            roster.enrol(Entry(rival, None, {}))
    roster.enrol(Entry(engine(model("z"), C), None, {}))  # the refused set took nothing
    roster.remove(first)
    assert [entry.status.spec.id for entry in roster.entries()] == ["z@c"]


async def test_a_device_is_lost_only_when_its_readings_keep_failing(paths, monkeypatch):
    async def fails(site):
        raise DeviceLost("It does not answer.")

    owner = RuntimeOwner(A, paths, None)
    monkeypatch.setattr(Site, "read", fails)
    assert [(await owner.report()).state for _ in range(5)] == ["ready"] * 4 + ["lost"]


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
        (step,) = upkeep(desired(model(), bookings=bookings), observed([await owner.report()]))
        await owner.note_booking(step.booked)
        await owner.report()
        await eventually(condition)
