import asyncio

import pytest
from aiohttp import web

from cluster.engines.serving import listen
from tests.support.waiting import PATIENCE_S


async def test_a_client_that_leaves_just_before_a_write_puts_nothing_in_the_log(paths, caplog):
    async def answer(request):
        served.set_result(request.task)
        request.transport.close()
        await web.StreamResponse().prepare(request)
        pytest.fail("The write should have found the connection closed.")

    paths.run.mkdir()
    served, socket = asyncio.get_running_loop().create_future(), str(paths.run / "e.sock")
    await listen([web.get("/", answer)], "m", uds=socket)
    async with asyncio.timeout(PATIENCE_S):
        _, writer = await asyncio.open_unix_connection(socket)
        writer.write(b"GET / HTTP/1.1\r\nhost: e\r\n\r\n")
        await asyncio.wait([await served])
        writer.close()
    assert caplog.text == ""
