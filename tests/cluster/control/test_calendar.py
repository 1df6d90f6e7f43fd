"""These tests check where bookings go, and when they are refused."""

import asyncio
from datetime import UTC, date, datetime, timedelta

import pytest

from cluster.booking import recurrence
from cluster.booking.recurrence import Recurrence
from cluster.common.errors import Conflict, Invalid, NotFound, Unavailable
from cluster.config.models import ModelConfig
from cluster.control.bookings.records import LIVE_BOOKINGS
from cluster.control.bookings.sale import BookingRequest
from cluster.control.common.accounts import account_nanos
from cluster.control.devices import BLOCKS
from cluster.protocol.callers import OPERATOR
from tests.support.builders import after, gpu, model
from tests.support.world import AS_OPERATOR, BERLIN, MINUTE, MODELS

UNMEASURED = timedelta(seconds=40)
"""The changeover of a simulated model that has never loaded: 30 s to drain, 5 to load and 5 to stop and check."""


async def refusal(attempt, kind=Conflict):
    with pytest.raises(kind) as refused:
        await attempt
    return refused.value


async def devices(w, *bookings):
    return ["".join((await w.view(booking)).devices) for booking in bookings]


async def free(w, at, minutes=10, name="m"):
    found = await w.services.bookings.availability(name, None, after(minutes=at), timedelta(minutes=minutes), 0)
    return found.gpus, found.seat_tokens_per_s


@pytest.mark.parametrize("at", [None, 600])
async def test_of_200_racing_bookings_on_two_gpus_exactly_two_succeed(world, at):
    w = await world()
    outcomes = await asyncio.gather(*(w.book(at=at) for _ in range(200)), return_exceptions=True)
    assert sorted(o.devices for o in outcomes if not isinstance(o, Conflict)) == [["a"], ["b"]]


async def test_bookings_of_one_model_may_touch_and_other_models_leave_a_changeover(world):
    w = await world("a")
    await w.book(at=60)
    await w.book(at=70)
    opening = (await refusal(w.book("other", at=80))).next_available
    assert opening == after(minutes=80) + UNMEASURED
    await refusal(w.book("other", at=50))
    await w.book("other", at=49)
    await w.services.bookings.book(AS_OPERATOR, BookingRequest("acme", "other", timedelta(minutes=5), opening))


async def test_the_changeover_follows_the_measured_load_time(world):
    w = await world("a")
    w.load_s = 100
    await w.profile("other")
    await w.book(at=60)
    assert (await refusal(w.book("other", at=70))).next_available == after(minutes=70, seconds=30 + 150 + 5)


async def test_next_available_is_the_first_gap_that_is_long_enough(world):
    w = await world()
    for at, minutes in [(60, 60), (60, 30), (100, 100), (130, 20), (170, 100)]:
        await w.book(at=at, minutes=minutes)
    assert (await refusal(w.book(at=70, minutes=10))).next_available == after(minutes=90)
    assert (await refusal(w.book(at=70, minutes=20))).next_available == after(minutes=150)
    assert (await refusal(w.book(at=70, minutes=90))).next_available == after(minutes=200)
    assert (await refusal(w.book("pair", at=70))).next_available == after(minutes=270) + UNMEASURED


async def test_next_available_leaves_a_booking_that_is_still_loading_its_full_time(world):
    w = await world("a")
    await w.book()
    opening = (await refusal(w.book())).next_available
    await w.run(minutes=1)
    await w.services.bookings.book(AS_OPERATOR, BookingRequest("acme", "m", timedelta(minutes=5), opening))


async def test_a_booking_takes_the_cheapest_type_and_the_device_that_disturbs_least(world):
    fleet = [gpu("dear", type="H100"), gpu("a"), gpu("b"), gpu("c")]
    w = await world(fleet, [model("m"), model("other", gib=23)], prices={"gpu_hour": {"H100": "9", "default": "1"}})
    await w.run(20)
    assert sorted(w.engines) == ["m@dear", "other@a"]
    assert await devices(w, *[await w.book() for _ in range(4)]) == ["b", "c", "a", "dear"]


