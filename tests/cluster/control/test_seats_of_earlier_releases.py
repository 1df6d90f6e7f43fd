"""Seats in a stored log keep their terms and price. Release 0.2.0 wrote the log with two future seats of no size."""

import shutil
from datetime import timedelta

import pytest

from cluster.common.errors import Conflict
from cluster.config.models import ModelConfig
from cluster.control.bookings.records import LIVE_BOOKINGS
from cluster.control.plane.integrity import violations
from cluster.protocol.booking import Seat
from tests.support.builders import after, gpu, model
from tests.support.locations import FIXTURES
from tests.support.published import FACTS
from tests.support.world import AS_OPERATOR, MODELS, PRICES, World

DERIVED = model("other", gib=20, min_replicas=0, prices={"input_mtok": "1", "output_mtok": "2"})


async def opened(paths, name, config=MODELS[0], metadata=None, devices="ab"):
    shutil.copytree(FIXTURES / name, paths.ledger)
    w = World(paths, devices, [config, DERIVED])
    w.clock.now, w.generation, w.metadata = after(minutes=2), 10, metadata
    return await w.open()


@pytest.mark.parametrize(
    ("name", "seat", "price", "for_half_an_hour"),
    [
        ("m", Seat(30, 2, batch=4, input_tokens_per_s=50), 600_000_000, 300_000_000),
        ("other", Seat(30, 1, batch=4, input_tokens_per_s=25), 814_096_000, 405_000_000),
    ],
)
async def test_a_seat_without_a_size_is_served_extended_and_charged_as_sold(paths, name, seat, price, for_half_an_hour):
    w = await opened(paths, "ledger-format-1-seats-without-size")
    (booking,) = (booking for booking in w.state[LIVE_BOOKINGS].values() if booking.model == name)
    view = await w.view(booking)
    assert (view.price_nanos, view.prompt_tokens, view.first_token_s) == (price, None, None)

    await w.run((booking.start - w.clock()).total_seconds() + 60)
    assert [(one.seat, one.active) for one in w.pools[name].route.bookings] == [(seat, True)]
    await w.services.bookings.extend(AS_OPERATOR, booking.id, timedelta(minutes=30))
    await w.run(minutes=90)
    statement = await w.statement(booking)
    assert (statement.state, statement.charged_nanos, violations(w.state)) == (
        "completed",
        price + for_half_an_hour,
        [],
    )


async def test_new_seats_are_sold_beside_it_once_the_model_has_been_measured_again(paths):
    w = await opened(paths, "ledger-format-1-seats-without-size")
    with pytest.raises(Conflict) as refused:
        await w.book(at=60, rate=30)
    assert refused.value.code == "not_profiled"
    for _ in range(4):  # Its engine starts, loads and is measured.
        await w.run(10)
    new = await w.book(at=60, rate=30)
    old = next(booking for booking in w.state[LIVE_BOOKINGS].values() if booking.model == "m")
    assert (tuple(new.devices), bool(new.first_token_s), old.seat.prompt_tokens) == (old.devices, True, None)


async def test_it_keeps_the_context_that_it_was_sold_and_not_the_longer_one_that_its_engine_now_gets(paths):
    llama = ModelConfig(name="m", source="a/b", prices=PRICES)
    devices = [gpu("a", gib=24)]
    w = await opened(paths, "ledger-format-1-seats-without-size", llama, FACTS["Llama-3.1-8B"], devices)
    for _ in range(4):
        await w.run(10)
    old = next(booking for booking in w.state[LIVE_BOOKINGS].values() if booking.model == "m")
    new = await w.book(at=60, rate=30)
    route = w.pools["m"].route
    assert (tuple(new.devices), route.context, route.configured_context) == (old.devices, 49_152, 4096)


async def test_a_log_with_a_sized_seat_gives_its_terms_and_what_became_of_its_requests(paths):
    w = await opened(paths, "ledger-format-1-sized-seats")
    (booking,) = w.state[LIVE_BOOKINGS].values()
    statement = await w.statement(booking)
    promised, delivered = statement.promised, statement.delivered
    assert (promised.prompt_tokens, promised.requests_per_minute, promised.first_token_s) == (1000, 3, 1.1)
    assert (delivered.requests, delivered.overflowed, delivered.waited_by_reason["streams"]) == (3, 1, 1)
    assert ("misses", 6) in await w.lines(booking)
