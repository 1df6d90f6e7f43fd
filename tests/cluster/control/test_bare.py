"""Bare bookings on the real ledger and plan: their sale, their start, their end, and what can go wrong between."""

import json
import random
from datetime import timedelta

import pytest

from cluster.booking.recurrence import Recurrence
from cluster.common.errors import Refusal
from cluster.common.units import GIB, MIB
from cluster.control.bookings.records import LIVE_BOOKINGS
from cluster.control.bookings.sale import BookingRequest
from cluster.control.calendar import CalendarQuery
from cluster.control.plane.integrity import violations
from cluster.protocol.booking import NO_MODEL
from cluster.protocol.callers import OPERATOR, Caller, ChangeContext
from cluster.protocol.devices import DeviceTelemetry
from serve_app.api.control.feeds import _event
from tests.cluster.control.webhooks.test_webhooks import Watch
from tests.support.builders import NOW, after, gpu, model
from tests.support.world import AS_ACME, AS_OPERATOR, BERLIN, MINUTE, PRICES, World

TWO_NODES = [gpu(name, node) for node, names in (("n1", "abc"), ("n2", "de")) for name in names]
IN_USE = DeviceTelemetry(8 * GIB, 90, processes={4242: 8 * GIB})
TAIL_S, LEAD_S = 75, 35


async def refusal(booking):
    with pytest.raises(Refusal) as refused:
        await booking
    return refused.value


async def active(world, gpus=1, **terms):
    return await world.active(NO_MODEL, gpus=gpus, **terms)


async def test_engines_leave_before_the_start_and_come_back_after_the_end(paths):
    world = await World(paths, "a", [model("m", gib=20, min_replicas=1)]).open()
    await world.run(15)
    booking = await world.bare(at=10)
    assert (booking.kind, booking.model, booking.price_nanos) == ("bare", None, 10 * MINUTE)

    await world.run(minutes=9)
    assert list(world.engines) == ["m@a"]
    await world.run(46)
    started = await world.view(booking)
    assert (started.state, started.start, world.engines) == ("active", after(minutes=10), {})
    assert [(node.node, node.cuda_visible_devices) for node in started.bare.nodes] == [("node", "a")]

    world.readings["a"] = IN_USE
    await world.run(minutes=10, seconds=30)
    assert (await world.view(booking)).state == "completed" and not world.engines
    world.readings.clear()
    await world.run(15)
    assert world.engines["m@a"].state == "ready"
    assert await world.lines(booking) == [("price", 600)]


async def test_a_sleeping_engine_is_stopped_too(paths):
    world = await World(
        paths, "a", [model("m", gib=20, min_replicas=0, idle_timeout="10s", args=["--enable-sleep-mode"])]
    ).open()
    await world.profile()
    for _ in range(4):
        await world.run(15)
    assert world.engines["m@a"].state == "sleeping"
    await active(world)
    assert not world.engines


async def test_paid_time_begins_only_once_the_memory_is_free(paths):
    world = await World(paths, "a").open()
    world.readings["a"] = IN_USE
    booking = await world.bare(at=1)
    await world.run(minutes=3, step_s=20)
    waiting = await world.view(booking)
    assert waiting.charged_nanos == 0 and "did not start" in waiting.waiting_for == waiting.at_risk
    world.readings.clear()
    await world.run(minutes=9)
    assert await world.lines(booking) == [("price", 600), ("late_start", 121)]


async def test_a_booking_that_other_programs_keep_out_moves_past_all_of_them(paths):
    world = await World(paths, "abc").open()
    booking = await world.bare(at=5)
    world.readings = {"a": IN_USE, "b": IN_USE}
    await world.run(minutes=5, seconds=1)
    moved = await world.view(booking)
    assert (booking.devices, moved.devices, moved.state, moved.start) == (["a"], ["c"], "active", after(minutes=5))


