"""A host and the gateways of three nodes, over real WebSockets, with a real ledger, reconciler, owner and simulator."""

import asyncio
import json
import pickle
import shutil
from contextlib import asynccontextmanager
from dataclasses import replace
from unittest import mock

import aiohttp
import psutil
import pytest

from cluster.common.clock import utc_now
from cluster.common.errors import Conflict, Forbidden, Invalid, Unauthenticated, Unavailable
from cluster.config.schema import CacheConfig
from cluster.control.bookings.records import LIVE_BOOKINGS
from cluster.devices.node import find_devices
from cluster.host.agent import HostAgent
from cluster.protocol.host_offer import HostOffer
from cluster.protocol.hosts import TUNNEL_PATH, HostToken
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


class Lab(HostAgent):
    """A host that notes what it is sent. The cluster has no other device."""

    def __init__(self, nodes, paths, token, session):
        super().__init__(find_devices("lab", 1)[:1], HostOffer(), paths, CacheConfig())
        self.nodes, self.token, self.session = nodes, token, session
        self.bodies, self.tunnels = [], []

    async def socket_for(self, engine_id, generation, body):
        self.bodies.append(body)
        if b"forbidden words" in body:
            raise Forbidden("host_refuses", "The owner does not allow that.")
        return await super().socket_for(engine_id, generation, body)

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
    async with running_nodes(paths, *models, with_gpus=()) as nodes, aiohttp.ClientSession() as session:
        added = await nodes.call("head", "POST", "/api/v1/hosts", json={"name": "lab", "trusted": True})
        host = Lab(nodes, own := replace(paths, node="lab"), HostToken.parse(added.json()["token"]), session)
        try:
            yield host
        finally:
            for tunnel in host.tunnels:
                tunnel.cancel()
            await asyncio.gather(*host.tunnels, host.close(), return_exceptions=True)
            shutil.rmtree(own.run, ignore_errors=True)


@asynccontextmanager
async def amid_a_stream(host, tokens=200, **fields):
    """Runs the block once the first token has come, and then checks that the answer is whole."""
    options = {"stream_options": {"include_usage": True}, **fields}
    stream = await host.nodes.chat("head", await host.nodes.key("acme"), tokens, stream=True, **options)
    chunks = (json.loads(line[6:]) async for line in stream.aiter_lines() if line.startswith("data: {"))
    while not (await anext(chunks))["choices"][0]["delta"].get("content"):
        pass
    yield
    *rest, last = [chunk async for chunk in chunks]
    words = "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in rest).split()
    assert (1 + len(words), last["usage"]["completion_tokens"]) == (tokens, tokens)


async def test_a_hosts_engine_serves_as_a_local_one_does(paths):
    async with lab(paths, MODEL) as host:
        nodes, upstreams = host.nodes, host.nodes.gateways["head"].upstreams
        await host.connected()
        replica, key = await host.replica_at("head"), await nodes.key("acme")
        assert (replica.socket, replica.tokenizer) == (None, None)

        for node in ("head", "two"):
            assert (await nodes.chat(node, key, 7)).json()["usage"]["completion_tokens"] == 7
        large = json.dumps({"model": "m", "prompt": "Hi", "max_tokens": 1, "user": "x" * 3_000_000}).encode()
        async with upstreams.hosts.request(replica, "/v1/completions", large) as answer:
            assert (answer.status, large in host.bodies) == (200, True)

        assert await upstreams.probe(replica) is None
        assert "ConnectionRefusedError" in await upstreams.probe(replace(replica, generation=99))
        assert (await upstreams.read_kv(replica)).tokens

        refused = await nodes.chat("head", key, messages=[{"role": "user", "content": "forbidden words"}])
        assert (refused.status_code, refused.json()["error"]["code"]) == (400, "host_refuses")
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


async def until_unreachable(nodes):
    async def is_unreachable():
        devices = (await nodes.call("head", "GET", "/api/v1/devices")).json()["data"]
        return any(device["state"] == "unreachable" for device in devices)

    await eventually(is_unreachable)


async def test_a_stream_that_is_cut_goes_on_through_another_gateway(paths):
    async with lab(paths, MODEL) as host:
        nodes, tunnel = host.nodes, await host.connected("one")
        await host.replica_at("one")
        async with amid_a_stream(host, 400):
            tunnel.cancel()
            await until_unreachable(nodes)
            host.dial("two")
        assert nodes.metric("interruptions_total") == 1
        await eventually(lambda: not any(nodes.slots_in_use().values()))


