"""What `deploy` checks, and how one driver follows another."""

import shutil
import subprocess
from dataclasses import replace
from datetime import timedelta

import pytest

from cluster.common.clock import LedgerClock
from cluster.common.errors import Conflict, SlotbookError, Superseded
from cluster.config.schema import Config
from cluster.control.bookings.records import LIVE_BOOKINGS
from cluster.control.common.gateways import GatewayRegistry
from cluster.control.plane.deployment import RestartCheckpoint
from cluster.deploy import ray_internals, ray_nodes, requirements, state_dir
from cluster.protocol.heartbeat import Heartbeat, Peer
from cluster.protocol.reconcile import ReconcileStatus
from cluster.protocol.snapshot import SnapshotVersion
from cluster.runtime.owner import RuntimeOwner
from tests.support.builders import NOW, FakeClock, after, gpu
from tests.support.world import MODELS

SETTINGS = {
    "RAY_SERVE_THROUGHPUT_OPTIMIZED": "1",
    "RAY_SERVE_ENABLE_HA_PROXY": "1",
    "RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S": "1860",
    "RAY_SERVE_HAPROXY_TIMEOUT_SERVER_S": "1810",
    "RAY_AUTH_MODE": "token",
}
FIT = requirements.NodeReport("head", "1.0", SETTINGS | {"RAY_worker_niceness": "0"}, sees_state_dir=False)
IN_BUCKET, IN_FOLDER = Config(ledger={"url": "s3://logs"}), Config(cluster={"state_dir": "/mnt/slotbook"})


@pytest.mark.parametrize(
    ("config", "changes", "said"),
    [
        (Config(), {}, "Name a bucket in ledger.url"),
        (IN_FOLDER, {}, "worker does not see the head's cluster.state_dir"),
        (IN_BUCKET, {"release": None}, "worker has no Slotbook"),
        (IN_BUCKET, {"release": "0.9"}, "worker has Slotbook 0.9 in the environment that Ray runs in. Install 1.0"),
    ],
)
def test_what_a_cluster_lacks_is_named(config, changes, said):
    (missing,) = requirements.missing(
        [replace(FIT, sees_state_dir=True), replace(FIT, host="worker", **changes)], "1.0", config
    )
    assert said in missing


@pytest.mark.parametrize("name", ray_internals.ADVISED_SETTINGS)
def test_a_setting_that_is_missing_is_only_a_warning(name):
    reports = [FIT, replace(FIT, host="worker", settings={k: v for k, v in FIT.settings.items() if k != name})]
    (warning,) = ray_nodes.cluster_warnings(reports, IN_BUCKET)
    assert (f"Start Ray with {name}=" in warning, warning.endswith("on worker.")) == (True, True)
    assert requirements.missing(reports, "1.0", IN_BUCKET) == []


async def test_an_earlier_driver_is_refused_even_by_actors_that_have_restarted(world, paths, request):
    w = await world()
    first, second = [(await w.ledger.session.take_over(w.config, None)).term for _ in range(2)]
    await RuntimeOwner(gpu("a"), own := replace(paths, node="worker"), None).call_fenced(second, "report")
    request.addfinalizer(lambda: shutil.rmtree(own.run))
    await w.open(w.boot)
    for actor, method in ((w.ledger, "target_state"), (RuntimeOwner(gpu("a"), own, None), "report")):
        with pytest.raises(Superseded):
            await actor.call_fenced(first, method)
        assert await actor.call_fenced(second, method)


async def test_a_configuration_that_is_refused_changes_nothing(world):
    w = await world()
    term = (await w.ledger.session.take_over(w.config, None)).term
    await w.book("m", at=600)
    for changes, kind, said in [
        ({"models": MODELS[1:]}, Conflict, "cannot be removed under booking"),
        ({"cluster": {"port": 9000}, "ledger": {"url": "s3://logs"}}, SlotbookError, "cluster.port and ledger cannot"),
        ({"webhooks": [{"url": "http://127.0.0.1:9", "secret_env": "NOT_SET"}]}, SlotbookError, "NOT_SET"),
    ]:
        config = Config(**{"models": MODELS, "capacity": {"gpus_at_once": 1}} | changes)
        with pytest.raises(kind, match=said):  # An upgrade must be refused before it replaces the ledger.
            await w.ledger.session.models_before(config)
        with pytest.raises(kind, match=said):
            await w.ledger.session.take_over(config, None)
    assert list((await w.ledger.call_fenced(term, "target_state")).models) == ["m", "other", "pair"]
    assert (await w.services.capacity.get()).gpus_at_once is None


async def test_a_ledger_that_restarts_with_no_driver_has_the_last_configuration_and_routes_and_says_so(world):
    w = await world()
    await w.ledger.session.take_over(Config(models=MODELS[:1]), None)
    await w.active("m")
    ledger = type(w.ledger)(w.config, w.paths, w.boot, w.clock)
    await ledger.close()
    routes = (await ledger.watch(None)).routes
    assert {name: [replica.state for replica in route.replicas] for name, route in routes.items()} == {"m": ["ready"]}
    assert await ledger.plane.services.devices.faults() == []
    w.clock.advance(seconds=11)
    assert "No driver is running" in (await ledger.plane.services.devices.faults())[0]


