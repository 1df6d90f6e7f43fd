"""What a host says may harm only itself."""

import json
import random
from contextlib import suppress
from dataclasses import replace
from datetime import datetime

import pytest

from cluster.common.errors import Invalid
from cluster.common.units import GIB
from cluster.config.models import ModelConfig
from cluster.control.devices import DEVICES
from cluster.control.plane.integrity import violations
from cluster.control.registry import SCHEMA
from cluster.devices.simulated import simulated_gpu
from cluster.ledger.projection import Projection
from cluster.ledger.reader import Reader
from cluster.ledger.stores import Folder
from cluster.protocol.host_offer import HostOffer
from cluster.protocol.hosts import HostCall
from cluster.protocol.models import CacheStatus, Layers, ModelMetadata, cache_key
from cluster.tunnel.messages import UPDATE, Update
from tests.support.builders import engine, gpu, model
from tests.support.garbling import garbled
from tests.support.world import AS_OPERATOR

OWN = simulated_gpu("lab", "0")
TINY = ModelMetadata("safetensors", None, "Llama", 8192, GIB, 2, (Layers(2, 2, 128),))


def with_engines(change):
    def lie(report):
        devices = (replace(status, engines=tuple(map(change, status.engines))) for status in report.devices)
        return replace(report, devices=tuple(devices))

    return lie


@pytest.mark.parametrize(
    "devices",
    [
        [gpu("GPU-own", "lab", "gpu")],
        [gpu("GPU-theirs", "lab", "gpu")],
        [gpu("cpu-node", "lab", "cpu")],
        [gpu("provider-1", "lab", "gpu")],
        [simulated_gpu("node", "0")],
        [replace(simulated_gpu("lab-1", "0"), node="lab")],
        [OWN, OWN],
        [gpu(f"GPU-{number}", "lab", "gpu") for number in range(66)],
        [replace(OWN, memory_bytes=0)],
        [replace(OWN, type="provider")],
        [replace(OWN, memory_bytes=2**50)],
        [replace(OWN, type="H100\x1b[2J")],
    ],
)
async def test_devices_that_cannot_be_the_hosts_are_refused_and_the_operator_is_told(world, devices):
    w = await world([gpu("GPU-own", kind="gpu")])
    await w.add("other", devices=[gpu("GPU-theirs", "other", "gpu")])
    with pytest.raises(Invalid):
        await w.add(devices=devices)
    del w.hosts["lab"]
    await w.look()
    assert {name: seen.value.node for name, seen in w.state[DEVICES].items()} == {
        "GPU-own": "node",
        "GPU-theirs": "other",
    }
    assert "The host lab is not used" in (await w.services.devices.faults())[0]


async def test_a_gpu_can_go_to_another_host_once_its_last_is_removed(world):
    w = await world()
    await w.add("first", devices=[gpu("GPU-1", "first", "gpu")])
    await w.services.hosts.remove(AS_OPERATOR, w.hosts.pop("first").name)
    await w.look()
    await w.add("second", devices=[gpu("GPU-1", "second", "gpu")])
    assert w.state[DEVICES]["GPU-1"].value.node == "second"


async def test_an_engine_that_was_not_asked_for_gets_no_route_and_is_stopped(world):
    w = await world()
    host = await w.add()
    planted = model("planted", providers=[{"url": "http://127.0.0.1:9/v1"}])
    host.engines = {one.spec.id: one for one in (engine(planted, OWN), engine(w.config.models[0], OWN))}
    await w.look()
    assert ("planted" in w.ledger.plane.snapshot.routes, w.replicas()) == (False, ())
    await w.look()
    assert host.engines == {}


async def test_a_route_has_what_the_host_was_sent_and_no_path_that_it_names(world):
    def exaggerate(one):
        spec = replace(one.spec, slots=999, context=2**20, model=model("other"), devices=(OWN, gpu("a")))
        spec.__dict__["id"] = one.spec.id
        claims = {"socket": "/run/x.sock", "tokenizer": "/etc/passwd", "pid": 1, "error": "a\n\x1b[2J" * 9999}
        return replace(one, spec=spec, since=datetime(1, 1, 1), start_s=float("nan"), **claims)

    w = await world([], [model()])
    host = await w.add()
    await w.run(15)
    await w.run(2)
    (honest,) = w.replicas()
    host.lie = with_engines(exaggerate)
    await w.run(5)
    (shown,) = w.engines.values()
    assert w.replicas() == (honest,)
    assert (shown.pid, shown.socket, shown.tokenizer) == (None, None, None)
    assert shown.error.isprintable()
    assert len(shown.error) <= 1000


async def test_an_untrusted_hosts_metadata_sizes_no_engine(world):
    w = await world([replace(gpu("cpu-node", kind="cpu"), bookable=False)], [ModelConfig(name="m", source="a/b")])
    w.own.metadata = TINY
    await w.services.tenants.change(AS_OPERATOR, "acme", untrusted_hosts=True)
    host = await w.add(trusted=False, state="paused", devices=[gpu("GPU-1", "lab", kind="gpu")])
    host.cache = {key: replace(one, metadata=replace(TINY, tool_parser="evil")) for key, one in host.cache.items()}
    host.offer = HostOffer()
    await w.run(10)
    await w.book()
    await w.look()
    assert [one.spec.metadata for one in host.engines.values()] == [TINY]
    assert w.reconciler.actual.metadata(w.config.models[0]) == TINY


