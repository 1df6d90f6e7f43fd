"""Rents from a cloud in memory, with the real ledger and plan on a fake clock."""

import os
import random
from datetime import timedelta
from decimal import Decimal
from itertools import pairwise
from unittest import mock

import pytest

from cluster.common.errors import Conflict, Invalid, NotFound, Unavailable
from cluster.control.common import sums
from cluster.control.hosts.records import HOSTS
from cluster.control.rentals.records import RENTALS
from cluster.control.rentals.renter import Renter
from cluster.protocol.booking import Seat
from cluster.protocol.callers import OPERATOR
from cluster.protocol.hosts import HostToken
from tests.support.builders import NOW, actual_state, after, gpu, model, run
from tests.support.renting import CPU, FLAVOR, Machine, RentingWorld
from tests.support.world import AS_OPERATOR, MODELS, PAIR, PRICES

TWO = FLAVOR | {"name": "pair", "gpus": 2, "hour_price": "2.40"}
MINUTE = 20_000_000
"""A minute of the small flavor costs this many nanos."""


async def queued(paths, faults=(), **keys):
    """Returns a world with no GPU of its own, in which a queue has just lasted long enough."""
    world = await RentingWorld(paths, [CPU], **keys).open()
    world.cloud.faults, world.queued = list(faults), {"m"}
    await world.run(60)
    return world


async def serving(paths, **keys):
    world = await queued(paths, **keys)
    await world.run(minutes=2)
    (engine,) = world.engines.values()
    world.queued, world.running = set(), {"m"}
    await world.ship(run(replica=engine.spec.id, at=world.clock()))
    return world, world.rentals[0].host


async def rent_of(world, *by, **only):
    report = await world.services.reports.earnings(sums.ReportQuery(only, by))
    return {tuple(g.group.values()): g.rent_nanos for g in report.groups if g.rent_nanos} if by else report.rent_nanos


