"""Which engines sleep, wake and give way, and what a changeover is then sold at."""

from dataclasses import replace
from datetime import timedelta

import pytest

from cluster.common.errors import Conflict
from cluster.common.units import GIB
from cluster.control.bookings.records import LIVE_BOOKINGS
from cluster.control.models.records import ENGINE_LOADS
from cluster.protocol.engines import DeviceStatus, HostMemory
from cluster.protocol.reconcile import ReplicaLoad
from cluster.reconcile.plan import plan
from tests.support.builders import NOW, actual_state, after, asleep, booking, engine, gpu, model, target_state
from tests.support.standalone import Standalone
from tests.support.waiting import until
from tests.support.world import World

A, B = map(gpu, "ab")
DRAINED = ReplicaLoad(1, closed=True)


def sleepy(name, gib=20, **keys):
    return model(name, gib, ["--enable-sleep-mode"], min_replicas=0, **keys)


X, Y, Z = map(sleepy, "xyz")


def sleeper(config, device, minutes_ago=0, **changes):
    return asleep(engine(config, device), since=after(minutes=-minutes_ago), **changes)


def steps(engines, models=(X, Y, Z), devices=(A,), now=NOW, **keys):
    wanted = target_state(*models, loads={one.spec.id: DRAINED for one in engines}, **keys)
    return [str(step) for step in plan(wanted, actual_state(devices, engines, models), now).steps]


def test_an_engine_that_has_drained_sleeps_and_nothing_starts_before_it_does():
    leaving = engine(X, A, state="draining")
    assert steps([leaving], waiting_s={"y": 1}) == ["sleep x@a"]
    assert steps([asleep(leaving)], waiting_s={"y": 1}) == ["start y@a"]


def test_going_to_sleep_may_not_outlast_the_drain_timeout_of_a_changeover():
    leaving, booked = engine(X, A, state="draining"), [booking(Y, A, state="loading")]
    assert steps([leaving], bookings=booked) == ["drain x@a", "sleep x@a"]
    assert steps([replace(leaving, drain_by=NOW)], bookings=booked) == ["stop x@a"]


@pytest.mark.parametrize(
    "keys",
    [
        {"models": [Y]},
        {"models": [sleepy("x", gib=19)]},
        {"unloaded_at": {"x": after(seconds=1)}},
        {"blocked": frozenset("a")},
        {"sleep_memory": 0},
    ],
    ids=["removed", "changed", "unloaded", "under maintenance", "no budget"],
)
def test_an_engine_that_would_not_be_woken_neither_goes_to_sleep_nor_stays_asleep(keys):
    assert "stop x@a" in steps([engine(X, A, state="draining")], **keys)
    assert steps([sleeper(X, A)], **keys) == ["stop x@a"]


def test_the_least_recently_used_leaves_host_memory_first_unless_it_is_wanted():
    engines, budget = [engine(X, A, state="draining"), sleeper(Y, A, 5), sleeper(Z, B, 9)], {"devices": [A, B]}
    assert steps(engines, **budget) == ["sleep x@a"]  # Half of 128 GiB holds three.
    budget["sleep_memory"] = 40 * GIB
    assert steps(engines, **budget) == ["stop z@b"]
    assert steps(engines, **budget, upcoming={("z", "b")}) == ["stop y@a"]
    assert steps(engines, **budget, counted_on=frozenset([("y", "a"), ("z", "b")])) == ["stop x@a"]
    assert steps(engines[:2], sleep_memory=20 * GIB, waiting_s={"y": 1}) == ["stop x@a"]


def test_an_engine_that_has_woken_still_counts_against_the_budget_and_needs_no_more_to_sleep_again():
    woken, keys = engine(Y, B, host_bytes=20 * GIB), {"devices": [A, B], "sleep_memory": 30 * GIB}
    assert steps([engine(X, A, state="draining"), woken], **keys) == ["stop x@a"]
    assert steps([replace(woken, state="draining")], **keys) == ["sleep y@b"]


