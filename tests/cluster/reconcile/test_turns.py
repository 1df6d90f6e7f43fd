"""A large cluster keeps a small one's promises. The real reconciler and ledger drive machines that pretend to load."""

import asyncio
import random
from collections import Counter
from dataclasses import replace

import pytest

from cluster.common.units import GIB
from cluster.control.bookings.records import LIVE_BOOKINGS
from cluster.protocol.devices import DeviceTelemetry
from cluster.protocol.models import cache_key
from cluster.reconcile import clients
from cluster.reconcile.clients import ActorClients
from cluster.reconcile.loop import Reconciler
from cluster.reconcile.plan import plan
from cluster.reconcile.polls import QUIET_POLLS_A_ROUND
from cluster.reconcile.steps import Start, node_of
from cluster.reconcile.turns import STEPS_A_ROUND, Turns
from tests.support.builders import NOW, actual_state, after, booking, engine, gpu, model, target_state
from tests.support.host_world import Machine
from tests.support.world import World

NODES, GPUS = [f"node-{number:02}" for number in range(25)], 4
ACTORS = len(NODES) * (GPUS + 1)
MODELS = (model("large", gib=20, min_replicas=60), model("small", gib=10, min_replicas=35))


class Actor(Machine):
    """Stands for the owner of a device, or else for the node's cache."""

    def __init__(self, fleet, node, *devices):
        super().__init__(devices, fleet.clock)
        self.fleet, self.node, self.foreign_bytes = fleet, node, 0
        self.reported = self.watch = None

    def look(self):
        if not self.devices:
            return dict(self.cache)
        return replace(self.statuses()[0], reading=DeviceTelemetry(0), foreign_bytes=self.foreign_bytes)

    async def report(self, *_):
        self.fleet.polls[self] += 1
        if self.node in self.fleet.silent:
            await asyncio.Future()
        self.reported = self.look()
        return self.reported

    def until_changed(self):
        self.watch = asyncio.Future()
        return self.watch


class Fleet(World):
    def __init__(self, paths, models=MODELS, nodes=NODES, gpus=GPUS, **config):
        super().__init__(paths, [gpu(f"{node}-{n}", node) for node in nodes for n in range(gpus)], models, **config)
        self.owners = {device: Actor(self, device.node, device) for device in self.devices}
        self.caches = {node: Actor(self, node) for node in nodes}
        self.reconciler = None

    async def look(self):
        """Runs a round, which takes a tenth of a second, and the pause that follows it."""
        self.reconciler = self.reconciler or Reconciler(self.ledger, ActorClients(self.owners, self.caches))
        self.polls = Counter()
        self.clock.advance(seconds=0.12 if self.reconciler._turns.waiting else 0.3)
        for actor in (*self.owners.values(), *self.caches.values()):
            if actor.watch and not actor.watch.done() and actor.look() != actor.reported:
                actor.watch.set_result(None)
        await self._report()
        await asyncio.sleep(0)
        await self.reconciler.step()
        self.begun = len(self.reconciler._running)
        await asyncio.gather(*self.reconciler._running.values())

    async def settle(self):
        for _ in range(300):
            await self.look()
            if self.reconciler.status.settled and not self.begun and len(self.polls) <= QUIET_POLLS_A_ROUND:
                return self
        raise AssertionError("The cluster did not settle.")


async def settled_fleet(paths, *models, **keywords):
    return await (await Fleet(paths, models or MODELS, **keywords).open()).settle()


