"""These tests follow a booking from its changeover to its statement."""

import errno
from datetime import timedelta

import pytest

from cluster.common import files
from cluster.common.errors import Conflict, Unavailable
from cluster.config.models import ModelConfig
from cluster.control.bookings.records import LIVE_BOOKINGS
from cluster.control.common.accounts import account_nanos
from cluster.control.devices import BLOCKS
from cluster.control.plane.actor import Ledger
from cluster.protocol.callers import OPERATOR, BootInfo
from cluster.protocol.heartbeat import Heartbeat
from serve_app.scheduler.request import ScheduledRequest
from tests.support.builders import NOW, after, model
from tests.support.waiting import eventually
from tests.support.world import AS_ACME, AS_OPERATOR, MINUTE, PRICES

SECOND = MINUTE // 60


def start_request(w, tenant, name="m"):
    w.pools[name].enter(scheduled := ScheduledRequest(tenant, 1, 0), 0)
    return scheduled


async def outcome(w, booking):
    view = await w.view(booking)
    return view.state, view.charged_nanos


async def test_a_booking_months_away_is_warm_at_its_start_and_ends_on_time(world):
    w = await world("a", [model("m", gib=20, min_replicas=0), model("resident", gib=20)])
    w.load_s = 3
    booking = await w.book(at=80 * 1440)
    await w.run(20)
    await w.run(days=80, seconds=-61)
    assert (list(w.engines), (await w.view(booking)).state) == (["resident@a"], "scheduled")
    await w.run(40)
    assert (list(w.engines), await outcome(w, booking)) == (["m@a"], ("verifying", 0))
    await w.run(minutes=11)
    ended = await w.view(booking)
    assert (ended.state, ended.start, ended.end, ended.charged_nanos) == (
        "completed",
        booking.start,
        booking.end,
        10 * MINUTE,
    )
    assert (await w.statement(booking)).notes == []


async def test_spot_work_of_the_same_model_runs_until_the_drain_and_is_then_cut(world):
    w = await world("a", [model("m")])
    w.load_s = 100
    await w.run(110)
    booking = await w.book(at=10)
    await w.run(600 - 110 - 33)
    running = start_request(w, "rival")
    await w.run(3)
    assert (running.replica.id, w.pools["m"].route.replicas[0].spot_slots, w.pools["m"].victims()) == ("m@a", 0, [])
    await w.run(29)
    assert w.pools["m"].victims() == [running]
    w.pools["m"].leave(running, 0)
    await w.run(2)
    assert ((await w.view(booking)).start, w.steps.count("start m@a")) == (booking.start, 1)


async def test_a_booking_for_now_gets_its_full_duration_from_when_it_is_active(world):
    w = await world()
    w.load_s = 120
    booking = await w.active(minutes=1)
    assert (booking.start > after(seconds=120), booking.end - booking.start) == (True, timedelta(minutes=1))


async def test_or_as_much_of_it_as_the_calendar_allows(world):
    w = await world("a")
    w.load_s = 120
    later = await w.book(at=11)
    booking = await w.active()
    await w.run(minutes=10)
    assert (booking.end, (await w.view(later)).start) == (later.start, later.start)
    assert await outcome(w, booking) == ("completed", (booking.end - booking.start).seconds * SECOND)


async def test_one_that_is_still_loading_keeps_its_device_and_fails_when_the_next_needs_it(world):
    w = await world("a")
    w.load_s = 600
    await w.book("other", at=5)
    booking = await w.book(minutes=1)
    await w.run(minutes=2)
    assert (await w.services.bookings.availability("m", None, None, timedelta(seconds=5), 0)).gpus == 0
    await w.run(minutes=3)
    assert await outcome(w, booking) == ("failed", 0)


async def test_a_late_start_is_not_charged_and_the_end_stays(world):
    w = await world()
    w.load_s = 100
    booking = await w.book(at=5)
    await w.run(minutes=16)
    late_s = ((ended := await w.view(booking)).start - booking.start).seconds
    assert (60 <= late_s < 65, ended.end, ended.charged_nanos) == (True, booking.end, (600 - late_s) * SECOND)
    assert await w.lines(booking) == [("price", 600), ("late_start", late_s)]


