"""Hosts' devices are sold and served like any others, within what their owners offer, and through cuts and restarts."""

import json
from dataclasses import replace

import pytest

from cluster.common.errors import Conflict, Invalid, Unavailable
from cluster.config.models import ModelConfig
from cluster.control.calendar import CalendarQuery
from cluster.control.common.host_offers import HOST_OFFERS
from cluster.control.hosts.records import HOSTS
from cluster.devices.node import cpu_of
from cluster.devices.simulated import simulated_gpu
from cluster.protocol.callers import OPERATOR
from cluster.protocol.host_offer import HostOffer
from cluster.protocol.hours import DAY_MINUTES, Hours
from cluster.protocol.models import Layers, ModelMetadata
from tests.support.builders import NOW, after, gpu, model
from tests.support.world import AS_OPERATOR, MODELS

ON_LAB = ["simulated-lab-0"]
HEAD = replace(cpu_of("node", bookable=False), memory_bytes=2**34)
UNTIL_TWO = Hours("UTC", tuple((day * DAY_MINUTES + 8 * 60, day * DAY_MINUTES + 14 * 60) for day in range(7)))
"""NOW is at noon."""


async def credited_s(w, booking):
    return sum(seconds for item, seconds in await w.lines(booking) if item == "downtime")


async def test_a_head_without_a_gpu_sells_those_of_a_host_and_routes_to_them_through_its_gateway(world):
    w = await world([HEAD])
    with pytest.raises(Invalid, match="no bookable device"):
        await w.book()
    host = await w.add()
    booking = await w.active()
    (replica,) = w.replicas()
    assert (booking.devices, replica.node, replica.host.name) == (ON_LAB, "node", "lab")
    assert w.ledger.plane.snapshot.nodes == {"node"}
    assert [one.id for one in host.news.bookings] == [booking.id]
    await w.run(minutes=11)
    assert ((await w.view(booking)).state, await credited_s(w, booking), host.news.bookings) == ("completed", 0, ())


async def test_own_devices_are_taken_first_and_only_they_are_lent_bare(world):
    w = await world("a", [model(min_replicas=0)])
    await w.add(devices=[replace(simulated_gpu("lab", "0"), memory_bytes=2**36)])
    w.ledger.plane.cluster.to_profile["m"] = "Simulated GPU", after(minutes=1)
    await w.look()
    assert list(w.engines) == ["m@a"]
    assert (await w.bare(at=60)).devices == ["a"]
    with pytest.raises(Conflict):
        await w.bare(at=60)


async def test_a_short_cut_sells_nothing_is_credited_and_costs_no_reload(world):
    w = await world([HEAD])
    host = await w.add()
    booking = await w.active()
    await host.cut()
    await w.look()
    assert (w.replicas(), (await w.services.hosts.get("lab")).state) == ((), "unreachable")
    with pytest.raises(Unavailable):
        await w.book(at=60)
    await w.run(20)
    await host.connect()
    await w.run(minutes=11)
    assert ((await w.view(booking)).state, host.starts) == ("completed", 1)
    assert 20 <= await credited_s(w, booking) <= 23


async def test_a_long_cut_moves_a_booking_and_its_engine_stops_when_the_host_is_back(world):
    w = await world([HEAD], [model(gib=20, min_replicas=0, idle_timeout="1m")])
    host = await w.add()
    booking = await w.active(minutes=30)
    await w.add("other")
    await host.cut()
    await w.run(29)
    assert (await w.view(booking)).devices == ON_LAB
    await w.run(20)
    moved = await w.view(booking)
    assert (moved.devices, moved.at_risk, (await w.services.hosts.get("lab")).state) == (
        ["simulated-other-0"],
        None,
        "lost",
    )
    await host.connect()
    await w.run(minutes=3)
    assert (host.engines, host.news.bookings) == ({}, ())


