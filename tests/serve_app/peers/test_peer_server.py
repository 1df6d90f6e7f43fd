import asyncio

import pytest
from yarl import URL

from serve_app.peers import server
from serve_app.peers.channel import PeerChannel
from serve_app.peers.client import run_channel
from tests.support.waiting import PATIENCE_S


async def test_a_connection_that_sends_no_whole_request_is_closed(nodes, monkeypatch):
    monkeypatch.setattr(server, "IDLE_WITHIN_S", 0.2)
    async with nodes() as n, asyncio.timeout(PATIENCE_S):
        url = URL(n.gateways["head"].directory.peers["one"].url)
        for sent in (b"", b"GET /acquire_slots HTTP/1.1\r\n"):
            reader, writer = await asyncio.open_connection(url.host, url.port)
            writer.write(sent)
            assert await reader.read() == b""
            writer.close()


async def test_a_channel_with_a_wrong_password_fails_with_a_cause_for_the_log(nodes):
    async with nodes() as n:
        with pytest.raises(ConnectionRefusedError, match="opened no channel"):
            await run_channel(n.gateways["one"].server.url, "Bearer wrong", PeerChannel())
