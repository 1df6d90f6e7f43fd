"""Bugs planted in scheduling, each of which must end only the requests that meet it."""

import asyncio
import time
from dataclasses import replace

import pytest

from cluster.common.errors import Refusal, Unavailable
from cluster.config.schema import GatewayConfig
from cluster.protocol.callers import Caller
from serve_app.routing.dispatcher import Dispatcher
from serve_app.routing.request_handle import RequestHandle
from serve_app.scheduler import pool as pool_module
from serve_app.scheduler.affinity import ReplicaPicker
from serve_app.scheduler.pool import Pool
from serve_app.scheduler.queues import FairQueue
from serve_app.scheduler.replica_state import ReplicaSet, ReplicaState
from serve_app.scheduler.request import ScheduledRequest, StallDetector
from tests.support.pools import booked, replica, route

CALLERS = {key: Caller(key, "acme") for key in ("sound", "unlucky")}


def fail(*_):
    raise RuntimeError("a planted bug")


class Scheduling:
    def __init__(self, **routes):
        self.dispatcher, self.interrupted = Dispatcher("gateway", lambda: None), {}
        self.update(**routes)

    def update(self, **routes):
        self.dispatcher.update({name: replace(r, model=name) for name, r in routes.items()}, GatewayConfig(), CALLERS)

    async def ask(self, key="sound", model="m", tenant="acme", fields=(), **callbacks):
        """Returns the request, and a task whose result is its replica's id or its refusal's code."""
        request = ScheduledRequest(tenant, 1, time.monotonic(), key, **dict(fields))
        interrupt = callbacks.pop("interrupt", lambda refusal: self.interrupted.update({request: refusal.code}))
        on_booking_end = callbacks.pop("on_booking_end", None)
        abort_upstream = callbacks.pop("abort_upstream", lambda: None)
        assert not callbacks

        async def wait():
            try:
                pool = self.dispatcher.pool(model)
                await self.dispatcher.enter(RequestHandle(pool, request, interrupt, on_booking_end, abort_upstream))
                await self.dispatcher.wait_for_slots(request)
                return request.granted_replica.id
            except Refusal as refusal:
                self.dispatcher.release(request)
                return refusal.code

        task = asyncio.create_task(wait())
        await asyncio.sleep(0)
        return request, task

    @property
    def slots_in_use(self):
        return sum(load.running for load in self.dispatcher.loads().values())


def plant(monkeypatch, owner, name, *, afterwards=False):
    sound = getattr(owner, name)

    def buggy(*arguments, **keywords):
        is_unlucky = any(isinstance(argument, ScheduledRequest) and argument.key == "unlucky" for argument in arguments)
        result = sound(*arguments, **keywords) if afterwards or not is_unlucky else None
        return fail() if is_unlucky else result

    monkeypatch.setattr(owner, name, buggy)


def test_a_request_leaves_the_fair_queue_whatever_has_changed_in_it():
    queue, request = FairQueue(), ScheduledRequest("acme", 1, 0)
    queue.add(request)
    request.tenant, request.only_replica, request.avoid, request.weights_id = "x", "a", {"b"}, "w"
    request.is_long = request.is_resumed = request.may_borrow = True
    queue.remove(request)
    assert (list(queue), queue.refuse_excess(ScheduledRequest("acme", 1, 0), 0, 0, "m")) == ([], None)


@pytest.mark.parametrize("served", [replica(slots=1), booked()], ids=["spot", "booked"])
@pytest.mark.parametrize("has_to_wait", [False, True])
@pytest.mark.parametrize(
    ("owner", "name", "afterwards"),
    [
        (Pool, "_classify", False),
        (ReplicaPicker, "pick", False),
        (ReplicaState, "can_preempt", False),
        (ReplicaState, "grant", True),
    ],
)
async def test_a_bug_that_one_request_meets_ends_only_it(monkeypatch, served, has_to_wait, owner, name, afterwards):
    plant(monkeypatch, owner, name, afterwards=afterwards)
    s = Scheduling(m=route(served, replica("b", state="loading")))  # A lone replica needs no picking.
    first = (await s.ask())[0] if has_to_wait else None
    (_, unlucky), (last, sound) = await s.ask("unlucky"), await s.ask()
    s.dispatcher.release(first)
    assert (await unlucky, await sound, s.slots_in_use) == ("internal_error", "a", 1)
    s.dispatcher.release(last)
    assert (s.slots_in_use, s.dispatcher.pool("m").waiting()) == (0, [])


