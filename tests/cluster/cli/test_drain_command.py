"""This test runs the real commands and routes over a ledger on the fake clock."""

import asyncio
import json
import os
import socket
import sys
from types import SimpleNamespace

import uvicorn

from cluster.protocol.callers import OPERATOR
from serve_app.api.fastapi_app import build_api
from tests.support.builders import gpu
from tests.support.world import AS_OPERATOR, World


async def test_drain_says_what_it_waits_for_and_status_shows_it(paths):
    w = await World(paths, [gpu("a", "one"), gpu("b", "two")]).open()
    booking, neighbour = await w.active(), await w.active("other")
    api, listener = build_api(SimpleNamespace(ledger=w.ledger), None, None), socket.create_server(("127.0.0.1", 0))
    env = os.environ | {"SLOTBOOK_URL": f"http://127.0.0.1:{listener.getsockname()[1]}", "SLOTBOOK_KEY": "key"}

    async def as_operator(scope, receive, send):
        await api(scope | {"caller": OPERATOR}, receive, send)

    async def keep_reconciling():
        while not server.should_exit:
            await w.look()
            await asyncio.sleep(0.02)

    async def start(*arguments):
        command = sys.executable, "-c", "from cluster.cli.main import main; main()", *arguments
        pipes = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.PIPE}
        return await asyncio.create_subprocess_exec(*command, env=env | {"NO_PROXY": "127.0.0.1"}, **pipes)

    async def finish(process):
        return b"".join(await process.communicate()).decode(), process.returncode

    server = uvicorn.Server(uvicorn.Config(as_operator, lifespan="off", log_level="warning", interface="asgi3"))
    tasks = asyncio.gather(server.serve([listener]), keep_reconciling())
    try:
        async with asyncio.timeout(60):
            draining = await start("drain", "one", "--json")
            for said in ("for m,", "is served there"):  # It prints its preview, and then what it waits for.
                assert f"Booking {booking.id} of acme {said}" in (await draining.stderr.readline()).decode()
            await w.services.bookings.cancel(AS_OPERATOR, neighbour.id)
            w.clock.advance(seconds=5)
            assert (json.loads(await draining.stdout.read())["state"], (await finish(draining))[1]) == ("drained", 0)

            status, _ = await finish(await start("status"))
            assert ("Node one is drained." in status, "Node two" in status) == (True, False)
            assert f"{booking.id} of acme is down. It has moved to an equal device. Its model is loading." in status
            assert await finish(await start("drain", "one", "--undo")) == ("Node one is ready.\n", 0)
            said, code = await finish(await start("drain", "three", "--no-wait"))
            assert ("There is no node 'three'" in said, code) == (True, 1)
    finally:
        server.should_exit = True
        await tasks
