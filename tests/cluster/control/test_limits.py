"""Bookings are held to the limits of the capacity profile."""

from datetime import timedelta
from decimal import Decimal

import pytest

from cluster.booking.recurrence import Recurrence
from cluster.common.errors import Refusal, SlotbookError
from cluster.config.file import load_config
from cluster.config.schema import CapacityConfig
from cluster.control.bookings.records import LIVE_BOOKINGS
from cluster.reconcile.plan import plan
from tests.support.builders import NOW, actual_state, gpu, model, target_state
from tests.support.world import AS_OPERATOR, BERLIN

WEEK = 7 * 1440


async def refused_by(limit, attempt):
    with pytest.raises(Refusal, match=rf"the limit {limit}, in version \d") as refusal:
        await attempt
    assert refusal.value.code == "limit_exceeded"


async def test_the_furthest_start_is_90_days_unless_set(world):
    w = await world()
    await w.book(at=90 * 1440)
    await refused_by("furthest_start", w.book(at=90 * 1440 + 1))


async def test_the_longest_booking_counts_its_extensions(world):
    w = await world(capacity={"longest_booking": "1h"})
    await refused_by("longest_booking", w.book(minutes=61))
    await refused_by(
        "longest_booking", w.services.bookings.extend(AS_OPERATOR, (await w.book(minutes=50)).id, timedelta(minutes=11))
    )


async def test_gpus_at_once_are_counted_for_each_tenant_with_seats_as_their_device(world):
    w = await world("abcd", capacity={"gpus_at_once": 2})
    await w.profile()
    await w.services.tenants.create(AS_OPERATOR, "rival", None)
    await w.book("pair", at=60)
    await refused_by("gpus_at_once", w.book(at=65))
    await w.book(at=65, tenant="rival")
    await w.book(at=80)
    await w.book(at=80, rate=70)
    await w.book(at=80, rate=70)
    await refused_by("gpus_at_once", w.book(at=80, rate=1))


async def test_a_booking_or_a_seat_may_be_too_small(world):
    w = await world(capacity={"shortest_booking": "5m", "slowest_seat": "10"})
    await w.profile()
    await refused_by("shortest_booking", w.book(minutes=4))
    await refused_by("slowest_seat", w.book(rate=9.9))
    await w.book(rate=10, minutes=5)


async def test_a_load_that_was_given_up_counts_as_a_start(world):
    w = await world(capacity={"engine_starts_per_hour": 1})
    booking = await w.book()
    await w.run(2)
    await w.services.bookings.cancel(AS_OPERATOR, booking.id)
    await refused_by("engine_starts_per_hour", w.book("other"))


async def test_seats_that_were_sold_are_kept_when_the_margin_grows(world):
    w = await world("a")
    await w.profile()
    seats = [await w.book(rate=70), await w.book(rate=70)]
    await w.services.capacity.change(AS_OPERATOR, {"seat_margin_percent": 20})
    await w.run(5)
    assert [(await w.view(seat)).state for seat in seats] == ["active", "active"]


async def test_gpu_hours_are_counted_by_week_and_come_back_on_cancelling(world):
    w = await world(capacity={"gpu_hours_per_week": "2.5"})
    pair = await w.book("pair", at=60, minutes=60)
    await refused_by("gpu_hours_per_week", w.book(at=600, minutes=31))
    await w.book(at=600, minutes=30)
    await w.book(at=WEEK, minutes=150)
    await w.services.bookings.cancel(AS_OPERATOR, pair.id)
    await w.book(at=1200, minutes=120)


async def test_engine_starts_are_counted_by_the_hour(world):
    w = await world("a", capacity={"engine_starts_per_hour": 2})
    for name, at in [("m", 60), ("m", 70), ("other", 85), ("other", 95)]:
        await w.book(name, at=at)
    await refused_by("engine_starts_per_hour", w.book(at=110, minutes=5))
    await w.book(at=120)


def test_that_limit_holds_back_loads_on_demand_but_not_min_replicas():
    models = [model("cold", min_replicas=0), model("kept")]
    wanted = target_state(*models, waiting_s={"cold": 1}, starts_refusal="No more starts.")
    decided = plan(wanted, actual_state([gpu("a")], fetched=models), NOW)
    assert ([str(step) for step in decided.steps], str(decided.status.models["cold"])) == (
        ["start kept@a"],
        "cold is not loaded. No more starts.",
    )


async def test_lowering_a_limit_breaks_no_booking_and_each_records_its_version(world):
    w = await world()
    w.load_s = 3
    early = await w.book("pair", at=60)
    lowered = {"gpus_at_once": 1, "longest_booking": "5m", "engine_starts_per_hour": 0, "furthest_start": "10m"}
    assert (await w.services.capacity.change(AS_OPERATOR, lowered)).version == 2
    await w.run(minutes=71)
    assert ((await w.view(early)).state, early.capacity_version) == ("completed", 1)
    await w.services.capacity.change(AS_OPERATOR, {"engine_starts_per_hour": None})
    assert ((await w.book(minutes=5)).capacity_version, (await w.services.capacity.get(2)).engine_starts_per_hour) == (
        3,
        0,
    )