@pytest.mark.parametrize("trusted", [True, False])
async def test_a_booking_can_wait_for_a_host_that_is_switched_off(world, trusted):
    w = await world([HEAD])
    host = await w.add(trusted=trusted)
    await host.cut()
    await w.run(40)
    if not trusted:
        with pytest.raises(Invalid, match="no bookable device"):
            await w.book(at=60)
        return
    with pytest.raises(Unavailable, match="hosts are not connected"):
        await w.book(at=60)
    await w.wait(at=60, max_price_nanos=10**12)
    await host.connect()
    await w.run(10)
    await w.look()
    assert [booking.devices for booking in host.news.bookings] == [tuple(ON_LAB)]


async def test_spot_work_moves_soon_after_a_cut(world):
    w = await world([HEAD], [model()])
    assert w.ledger.plane.snapshot.settled
    host = await w.add()
    assert (w.engines["m@simulated-lab-0"].state, w.ledger.plane.snapshot.settled) == ("loading", True)
    await w.run(15)
    other = await w.add("other")
    await host.cut()
    for seconds, starts in ((4, 0), (2, 1)):
        await w.run(seconds)
        await w.look()
        assert other.starts == starts


@pytest.mark.parametrize("what", ["ledger", "driver", "everything"])
async def test_a_booking_and_its_engine_outlast_a_restart(world, what):
    w = await world([HEAD])
    host = await w.add()
    booking = await w.active()
    host.tunnel, tunnel = None, host.tunnel
    if what == "driver":
        w.restart_driver()
    else:
        await w.open(w.boot if what == "ledger" else None)
    await w.run(100 if what == "everything" else 5)
    assert len(w.replicas()) == (what != "everything")
    host.tunnel = tunnel
    await w.run(minutes=11)
    assert ((await w.view(booking)).state, host.starts) == ("completed", 1)
    # The world's gateway forgets its checks for the one second in which a new ledger has no routes.
    assert await credited_s(w, booking) in {"ledger": (0, 1), "driver": (0,), "everything": range(100, 160)}[what]


async def test_a_host_that_is_not_back_five_minutes_after_a_start_loses_its_bookings(world):
    w = await world([HEAD])
    host = await w.add()
    booking = await w.active(minutes=30)
    host.tunnel = None
    await w.open()
    for seconds, state in ((290, "active"), (20, "failed")):
        await w.run(seconds)
        assert (await w.view(booking)).state == state


async def test_a_host_whose_gateway_has_died_is_given_up(world):
    w = await world([HEAD])
    host = await w.add()
    booking = await w.active()
    host.tunnel, w.gateway = None, "successor"
    for _ in range(40):
        await w.run(1)
    assert ((await w.view(booking)).state, w.replicas()) == ("failed", ())


async def test_nothing_is_sold_outside_the_hours_and_they_extend_as_days_pass(world):
    w = await world([HEAD], capacity={"furthest_start": "90d"})
    await w.add(hours=UNTIL_TWO)
    assert (await w.services.hosts.get("lab")).hours == "Mon, Tue, Wed, Thu, Fri, Sat, Sun 08:00 to 14:00 in UTC"
    await w.book(at=100, minutes=20)
    with pytest.raises(Conflict) as refusal:
        await w.book(at=121)
    assert after(hours=20) < refusal.value.next_available < after(hours=20, minutes=10)
    page = json.loads(await w.services.calendar.page(OPERATOR, CalendarQuery(NOW, after(hours=12))))
    assert [claim["kind"] for claim in page["devices"][0]["claims"]] == ["gpu", "not_offered"]
    with pytest.raises(Unavailable, match="only 35 days ahead"):
        await w.book(at=36 * DAY_MINUTES)
    await w.run(days=2)
    await w.book(at=36 * DAY_MINUTES)


async def test_new_hours_move_what_can_move_and_credit_the_rest(world):
    w = await world([HEAD])
    host = await w.add()
    moves, stays = await w.book(at=180), await w.book(at=115)
    await w.add("other")
    await w.book("other", at=115)
    host.offer = HostOffer(hours=UNTIL_TWO)
    await w.run(10)
    assert (await w.view(moves)).devices == ["simulated-other-0"]
    assert "not on offer" in (await w.view(stays)).at_risk
    await w.run(minutes=130)
    assert 300 <= await credited_s(w, stays) <= 350
    assert host.engines == {}