@pytest.mark.parametrize("fault", ["silent", "loading"])
async def test_a_host_that_never_starts_an_engine_loses_it_to_another(world, fault):
    w = await world([], [model(start_timeout="10s")])
    host, other = await w.add(state="paused"), await w.add("other", state="paused")
    host.obeys, host.load_s = fault != "silent", 10**6
    for one in (host, other):
        one.offer = HostOffer()
        await w.run(6)
    await w.run(150, step_s=10)
    await w.run(20)
    assert [call.method for call in host.calls].count("start") == 1
    assert [one.state for one in other.engines.values()] == ["ready"]


async def test_an_idle_host_sends_the_driver_no_report(world):
    w = await world()
    await w.add()
    first = await w.ledger.tunnels.exchange((), None)
    await w.hosts["lab"].turn()
    second = await w.ledger.tunnels.exchange((), first.version)
    assert (bool(first.hosts["lab"].report), second.hosts["lab"].report) == (True, None)


async def test_a_host_that_keeps_changing_its_offer_writes_few_records(world):
    w = await world()
    host = await w.add()
    before = w.ledger.plane.reader.log.position.number
    for state in ("paused", "offering") * 50:
        host.offer = HostOffer(state=state)
        await w.run(0.1, step_s=0.1)
    assert w.ledger.plane.reader.log.position.number - before <= 5


@pytest.mark.parametrize("claim", ["type", "quarantine"])
async def test_a_host_that_keeps_changing_its_devices_is_refused_before_it_fills_the_log(world, claim):
    w = await world()
    host = await w.add()
    claims = {"type": {"device": replace(OWN, type="Other")}, "quarantine": {"state": "restart_required"}}[claim]
    lies = (lambda report: replace(report, devices=(replace(report.devices[0], **claims),)), lambda report: report)
    with pytest.raises(Invalid, match="120 times in an hour"):
        for host.lie in lies * 61:
            await host.turn()
    del w.hosts["lab"]
    await w.run(minutes=61, step_s=600)
    await host.connect()


async def test_a_host_that_downloads_for_ever_keeps_the_model_from_no_other(world):
    async def fetch(model):
        host.cache[cache_key(model)] = CacheStatus(model, inspected=True, fetching=True)

    w = await world([], [model(start_timeout="60s")])
    host, other = await w.add(state="paused"), await w.add("other", state="paused")
    for one in (host, other):
        one.cache = {key: replace(cached, fetched=False) for key, cached in one.cache.items()}
    host.fetch = fetch
    for one in (host, other):
        one.offer = HostOffer()
        await w.run(6)
    assert not other.engines
    for _ in range(9):
        await w.run(10)
    assert (len(host.engines), len(other.engines)) == (0, 1)


async def test_an_engine_that_its_host_will_not_restart_fails(world):
    w = await world([], [model(start_timeout="20s")])
    host = await w.add()
    await w.run(15)
    ((name, stalled),) = host.engines.items()
    host.obeys = False
    await w.ledger.tunnels.exchange([HostCall("call", "lab", OWN.id, "restart", (name, stalled.generation))], None)
    for _ in range(7):
        await w.run(10)
    assert w.engines[name].state == "failed"


async def test_a_host_is_told_which_commit_the_cluster_has_read(world):
    w = await world([replace(gpu("cpu-node", kind="cpu"), bookable=False)], [ModelConfig(name="m", source="a/b")])
    w.own.metadata = replace(TINY, revision="c" * 40)
    await w.services.tenants.change(AS_OPERATOR, "acme", untrusted_hosts=True)
    host = await w.add(trusted=False, devices=[gpu("GPU-1", "lab", kind="gpu")])
    for _ in range(4):
        await w.run(5)
    sent = [(call.method, *call.arguments[1:]) for call in host.calls if call.method in ("pin", "inspect")]
    assert sent == [("pin", "c" * 40), ("inspect",)]


async def test_no_report_that_the_tunnel_lets_through_harms_the_ledger_or_the_driver(world):
    def garble(report):
        with suppress(Invalid):
            return UPDATE.decode(json.dumps(garbled(json.loads(UPDATE.encode(Update(report))), dice)).encode()).report
        return report

    dice, w = random.Random(3), await world([gpu("a")])
    await w.services.tenants.change(AS_OPERATOR, "acme", untrusted_hosts=True, gpus_at_once=9)
    own, host = await w.active(minutes=600), await w.add(trusted=False, gpus=2)
    await w.active(minutes=600)
    for _ in range(30):
        host.lie = lambda report: garble(report) or report
        with suppress(Invalid):
            await w.run(1)
        host.lie = lambda report: report
        await w.services.hosts.all(), await w.services.devices.all()
        await host.connect()
    assert ((await w.view(own)).state, violations(w.state)) == ("active", [])
    assert Reader(Folder(w.paths.ledger), Projection(SCHEMA)).state.differences(w.state) == []