async def test_a_command_holds_until_the_file_says_something_new(world):
    w = await world(capacity={"gpus_at_once": 4})
    await w.services.capacity.change(AS_OPERATOR, {"gpus_at_once": 1})
    profile = await (await w.open()).services.capacity.get()
    assert (profile.version, profile.gpus_at_once) == (2, 1)
    w.config = w.config.model_copy(update={"capacity": CapacityConfig(gpus_at_once=8)})
    profile = await (await w.open()).services.capacity.get()
    assert (profile.version, profile.gpus_at_once) == (3, 8)


def test_limits_as_people_write_them(tmp_path):
    (file := tmp_path / "slotbook.yaml").write_text(
        "capacity: {gpus_at_once: None, cancel_notice: 0s, furthest_start: 2w}"
    )
    assert dict(load_config(file).capacity) == dict(CapacityConfig(furthest_start="14d"))
    file.write_text("capacity: {furthest_start: 90}")
    with pytest.raises(SlotbookError, match="90 has no unit"):
        load_config(file)


DAY = 1440


async def beyond_share(words, attempt):
    with pytest.raises(Refusal, match=f"{words}.*tenant set acme gpus_at_once") as refusal:
        await attempt
    assert refusal.value.code == "limit_exceeded"


async def test_a_sole_tenant_may_book_everything_and_keeps_it_when_another_comes(world):
    w = await world()
    booked = [await w.book(at=60, minutes=365 * DAY) for _ in "ab"]
    await w.services.tenants.create(AS_OPERATOR, "rival", None)
    await w.run(minutes=61)
    assert [(await w.view(booking)).state for booking in booked] == ["active"] * 2
    await beyond_share("744 GPU-hours", w.services.bookings.extend(AS_OPERATOR, booked[0].id, timedelta(hours=1)))


@pytest.mark.parametrize(("devices", "share"), [("ab", 1), ("abc", 1), ("abcde", 2)])
async def test_each_of_several_tenants_may_have_half_of_the_gpus_or_one_replica(world, devices, share):
    w = await world(devices)
    await w.services.tenants.create(AS_OPERATOR, "rival", None)
    for _ in range(share):
        await w.book(at=60)
    await beyond_share(f"may have {share} at once", w.book(at=65))
    await w.book(at=65, tenant="rival")
    await w.book("pair", at=120)


async def test_the_only_gpu_cannot_be_kept_for_long_by_a_booking_a_series_extensions_or_a_seat(world):
    w = await world("a")
    await w.profile()
    await w.services.tenants.create(AS_OPERATOR, "rival", None)
    hours = "may have 744 GPU-hours"
    await beyond_share(hours, w.book(at=60, minutes=365 * DAY))
    await beyond_share(hours, w.book(at=60, minutes=365 * DAY, rate=1))
    await beyond_share(hours, w.book(at=60, minutes=DAY - 10, repeat=Recurrence(BERLIN, range(7), count=32)))
    assert not w.state[LIVE_BOOKINGS]
    booking = await w.book(at=60, minutes=30 * DAY)
    await w.services.bookings.extend(AS_OPERATOR, booking.id, timedelta(days=1))
    await beyond_share(hours, w.services.bookings.extend(AS_OPERATOR, booking.id, timedelta(minutes=1)))
    await beyond_share(hours, w.book(at=40 * DAY))
    await w.book(at=40 * DAY, tenant="rival")


@pytest.mark.parametrize(
    ("limit", "low", "high", "asked"),
    [
        ("gpus_at_once", 1, 2, {"name": "pair", "at": 60, "minutes": 300 * DAY}),
        ("gpu_hours_per_week", Decimal(1), Decimal(2), {"at": 60, "minutes": 120}),
        ("longest_booking", timedelta(hours=1), timedelta(hours=2), {"at": 60, "minutes": 120}),
        ("furthest_start", timedelta(days=1), timedelta(days=120), {"at": 100 * DAY}),
    ],
)
async def test_a_tenants_own_limit_replaces_that_of_all_whether_lower_or_higher(world, limit, low, high, asked):
    w = await world(capacity={limit: high})
    await w.services.tenants.create(AS_OPERATOR, "rival", None, **{limit: low})
    with pytest.raises(Refusal, match=f"the limit {limit}, in the settings of rival"):
        await w.book(tenant="rival", **asked)
    await w.services.capacity.change(AS_OPERATOR, {limit: low})
    await w.services.tenants.change(AS_OPERATOR, "rival", **{limit: high})
    await w.open()
    await refused_by(limit, w.book(**asked))
    await w.book(tenant="rival", **asked)
