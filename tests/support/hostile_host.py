"""A host that speaks the real tunnel, keeps all that it is sent, and answers as a test tells it to."""

import asyncio
import itertools
import json
import tempfile
import threading
from contextlib import suppress
from urllib.parse import urlsplit

import aiohttp
from aiohttp import web

from cluster.common.chunks import sse_event
from cluster.common.clock import utc_now
from cluster.devices.simulated import simulated_gpu
from cluster.engines.simulator.answers import SimulatedRequest, SimulatedResponse
from cluster.engines.simulator.markup import Habits
from cluster.protocol.hosts import HostReport, HostToken
from cluster.tunnel.host_end import serve_tunnel
from tests.support.host_world import Machine
from tests.support.joined import add_host


class HostileHost(Machine):
    """It is honest until a test replaces `weights_for` or `tamper`."""

    def __init__(self, server, name="lab", trusted=False):
        super().__init__([simulated_gpu(name, "0")], utc_now)
        self.load_s, self.news, self.bodies = 0, None, []
        self.received = bytearray()
        """Every byte that the cluster has sent down the tunnel's connection."""
        self.weights_for = lambda body: ""
        self.tamper = lambda chunks: chunks
        self._url, self._token = server.url, HostToken.parse(add_host(server, name, trusted=trusted))
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._run()), daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *error):
        self._stopping.set()
        self._thread.join()

    async def report(self):
        return HostReport(self.statuses(), dict(self.cache))

    async def call(self, call):
        await getattr(self, call.method)(*call.arguments)

    def follow(self, news):
        self.news = news

    async def socket_for(self, engine_id, generation, body):
        return self._socket

    async def _run(self):
        (app := web.Application()).add_routes(
            [web.post("/v1/embeddings", self._embed), web.post("/v1/{path:.*}", self._generate)]
        )
        app.add_routes([web.get("/v1/models", self._list)])
        await (runner := web.AppRunner(app, shutdown_timeout=0.1)).setup()
        tap = await asyncio.start_server(self._tap, "127.0.0.1")
        url = f"http://127.0.0.1:{tap.sockets[0].getsockname()[1]}"
        with tempfile.TemporaryDirectory() as folder:
            self._socket = f"{folder}/engine"
            await web.UnixSite(runner, self._socket).start()
            async with aiohttp.ClientSession() as session:
                serving = asyncio.create_task(serve_tunnel(session, url, self._token, "machine", self))
                await asyncio.to_thread(self._stopping.wait)
                serving.cancel()
                await asyncio.wait([serving])
            await runner.cleanup()
        tap.close()

    async def _tap(self, own_reader, own_writer):
        async def copy(reader, writer, kept):
            with suppress(ConnectionError):
                while data := await reader.read(65536):
                    kept += data
                    writer.write(data)
            writer.close()

        reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(self._url).port)
        with suppress(asyncio.CancelledError):
            await asyncio.gather(copy(reader, own_writer, self.received), copy(own_reader, writer, bytearray()))

    async def _list(self, request):
        return web.json_response({"data": []})

    async def _embed(self, request):
        self.bodies.append(body := await request.json())
        inputs = [body["input"]] if isinstance(body["input"], str) else body["input"]
        data = [{"index": index, "embedding": [1.0, 0.0]} for index in range(len(inputs))]
        (answer,) = self.tamper([{"data": data, "usage": {"prompt_tokens": len(inputs)}}])
        return web.json_response(answer)

    async def _generate(self, request):
        self.bodies.append(body := json.loads(await request.read()))
        answer = SimulatedResponse.plan(SimulatedRequest(**body), 4096, self.weights_for(body), Habits())
        tokens = (answer.next_token(choice) for choice in answer.choices for _ in range(choice.length))
        chunks = itertools.chain(answer.opening(), tokens, map(answer.closing, [0]))
        await (response := web.StreamResponse(headers={"content-type": "text/event-stream"})).prepare(request)
        with suppress(ConnectionError):
            for chunk in self.tamper(chunks):
                await response.write(sse_event(chunk))
                await asyncio.sleep(0.02 if body.get("ignore_eos") else 0)  # The profiler times these steps.
            await response.write(b"data: [DONE]\n\n")
        return response
