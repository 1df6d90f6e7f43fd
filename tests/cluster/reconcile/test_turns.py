"""In a large cluster the nodes take turns. The real reconciler and ledger drive machines that only pretend to load."""

import asyncio
import random
from collections import Counter
from dataclasses import replace

import pytest

from cluster.config.schema import Config
from cluster.control.plane.actor import Ledger
from cluster.protocol.callers import BootInfo
from cluster.protocol.devices import DeviceTelemetry
from cluster.protocol.heartbeat import Heartbeat
from cluster.protocol.reconcile import ReplicaLoad
from cluster.reconcile import clients
from cluster.reconcile.clients import ActorClients
from cluster.reconcile.loop import Reconciler
from cluster.reconcile.plan import plan
from cluster.reconcile.steps import Start, node_of
from cluster.reconcile.turns import CALLS_A_ROUND, QUIET_CALLS_A_ROUND
from tests.support.builders import NOW, FakeClock, actual_state, booking, engine, gpu, model, target_state
from tests.support.host_world import Machine

NODES, GPUS = [f"node-{number:02}" for number in range(30)], 4
MODELS = (model("large", gib=20, min_replicas=70), model("small", gib=10, min_replicas=45))


class Actor:
    """Stands for the owner of a device, or else for the node's cache."""

    def __init__(self, fleet, node, device=None):
        self._fleet, self._node, self._device, self._machine = fleet, node, device, fleet.machines[node]

    async def report(self, *_):
        self._fleet.polls[self._node] += 1
        if self._node in self._fleet.cut_off:
            await asyncio.Future()
        if not self._device:
            return dict(self._machine.cache)
        (status,) = (one for one in self._machine.statuses() if one.device == self._device)
        return replace(status, reading=DeviceTelemetry(0))

    def __getattr__(self, method):
        self._fleet.steps[self._node] += 1
        return getattr(self._machine, method)


class Fleet:
    def __init__(self, paths):
        self.clock, self.cut_off = FakeClock(), set()
        self.machines = {node: Machine([gpu(f"{node}-{n}", node) for n in range(GPUS)], self.clock) for node in NODES}
        owners = {d: Actor(self, node, d) for node, machine in self.machines.items() for d in machine.devices}
        self.ledger = Ledger(Config(models=MODELS), paths, BootInfo("boot"), self.clock)
        self.reconciler = Reconciler(self.ledger, ActorClients(owners, {node: Actor(self, node) for node in NODES}))

    async def round(self):
        self.polls, self.steps = Counter(), Counter()
        self.clock.advance(seconds=1)
        await self.reconciler.step()
        await asyncio.gather(*self.reconciler._running.values())

    async def settle(self):
        await self.round()
        for _ in range(200):
            stepped = set(self.steps)
            await self.round()
            assert stepped | self.steps.keys() <= self.polls.keys()
            assert self.polls.total() <= CALLS_A_ROUND + GPUS + 1
            if self.reconciler.status.settled and not (self.steps or stepped):
                return
        raise AssertionError("The cluster did not settle.")


async def settled_fleet(paths):
    await (fleet := Fleet(paths)).ledger.close()
    await fleet.settle()
    return fleet


async def test_every_engine_starts_once_with_few_calls_a_round_and_every_node_has_its_turn(paths):
    fleet = await settled_fleet(paths)
    machines = fleet.machines.values()
    running = Counter(one.spec.model.name for machine in machines for one in machine.engines.values())
    assert (running, sum(machine.starts for machine in machines)) == ({"large": 70, "small": 45}, 115)
    polled = set()
    for _ in range(2 * len(NODES) * (GPUS + 1) // QUIET_CALLS_A_ROUND):
        await fleet.round()
        polled |= fleet.polls.keys()
    assert polled == set(NODES)


async def test_a_node_whose_replica_is_down_is_polled_before_its_turn(paths):
    fleet = await settled_fleet(paths)
    for _ in range(len(NODES)):
        await fleet.round()
    node = next(node for node in fleet.polls if fleet.machines[node].engines)
    name, dead = next(iter(fleet.machines[node].engines.items()))
    await fleet.ledger.report(Heartbeat("gateway", loads={name: ReplicaLoad(dead.generation, down=True)}))
    await fleet.round()
    assert node not in fleet.polls
    await fleet.round()
    assert node in fleet.polls


async def test_once_one_node_is_silent_all_are_polled_so_that_a_lost_rack_holds_up_only_two_rounds(paths, monkeypatch):
    fleet = await settled_fleet(paths)
    await fleet.round()
    monkeypatch.setattr(clients, "ANSWER_WITHIN_S", 0)
    fleet.cut_off = set(NODES)
    for _ in range(2):
        await fleet.round()
    assert len(fleet.reconciler.actual.silent_s) == len(NODES) * GPUS
    await fleet.round()
    assert not fleet.polls and len(fleet.reconciler.actual.silent_s) == len(NODES) * GPUS


async def test_reports_that_a_failed_step_has_lost_are_polled_again(paths):
    fleet = await settled_fleet(paths)
    for machine in fleet.machines.values():
        machine.booked = True
    fleet.polls.clear()
    await fleet.reconciler._clients.observe(fleet.reconciler.actual, None)
    lost = set(fleet.polls)
    await fleet.round()
    assert lost and lost <= fleet.polls.keys()


@pytest.mark.parametrize("seed", range(30))
def test_skipping_nodes_changes_nothing_of_a_plan_but_their_starts(seed):
    chance = random.Random(seed)
    devices = [gpu(f"{node}-{number}", node) for node in "abc" for number in range(4)]
    models = [model(f"m{n}", chance.choice((5, 9, 20)), min_replicas=chance.randrange(5)) for n in range(3)]
    models.append(model("pair", gpus=2))
    engines = [engine(chance.choice(models[:3]), device) for device in chance.sample(devices, 3)]
    target = target_state(*models, bookings=[booking(models[0], device) for device in chance.sample(devices, 2)])
    actual, skipped = actual_state(devices, engines, fetched=models), set(chance.sample("abc", 2))
    whole = plan(target, actual, NOW)
    kept = tuple(step for step in whole.steps if not (isinstance(step, Start) and node_of(step) in skipped))
    assert plan(target, actual, NOW, skipped) == replace(whole, steps=kept)