async def test_it_takes_one_node_if_it_can_and_else_as_few_as_will_do(paths):
    world = await World(paths, [*TWO_NODES, gpu("f", "n3"), gpu("cpu", "n3", "cpu", "CPU")]).open()
    assert (await world.bare(3, at=10)).devices == list("abc")
    spread = await world.bare(3, at=10)
    assert (spread.devices, spread.bare.max_nodes) == (list("def"), 2)
    assert (await world.bare(5, at=60)).devices == list("abcde")
    assert "at most 6 here" in str(await refusal(world.bare(7, at=120)))
    assert "at most 3 on one node" in str(await refusal(world.bare(4, at=120, max_nodes=1)))


async def test_other_bookings_move_before_it_is_spread_over_nodes(paths):
    world = await World(paths, TWO_NODES).open()
    other = await world.book(at=10, prefer_device="a")
    assert (await world.bare(3, at=10)).devices == list("abc")
    assert (await world.view(other)).devices == ["d"]


async def test_its_gpus_are_of_one_type_and_never_a_cpu(paths):
    world = await World(paths, [gpu("a", type="H100"), gpu("b", type="A10"), gpu("c", kind="cpu", type="CPU")]).open()
    assert (await refusal(world.bare(2))).code == "does_not_fit"
    assert (await world.bare(gpu_type="a10")).devices == ["b"]
    assert "A10, H100" in str(await refusal(world.bare(gpu_type="CPU")))


async def test_the_calendar_keeps_the_grace_period_free_on_both_sides(paths):
    world = await World(paths, "a").open()
    first = await world.bare(at=30)
    assert (await refusal(world.bare(at=40))).next_available == after(minutes=40, seconds=TAIL_S + LEAD_S)
    assert (await refusal(world.bare(at=19))).code == "no_capacity"
    following = await world.book(at=60)
    extension = world.services.bookings.extend(AS_OPERATOR, first.id, timedelta(minutes=20))
    room = following.changeover_start - first.end - timedelta(seconds=TAIL_S)
    assert (await refusal(extension)).code == "no_capacity"
    await refusal(world.services.bookings.extend(AS_OPERATOR, first.id, room + timedelta(seconds=1)))
    assert (await world.services.bookings.extend(AS_OPERATOR, first.id, room)).end == first.end + room


@pytest.mark.parametrize("seed", range(2))
async def test_the_next_opening_can_be_booked(paths, seed):
    world, draw = await World(paths, TWO_NODES).open(), random.Random(seed)
    for _ in range(25):
        at, minutes = draw.randint(5, 120), draw.randint(5, 40)
        terms = {"gpus": (gpus := draw.randint(1, 5)), "max_nodes": draw.choice([None, 1 if gpus < 4 else 2])}
        try:
            await (
                world.book(at=at, minutes=minutes)
                if draw.random() < 0.3
                else world.bare(at=at, minutes=minutes, **terms)
            )
        except Refusal as refused:
            if "GPU" not in str(refused):
                continue
            at, length = refused.next_available, timedelta(minutes=minutes)
            free = await world.services.bookings.availability(None, None, at, length, 0)
            booking = await world.services.bookings.book(
                AS_OPERATOR, BookingRequest("acme", NO_MODEL, length, at, **terms)
            )
            assert free.gpus >= gpus == len(booking.devices)
            assert len(booking.bare.nodes) <= (terms["max_nodes"] or 2)
    assert violations(world.state) == []


async def test_a_booking_for_now_avoids_a_device_that_is_in_its_grace_period(paths):
    world = await World(paths).open()
    first = await active(world)
    world.readings["a"] = IN_USE
    await world.services.bookings.cancel(AS_OPERATOR, first.id)
    await world.run(2)
    assert (first.devices, (await world.book()).devices) == (["a"], ["b"])


async def test_an_overstay_quarantines_the_device_and_moves_the_next_booking_in_time(paths):
    world = await World(paths).open()
    first = await world.bare(at=1, prefer_device="a")
    following = await world.book(at=15, prefer_device="a")
    await world.run(minutes=2)
    world.readings["a"] = IN_USE
    await world.run(minutes=14, step_s=5)
    moved = await world.view(following)
    assert (following.devices, moved.devices, moved.state, moved.start) == (["a"], ["b"], "active", following.start)
    assert (await world.view(first)).charged_nanos == 10 * MINUTE