async def test_a_checkpoint_that_would_follow_the_last_too_soon_is_saved_after_a_pause(world):
    w = await world()
    await w.ledger.session.take_over(w.config, None)
    await w.look()
    w.lost = {"a"}
    for pause_s, state in ((0, "ready"), (1, "lost")):
        w.clock.advance(seconds=pause_s)
        await w.look()
        assert RestartCheckpoint.find(w.paths, w.boot).actual.by_id["a"].state == state


async def test_a_new_cluster_awaits_the_devices_that_are_booked(world):
    w = await world()
    (device,) = (await w.book("m", at=600)).devices
    ledger = type(w.ledger)(w.config, w.paths, replace(w.boot, id="another"), w.clock)
    await ledger.close()
    (awaited,) = (await ledger.session.take_over(w.config, None)).observed.devices
    assert (awaited.device.id, awaited.state, awaited.owner) == (device, "unreachable", "")


async def test_devices_that_are_being_given_back_go_off_sale_unless_they_are_booked(world):
    w = await world("abc")
    (booked,) = (await w.book("m", at=600)).devices
    await w.ledger.session.withhold_and_get_demand(frozenset("abc"), ())
    assert (await w.ledger.target_state()).blocked == set("abc") - {booked}
    assert (await w.book("m", at=900)).devices == [booked]
    with pytest.raises(Conflict):
        await w.book("other", at=900)


async def test_a_model_stops_wanting_gpus_as_soon_as_it_has_been_given_one(world):
    w = await world()
    await w.active("m")
    seen, wanted = await w.services.devices.actual_state(), []
    loading = tuple(replace(d, engines=tuple(replace(e, state="loading") for e in d.engines)) for d in seen.devices)
    for observed, lacking in ((seen, {"m": 1}), (seen, {}), (replace(seen, devices=loading), {})):
        await w.ledger.observe(observed, ReconcileStatus(lacking=lacking))
        wanted.append((await w.ledger.session.withhold_and_get_demand(frozenset(), ())).for_queues)
    assert wanted == [{"m": 1}, {"m": 1}, {}]


def test_a_node_keeps_the_ledgers_time_whatever_its_own_clock_says():
    (own := FakeClock()).advance(days=-3)
    (clock := LedgerClock(own)).follow(NOW)
    own.advance(seconds=5)
    clock.follow(after(seconds=1), in_transit_s=4)
    clock.follow(after(seconds=5) - timedelta(milliseconds=100))
    assert clock() == after(seconds=5)


@pytest.mark.parametrize("wrong_by_s", [-90, -2, 7, 40 * 86400])
def test_a_wrong_clock_is_corrected_by_a_ledger_that_only_answers_slowly(wrong_by_s):
    (own := FakeClock()).advance(seconds=wrong_by_s)
    (clock := LedgerClock(own)).follow(NOW, in_transit_s=4)
    assert clock() == NOW


async def test_the_gap_of_a_booking_runs_from_its_gateways_last_report(world):
    w = await world()
    booking, seen = await w.active("m"), await w.services.devices.actual_state()
    await w.run(5)
    last_heard = w.clock()
    for _ in range(20):
        w.clock.advance(seconds=1)
        await w.ledger.observe(seen, ReconcileStatus())
    assert [outage.start for outage in w.state[LIVE_BOOKINGS][booking.id].outages] == [last_heard]


async def test_no_driver_takes_over_what_is_being_removed(world):
    w = await world()
    term = (await w.ledger.session.take_over(w.config, None)).term
    await w.ledger.begin_removal()
    with pytest.raises(SlotbookError, match="Let `slotbook undeploy` finish"):
        await w.ledger.session.take_over(w.config, None)
    with pytest.raises(Superseded):
        await w.ledger.call_fenced(term, "check_term")


def test_a_gateway_that_is_overdue_stays_a_peer_while_its_lease_lasts_and_its_node_is_in_use():
    gateways = GatewayRegistry("life")
    gateways.record_heartbeat(
        Heartbeat("g", SnapshotVersion("life", 1), node="one", peer=Peer("g", "one", "http://one")), NOW
    )

    def overdue(seconds, in_use=("one",)):
        return [peer.overdue for peer in gateways.peers(after(seconds=seconds), in_use).values()]

    assert [overdue(2), overdue(3), overdue(59), overdue(60)] == [[False], [True], [True], []]
    assert [overdue(2, ()), overdue(3, ())] == [[False], []]


def test_the_run_folder_is_locked_against_cleaners(paths):
    with state_dir.run_folder(paths):
        assert subprocess.run(["flock", "--nonblock", paths.run, "true"]).returncode == 1