async def test_a_series_that_would_cost_more_than_was_quoted_is_refused_whole(world):
    w = await world([gpu("a"), gpu("dear", type="H100")], prices={"gpu_hour": {"H100": "7.20", "default": "3.60"}})
    await w.book(at=60 + 24 * 60)
    twice = {"at": 60, "repeat": Recurrence(BERLIN, set(range(7)), count=2)}
    refused = await refusal(w.book(**twice, max_price_nanos=30 * MINUTE - 1))
    assert (refused.code, "to 1.80" in str(refused), len(w.state[LIVE_BOOKINGS])) == ("price_too_high", True, 1)
    assert await devices(w, *(await w.book(**twice, max_price_nanos=30 * MINUTE)).occurrences) == ["a", "dear"]


async def test_a_type_can_be_asked_for_by_its_words(world):
    w = await world([gpu("a"), gpu("h", type="NVIDIA H100 PCIe")])
    assert (await w.book(gpu_type="h100")).devices == ["h"]
    await refusal(w.book(gpu_type="h100"))
    assert "These can: NVIDIA H100 PCIe, Simulated GPU" in str(await refusal(w.book(gpu_type="H10"), Invalid))


async def test_a_set_is_of_one_type_on_one_node(world):
    w = await world([gpu("x", node="far"), gpu("a"), gpu("y", type="other"), gpu("b"), gpu("c")])
    assert await devices(w, await w.book("pair", at=60), await w.book("pair", at=70)) == ["ab", "ab"]
    await refusal(w.book("pair", at=65))


async def test_what_cannot_be_served_cannot_be_booked(world):
    attached = ModelConfig(name="p", providers=[{"url": "http://127.0.0.1:1"}])
    w = await world("a", [*MODELS, model("huge", gib=30), model("pair", gpus=2), attached])
    assert "needs 30.0 GiB" in str(await refusal(w.book("huge")))
    assert "no bookable device" in str(await refusal(w.book("pair"), Invalid))
    assert "providers serve it" in str(await refusal(w.book("p", rate=1), Invalid))
    assert (await refusal(w.book(at=-2), Invalid)).code == "in_the_past"
    await refusal(w.book(keys=("key_1",)), NotFound)
    w.lost.add("a")
    await w.look()
    await refusal(w.book(), Unavailable)


async def test_a_booking_that_has_not_started_moves_to_make_room(world):
    w = await world()
    early, filler, late = await w.book(at=60), await w.book(at=70), await w.book(at=70)
    await w.services.bookings.cancel(AS_OPERATOR, filler.id)
    assert await devices(w, early, late) == ["a", "b"]
    long = await w.book(at=60, minutes=20)
    assert await devices(w, long, early, late) == ["a", "b", "b"]


async def test_moves_may_follow_one_another(world):
    w = await world()
    windows = [(60, 20), (70, 30), (90, 30), (132, 10), (125, 10)]
    others = [await w.book(at=at, minutes=minutes) for at, minutes in windows]
    assert await devices(w, *others) == list("abaab")
    assert await devices(w, await w.book(at=110, minutes=20), *others) in (list("bababa"), list("ababab"))


async def test_one_that_has_started_or_is_on_another_type_stays(world):
    w = await world([gpu("a"), gpu("h", type="H100")])
    await w.book(at=60, gpu_type="Simulated")
    await refusal(w.book(at=60, gpu_type="Simulated"))
    running = await w.active(minutes=30)
    await refusal(w.book(at=10, gpu_type=running.gpu_type))


async def test_seats_are_sold_by_the_speed_of_the_whole_batch(world):
    w = await world("a")
    await w.profile()
    assert await free(w, 60) == (1, 95)
    await w.book(at=60, rate=70)
    assert await free(w, 60) == (0, 76)
    await refusal(w.book(at=60, rate=77))
    await w.book(at=65, rate=10)
    assert await free(w, 60) == (0, 0)  # a third stream would slow the first seat to 58
    assert (await refusal(w.book(at=60, rate=1))).next_available == after(minutes=70)
    assert (await w.book(at=70, rate=45, streams=3)).price_nanos == 225_000_000