@pytest.mark.parametrize(
    ("before_mib", "after_mib", "is_back"), [(700, 1200, True), (1500, 1600, True), (700, 4000, False)]
)
async def test_a_desktop_that_grew_meanwhile_is_no_overstay(paths, before_mib, after_mib, is_back):
    world = await World(paths, "a").open()
    world.readings["a"] = DeviceTelemetry(before_mib * MIB)
    await world.bare(at=1)
    await world.run(minutes=2, step_s=5)
    world.readings["a"] = DeviceTelemetry(after_mib * MIB)
    await world.run(minutes=11, step_s=20)
    actual = world.ledger.plane.cluster.actual
    assert (actual.devices[0].state == "ready", actual.allocations) == (is_back, {})


async def test_a_next_booking_with_nowhere_to_go_costs_nothing(paths):
    world = await World(paths, "a").open()
    await world.bare(at=1)
    following = await world.bare(at=14)
    await world.run(minutes=2)
    world.readings["a"] = IN_USE
    await world.run(minutes=25, step_s=50)
    assert ((failed := await world.view(following)).state, failed.charged_nanos) == ("failed", 0)


async def test_an_active_one_never_moves_and_waits_a_while_for_a_lost_node(paths):
    world = await World(paths, TWO_NODES).open()
    booking = await active(world, minutes=60)
    await world.run(1)
    world.dead.add("n1")
    await world.run(minutes=1, step_s=10)
    world.dead.clear()
    await world.run(10, step_s=10)
    assert ((back := await world.view(booking)).devices, back.at_risk) == (booking.devices, None)
    assert ("downtime", 70) in await world.lines(booking)
    world.dead.add("n1")
    await world.run(minutes=16, step_s=50)
    assert "not back within 15 minutes" in (await world.view(booking)).reason


async def test_a_drain_waits_for_an_active_one_and_moves_a_later_one_to_one_node(paths):
    world = await World(paths, TWO_NODES).open()
    running, later = await active(world, 2), await world.bare(2, at=60)
    await world.services.nodes.drain(AS_OPERATOR, "n1")
    await world.run(10)
    assert ((stays := await world.view(running)).devices, stays.at_risk) == (["a", "b"], None)
    assert (await world.view(later)).devices == ["d", "e"]


async def test_maintenance_is_credited_and_takes_no_device_away(paths):
    world = await World(paths).open()
    booking = await active(world)
    world.readings["a"] = IN_USE
    await world.services.maintenance.schedule(AS_OPERATOR, ("a",), after(minutes=3), timedelta(minutes=2), None)
    await world.run(minutes=11, step_s=30)
    assert ((ended := await world.view(booking)).state, ended.devices) == ("completed", ["a"])
    assert [item for item, _ in await world.lines(booking)] == ["price", "downtime"]


async def test_a_series_is_on_the_calendar_and_in_the_feed(paths):
    world = await World(paths).open()
    first = await world.bare(2, at=60, repeat=Recurrence(BERLIN, set(range(7)), None, 3))
    assert [one.bare.gpus for one in first.occurrences] == [2, 2, 2]
    page = await world.services.calendar.page(Caller("key", "other"), CalendarQuery(NOW, after(minutes=120)))
    row = json.loads(page)["devices"][0]
    assert ([claim["kind"] for claim in row["claims"]], len(row["changeovers"])) == (["bare"], 2)
    event = _event(world.state[LIVE_BOOKINGS][first.id], "", NOW).to_ical().decode()
    assert "SUMMARY:Bare GPUs: 2 devices" in event and "TRIGGER;RELATED=END:-PT10M" in event


async def test_it_goes_on_after_a_restart_with_its_processes_still_there(paths):
    world = await World(paths, "a").open()
    booking = await active(world)
    world.readings["a"], world.allocations = IN_USE, {}
    await world.open()
    await world.run(5)
    assert ((again := await world.view(booking)).state, again.at_risk) == ("active", None)