@pytest.mark.parametrize("check", [None, "failed"])
async def test_without_a_model_check_it_fails_after_15_minutes_and_costs_nothing(world, check):
    w = await world()
    w.check = check
    booking = await w.book(minutes=60)
    await w.run(899, step_s=30)
    assert await outcome(w, booking) == ("verifying", 0)
    await w.run(1)
    assert (await outcome(w, booking), account_nanos(w.state, "acme", "available")) == (("failed", 0), 0)


async def test_an_inconclusive_check_is_noted(world):
    w = await world()
    w.check = "inconclusive"
    assert "inconclusive" in (await w.statement(await w.active())).notes[0]


async def test_a_booking_reads_active_only_once_the_gateways_know(world):
    w = await world()
    booking = await w.book()
    while not w.state[LIVE_BOOKINGS][booking.id].is_active:
        await w.ledger.report(Heartbeat("behind", (await w.ledger.watch(None)).version))
        await w.run(1)
    assert (await w.view(booking)).state == "verifying"
    await w.ledger.report(Heartbeat("behind", (await w.ledger.watch(None)).version))
    assert (await w.view(booking)).state == "active"


async def test_the_next_tenant_starts_on_time_while_the_last_ones_request_has_its_grace(world):
    w = await world("a")
    await w.services.tenants.create(AS_OPERATOR, "next", None)
    await w.book(at=1)
    second = await w.book(at=11, tenant="next")
    await w.run(minutes=10)
    running = start_request(w, "acme")
    await w.run(40)
    await w.run(29)
    assert ((await w.view(second)).state, w.pools["m"].past_their_booking(), w.pools["m"].victims()) == (
        "active",
        [],
        [],
    )
    await w.run(2)
    await w.look()
    assert (w.pools["m"].victims(), (await w.view(second)).start) == ([running], second.start)


async def test_cancelling_gives_no_grace(world):
    w = await world()
    booking = await w.active()
    await w.look()
    running = start_request(w, "acme")
    await w.services.bookings.cancel(AS_OPERATOR, booking.id)
    await w.look()
    assert w.pools["m"].past_their_booking() == [running]


async def test_ending_one_seat_disturbs_no_other(world):
    w = await world("a", [model("m", prices=PRICES)])
    await w.run(20)
    short, long = await w.active(rate=10, minutes=1), await w.active(rate=10, minutes=5)
    await w.run(minutes=6)
    assert [await w.lines(booking) for booking in (short, long)] == [[("price", 60)], [("price", 300)]]
    assert w.steps == ["start m@a"]


async def test_an_engines_downtime_is_credited(world):
    w = await world()
    booking = await w.active()
    await w.run(minutes=1)
    w.crash_engines()
    await w.run(5)
    assert "its engine was not running" in (await w.view(booking)).at_risk
    await w.run(minutes=10)
    assert (await w.lines(booking), await outcome(w, booking)) == (
        [("price", 600), ("downtime", 11)],
        ("completed", 589 * SECOND),
    )


async def test_so_is_a_restart_of_the_gateway_that_fell_between_two_looks(world):
    w = await world()
    booking = await w.active()
    await w.run(1)
    w.gateway = "another"
    await w.run(4)
    assert (await w.lines(booking))[1] == ("downtime", 4)


async def test_and_maintenance(world):
    w = await world("a")
    booking = await w.active()
    await w.services.maintenance.schedule(
        AS_OPERATOR, ("a",), booking.start + timedelta(minutes=2), timedelta(minutes=3), None
    )
    await w.run(minutes=4)
    assert w.engines == {}
    await w.run(minutes=7)
    (_, (item, lost_s)) = await w.lines(booking)
    assert (item, lost_s >= 190, (await w.view(booking)).state, w.state[BLOCKS]) == ("downtime", True, "completed", {})


async def test_after_a_crash_a_live_booking_resumes_with_its_end_and_the_gap_is_credited(world):
    w = await world()
    booking = await w.active()
    await w.run(100)
    w.clock.advance(seconds=200)
    await (await w.open()).run(minutes=6)
    assert ((await w.view(booking)).end, await w.lines(booking)) == (booking.end, [("price", 600), ("downtime", 211)])