@pytest.mark.parametrize(
    ("seat", "most"), [((96, 1), "95 tokens/s"), ((48, 4), "47.5 tokens/s"), ((1, 5), "4 streams")]
)
async def test_a_seat_that_no_replica_could_keep_is_told_the_most(world, seat, most):
    w = await world()
    await w.profile()
    assert f"at most {most}" in str(await refusal(w.book(rate=seat[0], streams=seat[1])))


async def test_a_future_seat_keeps_a_place_for_its_replica(world):
    w = await world()
    await w.profile()
    seats = [await w.book(at=60, rate=10) for _ in range(3)]
    assert len(set(await devices(w, *seats))) == 1
    await w.book("other", at=60)
    await refusal(w.book(at=60))
    await w.book(at=60, rate=10)


async def test_seats_move_together_to_free_a_device(world):
    w = await world()
    await w.profile()
    fast, filler, slow = await w.book(at=60, rate=70), await w.book(at=60, rate=70), await w.book(at=60, rate=10)
    await w.services.bookings.cancel(AS_OPERATOR, filler.id)
    assert len(set(await devices(w, fast, slow))) == 2
    assert sorted(await devices(w, await w.book("other", at=60), fast, slow)) in (list("abb"), list("aab"))
    assert len(set(await devices(w, fast, slow))) == 1


async def test_asking_for_a_seat_has_the_model_profiled(world):
    w = await world()
    refused = await refusal(w.book(at=60, rate=10))
    assert (refused.code, await free(w, 60)) == ("not_profiled", (2, 0))
    while w.clock() < refused.next_available:
        await w.run(5)
    await w.book(at=60, rate=10)
    await w.run(minutes=6)
    await w.run(5)
    assert w.engines == {}
    await (await w.open()).book(at=600, rate=10)


async def test_availability_over_time(world):
    w = await world("abc")
    await w.book(at=30, minutes=30)
    await w.book("pair", at=45, minutes=30)
    found = await w.services.bookings.availability(None, None, None, timedelta(hours=2), 4)
    assert (found.gpus, [period.gpus for period in found.periods]) == (0, [2, 0, 1, 3])
    assert [(await free(w, at, name="pair"))[0] for at in (0, 50, 75)] == [2, 0, 2]


async def test_extending_takes_only_free_time_and_moves_what_it_can(world):
    w = await world()
    running, next_up = await w.active(), await w.book("other", at=30)
    blocker = await w.book(at=30)
    assert {*await devices(w, next_up, blocker)} == {"a", "b"}
    refused = await refusal(w.services.bookings.extend(AS_OPERATOR, running.id, timedelta(hours=1)))
    assert "can be extended by at most 19m" in str(refused)

    elsewhere = next(booking for booking in (next_up, blocker) if booking.devices != running.devices)
    await w.services.bookings.cancel(AS_OPERATOR, elsewhere.id)
    longer = await w.services.bookings.extend(AS_OPERATOR, running.id, timedelta(hours=1))
    assert (longer.end - running.end, longer.price_nanos, longer.devices) == (
        timedelta(hours=1),
        70 * MINUTE,
        running.devices,
    )
    await w.services.bookings.cancel(AS_OPERATOR, running.id)
    assert (
        await refusal(w.services.bookings.extend(AS_OPERATOR, running.id, timedelta(hours=1)))
    ).code == "booking_ended"


def test_a_series_keeps_its_time_on_the_wall_across_daylight_saving():
    starts = recurrence.occurrence_starts(
        datetime(2030, 3, 28, 8, tzinfo=UTC), Recurrence(BERLIN, range(5), until=date(2030, 4, 2))
    )
    assert [f"{start:%a %d %H:%M}" for start in starts] == [
        "Thu 28 08:00",
        "Fri 29 08:00",
        "Mon 01 07:00",
        "Tue 02 07:00",
    ]


