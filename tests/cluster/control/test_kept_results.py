"""What the ledger keeps from one observation to the next changes no route, and no booking's outages."""

import random
from contextlib import suppress
from dataclasses import replace
from unittest.mock import Mock

import pytest

from cluster.common.errors import Refusal
from cluster.common.paths import Paths
from cluster.control.bookings.uptime import Uptime
from cluster.control.members.terms import MemberTerms
from cluster.control.models.records import ENGINE_LOADS
from cluster.control.plane.routes import RouteBuilder
from tests.support.builders import actual_state, model
from tests.support.world import AS_OPERATOR, World, booking_in


def routes_from_scratch(w):
    plane = w.ledger.plane
    observed = plane.cluster.actual, plane.cluster.status
    return RouteBuilder().routes(plane.target_state(), *observed, w.state, w.config.gateway, w.clock())


async def history(folder, seed):
    """Returns the state and the outages of each booking, in the order in which they were made."""
    folder.mkdir()
    chance, w, made = random.Random(seed), await World(Paths(folder, folder), devices="abc").open(), []
    await w.profile()
    await w.services.members.add(AS_OPERATOR, "acme", MemberTerms("ann", {}))
    for turn in range(120):
        w.clock.advance(seconds=chance.choice((1, 1, 3, 10)))
        with suppress(Refusal):
            match chance.randrange(40):
                case 0 | 1 | 2 | 3:
                    keys = chance.choice(((), ("acme/ann",)))
                    made.append(await w.book(rate=20, minutes=chance.choice((2, 5)), keys=keys))
                case 4:
                    made.append(await w.book("other", minutes=2))
                case 5 if made:
                    await w.services.bookings.cancel(AS_OPERATOR, chance.choice(made).id)
                case 6:
                    w.crash_engines()
                case 7:
                    w.gateway = f"gateway-{turn}"
                case 8:
                    w.lost = set() if w.lost else {chance.choice("abc")}
                case 9:
                    w.check = chance.choice(("passed", "passed", "failed"))
                case 10 | 11:
                    await w.services.keys.create(AS_OPERATOR, "acme", None, member="ann")
        await w.look()
        w.ledger.plane.publish()
        assert w.ledger.plane.snapshot.routes == routes_from_scratch(w)
    return [(one.state, one.outages) for one in (booking_in(w.ledger.plane.reader, view.id) for view in made)]


@pytest.mark.parametrize("seed", range(2))
async def test_routes_and_outages_are_the_same_as_from_scratch(tmp_path, monkeypatch, seed):
    kept = await history(tmp_path / "kept", seed)
    monkeypatch.setattr(Uptime, "observe_steady", lambda *_: False)
    assert kept == await history(tmp_path / "afresh", seed)
    assert any(outages for _, outages in kept)


async def test_a_route_shows_that_seats_are_free_once_that_is_written_out(world):
    w = await world(models=[model()])
    await w.run(seconds=15)
    assert w.ledger.plane.snapshot.routes["m"].listed_prices["seat_tok_s_hour"] is None
    await w.services.models.change(AS_OPERATOR, "m", {"prices": {"seat_tok_s_hour": "0"}})
    await w.look()
    assert w.ledger.plane.snapshot.routes["m"].listed_prices["seat_tok_s_hour"] == "0"


async def test_a_load_whose_write_failed_is_recorded_later_although_no_report_is_new(world, monkeypatch):
    w = await world(models=[model()])
    await w.run(seconds=15)
    plane, ((name, running),) = w.ledger.plane, w.engines.items()
    seen = actual_state(w.devices, [replace(running, generation=7)], w.config.models)
    with monkeypatch.context() as full_disk:
        full_disk.setattr(plane.reader.log, "append", Mock(side_effect=OSError(28, "No space left on device")))
        await w.ledger.observe(seen, plane.cluster.status)
    assert w.state[ENGINE_LOADS][name].value.generation != 7
    await w.ledger.observe(seen, plane.cluster.status)
    assert w.state[ENGINE_LOADS][name].value.generation == 7
