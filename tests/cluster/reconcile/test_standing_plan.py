"""A reconciler that is sent only changes, and keeps its plan, decides what one that begins from nothing would."""

import pickle
import random
from dataclasses import replace
from datetime import timedelta

import pytest

from cluster.protocol.actual_state import ActualState
from cluster.protocol.agenda import in_order
from cluster.protocol.booking import NO_MODEL, BareTerms
from cluster.protocol.devices import DeviceTelemetry
from cluster.protocol.engines import DeviceStatus
from cluster.protocol.reconcile import ReplicaLoad, TargetState
from cluster.protocol.state_changes import LoadFilter, StateReceiver, StateSender
from cluster.protocol.verification import CheckResults
from cluster.reconcile import standing_plan, steps
from cluster.reconcile.plan import plan
from cluster.reconcile.standing_plan import StandingPlan, whole_plan
from tests.support.builders import NOW, FakeClock, actual_state, booking, engine, gpu, model, target_state
from tests.support.host_world import Machine

DEVICES = [gpu(name) for name in "abcdef"]
MODELS = (
    model("kept", gib=20, max_replicas=3),
    model("cold", gib=20, min_replicas=0, max_replicas=2),
    *(model(name, gib=8) for name in ("small", "its-neighbour")),
)


class History:
    """A cluster that obeys its plans, and to which something happens now and then. Mostly only time passes."""

    def __init__(self, chance):
        self.chance, self.clock = chance, FakeClock()
        self.machine, self.booked = Machine(DEVICES, self.clock), set()
        self.target, self.used_at, self.stalled_at, self.silent_at, self.checks = target_state(*MODELS), {}, {}, {}, {}

    def advance(self):
        chance, now = self.chance, self.clock()
        self.clock.advance(seconds=chance.choice((0.2, 0.3, 1, 4, 20)))
        self.target = replace(self.target, waiting_s={n: s + 1 for n, s in self.target.waiting_s.items() if s < 4})
        one, device = chance.choice(MODELS), chance.choice(DEVICES)
        engine = chance.choice([*self.machine.engines, ""])
        match chance.randrange(90):
            case 0 | 1 | 2:
                self.target = replace(self.target, waiting_s={one.name: 0})
            case 3:
                self.book(one, device)
            case 4:
                self.target = replace(self.target, blocked=chance.choice((frozenset(), frozenset([device.id]))))
            case 5:
                written = model("cold", gib=20, min_replicas=0, max_replicas=2, slots=MODELS[1].slots)
                models = self.target.models | {"cold": chance.choice((MODELS[1], written))}
                self.target = replace(self.target, models=models)
            case 6 | 7 | 8:
                self.used_at[engine] = now
            case 9 | 10:
                self.stalled_at[engine] = now
            case 11 | 12:
                self.silent_at = chance.choice(({}, {device.id: now}))
            case 13:
                self.checks[engine] = CheckResults(model_check="failed", rejected=True)
            case 14 if engine:
                self.machine.engines[engine] = replace(self.machine.engines[engine], state="failed", since=now)
            case 15 | 16 | 17 if engine and (found := self.machine.engines[engine]).state == "ready":
                state = chance.choice(("ready", "loading"))
                self.machine.engines[engine] = replace(found, state=state, since=now, generation=found.generation + 1)
            case 18 | 19 if engine:
                self.book((spec := self.machine.engines[engine].spec).model, *spec.devices)
            case 20:
                self.machine.engines.pop(engine, None)

    def book(self, one, device):
        """Keeps some of the bookings on other devices, and mostly adds one."""
        chance = self.chance
        kept = [other for other in self.target.bookings if other.devices != (device.id,) and chance.random() < 0.5]
        made = booking(one, device, state=chance.choice(("active", "active", "preparing")))
        self.target = replace(self.target, bookings=tuple(in_order([kept, [made] * (chance.random() < 0.8)])))

    def states(self):
        now, engines = self.clock(), self.machine.engines
        statuses = (
            replace(
                status,
                state="unreachable" if status.device.id in self.silent_at else "ready",
                reading=DeviceTelemetry(power_w=self.chance.random()),
                booked=status.device.id in self.booked,
            )
            for status in self.machine.statuses()
        )
        silent_s = {device: (now - at).total_seconds() for device, at in self.silent_at.items()}
        actual = ActualState(tuple(statuses), {"node": dict(self.machine.cache)}, silent_s)
        loads = {
            name: ReplicaLoad(
                engine.generation,
                running=int(name in self.stalled_at and engine.state == "ready"),
                closed=engine.leaving,
                down=engine.spec.devices[0].id in silent_s,
                idle_s=(now - max(engine.since, self.used_at.get(name, engine.since))).total_seconds(),
                silent_s=(now - self.stalled_at.get(name, now)).total_seconds(),
                checks=self.checks.get(name, CheckResults()),
            )
            for name, engine in engines.items()
        }
        return replace(self.target, loads=loads, now=now), actual

    async def obey(self, step):
        match step:
            case steps.Inspect():
                await self.machine.inspect(step.model)
            case steps.Retain():
                await self.machine.retain(step.in_use, step.known)
            case steps.NoteBooking():
                (self.booked.add if step.booked else self.booked.discard)(step.device.id)
            case steps.Start(spec):
                await self.machine.start(spec)
            case steps.Drain(spec) if spec.id in self.machine.engines:
                await self.machine.drain(spec.id, step.by)
            case steps.Stop(spec) | steps.Restart(spec):
                await self.machine.stop(spec.id)
                self.stalled_at.pop(spec.id, None), self.checks.pop(spec.id, None)


