"""Models that leave their context and slots open share GPUs, and bookings keep what they were sold."""

from dataclasses import replace
from unittest.mock import AsyncMock

import pytest

from cluster.common.errors import Conflict
from cluster.common.units import GIB
from cluster.config.models import ModelConfig
from cluster.control.bookings.records import LIVE_BOOKINGS
from cluster.devices.fit import engine_spec
from cluster.protocol.booking import Seat
from cluster.protocol.engines import EngineStatus
from cluster.protocol.reconcile import ReplicaLoad
from cluster.reconcile.plan import plan
from tests.support.builders import NOW, actual_state, asleep, booking, gpu, target_state
from tests.support.published import FACTS
from tests.support.world import AS_OPERATOR, PRICES, World

LLAMA = FACTS["Llama-3.1-8B"]
BIG, SMALL = gpu("a", kind="gpu", type="H100", gib=80), gpu("b", kind="gpu", type="A10", gib=24)


def llama(name, **keys):
    return ModelConfig(name=name, source="a/b", prices=PRICES, **keys)


def running(config, device=BIG, gib=80, **changes):
    spec = engine_spec(config, LLAMA, (device,), gib * GIB)
    return replace(EngineStatus(spec, "ready", NOW, NOW, spec.footprint.total_bytes, 1), **changes)


def decide(models, engines=(), load=None, **keys):
    loads = {engine.spec.id: load or ReplicaLoad(1, idle_s=60) for engine in engines}
    return plan(target_state(*models, loads=loads, **keys), actual_state([BIG], engines, models, LLAMA), NOW)


@pytest.mark.parametrize(("count", "context"), [(1, 131_072), (2, 131_072), (3, 65_536), (4, 24_576)])
def test_as_many_models_as_fit_share_a_gpu_evenly(count, context):
    specs = [step.spec for step in decide([llama(f"m{n}") for n in range(count)]).steps]
    assert len(specs) == count
    assert min(spec.context for spec in specs) == context
    assert 0.9 * 80 * GIB < sum(spec.footprint.total_bytes for spec in specs) <= 80 * GIB


def test_an_engine_gives_memory_back_only_when_it_is_idle_and_only_if_that_makes_room():
    first, second = llama("m"), llama("n")
    assert [str(step) for step in decide([first, second], [running(first)]).steps] == ["drain m@a"]
    busy = decide([first, second], [running(first)], ReplicaLoad(1, running=1))
    assert (busy.steps, busy.status.models) == ((), {})
    hopeless = decide([first, llama("n", context=131_072, slots=4096, engine_args="--dtype float32")], [running(first)])
    assert (hopeless.steps, list(hopeless.status.models)) == ((), ["n"])


def test_an_engine_waits_for_the_memory_of_one_that_is_leaving():
    leaving = running(llama("gone"), gib=60, state="draining", drain_by=NOW.replace(year=2031))
    assert decide([llama("m")], [leaving], ReplicaLoad(1, running=1)).steps == ()


def test_a_sleeper_that_is_smaller_than_what_was_sold_is_not_woken():
    config = llama("m")
    sold = {("m", ("a",)): running(config).size}
    keys = {"bookings": [booking(config, BIG, state="loading")], "sold": sold}
    assert [str(step) for step in decide([config], [asleep(running(config, gib=24))], **keys).steps] == ["stop m@a"]


async def world_of(paths, devices, *models):
    world = World(paths, devices, models)
    world.metadata = LLAMA
    await world.open()
    world.ledger.plane.until_observed = AsyncMock()  # The world is observed only while it runs.
    await world.run(seconds=30, step_s=5)
    return world


async def let_settle(world):
    for _ in range(10):
        await world.run(seconds=5, step_s=5)


def sizes(world):
    return {name: (e.spec.context, e.spec.slots) for name, e in world.engines.items() if e.state == "ready"}


def route(world):
    return world.ledger.plane.publisher.snapshot.routes["m"]


async def test_a_model_that_comes_later_gets_its_share_and_then_nothing_changes(paths):
    world = await world_of(paths, [BIG], llama("m"), llama("n", min_replicas=0))
    assert sizes(world) == {"m@a": (131_072, 64)}
    await world.services.models.set_loaded(AS_OPERATOR, "n", loaded=True)
    await let_settle(world)
    assert sizes(world) == {"m@a": (131_072, 64), "n@a": (131_072, 64)}
    assert sorted(step for step in world.steps if step.startswith("start")) == ["start m@a", "start m@a", "start n@a"]


async def test_a_route_has_the_context_of_its_largest_engine_and_a_booking_that_of_its_own_device(paths):
    world = await world_of(paths, [BIG, SMALL], llama("m", min_replicas=0))
    assert (world.engines, route(world).context, route(world).slots) == ({}, 131_072, 64)
    quoted = await world.active(gpu_type="A10")
    assert (quoted.context, sizes(world), route(world).context) == (49_152, {"m@b": (49_152, 16)}, 49_152)
    assert (await world.active(gpu_type="H100")).context == route(world).context == 131_072


async def test_a_booking_gets_the_engine_that_it_was_sold_though_its_gpu_was_shared_meanwhile(paths):
    others = [llama(name, min_replicas=0) for name in "xyz"]
    world = await world_of(paths, [BIG], llama("m"), *others)
    seat = await world.book(at=4, seat=Seat(10, prompt_tokens=100_000, requests_per_minute=0.1))
    await world.services.models.set_loaded(AS_OPERATOR, "m", loaded=False)
    for other in others:
        await world.services.models.set_loaded(AS_OPERATOR, other.name, loaded=True)
    await world.run(seconds=30, step_s=5)
    await world.services.models.set_loaded(AS_OPERATOR, "m", loaded=True)
    await let_settle(world)
    assert (len(sizes(world)), sizes(world)["m@a"][0] < 100_000) == (4, True)
    await world.run(minutes=3, step_s=5)
    seat = await world.view(seat)
    assert (seat.state, seat.context, seat.start, sizes(world)) == (
        "active",
        131_072,
        seat.booked_start,
        {"m@a": (131_072, 64)},
    )


async def test_a_booking_keeps_its_terms_when_the_configuration_shrinks_and_its_profile_when_that_grows(paths):
    world = await world_of(paths, [BIG], llama("m", context=4096, slots=4))
    seat = await world.book(at=10, rate=20)
    world.config, world.measured = world.config.model_copy(update={"models": (llama("m", context=1024),)}), None
    await world.open()
    await world.run(minutes=11, step_s=5)
    (replica,) = route(world).replicas
    assert world.state[LIVE_BOOKINGS][seat.id].is_active
    assert (route(world).context, replica.context, replica.slots) == (4096, 4096, 64)
    assert (replica.profile is not None, replica.verification.profiled) == (True, False)


async def test_seats_are_sold_from_the_kv_cache_that_the_engine_reports(paths):
    world = World(paths, [BIG], [llama("m")])
    world.metadata, world.kv_tokens = LLAMA, 140_000
    await (await world.open()).run(seconds=30, step_s=5)
    assert route(world).replicas[0].kv_tokens == 140_000
    seat = Seat(10, prompt_tokens=100_000, requests_per_minute=0.1)
    await world.book(seat=seat)
    with pytest.raises(Conflict):
        await world.book(seat=seat)
