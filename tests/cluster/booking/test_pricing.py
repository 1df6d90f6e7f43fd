from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import pytest

from cluster.booking import pricing
from cluster.booking.usage import prorate
from cluster.control.bookings import lifecycle
from cluster.protocol.booking import Seat
from cluster.protocol.snapshot import TokenPrices
from tests.support.builders import after, booking, gpu, model

A, M = gpu("a"), model("m")


def test_time_is_charged_as_it_passes_and_never_past_the_end():
    active = booking(M, A)
    assert [pricing.charged(active, after(minutes=m)) for m in (-1, 3, 30, 999)] == [0, 10**8, 10**9, 10**9]
    ended = lifecycle.on_time(active, after(days=3))
    assert (ended.state, ended.end, ended.nanos) == ("completed", after(minutes=30), 10**9)
    assert lifecycle.end(active, "cancelled", after(minutes=3)).nanos == 10**8


def test_prices_are_integers_throughout():
    assert pricing.time_charge(10**18 - 1, timedelta(hours=1)) == 10**18 - 1
    assert TokenPrices(10**8, 2 * 10**8).charge(37, 30) == 9700
    assert TokenPrices(1, 1).charge(1, 0) == 1
    assert pricing.seat_hour_price(Decimal("0.01"), Seat(30.1, streams=3)) == 903_000_000


@pytest.mark.parametrize(
    ("period", "parts"),
    [
        ("day", {date(2030, 3, 30): 16, date(2030, 3, 31): 34, date(2030, 4, 1): 33, date(2030, 4, 2): 17}),
        ("week", {date(2030, 3, 25): 50, date(2030, 4, 1): 50}),
        ("month", {date(2030, 3, 1): 50, date(2030, 4, 1): 50}),
    ],
)
def test_an_amount_is_divided_among_periods_without_loss(period, parts):
    start = datetime(2030, 3, 30, 12, tzinfo=UTC)
    assert dict(prorate(100, start, start + timedelta(days=3), period)) == parts


@pytest.mark.parametrize(
    ("device_type", "price"),
    [("NVIDIA H100 80GB HBM3", 3), ("NVIDIA H100 PCIe", 2), ("NVIDIA A100-SXM4-80GB", 5), ("NVIDIA L40S", 1)],
)
def test_a_price_table_matches_whole_words(device_type, price):
    table = {"h100": 3, "H100 PCIe": 2, "A100": 5, "A10": 7, "L4": 9, "default": 1}
    assert pricing.hour_price({name: Decimal(n) for name, n in table.items()}, device_type) == price * 10**9