@pytest.mark.parametrize(("owner", "name"), [(Pool, "_classify"), (pool_module, "refusal_if_unschedulable")])
async def test_a_bug_that_one_request_meets_when_a_new_route_comes_ends_only_it(monkeypatch, owner, name):
    s = Scheduling(m=route())
    (_, unlucky), (_, sound) = await s.ask("unlucky"), await s.ask()
    plant(monkeypatch, owner, name)
    s.update(m=route(replica(state="loading")))
    assert await unlucky == "internal_error"
    s.update(m=route(replica()))
    assert await sound == "a"


async def test_a_bug_that_a_request_meets_as_it_leaves_still_frees_its_slot_once(monkeypatch):
    plant(monkeypatch, StallDetector, "note_left")
    s = Scheduling(m=route(replica(slots=1)))
    (unlucky, _), (_, second), (_, third) = await s.ask("unlucky"), await s.ask(), await s.ask()
    s.dispatcher.release(unlucky)
    s.dispatcher.release(unlucky)
    assert (await second, third.done(), s.slots_in_use) == ("a", False, 1)
    third.cancel()


async def test_a_route_that_cannot_be_applied_stops_only_new_work_of_its_model_and_only_until_it_can(monkeypatch):
    s = Scheduling(m=route(replica(slots=1)), other=route())
    (running, _), (_, waiting), (_, of_other) = await s.ask(), await s.ask(), await s.ask(model="other")
    with monkeypatch.context() as bug:
        sound = ReplicaSet.update
        bug.setattr(ReplicaSet, "update", lambda *given: fail() if any(r.bookings for r in given[1]) else sound(*given))
        s.update(m=route(booked("rival")), new=route(booked(name="c")), other=route(replica("b")))
        assert (await waiting, await of_other, s.interrupted) == ("internal_error", "b", {})
        s.dispatcher.release(running)
        assert await (await s.ask())[1] == "internal_error"  # It is not let onto the booked device.
    assert await (await s.ask(tenant="rival"))[1] == "a"


async def test_a_bug_that_is_no_one_requests_leaves_none_waiting_and_tells_those_that_were_granted(monkeypatch):
    s = Scheduling(m=route())
    tasks = [(await s.ask())[1] for _ in range(2)]
    with monkeypatch.context() as bug:
        heads = FairQueue.heads
        bug.setattr(FairQueue, "heads", lambda *arguments: fail() if s.slots_in_use else heads(*arguments))
        s.update(m=route(replica()))
    assert await asyncio.gather(*tasks) == ["a", "internal_error"]
    assert await (await s.ask())[1] == "a"


async def test_a_request_that_cannot_be_told_of_its_bookings_end_is_ended_rather_than_served_for_free():
    s, told = Scheduling(m=route(booked(slots=2))), []
    unlucky, _ = await s.ask(on_booking_end=fail)
    await s.ask(on_booking_end=lambda: told.append("sound"))
    s.update(m=route(replica()))
    assert (s.interrupted, told) == ({unlucky: "internal_error"}, ["sound"])


async def test_a_request_that_cannot_be_aborted_is_ended_and_the_booking_gets_its_slots():
    s = Scheduling(m=route(replica(slots=1, weights_id="w")))
    unlucky, _ = await s.ask(tenant="spot", fields={"can_continue": True}, abort_upstream=fail)
    s.update(m=route(replace(booked(), weights_id="w")))
    assert (s.interrupted, await (await s.ask())[1]) == ({unlucky: "internal_error"}, "a")


async def test_requests_that_cannot_be_interrupted_are_ended_in_another_way_and_keep_no_other_from_being_told():
    s, aborted = Scheduling(m=route(replica(slots=1))), []
    await s.ask(interrupt=fail, abort_upstream=lambda: aborted.append("running"))
    (_, waiting), (sound, task) = await s.ask(interrupt=fail), await s.ask()
    s.dispatcher.drain(Unavailable("draining", "Slotbook is stopping."), running_too=True)
    assert (aborted, await waiting, s.interrupted) == (["running"], "draining", {sound: "draining"})
    task.cancel()
