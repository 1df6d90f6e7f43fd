import asyncio

from yarl import URL

from serve_app.peers import port
from tests.support.waiting import PATIENCE_S


async def test_a_connection_that_sends_no_whole_request_is_closed(nodes, monkeypatch):
    monkeypatch.setattr(port, "IDLE_WITHIN_S", 1, raising=False)
    async with nodes() as n, asyncio.timeout(PATIENCE_S):
        url = URL(n.gateways["head"].directory.peers["one"].url)
        for sent in (b"", b"GET /stay HTTP/1.1\r\n"):
            reader, writer = await asyncio.open_connection(url.host, url.port)
            writer.write(sent)
            assert await reader.read() == b""
            writer.close()
