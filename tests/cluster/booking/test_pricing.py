from dataclasses import replace
from datetime import timedelta
from decimal import Decimal

import pytest

from cluster.booking import pricing
from cluster.control.bookings import lifecycle
from cluster.perf.seat_capacity import SeatCapacity
from cluster.perf.step_model import StepModel
from cluster.protocol.booking import Seat
from cluster.protocol.snapshot import TokenPrices
from tests.support.builders import after, booking, gpu, model, profile

A, M = gpu("a"), model("m")
CAPACITY = SeatCapacity(StepModel.fit(profile({1: 57, 64: 42}, 7700, 85e-9)), 64, 32_768, 140_000, 5)


def test_time_is_charged_as_it_passes_and_never_past_the_end():
    active = booking(M, A)
    assert [pricing.charged(active, after(minutes=m)) for m in (-1, 3, 30, 999)] == [0, 10**8, 10**9, 10**9]
    ended = lifecycle.end_if_due(active, after(days=3))
    assert (ended.state, ended.end, ended.nanos) == ("completed", after(minutes=30), 10**9)
    assert lifecycle.end(active, "cancelled", after(minutes=3)).nanos == 10**8


def test_prices_are_integers_throughout():
    assert pricing.time_charge(10**18 - 1, timedelta(hours=1)) == 10**18 - 1
    assert TokenPrices(10**8, 2 * 10**8).charge(37, 30) == 9700
    assert TokenPrices(1, 1).charge(1, 0) == 1
    default = CAPACITY.sized(Seat(30.1, streams=3))
    seats = [replace(default, share=default.share * size) for size in (0.5, 1, 2)]
    prices = [pricing.seat_hour_price(Decimal("0.01"), seat, CAPACITY) for seat in seats]
    assert prices == [903_000_000, 903_000_000, 2 * 903_000_000]


@pytest.mark.parametrize("slow", [0.01, 1, 5])
def test_a_slow_seat_does_not_get_the_replicas_time_for_prompts_for_next_to_nothing(slow):
    def price(rate, **size):
        return pricing.seat_hour_price(Decimal("0.005"), CAPACITY.sized(Seat(rate, **size)), CAPACITY)

    large = {"prompt_tokens": 20_000, "requests_per_minute": 6}
    assert price(slow) == round(5_000_000 * slow)
    assert price(40, **large) / 4 < price(slow, **large) < price(40, **large)


@pytest.mark.parametrize(
    ("device_type", "price"),
    [("NVIDIA H100 80GB HBM3", 3), ("NVIDIA H100 PCIe", 2), ("NVIDIA A100-SXM4-80GB", 5), ("NVIDIA L40S", 1)],
)
def test_a_price_table_matches_whole_words(device_type, price):
    table = {"h100": 3, "H100 PCIe": 2, "A100": 5, "A10": 7, "L4": 9, "default": 1}
    assert pricing.hour_price({name: Decimal(n) for name, n in table.items()}, device_type) == price * 10**9
