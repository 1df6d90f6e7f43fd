"""Gateways keep their connections to each other, and lose none of what a connection's end stands for."""

import asyncio

import pytest

from serve_app.peers import client, server
from serve_app.peers.messages import AcquirePermit, AcquireSlots
from tests.serve_app.peers.test_peers import ENDLESS, node_of, simulated
from tests.support.waiting import PATIENCE_S, eventually


@pytest.fixture(autouse=True)
def no_deadlines(monkeypatch):
    """On a busy machine, a connection could otherwise be given up for being slow or old."""
    for name in ("_ANSWER_WITHIN_S", "_CLOSE_WITHIN_S", "_KEEP_IDLE_S"):
        monkeypatch.setattr(client, name, PATIENCE_S)
    monkeypatch.setattr("serve_app.routing.upstreams.KEEP_ALIVE_S", PATIENCE_S)
    monkeypatch.setattr("serve_app.common.streams._CLOSE_WITHIN_S", PATIENCE_S)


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
        assert [len(connections[path]) for path in ("acquire_slots", "acquire_permit", "slots")] == [1, 1, 1]

        stream = await n.chat("head", key, ENDLESS, stream=True, seed=1)
        assert (await n.chat(holder, key)).status_code == 429
        for transport in connections["acquire_slots"] | connections["acquire_permit"]:
            transport.abort()
        await eventually(lambda: not n.gateways[holder].unfinished)
        assert b"replica_failed" in await stream.aread()
        assert (await n.chat("head", key)).status_code == 200


async def test_a_gateway_that_keeps_no_channel_is_served_and_asked(nodes, connections, monkeypatch):
    """Such is 0.4.0, which neither sets `keeps_channel` nor knows it."""
    for opening in (AcquireSlots, AcquirePermit):
        monkeypatch.setattr(opening, "model_dump_json", dump_without_new_fields)
    async with nodes(simulated(slots=2)) as n:
        key = await key_counted_elsewhere(n, "head")
        assert [(await n.chat("head", key)).status_code for _ in range(3)] == [200] * 3
        assert (len(connections["acquire_permit"]), n.gateways["head"].directory._failed_s) == (3, {})
        await eventually(lambda: all(one.is_closing() for one in connections["acquire_slots"]))


def dump_without_new_fields(opening):
    return opening.__pydantic_serializer__.to_json(opening, exclude={"keeps_channel", "request_id"}).decode()


async def test_a_peer_that_falls_silent_on_a_kept_channel_is_given_up_without_waiting_for_pings(
    nodes, connections, monkeypatch
):
    monkeypatch.setattr(client, "PING_AFTER_S", 10 * PATIENCE_S)
    async with nodes(simulated(slots=2)) as n:
        key = await n.key("acme")
        holder = node_of(await n.chat("head", key))
        await eventually(lambda: not n.gateways[holder].unfinished)
        for transport in connections["acquire_slots"]:
            transport.pause_reading()
        monkeypatch.setattr(client, "_ANSWER_WITHIN_S", 0.5)
        async with asyncio.timeout(PATIENCE_S):
            assert node_of(await n.chat("head", key)) == holder