async def test_one_that_ended_meanwhile_is_settled_once_and_one_that_never_began_costs_nothing(world):
    w = await world()
    served, missed = await w.active(), await w.book(at=60)
    await w.run(100)
    w.clock.advance(days=2)
    for _ in range(2):
        await w.open()
        await w.services.bookings.cancel(AS_OPERATOR, served.id)
        assert [await outcome(w, b) for b in (served, missed)] == [("completed", 100 * SECOND), ("failed", 0)]
        assert ((await w.usage()).charged_nanos, w.engines) == (100 * SECOND, {})


@pytest.mark.parametrize(("away_s", "credited"), [(50, []), (100, [("downtime", 40)])])
async def test_while_only_the_ledger_is_away_the_gateways_leases_go_on_serving(world, away_s, credited):
    w = await world()
    booking = await w.active()
    await w.run(100)
    w.clock.advance(seconds=away_s)
    await (await w.open(w.boot)).look()
    await w.run(minutes=10)
    assert await w.lines(booking) == [("price", 600), *credited]


async def test_bookings_end_with_no_reconciler(world):
    w = await world()
    booking = await w.active(minutes=0.5)
    ledger = Ledger(w.config, w.paths, BootInfo(w.boot.id), w.clock)
    w.clock.advance(seconds=30)

    async def has_ended():
        return (await ledger.plane.services.bookings.get(OPERATOR, booking.id)).state == "completed"

    assert await eventually(has_ended)


async def test_when_a_device_is_lost_what_has_room_moves_and_what_has_none_pays_only_for_its_time(world):
    w = await world()
    running, _ = await w.active(), await w.book(at=5)
    movable, stuck, _ = await w.book(at=60), await w.book(at=90), await w.book(at=90)
    lost = set(running.devices)
    stuck = next(
        b for b in await w.services.bookings.find(OPERATOR) if b.start == stuck.start and set(b.devices) == lost
    )
    await w.run(60)
    w.lost = lost
    await w.run(1)
    assert await outcome(w, running) == ("failed", 60 * SECOND)
    assert (set((await w.view(movable)).devices) != lost, "out of service" in (await w.view(stuck)).at_risk) == (
        True,
        True,
    )
    await w.run(minutes=100, step_s=5)
    assert [(await outcome(w, b))[0] for b in (movable, stuck)] == ["completed", "failed"]


@pytest.mark.parametrize(
    ("minutes", "origin", "charged"), [(29, AS_ACME, 0), (31, AS_ACME, 5), (64, AS_ACME, 4 + 3), (64, AS_OPERATOR, 4)]
)
async def test_cancellation_is_on_the_terms_under_which_it_was_booked(world, minutes, origin, charged):
    w = await world(capacity={"cancel_notice": "30m", "cancel_fee_percent": 50})
    w.load_s = 3
    booking = await w.book(at=60)
    await w.services.capacity.change(AS_OPERATOR, {"cancel_fee_percent": 100})
    await w.run(minutes=minutes)
    assert (await w.services.bookings.cancel(origin, booking.id)).charged_nanos == charged * MINUTE
    assert (await w.statement(booking)).charged_nanos == -account_nanos(w.state, "acme", "available")


async def test_a_booking_shows_the_fee_for_cancelling_it_now(world):
    w = await world(capacity={"cancel_notice": "30m", "cancel_fee_percent": 50})
    booking = await w.book(at=60)
    await w.run(minutes=31)
    late, cancelled = await w.view(booking), await w.services.bookings.cancel(AS_ACME, booking.id)
    assert [view.cancel_fee_nanos for view in (booking, late, cancelled)] == [0, 5 * MINUTE, 0]
    assert cancelled.charged_nanos == late.cancel_fee_nanos


async def test_there_is_no_fee_for_giving_up_on_a_booking_that_is_late(world):
    w = await world(capacity={"cancel_fee_percent": 100})
    booking = await w.book()
    assert ((await w.services.bookings.cancel(AS_ACME, booking.id)).charged_nanos, w.clock()) == (0, NOW)


