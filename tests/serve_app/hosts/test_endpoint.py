"""A host and the gateways of three nodes, over real WebSockets, with a real ledger, reconciler, owner and simulator."""

import asyncio
import json
import pickle
import shutil
from contextlib import asynccontextmanager
from dataclasses import replace
from unittest import mock

import aiohttp
import pytest

from cluster.common.errors import Conflict, Forbidden, Invalid, Unauthenticated, Unavailable
from cluster.config.schema import CacheConfig
from cluster.devices.node import find_devices
from cluster.models.actor import ModelCache
from cluster.protocol.hosts import TUNNEL_PATH, HostReport, HostToken
from cluster.runtime.owner import RuntimeOwner
from cluster.tunnel import messages
from cluster.tunnel.host_end import serve_tunnel
from tests.support.nodes import running_nodes
from tests.support.waiting import eventually

MODEL = {
    "name": "m",
    "engine": "simulated",
    "context": 1 << 20,
    "engine_args": "--step-ms 3 --sequence-ms 0 --prefill-ms 0",
}


class Lab:
    """A host that does whatever it is told. The cluster has no other device."""

    def __init__(self, nodes, paths, token, session):
        self.nodes, self.token, self.session = nodes, token, session
        devices = find_devices("lab", 1)[:1]
        self.cache = ModelCache(devices, paths, CacheConfig())
        self.owner = RuntimeOwner(devices[0], paths, self.cache)
        self.bodies, self.news, self.tunnels = [], [], []

    async def report(self):
        return HostReport((await self.owner.report(),), await self.cache.report())

    async def call(self, call):
        await getattr(self.owner if call.device else self.cache, call.method)(*call.arguments)

    def follow(self, news):
        self.news.append(news)

    async def socket_for(self, engine_id, generation, body):
        self.bodies.append(body)
        if b"forbidden words" in body:
            raise Forbidden("host_refused", "The owner does not allow that.")
        engines = (await self.owner.report()).engines
        return next((one.socket for one in engines if (one.spec.id, one.generation) == (engine_id, generation)), None)

    def dial(self, node="head", token=None, machine="machine"):
        dialling = serve_tunnel(self.session, self.nodes.urls[node], token or self.token, machine, self)
        self.tunnels.append(asyncio.create_task(dialling))
        return self.tunnels[-1]

    async def connected(self, node="head"):
        tunnel = self.dial(node)
        await eventually(lambda: self.tunnel_at(node) or (tunnel.done() and tunnel.result()))
        return tunnel

    def tunnel_at(self, node):
        return self.nodes.gateways[node].upstreams.hosts.tunnels.get("lab")

    async def replica_at(self, node):
        def ready():
            routes = [gateway.snapshot.routes["m"] for gateway in self.nodes.gateways.values()]
            found = [one for route in routes for one in route.replicas if (one.node, one.state) == (node, "ready")]
            return len(found) == len(routes) and found[0]

        return await eventually(ready)


@asynccontextmanager
async def lab(paths, *models):
    async with running_nodes(paths, *models) as nodes, aiohttp.ClientSession() as session:
        nodes.clients.owners.clear()
        added = await nodes.call("head", "POST", "/api/v1/hosts", json={"name": "lab", "trusted": True})
        host = Lab(nodes, own := replace(paths, node="lab"), HostToken.parse(added.json()["token"]), session)
        try:
            yield host
        finally:
            for tunnel in host.tunnels:
                tunnel.cancel()
            await asyncio.gather(*host.tunnels, host.owner.close(), return_exceptions=True)
            shutil.rmtree(own.run, ignore_errors=True)


async def rest_of(lines):
    """Returns the words of a stream, and its last chunk."""
    chunks = [json.loads(line[6:]) async for line in lines if line.startswith("data: {")]
    return "".join(one["delta"].get("content") or "" for chunk in chunks for one in chunk["choices"]), chunks[-1]


async def test_a_hosts_engine_serves_as_a_local_one_does(paths):
    async with lab(paths, MODEL) as host:
        nodes, upstreams = host.nodes, host.nodes.gateways["head"].upstreams
        await host.connected()
        replica, key = await host.replica_at("head"), await nodes.key("acme")
        assert (replica.socket, replica.tokenizer) == (None, None)

        for node in ("head", "two"):
            assert (await nodes.chat(node, key, 7)).json()["usage"]["completion_tokens"] == 7
        long = [{"role": "user", "content": "lengthy" * 400_000}]
        await nodes.chat("two", key, messages=long)
        assert any(long[0]["content"].encode() in body for body in host.bodies)

        assert await upstreams.probe(replica) is None
        assert "ConnectionRefusedError" in await upstreams.probe(replace(replica, generation=99))
        assert (await upstreams.read_kv(replica)).tokens

        refused = await nodes.chat("head", key, messages=[{"role": "user", "content": "forbidden words"}])
        assert (refused.status_code, refused.json()["error"]["code"]) == (400, "host_refused")
        for path in ("/collective_rpc", "/v1/load_lora_adapter", "/v1/models/../../sleep", "/v1/models?x"):
            async with upstreams.hosts.request(replica, path, b"not passed on") as answer:
                assert answer.status == 400
        assert b"not passed on" not in host.bodies

        # A client that leaves stops the engine.
        stream = await nodes.chat("two", key, 500_000, stream=True)
        await stream.aclose()

        async def is_idle():
            return host.tunnel_at("head").stream_count == 1 and not (await upstreams.read_kv(replica)).used_share

        await eventually(is_idle)


