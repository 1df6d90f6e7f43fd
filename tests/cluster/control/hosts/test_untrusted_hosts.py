"""Untrusted hosts are planned and sold apart, and only for the tenants that have opted in."""

from dataclasses import replace

import pytest

from cluster.common.errors import Conflict, Forbidden, Invalid
from cluster.control.common.accounts import TENANTS
from cluster.control.hosts.records import HOSTS
from cluster.control.models.records import ENGINE_LOADS, PROFILES
from cluster.control.registry import SCHEMA
from cluster.devices.node import cpu_of
from cluster.devices.simulated import simulated_gpu
from cluster.ledger.projection import Projection
from cluster.ledger.reader import Reader
from cluster.ledger.stores import Folder
from cluster.protocol.heartbeat import Heartbeat
from cluster.protocol.host_models import for_host, secret_in
from cluster.protocol.models import cache_key
from cluster.protocol.records import HostCheckFailed
from serve_app.scheduler.request import ScheduledRequest
from tests.support.builders import model, profile
from tests.support.locations import FIXTURES
from tests.support.world import AS_OPERATOR, PRICES

HEAD = replace(cpu_of("node", bookable=False), memory_bytes=2**34)
OWN, ON_LAB = simulated_gpu("node", "0"), ["simulated-lab-0"]


async def opt(w, is_in=True, tenant="acme", **settings):
    await w.services.tenants.change(AS_OPERATOR, tenant, untrusted_hosts=is_in, **settings)


def wait_for(w, *, opted_in):
    w.pools["m"].enter(request := ScheduledRequest("anyone", 1, 0, untrusted_hosts=opted_in, pays_per_token=True), 0)
    return request


async def settle(w):
    """The world leaps over time in which nothing is due, so this has it look now and then."""
    for _ in range(6):
        await w.run(5)


def nodes_of(w):
    return sorted(engine.spec.devices[0].node for engine in w.engines.values())


async def test_keep_in_cluster_rules_the_opt_in_out_and_lifting_it_brings_no_consent_back(world):
    w = await world()
    await opt(w)
    assert not (await w.services.tenants.change(AS_OPERATOR, "acme", keep_in_cluster=True)).untrusted_hosts
    with pytest.raises(Conflict, match="must stay in the cluster"):
        await opt(w)
    assert not (await w.services.tenants.change(AS_OPERATOR, "acme", keep_in_cluster=False)).untrusted_hosts


async def test_a_tenant_can_book_a_host_at_the_moment_that_it_opts_in(world):
    w = await world([HEAD], [model(source="acme/open", min_replicas=0)])
    await w.add(trusted=False)
    await settle(w)
    await opt(w)
    assert (await w.book(at=60)).devices == ON_LAB


async def test_no_engine_starts_on_an_untrusted_host_for_a_request_that_cannot_use_it(world):
    w = await world([HEAD])
    host = await w.add(trusted=False)
    await opt(w)
    wait_for(w, opted_in=False)
    await w.run(5)
    assert not host.engines and "Only untrusted hosts can serve m" in w.ledger.plane.snapshot.routes["m"].problem
    wait_for(w, opted_in=True)
    await w.run(2)
    assert nodes_of(w) == ["lab"]


async def test_an_untrusted_engine_stands_in_for_min_replicas_only_until_a_device_for_everyone_is_free(world):
    w = await world([OWN], models=[model("m", 20, prices=PRICES), model("other", 20, min_replicas=0)])
    await w.add(trusted=False)
    await opt(w)
    await settle(w)
    assert nodes_of(w) == ["node"]
    booking = await w.active("other")
    await settle(w)
    assert [replica.is_untrusted for replica in w.replicas()] == [True] and "m" in w.reconciler.status.lacking
    await w.services.bookings.cancel(AS_OPERATOR, booking.id)
    await settle(w)
    await settle(w)
    assert [replica.is_untrusted for replica in w.replicas()] == [False]


async def test_an_untrusted_host_is_sold_last_and_only_to_a_tenant_that_has_opted_in(world):
    w = await world([OWN])
    await w.add(trusted=False)
    await w.services.tenants.create(AS_OPERATOR, "willing", None, untrusted_hosts=True)
    assert (await w.book(at=60, tenant="willing")).devices == [OWN.id]
    with pytest.raises(Conflict, match="no free device"):
        await w.book(at=60)
    await w.wait(at=60)
    await w.run(1)
    assert not await w.services.bookings.find(AS_OPERATOR.caller, "acme")
    await opt(w)
    await w.run(1)
    (booking,) = await w.services.bookings.find(AS_OPERATOR.caller, "acme")
    assert booking.devices == ON_LAB


async def test_a_model_that_only_untrusted_hosts_can_run_is_refused_to_others_with_that_reason(world):
    w = await world([HEAD])
    await w.add(trusted=False)
    with pytest.raises(Forbidden, match="Only untrusted hosts can serve m"):
        await w.book()