@pytest.mark.parametrize(("under_maintenance", "charged"), [(False, 10), (True, 0)])
async def test_nor_for_one_at_risk_but_the_moment_before_it_turns_active_is_not_free(world, under_maintenance, charged):
    w = await world("a", capacity={"cancel_fee_percent": 100})
    w.load_s = 3
    booking = await w.book(at=5)
    await w.run(299)
    if under_maintenance:
        await w.services.maintenance.schedule(AS_OPERATOR, ("a",), after(minutes=6), timedelta(hours=1), None)
    w.clock.advance(seconds=1.05)
    assert (await w.services.bookings.cancel(AS_ACME, booking.id)).charged_nanos == charged * MINUTE


async def test_a_booking_for_later_outlasts_a_brief_loss_of_its_device_at_its_start(world):
    w = await world("a")
    booking = await w.book(at=5)
    await w.run(295)
    w.lost = {"a"}
    await w.run(11)
    w.lost = set()
    await w.run(30)
    assert (await w.view(booking)).state == "active"


async def test_a_stranded_booking_moves_when_room_comes_free(world):
    w = await world()
    stranded, neighbour = await w.book(at=600), await w.book(at=600)
    w.lost = set(stranded.devices)
    await w.run(10)
    await w.services.bookings.cancel(AS_OPERATOR, neighbour.id)
    await w.run(5)
    assert (await w.view(stranded)).devices == neighbour.devices


async def test_a_short_booking_that_is_still_loading_is_neither_crowded_out_nor_left_under_maintenance(world):
    w = await world()
    w.load_s = 100
    short = await w.book(minutes=0.1)
    await w.run(30)
    block = await w.services.maintenance.schedule(AS_OPERATOR, tuple(short.devices), None, timedelta(hours=1), None)
    assert [moved.id for moved in block.moved] == [short.id]
    with pytest.raises(Conflict):
        await w.book(at=0.6)


async def test_downtime_while_the_disk_is_full_is_credited_and_leases_resume_unasked(world, monkeypatch):
    def full(path):
        raise OSError(errno.ENOSPC, "No space left on device")

    w = await world()
    booking = await w.active()
    with monkeypatch.context() as disk:
        disk.setattr(files, "sync", full)
        await w.run(60)
        w.crash_engines()
        await w.run(11)
        await w.run(minutes=10)
        assert (await w.ledger.report(Heartbeat("g"))).is_stalled
    await w.run(1)
    assert await w.lines(booking) == [("price", 600), ("downtime", 11)]

    with monkeypatch.context() as disk, pytest.raises(Unavailable):
        disk.setattr(files, "sync", full)
        await w.book(at=600)
    await w.run(1)
    assert not (await w.ledger.report(Heartbeat("g"))).is_stalled


async def test_a_request_goes_on_under_its_tenants_next_booking(world):
    w = await world("a")
    _, second = await w.book(at=1), await w.book(at=11)
    await w.run(minutes=10)
    running = start_request(w, "acme")
    await w.run(minutes=2)
    assert (running.booking.id, w.pools["m"].past_their_booking(), (await w.view(second)).start) == (
        second.id,
        [],
        second.start,
    )


async def test_seats_of_different_speeds_on_a_provider_start_and_extend(world):
    attached = ModelConfig(name="p", providers=[{"url": "http://127.0.0.1:1", "exclusive": True}])
    w = await world("a", [attached])
    await w.look()
    fast, slow = await w.active("p", rate=60), await w.active("p", rate=20, minutes=5)
    assert (await w.services.bookings.extend(AS_OPERATOR, slow.id, timedelta(minutes=1))).devices == fast.devices


async def test_a_fee_is_dated_when_it_is_charged(world):
    w = await world(capacity={"cancel_notice": "60d", "cancel_fee_percent": 100})
    cancelled = await w.services.bookings.cancel(AS_ACME, (await w.book(at=40 * 1440)).id)
    assert (
        (await w.usage(last=NOW.date())).charged_nanos
        == (await w.services.tenants.get("acme")).month_nanos
        == 10 * MINUTE
    )
    assert cancelled.booked_end == after(days=40, minutes=10)