async def test_a_pause_lets_an_active_booking_end_and_sells_nothing_until_it_is_over(world):
    w = await world([HEAD])
    host = await w.add()
    booking = await w.active()
    host.offer = HostOffer(state="paused")
    await w.look()
    with pytest.raises(Unavailable):
        await w.book(at=60)
    await w.run(minutes=12)
    assert ((await w.view(booking)).state, await credited_s(w, booking), host.engines) == ("completed", 0, {})
    host.offer = HostOffer()
    await w.look()
    await w.book(at=60)


async def test_a_device_that_its_owner_keeps_is_not_sold(world):
    w = await world([HEAD])
    await w.add(gpus=2)
    w.hosts["lab"].offer = HostOffer(devices=("simulated-lab-1",))
    await w.look()
    assert (await w.book(at=60)).devices == ["simulated-lab-1"]
    with pytest.raises(Conflict):
        await w.book(at=60)


async def test_a_host_that_leaves_is_removed_with_its_blocks(world):
    w = await world([HEAD])
    host = await w.add(state="leaving", hours=UNTIL_TWO)
    await host.cut()
    assert (w.state[HOSTS], w.state[HOST_OFFERS]) == ({}, {})


async def test_a_removal_does_what_its_preview_showed(world):
    w = await world([HEAD])
    await w.add(gpus=2)
    both = [await w.active(minutes=30), await w.active("other", minutes=30)]
    await w.add("other")
    shown = await w.services.hosts.preview_removal(OPERATOR, "lab")
    await w.services.hosts.remove(AS_OPERATOR, w.hosts.pop("lab").name, shown.confirmation)
    assert not [replica for one in MODELS for replica in w.replicas(one.name)]
    await w.run(15)
    states = {booking.id: (await w.view(booking)).state for booking in both}
    assert states == {shown.moved[0].id: "active", shown.affected[0].id: "failed"}


@pytest.mark.parametrize(
    ("config", "allows", "reason"),
    [
        (ModelConfig(name="m", source="/models/m"), ("local-paths",), "local path"),
        (model(engine_env={"A": "1"}), (), "--allow engine-env"),
    ],
)
async def test_a_model_that_a_host_cannot_or_may_not_run_is_neither_sold_nor_sent_there(world, config, allows, reason):
    w = await world([HEAD], [config])
    host = await w.add(allows=allows)
    with pytest.raises(Invalid, match=reason):
        await w.book()
    assert reason in w.ledger.plane.snapshot.routes["m"].problem
    assert not [call for call in host.calls if call.method != "retain"]


@pytest.mark.parametrize("form", ["safetensors", "gguf"])
async def test_a_gpu_without_vllm_is_sold_only_for_what_llama_cpp_serves(world, form):
    w = await world([HEAD], [ModelConfig(name="m", source="acme/m", min_replicas=0)])
    host = await w.add(devices=[gpu("GPU-1", "lab", kind="gpu"), cpu_of("lab", False)], has_vllm=False)
    host.metadata, host.cache = ModelMetadata(form, None, "Llama", 8192, 2**30, 2, (Layers(2, 2, 128),)), {}
    await w.run(5)
    if form == "safetensors":
        with pytest.raises(Invalid, match="has not installed vLLM"):
            await w.book()
        host.offer = HostOffer()
        await w.look()
    assert (await w.active()).devices == ["GPU-1"]


@pytest.mark.parametrize("own", [[HEAD], [HEAD, gpu("own", HEAD.node)]], ids=["real", "simulated"])
async def test_a_simulated_gpu_answers_for_a_real_model_only_in_a_simulated_cluster(world, own):
    w = await world(own, [ModelConfig(name="m", source="acme/m", min_replicas=0)])
    await w.add()
    await w.run(5)
    actual, real = w.ledger.plane.cluster.actual, ModelConfig(name="m", source="acme/m")
    for seen in (actual, actual.only({"lab"})):
        assert ("make up the answers" in (seen.refusal(real, "lab") or "")) == (own == [HEAD])
        assert seen.refusal(model(), "lab") is None
    if own == [HEAD]:
        with pytest.raises(Invalid, match="make up the answers"):
            await w.book()


