"""These tests check what the calendar shows of devices and their time, and to whom."""

import json
from datetime import datetime, timedelta

from cluster.control import calendar
from cluster.control.calendar import CalendarView
from cluster.protocol.callers import OPERATOR, Caller
from tests.support.builders import NOW, after, gpu
from tests.support.world import AS_ACME, AS_OPERATOR

RIVAL = Caller("rival-key", "rival")


async def page(w, caller=OPERATOR, start=0, end=600, **query):
    """Times are in minutes after NOW, here and in the claims."""
    found = json.loads(
        await w.services.calendar.page(
            caller, calendar.CalendarQuery(after(minutes=start), after(minutes=end), **query)
        )
    )
    CalendarView.model_validate(found)
    for claim in (claim for row in found["devices"] for claim in row["claims"]):
        for edge in ("start", "end"):
            claim[edge] = round((datetime.fromisoformat(claim[edge]) - NOW) / timedelta(minutes=1))
    return found


async def claims(w, *arguments, **keywords):
    return {row["id"]: row["claims"] for row in (await page(w, *arguments, **keywords))["devices"]}


async def windows(w, **keywords):
    return {device: [(c["start"], c["end"]) for c in its] for device, its in (await claims(w, **keywords)).items()}


async def test_a_tenant_sees_the_bookings_of_others_only_as_taken_whether_live_or_ended(world):
    w = await world("a")
    ended, coming = await w.book(at=10), await w.book("other", at=60)
    await w.run(minutes=30)
    taken = [{"kind": "gpu", "start": 10, "end": 20}, {"kind": "gpu", "start": 60, "end": 70}]
    known = [
        taken[0] | {"id": ended.id, "tenant": "acme", "model": "m", "state": "completed"},
        taken[1] | {"id": coming.id, "tenant": "acme", "model": "other", "state": "scheduled"},
    ]
    assert await claims(w, RIVAL) == {"a": taken}
    for caller in (OPERATOR, Caller("reader-key", is_reader=True), AS_ACME.caller):
        assert await claims(w, caller) == {"a": known}


async def test_a_seat_shows_its_share_of_the_slots_or_of_the_time_in_a_step(world):
    w = await world("a")
    await w.profile()
    await w.book(at=60, rate=20, streams=3)
    await w.book(at=120, rate=70)
    assert (await claims(w, RIVAL, start=30))["a"] == [
        {"kind": "seat", "start": 60, "end": 70, "share": 0.75},
        {"kind": "seat", "start": 120, "end": 130, "share": 0.5089},
    ]


async def test_only_what_overlaps_the_window_shows_and_a_changeover_does_not_count(world):
    w = await world("a")
    for at in (10, 20, 60, 70):
        await w.book(at=at)
    for _ in ("live", "ended"):
        assert await windows(w, start=20, end=60) == {"a": [(20, 30)]}
        assert await windows(w, start=19, end=61) == {"a": [(10, 20), (20, 30), (60, 70)]}
        await w.run(minutes=90)


async def test_a_cancelled_booking_shows_only_the_time_that_it_ran(world):
    w = await world("a")
    begun, unbegun = await w.book(at=10, minutes=30), await w.book(at=60)
    await w.run(minutes=15)
    for booking in (begun, unbegun):
        await w.services.bookings.cancel(AS_OPERATOR, booking.id)
    assert await windows(w) == {"a": [(10, 15)]}


async def test_a_booking_on_two_devices_is_on_both_rows(world):
    w = await world()
    await w.book("pair", at=10)
    for _ in ("live", "ended"):
        assert await windows(w) == {"a": [(10, 20)], "b": [(10, 20)]}
        await w.run(minutes=30)


async def test_a_booking_that_moved_shows_its_time_on_each_device(world):
    w = await world([gpu("a", "one"), gpu("b", "two")])
    await w.book(at=10, minutes=30)
    await w.run(minutes=20)
    w.dead.add("one")
    await w.look()
    assert [row["in_service"] for row in (await page(w))["devices"]] == [False, True]
    for _ in ("live", "ended"):
        assert await windows(w) == {"a": [(10, 20)], "b": [(20, 40)]}
        assert await windows(w, start=25) == {"a": [], "b": [(20, 40)]}
        assert await windows(w, end=15) == {"a": [(10, 20)], "b": []}
        await w.run(minutes=30)


async def test_the_reason_for_maintenance_is_the_operators_and_a_drain_fills_the_window(world):
    w = await world([gpu("a", "one"), gpu("b", "two")])
    block = await w.services.maintenance.schedule(
        AS_OPERATOR, ("a",), after(minutes=60), timedelta(hours=1), "New driver"
    )
    await w.services.nodes.drain(AS_OPERATOR, "two")
    maintenance, drain = {"kind": "maintenance", "start": 60, "end": 120}, {"kind": "drain", "start": 0, "end": 600}
    assert await claims(w, RIVAL) == {"a": [maintenance], "b": [drain]}
    assert await claims(w) == {"a": [maintenance | {"id": block.id, "reason": "New driver"}], "b": [drain]}


async def test_devices_are_found_by_every_word_and_paged_in_the_order_that_people_count_in(world):
    w = await world([gpu(f"gpu-{n}", f"node-{n}", type="Big H100" if n % 2 else "Small") for n in range(12, 0, -1)])

    async def found(**query):
        shown = await page(w, **query)
        assert shown["types"] == ["Big H100", "Small"]
        return shown["total"], [row["node"] for row in shown["devices"]]

    assert await found(offset=8, limit=3) == (12, ["node-9", "node-10", "node-11"])
    assert await found(search=" h100  NODE-1") == (2, ["node-1", "node-11"])
    assert await found(search="tpu") == (0, [])
    assert await found(offset=12) == (12, [])


async def test_a_crowded_row_has_its_earliest_claims_and_says_that_there_are_more(world, monkeypatch):
    monkeypatch.setattr(calendar, "MOST_CLAIMS", 2)
    w = await world("a")
    for at in (10, 20, 30):
        await w.book(at=at)
    for _ in range(4):  # as one after another ends
        assert await windows(w) == {"a": [(10, 20), (20, 30)]}
        assert [(await page(w, end=end))["devices"][0]["has_more"] for end in (30, 31)] == [False, True]
        await w.run(minutes=15)


async def test_a_whole_device_for_later_is_the_one_preferred_if_that_is_free(world):
    w = await world("abc")
    assert (await w.book(at=60, prefer_device="c")).devices == ["c"]
    assert (await w.book(at=65, prefer_device="c")).devices == ["a"]
    assert (await w.book(at=120, prefer_device="unknown")).devices == ["a"]


async def test_a_preference_neither_scatters_seats_nor_pushes_aside_what_runs_now(world):
    w = await world("ab")
    await w.profile()
    ((warm,),) = ([device.id for device in engine.spec.devices] for engine in w.engines.values())
    (empty,) = {"a", "b"} - {warm}
    assert (await w.book(at=60, rate=20, prefer_device=empty)).devices == [warm]
    assert (await w.book("other", prefer_device=warm)).devices == [empty]
