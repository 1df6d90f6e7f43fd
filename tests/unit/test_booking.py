from dataclasses import replace
from datetime import timedelta
from decimal import Decimal

import pytest

from cluster.booking import calendar, lifecycle, pricing
from cluster.config import ModelConfig
from cluster.errors import Conflict, Invalid, Unavailable
from cluster.evidence import Checks
from cluster.reconcile.state import Load, Outlook, Problem
from cluster.runtime.status import DeviceStatus
from tests.support.builders import NOW, after, booking, desired, engine, gpu, model, observed

A, B, C = gpu("a"), gpu("b"), gpu("c")
KEPT = Load(1, booking="bk-a", checks=Checks(model_check="inconclusive"))
M, OTHER, PAIR = model("m"), model("other"), model("pair", gpus=2)


def choose(config, devices, engines=(), live=()):
    return calendar.choose_devices(config, observed(devices, engines, [config]), live, NOW)


def test_a_booking_takes_the_device_that_disturbs_least():
    assert choose(M, [A, B, C], [engine(OTHER, A), engine(M, B)]) == [C]
    assert choose(M, [A, B], [engine(OTHER, A), engine(M, B)]) == [B]


def test_a_booked_device_is_not_sold_again_and_the_refusal_says_when():
    live = [booking(M, A, minutes=30), booking(M, B, minutes=10)]
    assert choose(M, [A, B, C], live=live) == [C]
    with pytest.raises(Conflict) as refusal:
        choose(M, [A, B], live=live)
    assert refusal.value.next_available == after(minutes=10)
    with pytest.raises(Conflict) as refusal:
        choose(PAIR, [A, B, C], live=live)
    assert refusal.value.next_available == after(minutes=10)


def test_a_set_is_of_one_type_on_one_node():
    assert choose(PAIR, [gpu("x", node="far"), A, gpu("y", type="other"), B]) == [A, B]
    with pytest.raises(Invalid, match="no bookable device"):
        choose(PAIR, [A, gpu("x", node="far")])


def test_what_cannot_be_served_cannot_be_booked():
    with pytest.raises(Conflict, match=r"needs 30\.0 GiB"):
        choose(model(gib=30), [A])
    with pytest.raises(Unavailable):
        choose(M, [DeviceStatus(A, "restart_required")])
    with pytest.raises(Invalid, match="providers serve it"):
        choose(ModelConfig(name="p", providers=[{"url": "http://127.0.0.1:1"}]), [A])


def news(pending, engines, load=None, outlook=None, now=NOW):
    loads = {"m@a": load} if load else {}
    return lifecycle.on_news(pending, desired(M, loads=loads), observed([A], engines), outlook or Outlook(), now)


@pytest.mark.parametrize(
    ("engines", "load", "state"),
    [
        ([], None, "loading"),
        ([engine(M, A, state="loading")], None, "loading"),
        ([engine(M, A), engine(OTHER, A, state="draining")], KEPT, "loading"),
        ([engine(M, A)], replace(KEPT, booking=None), "verifying"),
        ([engine(M, A)], replace(KEPT, generation=0), "verifying"),
        ([engine(M, A)], replace(KEPT, tenants=frozenset({"rival"})), "verifying"),
        ([engine(M, A)], replace(KEPT, checks=Checks()), "verifying"),
        ([engine(M, A)], replace(KEPT, checks=Checks(model_check="failed")), "verifying"),
    ],
)
def test_a_booking_waits_until_the_device_is_its_tenants_alone(engines, load, state):
    assert news(booking(M, A, state="scheduled"), engines, load).state == state


def test_it_gets_its_full_duration_from_when_it_becomes_active():
    started = news(booking(M, A, state="verifying"), [engine(M, A)], KEPT, now=after(minutes=4))
    assert (started.start, started.end) == (after(minutes=4), after(minutes=34))


def test_one_that_never_starts_costs_nothing():
    pending = booking(M, A, state="loading")
    assert lifecycle.on_time(pending, after(minutes=14)) is None
    late = lifecycle.on_time(pending, after(minutes=15))
    broken = news(pending, [], outlook=Outlook(bookings={"bk-a": Problem("It broke.", "/secret/path")}))
    assert (late.state, late.nanos) == (broken.state, broken.nanos) == ("failed", 0)
    assert broken.reason == "It broke."


def test_time_is_charged_as_it_passes_and_never_past_the_end():
    active = booking(M, A)
    assert [pricing.charged(active, after(minutes=m)) for m in (-1, 3, 30, 999)] == [0, 10**8, 10**9, 10**9]
    ended = lifecycle.on_time(active, after(days=3))
    assert (ended.state, ended.end, ended.nanos) == ("completed", after(minutes=30), 10**9)
    assert lifecycle.end(active, "cancelled", after(minutes=3)).nanos == 10**8


def test_prices_are_integers_throughout():
    assert pricing.time_charge(10**18 - 1, timedelta(hours=1)) == 10**18 - 1
    assert pricing.TokenPrices(10**8, 2 * 10**8).charge(37, 30) == 9700
    assert pricing.TokenPrices(1, 1).charge(1, 0) == 1


@pytest.mark.parametrize(
    ("device_type", "price"),
    [("NVIDIA H100 80GB HBM3", 3), ("NVIDIA H100 PCIe", 2), ("NVIDIA A100-SXM4-80GB", 5), ("NVIDIA L40S", 1)],
)
def test_a_price_table_matches_whole_words(device_type, price):
    table = {"h100": 3, "H100 PCIe": 2, "A100": 5, "A10": 7, "L4": 9, "default": 1}
    assert pricing.hour_price({name: Decimal(n) for name, n in table.items()}, device_type) == price * 10**9
