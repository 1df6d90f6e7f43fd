"""These tests check what becomes of bookings when their nodes die or are drained."""

from dataclasses import replace
from datetime import timedelta

import pytest

from cluster.common.errors import Conflict, NotFound, Unavailable
from cluster.control.common import sums
from cluster.control.common.accounts import account_nanos
from cluster.control.plane.integrity import violations
from cluster.protocol.callers import OPERATOR, ChangeContext
from tests.support.builders import gpu, model, run
from tests.support.world import AS_OPERATOR, MINUTE, World, booking_in

SECOND = MINUTE // 60
GAP = "Down: its device was out of service"


@pytest.fixture
def nodes(paths):
    async def open_world(*each, **keywords):
        """Each node is named by its devices: "ab" has a and b."""
        w = World(paths, [gpu(device, node) for node in each for device in node], **keywords)
        w.load_s = 2
        return await w.open()

    return open_world


async def downtime(w, booking):
    return [(line.text, line.seconds) for line in (await w.statement(booking)).lines if line.item == "downtime"]


async def places(w, *bookings):
    return ["".join((await w.view(booking)).devices) for booking in bookings]


async def test_a_booking_leaves_a_dead_node_and_each_device_earns_for_its_own_time(nodes):
    w = await nodes("a", "b")
    booking, earlier = await w.active(), await w.active("other", minutes=1)
    await w.run(100)
    served = (await w.view(booking)).charged_nanos
    w.dead.add("a")
    await w.look()
    assert (await w.view(booking)).waiting_for.startswith("It has moved to an equal device.")
    await w.run(60)
    view, ((cause, gap_s),) = await w.view(booking), await downtime(w, booking)
    assert (view.state, view.devices, view.end, view.at_risk, view.waiting_for) == (
        "active",
        ["b"],
        booking.end,
        None,
        None,
    )
    assert (list(w.engines), cause, gap_s > w.load_s) == (["m@b"], GAP, True)

    charged = (await w.services.bookings.cancel(AS_OPERATOR, booking.id)).charged_nanos
    earned = {
        g.group["device"]: g.booking_nanos
        for g in (await w.services.reports.earnings(sums.ReportQuery({}, ("device",)))).groups
    }
    assert (earned, charged) == ({"a": served, "b": MINUTE + charged - served}, served + (60 - gap_s) * SECOND)
    ended = [booking_in(w.ledger.plane.reader, b.id) for b in (booking, earlier)]
    assert violations(w.state, ended) == []
    assert "oversold" in violations(w.state, [replace(ended[0], left=()), ended[1]])[0]


async def test_the_gap_lasts_until_the_new_engine_has_passed_its_check(nodes):
    w = await nodes("a", "b")
    booking = await w.active()
    w.lost, w.check = {"a"}, None
    await w.look()
    await w.run(8)
    assert (w.engines["m@b"].state, "being checked" in (await w.view(booking)).waiting_for) == ("ready", True)
    w.check = "passed"
    await w.run(2)
    assert await downtime(w, booking) == [(GAP, 9)]


async def test_a_set_moves_whole_and_a_booking_for_later_makes_way(nodes):
    w = await nodes("ab", "cd", "e")
    pair, later = await w.active("pair"), await w.book(at=5)
    assert await places(w, pair, later) == ["ab", "c"]
    w.dead.add("ab")
    await w.look()
    await w.run(6)
    assert (await places(w, pair, later), await w.services.bookings.delayed()) == (["cd", "e"], [])


async def test_seats_go_to_a_warm_replica_as_far_as_they_fit(nodes):
    w = await nodes("a", "b", "c")
    await w.profile()
    small, large = await w.active(rate=40), await w.active(rate=40, streams=3)
    filler, host = await w.book("other"), await w.active(rate=40, streams=2)
    await w.services.bookings.cancel(AS_OPERATOR, filler.id)
    assert await places(w, small, large, host) == ["a", "a", "c"]
    w.dead.add("a")
    await w.look()
    await w.run(8)
    assert (await places(w, small, large), await w.services.bookings.delayed(), violations(w.state)) == (
        ["c", "b"],
        [],
        [],
    )
    assert (await downtime(w, small))[0][1] < (await downtime(w, large))[0][1]


async def test_with_only_a_silent_or_unequal_device_left_it_fails_and_pays_for_what_was_served(paths):
    w = await World(paths, [gpu("a", "a"), gpu("b", "b"), gpu("c", "c", type="Other GPU")]).open()
    w.load_s = 2
    booking = await w.active(gpu_type="Simulated")
    w.silent = {"a", "b"}
    await w.run(30)
    assert (await places(w, booking), await downtime(w, booking)) == (["a"], [])
    w.dead.add("a")
    await w.run(5)
    view = await w.view(booking)
    assert (view.state, view.charged_nanos, account_nanos(w.state, "acme", "held")) == ("failed", 30 * SECOND, 0)
    assert "no equal one was free" in view.reason
    assert [node.state for node in await w.services.nodes.all()] == ["lost", "unreachable", "ready"]


async def test_a_node_that_is_switched_off_for_its_maintenance_ends_no_booking(nodes):
    w = await nodes("a")
    booking = await w.active()
    await w.services.maintenance.schedule(AS_OPERATOR, ("a",), None, timedelta(minutes=5), None)
    w.lost.add("a")
    await w.run(2)
    view = await w.view(booking)
    assert (view.state, "under maintenance until" in view.waiting_for) == ("active", True)


