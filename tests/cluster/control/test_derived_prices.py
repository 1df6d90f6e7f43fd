"""A booking whose price the operator left out costs its share of what the replica could earn from spot requests."""

from dataclasses import replace
from decimal import Decimal

import pytest

from cluster.common.units import to_nanos
from cluster.config.schema import Config
from cluster.control.common.accounts import account_nanos
from cluster.control.registry import SCHEMA
from cluster.ledger.projection import Projection
from cluster.ledger.reader import Reader
from cluster.ledger.stores import Folder
from cluster.protocol.booking import Seat
from tests.support.builders import model, profile
from tests.support.locations import FIXTURES
from tests.support.world import AS_OPERATOR

TOKENS = {"input_mtok": "1", "output_mtok": "2"}
SEAT = Seat(5, prompt_tokens=1000, requests_per_minute=3)
"""It takes one of four slots, and less of everything else."""
OPENING = 3000 * 1000
"""The price of a minute's input, which the seat may send at once."""


def an_hour_of(input_per_s, output_per_s):
    return to_nanos(Decimal(3600 * (input_per_s + 2 * output_per_s)) / 10**6)


@pytest.fixture
def world(world):
    async def with_slow_prefill(**settings):
        w = await world(**settings)
        w.measured = profile(prefill_tokens_per_s=1000)
        return w

    return with_slow_prefill


@pytest.mark.parametrize(
    ("prices", "terms", "nanos"),
    [
        (TOKENS, {}, OPENING + an_hour_of(1000, 0) // 4),
        (TOKENS, {"streams": 2}, OPENING + an_hour_of(1000, 0) // 2),
        ({"output_mtok": "2"}, {}, an_hour_of(0, 4 * 50) // 4),
        ({"output_mtok": "2"}, {"tokens_per_s": 95}, an_hour_of(0, 4 * 50)),  # No other stream fits beside it.
        (TOKENS | {"seat_tok_s_hour": None}, {}, OPENING + an_hour_of(1000, 0) // 4),
        (TOKENS | {"seat_tok_s_hour": "0.01"}, {"streams": 2}, to_nanos(Decimal("0.10"))),
        (TOKENS | {"seat_tok_s_hour": "0"}, {}, 0),
        ({}, {}, 0),
    ],
)
async def test_a_seat(world, prices, terms, nanos):
    w = await world(models=[model(min_replicas=0, prices=prices)])
    await w.profile()
    assert (await w.book(at=60, minutes=60, seat=replace(SEAT, **terms))).price_nanos == nanos


async def test_a_seat_pays_for_the_input_that_it_begins_with_however_soon_it_is_cancelled(world):
    w = await world(models=[model(min_replicas=0, prices=TOKENS)])
    await w.profile()
    await w.services.tenants.create(AS_OPERATOR, "prepaid", 10**10)
    used, unused = (
        await w.active(minutes=600, seat=SEAT, tenant="prepaid"),
        await w.book(at=60, seat=SEAT, tenant="prepaid"),
    )
    await w.run(2)
    assert (await w.statement(unused)).charged_nanos == 0
    for seat in (used, unused):
        await w.services.bookings.cancel(AS_OPERATOR, seat.id)

    statement = await w.statement(used)
    due = OPENING + int(an_hour_of(1000, 0) // 4 * statement.delivered.seconds / 3600)
    assert (statement.charged_nanos, (await w.statement(unused)).charged_nanos) == (due, 0)
    assert [item for item, _ in await w.lines(used)] == ["price", "opening_input", "unused"]
    assert "cancellation_fee" not in dict(await w.lines(unused))
    assert (await w.services.tenants.get("prepaid")).balance_nanos == 10**10 - due


async def test_a_seat_that_is_booked_keeps_its_price(world):
    w = await world(models=[model(min_replicas=0, prices=TOKENS | {"seat_tok_s_hour": "0"})])
    await w.profile()
    free = await w.book(at=60, minutes=60, seat=SEAT)
    w.config = Config(prices={"gpu_hour": "1"}, models=[model(min_replicas=0, prices=TOKENS)])
    await w.open()
    later = await w.book(at=60, minutes=60, seat=SEAT)
    assert ((await w.view(free)).price_nanos, later.price_nanos) == (0, OPENING + an_hour_of(1000, 0) // 4)


@pytest.mark.parametrize("table", [{}, {"gpu_hour": {"H100": "3"}}])
@pytest.mark.parametrize(
    ("tokens", "nanos"), [(TOKENS, an_hour_of(1000, 0)), ({"output_mtok": "2"}, an_hour_of(0, 4 * 50))]
)
async def test_a_whole_device_is_priced_by_its_measured_speed(world, table, tokens, nanos):
    w = await world(models=[model(min_replicas=0, prices=tokens)], prices=table)
    await w.profile()
    assert (await w.book(at=60, minutes=60)).price_nanos == nanos


@pytest.mark.parametrize(("table", "tokens"), [({"gpu_hour": "0"}, TOKENS), ({}, {})])
async def test_a_whole_device_is_free_if_the_operator_says_so_or_nothing_has_a_price(world, table, tokens):
    w = await world(models=[model(min_replicas=0, prices=tokens)], prices=table)
    assert (await w.book(at=60)).price_nanos == 0


@pytest.mark.parametrize(
    ("keys", "nanos"),
    [
        ({"prices": TOKENS}, an_hour_of(0, 1000)),
        ({"task": "embed", "prices": {"input_mtok": "1"}}, an_hour_of(1000, 0)),
    ],
)
async def test_one_that_has_not_been_measured_is_sold_at_once_and_not_for_nothing(world, keys, nanos):
    w = await world(models=[model(min_replicas=0, **keys)], prices={})
    assert (await w.book(at=60, minutes=60)).price_nanos == nanos


def test_a_log_with_such_a_seat_opens():
    """It also has the replacement of a model from the configuration file, with that model's old settings."""
    reader = Reader(Folder(FIXTURES / "ledger-format-1-derived-prices"), Projection(SCHEMA))
    assert account_nanos(reader.state, "prepaid", "bookings") == 4096 * 1000 + an_hour_of(25, 100) * 2 // 3600