@pytest.mark.parametrize("ending", ["cut", "retired", "stopping"])
async def test_a_stream_goes_on_when_the_tunnel_moves_to_another_gateway(paths, monkeypatch, ending):
    monkeypatch.setattr("serve_app.hosts.endpoint._FINISH_WITHIN_S", 0)
    async with lab(paths, MODEL) as host:
        nodes, tunnel = host.nodes, await host.connected("one")
        await host.replica_at("one")
        key = await nodes.key("acme")
        stream = await nodes.chat("head", key, 300, stream=True, stream_options={"include_usage": True})
        if ending == "cut":
            tunnel.cancel()
        else:
            if ending == "retired":
                await nodes.gateways["one"].retire()
            else:
                nodes.gateways["one"].is_stopping = lambda: True
            for refused in (tunnel, host.dial("one")):
                with pytest.raises(Unavailable, match="being replaced"):
                    await refused
        host.dial("two")
        words, last = await rest_of(stream.aiter_lines())
        assert (len(words.split()), last["usage"]["completion_tokens"]) == (300, 300)
        assert nodes.metric("interruptions_total") == 1
        await eventually(lambda: not any(nodes.slots_in_use().values()))


async def test_a_tunnel_and_its_streams_outlive_a_ledger_that_forgets_it(paths):
    async with lab(paths, MODEL) as host:
        nodes, tunnel = host.nodes, await host.connected()
        await host.replica_at("head")
        stream = await nodes.chat("head", await nodes.key("acme"), 200, stream=True)
        tunnels = nodes.ledger.tunnels
        tunnels._epoch = "restarted"
        tunnels._close(tunnels._contacts["lab"])
        await eventually(lambda: (again := tunnels._contacts["lab"].tunnel) and again.has_reported)
        assert len((await rest_of(stream.aiter_lines()))[0].split()) == 200
        assert not tunnel.done()
        assert nodes.metric("interruptions_total") == 0


async def test_a_token_opens_one_tunnel_and_nothing_else_until_it_is_revoked(paths):
    async with lab(paths) as host:
        nodes = host.nodes
        for wrong in (HostToken.new("lab"), "operator", ""):
            with pytest.raises(Unauthenticated):
                await host.dial(token=wrong or " ")
        with mock.patch.object(messages, "OLDEST_PROTOCOL", 2), pytest.raises(Forbidden, match="Install slotbook=="):
            await host.dial()
        for path in ("/v1/models", "/api/v1/hosts", "/metrics", TUNNEL_PATH):
            assert (await nodes.call("head", "GET", path, str(host.token))).status_code == 401

        first = await host.connected()
        with pytest.raises(Conflict, match="Another machine"):
            await host.dial("one", machine="another")
        second = await host.connected("one")
        with pytest.raises(Conflict):
            await first

        (await nodes.call("head", "DELETE", "/api/v1/hosts/lab")).raise_for_status()
        with pytest.raises(Conflict, match="revoked"):
            await second
        with pytest.raises(Unauthenticated):
            await host.dial()
        await eventually(lambda: not any(map(host.tunnel_at, nodes.gateways)))


async def test_a_host_that_sends_a_pickle_is_cut_off_and_kept_out_for_a_while(paths):
    async with lab(paths) as host:
        with mock.patch.object(messages.UPDATE, "encode", pickle.dumps), pytest.raises(Invalid, match="cannot be read"):
            await host.dial()
        with pytest.raises(Unavailable, match="broke the protocol"):
            await host.dial()


async def test_a_drain_closes_the_tunnel_once_its_streams_have_finished(paths, monkeypatch):
    monkeypatch.setattr("serve_app.hosts.endpoint._FINISH_WITHIN_S", 0)
    async with lab(paths, MODEL) as host:
        tunnel = await host.connected()
        await host.replica_at("head")
        stream = await host.nodes.chat("head", await host.nodes.key("acme"), 200, stream=True)
        await host.nodes.ledger.drain(stopping=False)
        assert len((await rest_of(stream.aiter_lines()))[0].split()) == 200
        with pytest.raises(Unavailable, match="stopping"):
            await tunnel


async def test_an_idle_host_reports_once_although_its_readings_differ(paths):
    async with lab(paths) as host:
        looks, plain = [], await host.report()

        async def report():
            looks.append(reading := replace(plain.devices[0].reading, power_w=len(looks)))
            return replace(plain, devices=(replace(plain.devices[0], reading=reading),))

        host.report = report
        with mock.patch.object(tunnels := host.nodes.ledger.tunnels, "report", wraps=tunnels.report) as reported:
            await host.connected()
            await eventually(lambda: len(looks) > 4 and reported.called)
        assert reported.call_count == 1
