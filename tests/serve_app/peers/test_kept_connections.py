"""Gateways keep their connections to each other, and lose none of what a connection's end stands for."""

import asyncio
import gc
import weakref
from dataclasses import replace

import pytest

from serve_app.gateway.gateway import Gateway
from serve_app.peers import channel, client, server
from tests.serve_app.peers.test_peers import ENDLESS, node_of, simulated
from tests.support.waiting import PATIENCE_S, eventually


@pytest.fixture(autouse=True)
def no_deadlines(monkeypatch):
    """On a busy machine, a connection could otherwise be given up for being slow or old."""
    for name in ("_ANSWER_WITHIN_S", "_CLOSE_WITHIN_S", "_KEEP_IDLE_S"):
        monkeypatch.setattr(client, name, PATIENCE_S)
    monkeypatch.setattr(channel, "PING_EVERY_S", PATIENCE_S)


@pytest.fixture
def connections(monkeypatch):
    """Maps the start of each path at the peer ports to the connections that have asked for it."""
    seen, authenticate = {}, server.PeerServer._authenticate

    async def record(self, request, handler):
        seen.setdefault(request.path.split("/")[1], set()).add(request.transport)
        return await authenticate(self, request, handler)

    monkeypatch.setattr(server.PeerServer, "_authenticate", server.web.middleware(record))
    return seen


async def key_counted_elsewhere(n, node):
    directory = n.gateways[node].directory
    for number in range(100):
        key = await n.key(f"tenant{number}", concurrency=1)
        callers = n.gateways[node].dispatcher._callers.values()
        caller = await eventually(lambda: next((c for c in callers if c.tenant == f"tenant{number}"), None))  # noqa: B023
        if directory.home_of(caller.key, 0) != node:
            return key
    raise AssertionError


async def test_requests_share_connections_and_a_cut_still_frees_slots_and_permits(nodes, connections):
    async with nodes(simulated(slots=2)) as n:
        key = await key_counted_elsewhere(n, "head")
        holder = node_of(await n.chat("head", key))
        assert [(await n.chat("head", key)).status_code for _ in range(5)] == [200] * 5
        assert len(connections["channel"]) == 2  # One is for the slots, and one for the permit.

        stream = await n.chat("head", key, ENDLESS, stream=True, seed=1)
        assert (await n.chat(holder, key)).status_code == 429
        for transport in connections["channel"]:
            transport.abort()
        await eventually(lambda: not n.gateways[holder].unfinished)
        assert b"replica_failed" in await stream.aread()
        assert (await n.chat("head", key)).status_code == 200


async def test_an_idle_channel_keeps_nothing_of_its_last_lease(nodes):
    async with nodes(simulated()) as n:
        stream = await n.chat("head", await n.key("acme"), ENDLESS, stream=True)
        (lease,) = map(weakref.ref, n.gateways[node_of(stream)]._peer_handler.leases.values())
        await stream.aclose()
        await eventually(lambda: any(n.gateways["head"].peers._idle.values()))
        await eventually(lambda: not any(gateway.runs_in_flight for gateway in n.gateways.values()))
        gc.collect()
        assert lease() is None


async def test_a_gateway_of_0_4_is_asked_and_served_over_websockets(nodes, connections, monkeypatch):
    as_peer = Gateway.as_peer
    monkeypatch.setattr(Gateway, "as_peer", lambda gateway: replace(as_peer(gateway), siblings=None))
    async with nodes(simulated(slots=2)) as n:
        key = await key_counted_elsewhere(n, "head")
        assert [(await n.chat("head", key)).status_code for _ in range(3)] == [200] * 3
        stream = await n.chat("head", key, ENDLESS, stream=True)
        assert (await n.chat("head", key)).status_code == 429
        await stream.aclose()

        await eventually(lambda: not any(gateway.unfinished for gateway in n.gateways.values()))
        assert ("channel" in connections, n.gateways["head"].directory._failed_s) == (False, {})
        websockets = connections["acquire_slots"] | connections["acquire_permit"]
        await eventually(lambda: [one.is_closing() for one in websockets] == [True] * 9)


async def test_a_peer_that_falls_silent_on_a_kept_channel_is_given_up_without_waiting_for_pings(
    nodes, connections, monkeypatch
):
    async with nodes(simulated(slots=2)) as n:
        key = await n.key("acme")
        holder = node_of(await n.chat("head", key))
        await eventually(lambda: not n.gateways[holder].unfinished)
        for transport in connections["channel"]:
            transport.pause_reading()
        monkeypatch.setattr(client, "_ANSWER_WITHIN_S", 0.5)
        async with asyncio.timeout(PATIENCE_S):
            assert node_of(await n.chat("head", key)) == holder