@pytest.mark.parametrize("withdrawn", ["trust", "opt-in"])
async def test_bookings_leave_a_host_when_consent_is_withdrawn(world, withdrawn):
    w = await world([OWN])
    await w.services.tenants.create(AS_OPERATOR, "rival", None)
    blocking = await w.active(tenant="rival", minutes=200)
    await w.add(trusted=withdrawn == "trust", gpus=2)
    await opt(w, withdrawn == "opt-in", gpus_at_once=3)
    first, second, later = await w.active(), await w.active(), await w.book(at=100)
    assert {booking.devices[0].split("-")[1] for booking in (first, second, later)} == {"lab"}
    await w.services.bookings.cancel(AS_OPERATOR, blocking.id)
    await (w.services.hosts.change(AS_OPERATOR, "lab", False) if withdrawn == "trust" else opt(w, False))
    await w.run(60)
    moved, failed = sorted([await w.view(first), await w.view(second)], key=lambda booking: booking.state)
    assert (moved.state, moved.devices, (await w.view(later)).devices) == ("active", [OWN.id], [OWN.id])
    assert failed.state == "failed" and "untrusted host" in failed.reason
    assert nodes_of(w) == ["node"]


async def test_the_bookings_of_a_lost_host_move_to_an_untrusted_one_only_for_tenants_that_opted_in(world):
    w = await world([HEAD])
    await w.services.tenants.create(AS_OPERATOR, "willing", None, untrusted_hosts=True)
    lost = await w.add("gone", gpus=2)
    bookings = [await w.active(tenant=tenant) for tenant in ("acme", "willing")]
    await w.add(trusted=False, gpus=2)
    await lost.cut()
    await w.run(60)
    failed, moved = [await w.view(booking) for booking in bookings]
    assert (failed.state, moved.state, moved.devices) == ("failed", "active", ON_LAB)


async def test_what_was_measured_on_an_untrusted_host_sells_only_that_host(world):
    w = await world([OWN])
    await w.add(trusted=False)
    await w.services.tenants.create(AS_OPERATOR, "willing", None, untrusted_hosts=True)
    await w.active("other", minutes=30)
    w.measured = profile({1: 1000, 2: 900, 4: 800}, 20_000)
    await w.active(tenant="willing")
    with pytest.raises(Conflict, match="has not been measured"):
        await w.book(at=60, rate=500)
    assert (await w.book(at=60, rate=500, tenant="willing")).devices == ON_LAB
    await w.add("twin", trusted=False)
    offers = w.ledger.plane.offers().offers("m", seats=True, tenant="willing")
    assert [offer.untrusted_host for offer in offers if offer.capacity] == ["lab"] and w.state[PROFILES]


async def test_a_seat_on_an_untrusted_host_has_that_host_measured_first(world):
    w = await world([HEAD])
    await w.add(trusted=False)
    await opt(w)
    with pytest.raises(Conflict, match="has not been measured"):
        await w.book(rate=20)
    await settle(w)
    assert (await w.active(rate=20)).devices == ON_LAB


async def test_gated_weights_are_never_named_to_an_untrusted_host_but_are_to_a_trusted_one(world):
    w = await world([HEAD], models=[model("m", source="owner/gated"), model("open", source="owner/open")])
    w.own.gated.add("owner/gated")
    await opt(w)
    host = await w.add(trusted=False)
    await settle(w)
    assert "gated" not in repr(host.calls) and [engine.spec.model.name for engine in host.engines.values()] == ["open"]
    with pytest.raises(Invalid, match="gated, private or local"):
        await w.book()
    await w.services.hosts.change(AS_OPERATOR, "lab", True)
    await settle(w)
    assert "m@simulated-lab-0" in host.engines


async def test_a_pull_tells_a_host_no_more_than_a_plan_would(world):
    tuned = {"source": "owner/tuned", "tenants": ["acme"]}
    keys = {"min_replicas": 0, "prices": PRICES, "providers": [{"url": "http://provider.invalid"}]}
    models = [model(name, source=f"owner/{name}", adapters={f"{name}-2": tuned}, **keys) for name in ("gated", "open")]
    w = await world([HEAD], models=models)
    w.own.gated.add("owner/gated")
    hosts = await w.add(trusted=False), await w.add("own")

    async def pulled():
        for one in hosts:
            one.obeys, one.calls = False, []
        for one in w.config.models:
            await w.ledger.tunnels.pull(["lab", "own"], one)
        await w.look()
        sent = [[call.arguments[0] for call in one.calls if call.method == "pull"] for one in hosts]
        assert not any(word in repr(sent) for word in ("acme", "provider.invalid", "0.01"))
        return [{one.name: list(one.adapters) for one in models} for models in sent]

    assert await pulled() == [{}, {"gated": ["gated-2"], "open": ["open-2"]}]
    await opt(w)
    await settle(w)
    assert (await pulled())[0] == {"open": []}


GPU_HOUR = {"gpu_hour": {"H100": "3.00", "GTX 1060": "0.10", "default": "1.00"}}


def claiming(name, gpu_type):
    return [replace(simulated_gpu(name, "0"), type=gpu_type)]