async def test_a_host_serves_a_new_gateway_while_it_finishes_the_retired_ones_streams(paths):
    async with lab(paths, MODEL) as host:
        nodes, tunnel = host.nodes, await host.connected("one")
        await host.replica_at("one")
        old = host.tunnel_at("one")
        async with amid_a_stream(host, 400, presence_penalty=1):  # With a penalty it could not be continued.
            (engine,) = (psutil.Process(record.process.pid) for record in host._records())
            engine.suspend()
            await nodes.gateways["one"].retire()
            for refused in (tunnel, host.dial("one")):
                with pytest.raises(Unavailable, match="being replaced"):
                    await refused
            host.dial("two")
            await host.replica_at("two")
            await eventually(lambda: nodes.slots_in_use()["two"] >= 1 and host.tunnel_at("two").stream_count == 1)
            engine.resume()
            assert (await nodes.chat("head", await nodes.key("other"))).is_success
        assert nodes.metric("interruptions_total") == 0
        await eventually(lambda: old.has_ended and not any(nodes.slots_in_use().values()))


async def test_a_revoked_token_cuts_a_tunnel_that_is_only_finishing_its_streams(paths):
    async with lab(paths, MODEL) as host:
        nodes, tunnel = host.nodes, await host.connected("one")
        await host.replica_at("one")
        old = host.tunnel_at("one")
        stream = await nodes.chat("head", await nodes.key("acme"), 500_000, stream=True, presence_penalty=1)
        await nodes.gateways["one"].retire()
        with pytest.raises(Unavailable, match="being replaced"):
            await tunnel
        assert old.stream_count
        with mock.patch.object(nodes.gateways["one"].dispatcher, "update"):  # Only the token may end the stream.
            (await nodes.call("head", "DELETE", "/api/v1/hosts/lab")).raise_for_status()
            await eventually(lambda: old.has_ended)
        await stream.aclose()


async def test_an_idle_booking_is_down_from_when_its_host_was_last_heard(paths, monkeypatch):
    async with lab(paths, MODEL) as host:
        nodes = host.nodes
        await host.connected()
        await host.replica_at("head")
        body = {"kind": "gpu", "model": "m", "duration": "30m"}
        booked = await nodes.call("head", "POST", "/api/v1/bookings", await nodes.key("acme"), json=body)

        def booking():
            return nodes.ledger.plane.state[LIVE_BOOKINGS][booked.json()["id"]]

        async def send_nothing(channel, message):
            pass

        await eventually(lambda: booking().is_active)
        monkeypatch.setattr("cluster.tunnel.host_end._WebSocketChannel.send", send_nothing)
        cut_at = utc_now()
        await eventually(lambda: booking().is_down)
        noticed_at, outage = utc_now(), booking().outages[-1]
        assert outage.cause == "its host was cut off"
        assert outage.start - cut_at < noticed_at - outage.start


async def test_a_tunnel_and_its_streams_outlive_a_ledger_that_forgets_it(paths):
    async with lab(paths, MODEL) as host:
        nodes, tunnel = host.nodes, await host.connected()
        await host.replica_at("head")
        async with amid_a_stream(host):
            tunnels = nodes.ledger.tunnels
            tunnels._epoch = "restarted"
            tunnels._close(tunnels._contacts["lab"])
            await eventually(lambda: (again := tunnels._contacts["lab"].tunnel) and again.has_reported)
        assert not tunnel.done()
        assert nodes.metric("interruptions_total") == 0


async def test_a_token_opens_one_tunnel_and_nothing_else_until_it_is_revoked(paths):
    async with lab(paths) as host:
        nodes = host.nodes
        for wrong in (HostToken.new("lab"), "operator"):
            with pytest.raises(Unauthenticated):
                await host.dial(token=wrong)
        with mock.patch.object(messages, "OLDEST_PROTOCOL", 2), pytest.raises(Forbidden, match="Install that release"):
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


async def test_a_drain_closes_the_tunnel_once_its_streams_have_finished(paths):
    async with lab(paths, MODEL) as host:
        tunnel = await host.connected()
        await host.replica_at("head")
        async with amid_a_stream(host):
            await host.nodes.ledger.drain(stopping=False)
        with pytest.raises(Unavailable, match="stopping"):
            await tunnel


async def test_a_gateway_that_serve_is_stopping_closes_its_tunnels(paths):
    async with lab(paths) as host:
        tunnel = await host.connected()
        host.nodes.gateways["head"].is_stopping = lambda: True
        with pytest.raises(Unavailable, match="being replaced"):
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
