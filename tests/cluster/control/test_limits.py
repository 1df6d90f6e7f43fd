"""Bookings are held to the limits of the capacity profile."""

from datetime import timedelta

import pytest

from cluster.common.errors import Refusal, SlotbookError
from cluster.config.file import load_config
from cluster.config.schema import CapacityConfig
from cluster.reconcile.plan import plan
from tests.support.builders import NOW, actual_state, gpu, model, target_state
from tests.support.world import AS_OPERATOR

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