@pytest.mark.parametrize(
    ("claimed", "confirmed", "price"),
    [("H100", "", 1), ("GTX 1060", "", 0.1), ("NVIDIA H100", "H100", 3), ("RTX 4090 H100", "RTX 4090", 1)],
)
async def test_a_hosts_word_for_its_type_can_only_lower_its_price(world, claimed, confirmed, price):
    w = await world([HEAD], prices=GPU_HOUR)
    await opt(w)
    await w.add(trusted=False, devices=claiming("lab", claimed))
    await w.services.hosts.change(AS_OPERATOR, "lab", gpu_type=confirmed)
    await w.look()
    assert (await w.book(minutes=60)).price_nanos == price * 10**9


async def test_a_speed_that_a_host_may_have_faked_raises_its_price_only_once_it_is_confirmed(world):
    def price():
        return w.ledger.plane.offers().offers("m", seats=False, tenant="acme")[0].gpu_hour_nanos

    w = await world([HEAD], prices={})
    await opt(w)
    await w.add(trusted=False)
    unmeasured, w.measured = price(), profile({1: 10**6, 2: 10**6, 4: 10**6}, 10**7)
    await w.active()
    assert w.state[PROFILES] and price() == unmeasured
    await w.services.hosts.change(AS_OPERATOR, "lab", gpu_type="Simulated")
    await w.look()
    assert price() > unmeasured


@pytest.mark.parametrize(("confirmed", "state"), [("", "failed"), ("H100", "active")])
async def test_a_dear_booking_moves_to_no_host_that_only_claims_its_type(world, confirmed, state):
    w = await world([HEAD], prices=GPU_HOUR)
    await opt(w)
    lost = await w.add("gone", devices=claiming("gone", "H100"))
    booking = await w.active()
    await w.add(trusted=False, devices=claiming("lab", "H100"))
    await w.services.hosts.change(AS_OPERATOR, "lab", gpu_type=confirmed)
    await lost.cut()
    await w.run(60)
    assert (await w.view(booking)).state == state


async def test_a_failed_check_outlasts_a_restart_and_moves_the_hosts_bookings(world):
    w = await world([HEAD])
    await opt(w)
    await w.add(trusted=False)
    booking = await w.active(minutes=60)
    await w.add("spare", trusted=False)
    await w.ledger.report(Heartbeat("other", verification_records=(HostCheckFailed(host="lab", reason="It lied."),)))
    assert not w.replicas()
    await w.run(20)
    assert ((await w.view(booking)).state, (await w.view(booking)).devices) == ("active", ["simulated-spare-0"])
    await w.open(w.boot)
    await w.run(5)
    assert w.state[HOSTS]["lab"].fault == "It lied." and "host reinstate lab" in w.ledger.plane.target_state().faults[0]
    with pytest.raises(Conflict, match="no free device"):
        await w.book()
    await w.services.hosts.reinstate(AS_OPERATOR, "lab")
    await w.run(1)
    assert (await w.active()).devices == ON_LAB


@pytest.mark.parametrize(
    ("keys", "setting"),
    [
        ({"engine_env": {"HF_TOKEN": "abcd"}}, "engine_env"),
        ({"args": ["--hf-token", "x"]}, "engine_args"),
        ({"args": ["--hf_token=x"]}, "engine_args"),
        ({"args": ["--otlp-traces-endpoint", "http://user:word@collector"]}, "engine_args"),
        ({"args": ["--chat-template=/srv/own.jinja"]}, "engine_args"),
        ({"args": ["--model-loader-extra-config", '{"access_key": "x"}']}, "engine_args"),
        ({"engine_env": {"VLLM_USE_V1": "1"}, "args": ["--max-num-batched-tokens", "512"]}, None),
        ({"args": ["--long-prefill-token-threshold", "64", "--tokenizer-mode", "auto"]}, None),
    ],
)
def test_a_setting_that_may_hold_a_secret_is_found(keys, setting):
    assert secret_in(model(**keys)) == setting


def test_a_host_is_told_of_a_model_only_what_starts_its_engine():
    adapters = {"tuned": {"source": "owner/tuned", "tenants": ["acme"], "prices": PRICES}}
    whole = model(context=64, adapters=adapters, prices=PRICES, providers=[{"url": "http://provider.invalid"}])
    told = for_host(whole)
    assert (cache_key(told), told.loras, told.written_context) == (cache_key(whole), whole.loras, 64)
    assert not any(word in told.model_dump_json(exclude_unset=True) for word in ("acme", "mtok", "provider"))


def test_a_stored_log_with_an_opt_in_and_failed_checks_opens_whole():
    state = Reader(Folder(FIXTURES / "ledger-format-1-trust"), Projection(SCHEMA)).state
    assert (state[TENANTS]["acme"].untrusted_hosts, state[HOSTS]["lab"].fault) == (True, "Second.")
    loads = [(load.value.untrusted_host, bool(load.value.fingerprint_key)) for load in state[ENGINE_LOADS].values()]
    assert loads == [(None, True), ("lab", False)]