@pytest.mark.parametrize(
    ("first", "repeat", "message"),
    [
        ("2030-03-29T02:30+01:00", Recurrence(BERLIN, range(7), count=5), "2030-03-31 02:30 does not exist"),
        ("2030-10-20T02:30+02:00", Recurrence(BERLIN, count=2), "2030-10-27 02:30 occurs twice"),
        ("2030-01-01T09:00Z", Recurrence(BERLIN, until=date(2029, 1, 1)), "no booking"),
        ("2030-01-01T09:00Z", Recurrence(BERLIN, range(7), until=date.max), "more than 366"),
    ],
)
def test_a_series_that_is_unclear_is_refused(first, repeat, message):
    with pytest.raises(Invalid, match=message):
        recurrence.occurrence_starts(datetime.fromisoformat(first), repeat)


async def test_a_series_is_booked_whole_or_not_at_all(world):
    w = await world("a")
    taken = [await w.book(at=60 + 1440 * day) for day in (1, 3)]
    refused = await refusal(w.book(at=60, repeat=Recurrence(BERLIN, range(7), count=5)))
    assert (refused.conflicts, len(w.state[LIVE_BOOKINGS])) == ([date(2030, 1, 2), date(2030, 1, 4)], 2)
    assert "2030-01-02, 2030-01-04" in str(refused)

    for booking in taken:
        await w.services.bookings.cancel(AS_OPERATOR, booking.id)
    first = await w.book(at=60, repeat=Recurrence(BERLIN, range(7), count=5))
    await w.services.bookings.cancel(AS_OPERATOR, first.occurrences[1].id)
    assert len(await w.services.bookings.find(OPERATOR, series=first.series, live=True)) == 4
    await w.services.bookings.cancel(AS_OPERATOR, first.occurrences[3].id, series=True)
    assert (w.state[LIVE_BOOKINGS], account_nanos(w.state, "acme", "held")) == ({}, 0)


async def test_a_quote_is_the_booking_that_would_be_made_and_holds_nothing(world):
    w = await world("a")
    request = BookingRequest("acme", "m", timedelta(minutes=10), after(hours=1), repeat=Recurrence(BERLIN, count=3))
    quote = await w.services.bookings.quote(OPERATOR, request)
    assert (quote.price_nanos, len(quote.occurrences), w.state[LIVE_BOOKINGS]) == (30 * MINUTE, 3, {})
    await w.services.bookings.book(AS_OPERATOR, request)
    await refusal(w.services.bookings.quote(OPERATOR, request))


async def test_maintenance_moves_what_it_can_and_names_the_rest(world):
    w = await world()
    movable, stuck, _ = await w.book(at=60), await w.book(at=90), await w.book(at=90)
    window = (("a",), after(minutes=50), timedelta(hours=1), "firmware")
    for dry_run in (True, False):
        assert w.state[BLOCKS] == {}
        block = await w.services.maintenance.schedule(AS_OPERATOR, *window, dry_run=dry_run)
        assert ([(b.id, b.devices) for b in block.moved], [b.id for b in block.affected]) == (
            [(movable.id, ["b"])],
            [stuck.id],
        )
    assert "has maintenance" in (await w.view(stuck)).at_risk
    assert (await refusal(w.book(at=60))).next_available == after(minutes=70)

    await w.services.maintenance.end(AS_OPERATOR, block.id)
    assert ((await w.view(stuck)).at_risk, (await w.book(at=60)).devices) == (None, ["a"])
    assert (await w.services.maintenance.schedule(AS_OPERATOR, ("node",), *window[1:])).devices == ["a", "b"]
    await refusal(w.services.maintenance.schedule(AS_OPERATOR, ("nowhere",), *window[1:]), NotFound)


async def test_a_series_that_is_asked_for_a_moment_late_keeps_its_time_of_day(world):
    w = await world()
    first = await w.book(at=-0.5, repeat=Recurrence(BERLIN, range(7), count=2))
    assert [booking.start for booking in first.occurrences] == [after(), after(days=1, seconds=-30)]