async def test_every_engine_starts_once_and_every_actor_is_polled_with_few_calls_a_round(paths):
    fleet = await settled_fleet(paths)
    owners, polled = fleet.owners.values(), set()
    running = Counter(one.spec.model.name for owner in owners for one in owner.engines.values())
    assert (running, sum(owner.starts for owner in owners)) == ({"large": 60, "small": 35}, 95)
    for _ in range(2 * ACTORS // QUIET_POLLS_A_ROUND):
        await fleet.look()
        polled |= fleet.polls.keys()
        assert fleet.polls.total() <= QUIET_POLLS_A_ROUND
    assert len(polled) == ACTORS


async def test_the_ledger_knows_of_any_change_on_any_node_after_one_round(paths):
    fleet = await settled_fleet(paths, model("cold", min_replicas=0))
    chance, cold = random.Random(1), fleet.config.models[0]
    for round_ in range(1, 8):
        changed, cache = chance.sample(fleet.devices, 5), fleet.caches[node := chance.choice(NODES)]
        for device in changed:
            fleet.owners[device].foreign_bytes = round_ * GIB
        cache.cache[cache_key(cold)] = replace(cache.cache[cache_key(cold)], fetching=True)
        await fleet.look()
        actual = fleet.ledger.plane.cluster.actual
        assert {actual.by_id[device.id].foreign_bytes for device in changed} == {round_ * GIB}
        assert actual.cached(node, cold).fetching


async def test_a_hundred_bookings_that_must_each_evict_an_engine_begin_on_time(paths):
    models = model("spot", gib=20, min_replicas=99), model("booked", gib=20, min_replicas=1)
    fleet = await settled_fleet(paths, *models, capacity={"gpus_at_once": 100})
    booked = [await fleet.book("booked", at=10) for _ in fleet.devices]
    live = fleet.state[LIVE_BOOKINGS]
    fleet.clock.now = min(booking.taken_at for booking in live.values())
    while fleet.clock() < after(minutes=10):
        await fleet.look()
        assert fleet.begun < STEPS_A_ROUND + 2 * (GPUS + 1)
        if all(live[one.id].check for one in booked):
            fleet.clock.now = after(minutes=10)
    for _ in range(2):
        await fleet.look()
    assert {(live[one.id].state, live[one.id].start) for one in booked} == {("active", after(minutes=10))}


async def test_a_silent_node_is_found_before_its_actors_have_all_had_their_turns(paths, monkeypatch):
    fleet = await settled_fleet(paths)
    monkeypatch.setattr(clients, "ANSWER_WITHIN_S", 0)
    fleet.silent = set(NODES[-3:])
    for _ in range(len(NODES) // QUIET_POLLS_A_ROUND + 2):
        await fleet.look()
    assert fleet.reconciler.actual.silent_s.keys() == {one.id for one in fleet.devices if one.node in fleet.silent}


async def test_a_change_is_not_lost_with_the_step_that_polled_it(paths):
    fleet = await settled_fleet(paths)
    (owner := fleet.owners[device := fleet.devices[0]]).foreign_bytes = GIB
    owner.watch.set_result(None)
    await asyncio.sleep(0)
    await fleet.reconciler._clients.observe(fleet.reconciler.actual, None)
    await fleet.look()
    assert fleet.reconciler.actual.by_id[device.id].foreign_bytes == GIB


async def test_an_actor_that_cannot_be_watched_is_polled_in_every_round(paths):
    """An owner of 0.4 has no such method."""

    async def unknown():
        raise AttributeError("until_changed")

    (old := (fleet := Fleet(paths)).owners[fleet.devices[0]]).until_changed = unknown
    await fleet.open()
    for _ in range(10):
        await fleet.look()
        assert old in fleet.polls


@pytest.mark.parametrize("seed", range(10))
def test_no_node_waits_for_more_rounds_than_there_are_nodes(seed):
    chance, turns, waited = random.Random(seed), Turns(), Counter()
    for _ in range(100):
        busy = [node for node in NODES if waited[node] or chance.random() < 0.7]
        chosen = turns.take({node: chance.randint(1, 20) for node in busy if node not in turns.skipped})
        waited = Counter({node: waited[node] + 1 for node in busy if node not in chosen})
        assert max(waited.values(), default=0) < len(NODES)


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
