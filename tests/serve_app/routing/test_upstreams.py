import asyncio
from types import SimpleNamespace

import aiohttp
import pytest

from cluster.protocol.snapshot import Replica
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


@pytest.mark.parametrize(
    ("answer", "share"),
    [
        (b"HTTP/1.1 200 OK\r\n\r\nvllm:kv_cache_usage_perc 0.5", 0.5),
        (b"HTTP/1.1 404 Not Found\r\n\r\nvllm:kv_cache_usage_perc 0.5", None),
        (b"HTTP/1.1 200 OK\r\ncontent-length: 99\r\n\r\nvllm:kv_cache_usage_perc 0.5", None),
        (b"nonsense", None),
    ],
)
async def test_a_providers_kv_use_is_taken_only_from_a_whole_answer(answer, share):
    async def respond(reader, writer):
        asked.append(await reader.readuntil(b"\r\n\r\n"))
        writer.write(answer)
        writer.close()

    asked, upstreams = [], Upstreams()
    async with await asyncio.start_server(respond, "127.0.0.1") as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1"
        assert (await upstreams.read_kv(Replica("p", 1, "openai", "m", url=url))).used_share == share
        await upstreams.close()
    assert asked[0].startswith(b"GET /metrics ")
