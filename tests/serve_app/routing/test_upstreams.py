import asyncio
from types import SimpleNamespace

import aiohttp
import pytest

from serve_app.routing.upstreams import Upstreams
from tests.support.waiting import PATIENCE_S


async def test_a_reader_hears_of_an_engines_death_even_if_the_snapshot_told_of_it_first(paths):
    async def answer_until_killed(reader, writer):
        await reader.readuntil(b"{}")
        writer.write(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n1\r\na\r\n")
        await killed.wait()
        writer.close()

    paths.run.mkdir()
    killed, upstreams = asyncio.Event(), Upstreams()
    engine = SimpleNamespace(
        socket=str(paths.run / "e.sock"), url="http://e/v1", dialect="vllm", api_key_env=None, is_provider=False
    )
    async with asyncio.timeout(PATIENCE_S), await asyncio.start_unix_server(answer_until_killed, engine.socket):
        async with upstreams.post(engine, "completions", b"{}") as answer:
            assert await answer.content.readany() == b"a"
            reading = asyncio.create_task(answer.content.readany())
            await upstreams.keep_only([])
            killed.set()
            with pytest.raises(aiohttp.ClientPayloadError):
                await reading
        await upstreams.keep_only([])
    assert upstreams._sessions == {}