async def test_without_a_listed_price_it_costs_what_the_dearest_model_would(paths):
    world = await World(paths, models=[model("m", min_replicas=0, prices=PRICES)], prices={}).open()
    assert (await world.bare(2, at=60)).price_nanos == 2 * (await world.book(at=10)).price_nanos > 0


async def test_limits_hold_however_many_gpus_one_booking_has(paths):
    world = await World(paths, "abcd").open()
    await world.services.tenants.create(AS_OPERATOR, "other", None)
    assert "may have 2 at once" in str(await refusal(world.bare(3, origin=AS_ACME)))
    kept_to_m = ChangeContext(Caller("key", "acme", models=frozenset("m")))
    assert (await refusal(world.bare(origin=kept_to_m))).code == "booking_not_allowed"
    await world.services.capacity.change(AS_OPERATOR, {"gpu_hours_per_week": 3})
    assert "4 GPU-hours" in str(await refusal(world.bare(2, minutes=120)))
    assert await world.services.bookings.find(OPERATOR) == []


IDLE = DeviceTelemetry(8 * GIB, 0, processes={4242: 8 * GIB})
RELEASING = {"release_idle_after": "5m", "notice": "2m"}


async def test_an_idle_booking_is_warned_and_then_released_unless_it_is_used(paths):
    world = await World(paths, bare=RELEASING, capacity={"cancel_fee_percent": 50}).open()
    booking, watch = await active(world, 2, minutes=60), Watch(world, events="booking.idle, booking.released")
    watch.tick()
    world.readings = {"a": IDLE, "b": IDLE}
    await world.run(minutes=6)
    assert "will be released" in (await world.view(booking)).bare.warning and watch.tick() == ["booking.idle"]

    world.readings["b"] = IN_USE
    await world.run(minutes=3)
    assert (await world.view(booking)).bare.warning is None

    world.readings["b"] = IDLE
    await world.run(minutes=9)
    released = await world.view(booking)
    assert (released.state, watch.tick()) == ("cancelled", ["booking.released"]) and "idle for 7m" in released.reason
    assert [item for item, _ in await world.lines(booking)] == ["price", "unused", "cancellation_fee"]


async def test_a_gpu_without_a_reading_is_never_idle_and_the_end_is_announced(paths):
    world = await World(paths, bare=RELEASING).open()
    booking = await active(world, 2)
    world.readings = {"a": IDLE}
    await world.run(minutes=9)
    assert (view := await world.view(booking)).state == "active" and view.bare.warning.startswith("It ends at")


async def test_the_statement_shows_use_over_time_in_periods_that_grow(paths):
    world = await World(paths).open()
    booking = await active(world, 2, minutes=60)
    world.readings = {"a": IN_USE, "b": IN_USE}
    await world.run(minutes=30)
    world.readings["b"] = DeviceTelemetry(GIB, 10)
    await world.run(minutes=30)
    await world.open()
    use = (statement := await world.statement(booking)).gpu_use
    assert (use[0].start, use[0].utilization_percent, use[-1].utilization_percent) == (booking.start, 90, 50)
    assert use[-2].end - use[-2].start > use[0].end - use[0].start and len(use) <= 42
    assert statement.summary == ["Its GPUs were busy 70% of the time.", "The fullest had 8.0 GiB of memory in use."]


async def test_a_workspace_that_takes_its_whole_grace_period_gives_a_stranger_no_second_one(paths):
    world = await World(paths, "a").open()
    await active(world)
    stopping = world.allocations["a"].ended(after(seconds=100), has_workspace=True)
    assert stopping.after(DeviceTelemetry(), after(seconds=130)) == stopping
    stopped = stopping.ended(after(seconds=160), has_workspace=False)
    assert [stopped.after(IN_USE, after(seconds=at)).state for at in (174, 175)] == ["ending", "overstayed"]