def test_a_node_that_is_short_of_memory_lets_none_sleep_whatever_the_budget():
    def with_available(gib):
        return {"devices": [DeviceStatus(A, host_memory=HostMemory(100 * GIB, gib * GIB))]}

    assert steps([engine(X, A, state="draining")], **with_available(29)) == ["stop x@a"]
    assert steps([sleeper(X, A), sleeper(Y, A, 1)], **with_available(9)) == ["stop y@a"]


def test_sleepers_that_do_not_fit_beside_a_new_engine_stop_before_it_starts():
    sleepers = [sleeper(X, A, 1, kept_gib=3), sleeper(Y, A, 2, kept_gib=3)]
    assert steps(sleepers, waiting_s={"z": 1}) == ["stop y@a"]
    assert steps(sleepers, waiting_s={"y": 1}) == ["start y@a"]
    promised = {"counted_on": frozenset([("x", "a"), ("y", "a")])}
    assert steps(sleepers, waiting_s={"z": 1}, **promised) == []
    assert steps(sleepers, bookings=[booking(Z, A)], **promised) == ["stop y@a"]
    assert steps([sleeper(X, B)], [X, model("pair", gpus=2)], [A, B]) == ["stop x@b"]


@pytest.mark.parametrize("node", ["node", "another"])
def test_a_model_wakes_where_it_sleeps(node):
    assert steps([sleeper(X, there := gpu("b", node))], devices=[A, there], waiting_s={"x": 1}) == ["start x@b"]


async def test_a_changeover_is_sold_at_the_time_of_a_wake_only_while_the_engine_is_kept_for_it(paths):
    world = await World(paths, "a", [X, Y, Z], cache={"sleep_memory": "40GiB"}).open()
    world.load_s = 100
    for name in "xyxy":
        await world.profile(name)
    load = world.state[ENGINE_LOADS]["x@a"].value
    assert (load.slowest_s, load.slowest_wake_s) == (100, 2)

    end = (await world.active("y")).end
    at = (end - NOW) / timedelta(minutes=1)
    with pytest.raises(Conflict) as cold:
        await world.book("z", at)
    with pytest.raises(Conflict) as woken:
        await world.book("x", at)
    waits_s = [(refusal.value.next_available - end).total_seconds() for refusal in (cold, woken)]
    assert waits_s == [30 + 5 + 5, 30 + 3 + 5]  # The load of z is only guessed.

    later = world.state[LIVE_BOOKINGS][(await world.book("x", at + 60)).id]
    quick = world.state[LIVE_BOOKINGS][(await world.book("x", at + 1)).id]
    assert [(b.lead.total_seconds(), b.wakes_engine) for b in (later, quick)] == [(185, False), (38, True)]
    await world.run(minutes=12)
    quick = world.state[LIVE_BOOKINGS][quick.id]
    assert (quick.state, quick.lost_at_start) == ("active", timedelta(0))


def test_two_models_take_turns_on_one_gpu_in_the_same_processes(paths, monkeypatch, slotbook):
    def turn(name):
        answer = tenant.chat(name, 5).raise_for_status().json()["choices"][0]["message"]["content"]
        (ready,) = server.engines(name)
        return answer, ready["pid"]

    monkeypatch.setattr("cluster.reconcile.inventory.EVICT_AFTER_IDLE_S", 0.1)
    with Standalone(paths, [A], models=[X, Y]) as server:
        tenant = server.tenant()
        assert [turn("x"), turn("y")] == [turn("x"), turn("y")]
        until(lambda: server.devices()[0]["memory_used_bytes"] == 20.5 * GIB)
        assert (server.model("x")["state"], server.engines("y")[0]["wake_s"] is None) == ("sleeping", False)

        for path in ("/sleep", "/v1/sleep", "/v1/chat/completions/%2e%2e/%2e%2e/%2e%2e/sleep", "/wake_up"):
            assert tenant.http.post(path, json={"model": "y"}).status_code in (404, 405)
        assert tenant.chat("y").status_code == 200

        for name, value in server.env().items():
            monkeypatch.setenv(name, value)
        assert "512 MiB + 20.0 GiB host" in next(line for line in slotbook("status").split("\n") if "x@a" in line)
        slotbook("model", "unload", "x")
        assert server.model("x")["engines"] == []