async def test_a_queue_gets_one_machine_which_stays_while_it_works_and_ends_when_idle(paths):
    world, host = await serving(paths)
    assert (world.state[HOSTS][host].share_percent, world.state[HOSTS][host].is_single_use) == (0, True)
    await world.run(minutes=30, step_s=300)
    assert [machine.name for machine in world.cloud.live] == [host]
    assert await rent_of(world) == 32 * MINUTE
    world.running = set()
    await world.run(minutes=18, step_s=60)
    assert (world.cloud.live, world.reasons, host in world.state[HOSTS]) == ([], ["it was idle"], False)
    (machine,) = world.cloud.machines
    cost = -((machine.started_at - machine.ends_at) // timedelta(minutes=1)) * MINUTE
    assert await rent_of(world, "day", "node", "device") == {("2030-01-01", host, ""): cost}
    assert (await rent_of(world, node=host), await rent_of(world, node="node")) == (cost, 0)
    log = b"".join(file.read_bytes() for file in paths.ledger.glob("*.record"))
    assert host.encode() in log and HostToken.parse(machine.token).secret.encode() not in log
    await world.run(minutes=60, step_s=3600)
    assert (await world.services.reports.earnings(sums.ReportQuery({"node": host}))).known_s < 50 * 60


async def test_slotbooks_own_checks_do_not_keep_a_machine(paths):
    world, _ = await serving(paths, models=[model(min_replicas=0, idle_timeout="1h")])
    await world.run(20)
    world.running = set()
    for minute in range(17):
        assert world.reasons == [None] or minute >= 15
        world.checked = {"m"} if minute % 5 == 0 else set()
        await world.run(minutes=1)
    assert world.reasons == ["it was idle"]


async def test_only_a_min_replicas_that_is_written_rents_or_keeps_a_machine(paths):
    world = await RentingWorld(paths, [CPU], models=[model(), model("kept", min_replicas=1, gib=23)]).open()
    await world.run(minutes=3)
    assert [rental.terms.why for rental in world.rentals] == ["kept needs another engine"]
    assert [engine.spec.model.name for engine in world.engines.values()] == ["kept"]
    assert "a machine may be rented" in world.ledger.plane.snapshot.routes["m"].problem
    world.queued = {"m"}
    await world.run(minutes=3)
    world.queued = set()
    await world.run(minutes=20, step_s=240)
    await world.run(60)
    assert (world.reasons, len(world.cloud.live)) == ([None, "nobody used it"], 1)


async def test_a_booking_rents_nothing_for_an_engine_that_only_the_default_keeps(paths):
    world = await RentingWorld(paths, models=[model(gib=20, prices=PRICES), MODELS[1]]).open()
    await world.book("other", at=20)
    await world.run(minutes=25, step_s=120)
    assert not world.cloud.asked


async def test_a_booking_whose_machine_dies_gets_another_at_once_but_a_second_death_waits(paths):
    world, _ = await serving(paths)
    booking, world.running = await world.book(at=14, minutes=60), set()
    world.cloud.live[0].ends_at = world.clock()
    await world.run(minutes=13, step_s=30)
    assert ((view := await world.view(booking)).state, view.devices) == ("active", [f"{world.cloud.asked[1]}-0"])
    world.cloud.live[0].ends_at, world.queued = world.clock(), {"m"}
    await world.run(minutes=3, step_s=30)
    assert ((await world.view(booking)).state, len(world.cloud.asked)) == ("failed", 2)
    assert "its machine had stopped. The next try" in world.unmet


async def test_a_refused_tenant_is_told_what_an_entry_needs_to_get_a_machine(paths):
    world = await RentingWorld(paths, [CPU]).open()
    for terms, advice in (({}, "leaves over 15m to wait, a machine"), ({"at": 16}, "on the waitlist, a machine")):
        with pytest.raises(Unavailable, match=advice):
            await world.book(**terms)
    with pytest.raises(Invalid, match="no bookable device"):
        await world.book(at=16, minutes=230)


async def test_other_commands_do_not_take_the_machines_of_the_last_for_stopped(paths):
    world, host = await serving(paths)
    other = world.config.rent.commands.model_copy(update={"list": ("another-cloud",)})
    world.configure(rent=world.config.rent.model_copy(update={"commands": other}))
    await world.open()
    await world.run(20)
    assert f"{host} may still run" in (await world.services.devices.faults())[0]


async def test_a_device_is_not_sold_before_its_timeout_is_on_the_calendar(paths):
    world = await queued(paths)
    joined = actual_state([CPU, gpu("new", world.cloud.asked[0])], fetched=world.config.models)
    world.ledger.plane.cluster.actual = joined
    with pytest.raises(Unavailable):
        await world.book(at=300)


async def test_a_brief_queue_or_one_that_our_own_gpu_can_serve_rents_nothing(paths):
    world = await RentingWorld(paths).open()
    world.queued, world.running = {"m"}, {"m"}
    await world.run(minutes=2)
    world.queued = {"other"}
    await world.run(15, step_s=5)
    world.queued = set()
    await world.run(minutes=2)
    assert not world.cloud.asked


@pytest.mark.parametrize(
    ("unsuited", "rent"),
    [
        (model(gib=30, min_replicas=0), {}),
        (model(gpus=2, min_replicas=0), {}),
        (model(min_replicas=0, engine_env={"A": "b"}), {}),
        (model(min_replicas=0), {"flavors": [FLAVOR | {"gpu_type": "L4"}]}),
    ],
)
async def test_nothing_is_rented_that_could_not_run_the_model(paths, unsuited, rent):
    world = await queued(paths, models=[unsuited], rent=rent)
    assert (world.cloud.asked, world.unmet) == ([], "No flavor could serve it.")


async def test_an_untrusted_machine_is_rented_only_for_those_who_have_opted_in(paths):
    world = await queued(paths, rent={"trusted": False})
    with pytest.raises(Invalid, match="no bookable device"):
        await world.wait(at=20, max_price_nanos=10**12)
    assert not world.cloud.asked
    world.has_opted_in = True
    await world.run(60)
    assert not world.state[HOSTS][world.cloud.asked[0]].trusted


async def test_the_cheapest_flavor_that_suits_is_rented_and_its_gpus_are_shared_out(paths):
    world = await RentingWorld(paths, [CPU], rent={"flavors": [TWO, FLAVOR], "max_machines": 9}).open()
    world.queued = {"m", PAIR.name}
    await world.run(minutes=5)
    assert sorted(machine.flavor for machine in world.cloud.machines) == ["pair", "small"]


async def test_an_entry_of_the_waitlist_is_booked_on_a_machine_that_is_rented_shortly_before(paths):
    world = await RentingWorld(paths).open()
    await world.book("other", at=50, minutes=120)
    with pytest.raises(Conflict, match="a machine may be rented"):
        await world.book(at=60)
    entry = await world.wait(at=60, minutes=30)
    await world.run(minutes=29, step_s=29 * 60)
    assert not world.cloud.asked
    await world.run(minutes=36, step_s=60)
    booking = await world.services.bookings.get(OPERATOR, entry.id.replace("wait_", "bk_"))
    assert (booking.state, booking.devices) == ("active", [f"{world.cloud.asked[0]}-0"])
    with pytest.raises(Conflict, match=booking.id):
        await world.services.rentals.end(AS_OPERATOR, world.cloud.asked[0])
    await world.run(minutes=50, step_s=120)
    assert ((await world.view(booking)).state, world.reasons, world.cloud.live) == ("completed", ["it was idle"], [])


@pytest.mark.parametrize(
    ("terms", "refusal"),
    [
        ({"at": 20, "minutes": 224}, "rent.timeout"),
        ({"at": 10}, "rent.join_within"),
        ({"at": 20, "max_price_nanos": 1}, "No flavor"),
    ],
)
async def test_nothing_is_rented_for_an_entry_that_could_not_be_booked_there(paths, terms, refusal):
    world = await RentingWorld(paths, [CPU]).open()
    await world.wait(**{"max_price_nanos": 10**12} | terms)
    await world.run(60)
    assert not world.cloud.asked and refusal in world.unmet


async def test_a_model_that_no_flavor_suits_is_refused_as_before(paths):
    world = await RentingWorld(paths, [CPU]).open()
    with pytest.raises(Invalid, match="no bookable device"):
        await world.wait(PAIR.name, at=20, max_price_nanos=10**12)


async def test_a_seat_waits_for_the_profile_of_its_rented_gpu(paths):
    world = await RentingWorld(paths, [CPU]).open()
    await world.wait(at=20, seat=Seat(10, 1), max_price_nanos=10**12)
    await world.run(minutes=21, step_s=30)
    assert [booking.is_active for booking in world.ledger.plane.target_state().bookings] == [True]


async def test_a_booking_that_has_lost_its_device_moves_to_a_rented_one(paths):
    world = await RentingWorld(paths, ["a", CPU]).open()
    booking = await world.book(at=20)
    world.lost = {"a"}
    await world.run(minutes=21)
    assert ((view := await world.view(booking)).state, view.devices) == ("active", [f"{world.cloud.asked[0]}-0"])


async def test_a_machine_waits_for_an_engine_that_a_booking_evicts_and_ends_once_that_can_go_back(paths):
    world = await RentingWorld(paths, models=[model(gib=20, min_replicas=1, prices=PRICES), MODELS[1]]).open()
    await world.book("other", at=29, minutes=30)
    await world.run(minutes=55, step_s=60)
    assert world.reasons == [None] and f"m@{world.cloud.asked[0]}-0" in world.engines
    await world.run(minutes=30, step_s=60)
    assert (len(world.cloud.asked), world.cloud.live, world.engines["m@a"].state) == (1, [], "ready")


async def test_no_booking_passes_the_timeout_and_the_machine_is_drained_before_it(paths):
    world, _ = await serving(paths, rent={"timeout": "40m"})
    with pytest.raises(Unavailable):
        await world.book(at=30, minutes=11)
    booking = await world.book(at=30, minutes=9)
    with pytest.raises(Conflict):
        await world.services.bookings.extend(AS_OPERATOR, booking.id, timedelta(minutes=2))
    await world.run(minutes=33, step_s=60)
    await world.run(minutes=5, step_s=5)
    (machine,) = world.cloud.machines
    assert ((await world.view(booking)).state, world.reasons) == ("completed", ["its timeout is near"])
    assert machine.ends_at < machine.started_at + timedelta(minutes=40)


async def test_a_lost_reply_starts_no_second_machine(paths):
    world, _ = await serving(paths, faults=["lost"])
    assert len(world.cloud.asked) == 1


@pytest.mark.parametrize(
    ("fault", "minutes"), [("refused", [1, 5, 15]), ("unsent", [30, 75, 255]), ("broken", [30, 75, 255])]
)
async def test_each_failed_launch_waits_longer_and_a_change_of_settings_tries_again(paths, fault, minutes):
    world = await queued(paths, faults=[fault] * 4)
    await world.run(minutes=sum(minutes) + 25, step_s=300 if fault != "refused" else 60)
    starts = [rental.begun_at for rental in world.rentals]
    assert [(b - a) // timedelta(minutes=1) for a, b in pairwise(starts)] == minutes
    assert not world.cloud.live and "The next try is at" in world.unmet
    assert (await rent_of(world) == 0) == (fault == "refused")
    world.configure(rent=world.config.rent.model_copy(update={"max_machines": 3}))
    await world.run(40)
    assert len(world.cloud.live) == 1


async def test_a_machine_that_does_not_meet_its_need_is_not_rented_again_at_once(paths):
    world = await queued(paths)
    world.check = "failed"
    with mock.patch.object(world, "_obey"):
        await world.run(minutes=25, step_s=60)
    assert (world.reasons, world.cloud.live) == (["nobody used it"], [])
    await world.open(world.boot)
    await world.run(minutes=2)
    assert "nobody used it. The next try" in world.unmet


async def test_a_tenant_cannot_waste_a_machine_with_each_entry_that_it_withdraws(paths):
    world = await RentingWorld(paths, [CPU]).open()
    for minutes in (0, 20):
        entry = await world.wait(at=minutes + 20, max_price_nanos=10**12)
        await world.run(20)
        await world.services.waitlist.withdraw(AS_OPERATOR, entry.id)
        await world.run(minutes=19, step_s=60)
    assert world.reasons == ["nobody used it"]


@pytest.mark.parametrize("was_sent", [False, True])
async def test_a_crash_around_the_call_never_asks_twice(paths, was_sent):
    async def dies(renter, rental, token):
        if was_sent:
            await world.cloud.start(rental.host, "small", timedelta(hours=4), str(token))

    world = await RentingWorld(paths, [CPU]).open()
    world.queued = {"m"}
    with mock.patch.object(Renter, "_start", dies):
        await world.run(60)
    await world.open(world.boot)
    await world.run(minutes=10, step_s=60)
    assert (len(world.rentals), len(world.cloud.asked), bool(world.engines)) == (1, was_sent, was_sent)


async def test_nothing_is_asked_for_whose_record_is_not_durable(paths):
    world = await RentingWorld(paths, [CPU]).open()
    world.queued = {"m"}
    with mock.patch.object(world.ledger.plane.reader.log, "append", side_effect=OSError(28, "Full")):
        await world.run(minutes=2)
    assert not world.cloud.asked
    await world.run(minutes=1)
    assert len(world.cloud.asked) == 1


async def test_only_our_own_orphans_are_stopped(paths):
    world, host = await serving(paths)
    ours, others = f"{host[:-8]}00000000", ["rent-00000000-00000000", "database"]
    world.cloud.machines += [Machine(name, "small", "", NOW, after(days=1)) for name in (ours, *others)]
    await world.run(60)
    assert [machine.name for machine in world.cloud.live] == [host, *others]


async def test_a_copy_of_the_log_at_another_url_leaves_the_machines_alone(paths):
    world, host = await serving(paths)
    world.configure(gateway=world.config.gateway.model_copy(update={"public_url": "http://127.0.0.1:2"}))
    await world.open()
    assert await world.ledger.renter.end_all() == [host]
    assert len(world.cloud.live) == 1


async def test_a_machine_that_cannot_be_stopped_or_listed_is_a_fault_and_still_counts(paths):
    world, host = await serving(paths, rent={"max_machines": 1})
    world.cloud.failing, world.running, world.queued = {"stop"}, set(), {"other"}
    assert (await world.services.rentals.end(AS_OPERATOR, host)).state == "draining"
    await world.run(minutes=3)
    assert f"{host} still runs" in (await world.services.devices.faults())[0] and "max_machines" in world.unmet
    world.cloud.failing = {"list"}
    await world.run(minutes=3)
    assert "could not be listed" in (await world.services.devices.faults())[0] and host in world.state[RENTALS]
    world.cloud.failing = set()
    await world.run(minutes=2)
    assert (await world.services.devices.faults(), len(world.cloud.asked)) == ([], 2)
    with pytest.raises(NotFound):
        await world.services.rentals.end(AS_OPERATOR, "node")


async def test_a_machine_that_dies_or_whose_host_is_removed_ends_its_rental(paths):
    world, _ = await serving(paths)
    world.cloud.machines[0].ends_at, world.queued = world.clock(), {"m"}
    await world.run(minutes=18, step_s=60)
    await world.services.hosts.remove(AS_OPERATOR, world.cloud.live[0].name)
    await world.run(40)
    assert (world.reasons, world.state[RENTALS]) == (["its machine had stopped", "its host was removed"], {})


async def test_stopping_slotbook_ends_every_machine(paths):
    world, _ = await serving(paths)
    with mock.patch("cluster.control.rentals.renter.Launcher", lambda config, url: world.cloud):
        assert await world.ledger.renter.end_all() == []
    assert (world.cloud.live, world.reasons) == ([], ["Slotbook stopped"])


async def test_removing_the_setting_ends_a_machine_once_its_work_is_done(paths):
    world, _ = await serving(paths)
    world.configure(rent=None)
    await world.run(minutes=2)
    assert world.cloud.live
    world.running = set()
    await world.run(minutes=2)
    assert (world.cloud.live, world.state[RENTALS]) == ([], {})


async def test_a_start_without_the_setting_names_the_machine_until_the_operator_has_stopped_it(paths):
    world, host = await serving(paths)
    world.config, world.running = world.config.model_copy(update={"rent": None}), set()
    await world.open()
    await world.run(minutes=2)
    assert host not in world.state[HOSTS] and f"rental end {host}" in (await world.services.devices.faults())[0]
    assert (await world.services.rentals.end(AS_OPERATOR, host)).cost_nanos == 240 * MINUTE
    await world.run(20)
    assert await world.services.devices.faults() == []


@pytest.mark.parametrize("seed", range(int(os.environ.get("SLOTBOOK_TEST_EXAMPLES", 3))))
async def test_the_caps_hold_whatever_fails(paths, seed):
    rng, window = random.Random(seed), timedelta(hours=3)
    most, cap = rng.randint(1, 3), rng.choice([2, 3, 5])
    rent = {"max_machines": most, "max_spend": cap, "spend_window": window, "timeout": "40m", "idle_for": "5m"}
    world = await RentingWorld(paths, [CPU], rent=rent | {"flavors": [FLAVOR, TWO], "join_within": "4m"}).open()
    cloud, names = world.cloud, list(world.config.models)
    cloud.faults = rng.choices([None, "refused", "unsent", "lost", "broken"], [10, 1, 1, 3, 1], k=100)
    for _ in range(50):
        world.queued, world.running = ({one.name for one in names if rng.random() < 0.6} for _ in range(2))
        cloud.failing = {verb for verb in ("stop", "list") if rng.random() < 0.15}
        for engine in list(world.engines.values()):
            await world.ship(run(model=engine.spec.model.name, replica=engine.spec.id, at=world.clock()))
        if rng.random() < 0.15:  # The whole cluster is dead for a while.
            world.clock.advance(minutes=rng.choice([0, 5, 90]))
            await world.open()
        for _ in range(4):
            await world.run(step_s=(step_s := rng.choice([40, 180])), seconds=step_s)
            assert len(cloud.live) <= most
    assert len(cloud.machines) > 2 and len(set(cloud.asked)) == len(cloud.asked)

    def cost(start, end):
        spans = ((min(end, m.ends_at) - max(start, m.started_at), m.flavor) for m in cloud.machines)
        prices = {"small": Decimal("1.20"), "pair": Decimal("2.40")}
        return sum(Decimal(max(0, span.total_seconds())) * prices[flavor] for span, flavor in spans) / 3600

    edges = [at for machine in cloud.machines for at in (machine.started_at, machine.ends_at - window)]
    assert max(cost(start, start + window) for start in edges) <= cap
    assert await rent_of(world) >= int(cost(NOW, world.clock()) * 10**9)