async def test_a_model_leaves_the_cpu_for_a_gpu_that_joins_without_a_gap(world):
    w = await world([replace(HEAD, bookable=True)], [model()])
    await w.run(15)
    await w.run(15)
    assert list(w.engines) == ["m@cpu-node"]
    await w.add()
    for _ in range(20):
        await w.run(1)
        assert "ready" in [replica.state for replica in w.replicas()]
    assert list(w.engines) == ["m@simulated-lab-0"]


def as_rented(w):
    plane, target_state = w.ledger.plane, w.ledger.plane.target_state
    plane.target_state = lambda: replace(target_state(), rented=frozenset({"lab"}))


async def test_a_model_does_not_leave_the_cpu_for_a_rented_machine_that_it_would_then_keep(world):
    as_rented(w := await world([replace(HEAD, bookable=True)], [model(min_replicas=1)]))
    await w.run(30)
    await w.add()
    await w.run(15)
    await w.run(15)
    assert list(w.engines) == ["m@cpu-node"]


async def test_a_surplus_engine_on_a_rented_machine_is_routed_to_last(world):
    as_rented(w := await world("a", [model(gib=20, min_replicas=2)]))
    await w.add()
    await w.run(15)
    await w.run(15)
    assert (len(w.replicas()), w.ledger.plane.snapshot.routes["m"].rented) == (2, set())
    w.ledger.plane.config = w.config.model_copy(update={"models": (model(gib=20, max_replicas=2),)})
    await w.look()
    assert w.ledger.plane.snapshot.routes["m"].rented == {"m@simulated-lab-0"}


async def test_a_host_with_only_a_cpu_serves_a_booking(world):
    w = await world([HEAD])
    await w.add(devices=[cpu_of("lab", bookable=True)])
    assert (await w.active()).devices == ["cpu-lab"]


async def test_a_call_whose_poll_was_lost_on_its_way_comes_again(world):
    w = await world([HEAD], [model()])
    host = await w.add(state="paused")
    await w.ledger.tunnels.tell(["lab"], "retain", frozenset(), frozenset())
    lost = await w.ledger.tunnels.calls(host.tunnel, {call.id for call in host.calls})
    await host.turn()
    assert host.news.calls == lost.calls != ()


async def test_a_start_that_is_repeated_leaves_a_ready_engine_as_it_is(world):
    w = await world([HEAD], [model()])
    host = await w.add()
    await w.run(15)
    again = next(call for call in host.calls if call.method == "start")
    (status,) = (await w.ledger.tunnels.exchange([again], None)).hosts["lab"].report.devices
    assert [engine.state for engine in status.engines] == ["ready"]


async def test_a_damaged_note_of_a_hosts_engines_costs_only_a_reload(world, paths):
    w = await world([HEAD], [model()])
    host = await w.add()
    await w.run(15)
    (file,) = paths.host_engines.iterdir()
    file.write_bytes(b"damaged")
    await w.open()
    await w.run(15)
    await w.run(15)
    assert (host.starts, [replica.state for replica in w.replicas()]) == (2, ["ready"])


async def test_a_lost_host_stays_away_through_a_restart_of_the_ledger_and_returns_unchanged(world):
    w = await world([HEAD], [model()])
    host = await w.add()
    await w.run(15)
    for restarts in (False, True):
        await host.cut()
        await w.run(40)
        if restarts:
            await w.open(w.boot)
        assert w.engines == {}
        await host.connect()
        await w.look()
        assert ([replica.state for replica in w.replicas()], host.starts) == (["ready"], 1)


async def test_a_host_that_has_dropped_is_given_no_steps_that_could_only_fail(world, caplog):
    w = await world("", [model("m", gib=20, min_replicas=1), model("other", gib=20, min_replicas=0)])
    hosts = [await w.add(name) for name in ("lab", "den")]
    await w.run(seconds=15)
    for host in hosts:
        await host.cut()
    await w.services.models.change(AS_OPERATOR, "other", {"min_replicas": 1})
    await w.run(seconds=10)
    assert "Could not" not in caplog.text
    for host in hosts:
        await host.connect()
    await w.run(seconds=30)
    assert sorted(engine.spec.model.name for engine in w.engines.values()) == ["m", "other"]