async def test_a_node_that_returns_finds_what_could_not_be_placed_again(nodes):
    w = await nodes("ab", "c")
    first, second = await w.book(at=60), await w.book(at=60)
    w.dead.add("ab")
    await w.look()
    lost = await w.services.nodes.get("ab")
    assert ([d.state for d in lost.devices], [b.id for b in lost.stranded]) == (["lost", "lost"], [second.id])
    assert "out of service" in (await w.view(second)).at_risk
    w.dead.clear()
    await w.look()
    assert (await places(w, first, second), (await w.view(second)).at_risk) == (["c", "b"], None)


async def test_a_drain_moves_bookings_and_spot_engines(nodes):
    w = await nodes("ab", models=[model(gib=20, min_replicas=0), model("spot", gib=20, min_replicas=1)])
    active, later = await w.active(), await w.book(at=60)
    assert sorted(w.engines) == ["m@a", "spot@b"]
    w.devices += [gpu("c", "cd"), gpu("d", "cd")]
    await w.services.nodes.drain(AS_OPERATOR, "ab")
    await w.look()
    assert [reason.split()[:2] for reason in (await w.services.nodes.get("ab")).waiting_for] == [
        ["Engine", "m@a"],
        ["Engine", "spot@b"],
    ]
    await w.run(8)
    assert (await places(w, active, later), sorted(w.engines)) == (["c", "c"], ["m@c", "spot@d"])
    assert ((await w.services.nodes.get("ab")).state, await w.services.bookings.delayed()) == ("drained", [])
    assert [cause for cause, _ in await downtime(w, active)] == ["Down: it was moved off a node that was being drained"]


async def test_a_drain_waits_for_a_booking_that_has_nowhere_to_go(nodes):
    w = await nodes("a", "b")
    booking, neighbour = await w.active(), await w.book("other")
    await w.services.nodes.drain(AS_OPERATOR, "a")
    await w.run(6)
    node, view = await w.services.nodes.get("a"), await w.view(booking)
    assert (node.state, [booking.id in reason for reason in node.waiting_for]) == ("draining", [True])
    assert (w.engines["m@a"].state, view.at_risk, await downtime(w, booking)) == ("ready", None, [])
    with pytest.raises(Conflict, match="being taken out of service"):
        await w.services.bookings.extend(AS_OPERATOR, booking.id, timedelta(minutes=1))
    await w.services.bookings.cancel(AS_OPERATOR, neighbour.id)
    await w.run(5)
    await w.run(5)
    assert (await places(w, booking), (await w.services.nodes.get("a")).state) == (["b"], "drained")


async def test_a_drain_outlives_a_restart_covers_new_devices_and_is_undone(nodes):
    w = await nodes("a")
    booking, once = await w.book(at=60), ChangeContext(OPERATOR, "idempotency", "request")
    await w.services.nodes.drain(once, "a")
    w.devices.append(gpu("new", "a"))
    await w.open()
    assert ((await w.ledger.target_state()).blocked, await w.services.maintenance.all()) == ({"a", "new"}, [])
    assert "until further notice" in (await w.view(booking)).at_risk
    with pytest.raises(Unavailable, match="until further notice"):
        await w.book(at=600)
    with pytest.raises(NotFound):
        await w.services.nodes.drain(AS_OPERATOR, "new")
    await w.services.nodes.undo_drain(AS_OPERATOR, "a")
    await w.services.nodes.drain(once, "a")
    assert ((await w.view(booking)).at_risk, (await w.book(at=60)).devices) == (None, ["new"])


async def test_it_is_said_why_a_booking_or_a_replica_is_not_running(nodes):
    w = await nodes("a", models=[model(gib=20, min_replicas=0), model("spot", gib=20, min_replicas=1)])

    async def why():
        return (await w.services.models.all())[1].waiting_for

    await w.look()
    assert await why() == "It has 0 of its 1 min_replicas. Loading spot@a."
    await w.run(2)
    assert await why() is None
    booking, reasons = await w.book(), []
    while delayed := await w.services.bookings.delayed():
        reasons.append(delayed[0].waiting_for)
        await w.run(1)
    assert list(dict.fromkeys(reasons))[:4] == [
        "Other work is leaving its device.",
        "Its engine is about to start.",
        "Its model is loading.",
        "Its replica is being checked and made ready.",
    ]
    assert ((await w.view(booking)).waiting_for, "is booked" in await why()) == (None, True)
    w.lost.add("a")
    await w.look()
    assert "No device that can run it is in service" in await why()


async def test_late_usage_takes_no_more_than_the_balance_and_its_tokens_count(nodes):
    w = await nodes("a")
    await w.services.tenants.create(AS_OPERATOR, "paid", MINUTE + 250)
    await w.book(at=60, minutes=1, tenant="paid")
    await w.ship(*[run("paid", nanos=100)] * 4, run(nanos=1000))
    used = await w.usage(tenant="paid")
    assert (used.requests, used.output_tokens, used.charged_nanos, violations(w.state)) == (4, 20, 250, [])
    assert account_nanos(w.state, "acme", "spot") == 1000
