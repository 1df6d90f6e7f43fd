"""The reason that is given for a wait or a refusal is the real one, and a changeover is shown."""

import json
from datetime import timedelta

import pytest

from cluster.common.errors import Conflict
from cluster.control import calendar
from cluster.control.models.views import model_waiting_for
from cluster.protocol.callers import OPERATOR, Caller
from cluster.protocol.reconcile import ReconcileStatus
from tests.support.builders import actual_state, after, engine, gpu, model, target_state
from tests.support.world import AS_OPERATOR, MODELS

A, COLD, BUSY = gpu("a"), model("cold", gib=20, min_replicas=0), model("busy", gib=20, min_replicas=0)


@pytest.mark.parametrize(
    ("engines", "keys", "reason"),
    [
        ([engine(BUSY, A)], {}, "It is waiting for room on a device, beside or in place of busy."),
        ([engine(COLD, A, state="loading")], {}, "Loading cold@a."),
        ([], {"blocked": frozenset("a")}, "Every device for it is under maintenance."),
        ([], {"blocked": frozenset("a"), "drained": frozenset("a")}, "Every device for it is drained."),
        ([], {"starts_refusal": "No more starts."}, "No more starts."),
    ],
)
def test_a_model_that_is_to_load_on_demand_says_what_it_waits_for(engines, keys, reason):
    def why(**demand):
        return model_waiting_for(
            COLD, target_state(COLD, BUSY, **keys, **demand), actual_state([A], engines, [COLD]), ReconcileStatus()
        )

    assert (why(), why(waiting_s={"cold": 3})) == (None, f"Requests are waiting for it to load. {reason}")


async def test_a_drain_is_not_called_maintenance(world):
    w = await world("a", [model()])
    await w.run(15)
    await w.services.nodes.drain(AS_OPERATOR, "node")
    for _ in range(4):
        await w.run(20)
    (view,), (device,) = await w.services.models.all(), await w.services.devices.all()
    assert view.problem == "m takes no spot requests while every device for it is drained."
    assert (view.waiting_for.endswith("Every device for it is drained."), device.drained) == (True, True)
    assert [step for step in w.steps if "maintenance" in step] == []


async def test_the_end_of_a_booking_is_not_held_out_for_a_device_that_is_under_maintenance(world):
    w = await world("a", [model()])
    await w.active()
    await w.services.maintenance.schedule(AS_OPERATOR, ("a",), None, timedelta(days=5), None)
    await w.run(60)
    (view,) = await w.services.models.all()
    assert view.problem == "m takes no spot requests while every device for it is under maintenance."


async def test_a_changeover_shows_on_the_calendar_on_its_device_and_in_a_refusal(world):
    w = await world("a")
    first, _ = await w.book(at=60), await w.book(at=70)
    (row,) = json.loads(
        await w.services.calendar.page(Caller("k", "rival"), calendar.CalendarQuery(after(), after(hours=2)))
    )["devices"]
    assert first.changeover_start == after(minutes=60, seconds=-40)
    assert row["changeovers"] == [{"start": "2030-01-01T12:59:20Z", "end": "2030-01-01T13:00:00Z"}]

    for at, is_for_a_changeover in ((50, True), (80, True), (65, False)):
        with pytest.raises(Conflict) as refused:
            await w.book("other", at=at)
        assert ("changeover" in refused.value.message) == is_for_a_changeover

    for seconds, is_changeover in ((59 * 60, False), (30, True), (60, False)):
        await w.run(seconds)
        assert [device.changeover for device in await w.services.devices.all()] == [is_changeover]


async def test_only_what_can_be_booked_is_offered(world):
    theirs = {"name": "theirs", "providers": [{"url": "http://127.0.0.1:1"}]}
    ours = {"name": "ours", "providers": [{"url": "http://127.0.0.1:2", "exclusive": True}]}
    w = await world("a", [MODELS[0], model("embeds", task="embed", min_replicas=0), theirs, ours])
    offers = {offer.model: (offer.gpu, offer.seat) for offer in await w.services.bookings.offers(OPERATOR)}
    assert offers == {"m": ([A.type], [A.type]), "embeds": ([A.type], []), "ours": ([], ["provider"])}
    assert [offer.model for offer in await w.services.bookings.offers(Caller("k", "acme", models=frozenset("m")))] == [
        "m"
    ]


async def test_a_page_of_bookings_goes_on_after_its_last_even_if_that_has_moved(world):
    w = await world([gpu("a", "one"), gpu("b", "two"), gpu("c", "three")])
    first, second = await w.book(at=1, prefer_device="a"), await w.book(at=2, prefer_device="b")
    await w.run(minutes=3)
    w.dead.add("one")
    await w.look()
    page = await w.services.bookings.upcoming(OPERATOR, None, None, after(days=1), first.id, 50)
    assert ((await w.view(first)).devices, [booking.id for booking in page]) == (["c"], [second.id])