def sent(sender, state, seen):
    return pickle.loads(pickle.dumps(sender.changes(state, seen)))


@pytest.mark.parametrize("seed", range(10))
async def test_the_plan_is_the_same_as_one_from_scratch_as_deadlines_pass(seed, monkeypatch):
    made = []
    monkeypatch.setattr(standing_plan, "whole_plan", lambda *states: made.append(1) or whole_plan(*states))
    history, standing = History(chance := random.Random(seed)), StandingPlan()
    sender, receiver = StateSender("first"), StateReceiver(TargetState({}))
    loads = LoadFilter()
    for turn in range(400):
        history.advance()
        target, actual = history.states()
        filtered = replace(target, loads=loads.of(target.loads))
        sender = StateSender(str(turn)) if chance.random() < 0.02 else sender
        if (page := sent(sender, filtered, receiver.position)) and chance.random() < 0.1:
            continue
        assert receiver.take(page) and receiver.state == filtered
        assert receiver.state.models["cold"].model_fields_set == target.models["cold"].model_fields_set
        decided = standing.plan(receiver.state, actual, target.now)
        assert decided == whole_plan(target, actual, target.now)
        for step in decided.steps:
            await history.obey(step)
    assert len(made) < 330


async def test_only_the_model_whose_engine_restarts_is_planned_again(monkeypatch):
    history, standing, planned = History(random.Random(0)), StandingPlan(), []
    for _ in range(10):
        history.clock.advance(seconds=20)
        for step in standing.plan(*history.states(), history.clock()).steps:
            await history.obey(step)

    def noting(target, actual, *rest):
        planned.append(([*target.models], len(actual.devices)))
        return plan(target, actual, *rest)

    monkeypatch.setattr(standing_plan, "plan", noting)
    engines, settled = history.machine.engines, []
    (name,) = (name for name, engine in engines.items() if engine.spec.model.name == "kept")
    engines[name] = replace(engines[name], state="loading", since=history.clock(), generation=100)
    for _ in range(4):
        history.clock.advance(seconds=4)
        settled.append(standing.plan(*history.states(), history.clock()).status.settled)
    assert (planned, settled) == ([(["kept"], 1)] * 3, [False, False, True, True])


def test_a_booking_of_an_engines_second_gpu_retires_it_though_that_gpus_owner_is_silent():
    first, second, big = *DEVICES[:2], model("big", gib=20, gpus=2)
    actual = actual_state([first, DeviceStatus(second, state="unreachable")], [engine(big, first, second)], [big])
    held = {key: replace(cached, held=True) for key, cached in actual.caches["node"].items()}
    actual, standing = replace(actual, silent_s={second.id: 1}, caches={"node": held}), StandingPlan()
    assert not standing.plan(target_state(big), actual, NOW).steps
    bare = booking(big, second, state="scheduled", model=NO_MODEL, bare=BareTerms(1, timedelta(0), timedelta(0)))
    assert [*map(str, standing.plan(target_state(big, bookings=[bare]), actual, NOW).steps)] == ["drain big@a"]


def test_changes_that_are_late_or_follow_unknown_ones_are_refused():
    states = [ActualState(tuple(DeviceStatus(device) for device in DEVICES[:count])) for count in (1, 3, 2)]
    sender, receiver = StateSender("driver"), StateReceiver(ActualState())
    first = sent(sender, states[0], None)
    second = sent(sender, states[1], first.position)
    third = sent(sender, states[2], second.position)
    taken = [receiver.take(page) for page in (second, first, third, second, third, first, second)]
    assert (taken, receiver.state) == ([False, True, False, True, True, False, False], states[2])


async def test_an_unchanged_cluster_is_sent_as_only_the_time(world):
    w = await world()
    await w.active()
    first = await w.ledger.target_changes(None)
    w.clock.advance(seconds=0.2)
    assert "bookings" in first.rows
    assert (await w.ledger.target_changes(first.position)).rows == {"fields": {"now": w.clock()}}
