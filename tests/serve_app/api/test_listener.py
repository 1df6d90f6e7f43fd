"""A gateway faces clients with no proxy in front, on a socket that its driver hands it."""

import asyncio
import re
import socket
from contextlib import ExitStack, asynccontextmanager, suppress
from uuid import UUID

import pytest
import uvloop

from cluster.deploy import endpoint
from serve_app.api import connections
from serve_app.api.listener import Listener
from tests.support.local_http import free_port
from tests.support.waiting import PATIENCE_S, eventually

GET = b"GET / HTTP/1.1\r\nhost: slotbook\r\n\r\n"
POST = b"POST / HTTP/1.1\r\nhost: slotbook\r\n"


async def echo(scope, receive, send):
    body, message = b"", {"more_body": scope["path"] != "/refused"}
    while message.get("more_body"):
        body += (message := await receive()).get("body", b"")
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"%d" % len(body))]})
    await send({"type": "http.response.body", "body": body})


class Client:
    def __init__(self, reader, writer):
        self.reader, self.writer = reader, writer

    async def ask(self, request):
        """Returns the answer's head and its body."""
        self.writer.write(request)
        head = await self.reader.readuntil(b"\r\n\r\n")
        return head, await self.reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))

    async def until_closed(self):
        with suppress(ConnectionError):
            await self.reader.read()


class Endpoint:
    def __init__(self, paths):
        paths.run.mkdir()
        self.paths, self.port, self.clients = paths, free_port(), []
        self.offering = endpoint.offer(paths, "127.0.0.1", self.port)

    async def start_gateway(self):
        self.listener = Listener(echo)
        self.listener.listen(await asyncio.to_thread(endpoint.take, self.paths))

    async def connect(self):
        self.clients.append(Client(*await asyncio.open_connection("127.0.0.1", self.port)))
        return self.clients[-1]


@asynccontextmanager
async def serving(paths):
    async with asyncio.timeout(PATIENCE_S):
        await (server := Endpoint(paths)).start_gateway()
        yield server
        for client in server.clients:
            client.writer.transport.abort()
        await eventually(server.listener.stop)
        server.offering.cancel()
        await asyncio.wait([server.offering])
    socket.create_server(("127.0.0.1", server.port)).close()


async def test_a_request_between_two_gateways_is_answered_by_the_second(paths):
    async with serving(paths) as server:
        await eventually(server.listener.stop)
        asking = asyncio.create_task((await server.connect()).ask(POST + b"content-length: 2\r\n\r\nHi"))
        await server.start_gateway()
        assert (await asking)[1] == b"Hi"


def test_a_burst_of_clients_is_accepted_in_a_few_turns_of_uvloop(paths):
    async def count_turns():
        async with serving(paths) as server:
            with ExitStack() as clients:
                for _ in range(200):
                    clients.enter_context(socket.create_connection(("127.0.0.1", server.port)))
                turns = 0
                while len(server.listener._state.connections) < 200:
                    turns += 1
                    await asyncio.sleep(0)
        return turns

    assert uvloop.run(count_turns()) < 50


async def test_every_answer_has_the_date_and_an_id_which_is_the_clients_if_it_sent_one(paths):
    async with serving(paths) as server:
        client = await server.connect()
        heads = [(await client.ask(request))[0] for request in (GET, GET, POST + b"X-Request-Id: mine\r\n\r\n")]
    (first,), (second,), (third,) = (re.findall(rb"x-request-id: (\S+)", head) for head in heads)
    assert (first != second, UUID(first.decode()).version, third) == (True, 4, b"mine")
    assert all(re.search(rb"\r\ndate: \w{3}, .* GMT\r\n", head) for head in heads)


async def test_a_client_that_offers_http2_keeps_its_body_whatever_that_holds(paths):
    offer = b"Connection: Upgrade, HTTP2-Settings\r\nHTTP2-Settings: AAEAAEAA\r\nUpgrade: h2c\r\n"
    body = b"\r\nupgrade: h2c\r\n\r\n" * 30_000
    async with serving(paths) as server:
        client = await server.connect()
        for headers in (offer, b"", offer):
            assert (await client.ask(POST + headers + b"content-length: %d\r\n\r\n%b" % (len(body), body)))[1] == body


@pytest.mark.parametrize("start", [b"GET /", POST + b"x: ", POST + b"transfer-encoding: chunked\r\n\r\n0\r\nx: "])
async def test_an_endless_path_header_or_trailer_is_cut_off(paths, monkeypatch, start):
    monkeypatch.setattr(connections, "HEADERS_WITHIN_S", 2 * PATIENCE_S)
    async with serving(paths) as server:
        (client := await server.connect()).writer.write(start + b"x" * 1_000_000)
        await client.until_closed()
        assert (await (await server.connect()).ask(POST + b"x: %b\r\n\r\n" % (b"x" * 60_000)))[0].split()[1] == b"200"


@pytest.mark.parametrize(
    ("before", "answer"),
    [(b"", b"HTTP/1.1 400"), (POST + b"transfer-encoding: chunked\r\n\r\n", b"HTTP/1.1 400"), (GET, b"")],
)
async def test_the_refusal_of_nonsense_never_passes_for_the_answer_to_an_earlier_request(paths, before, answer):
    async with serving(paths) as server:
        (client := await server.connect()).writer.write(before + b"nonsense\r\n")
        assert (await client.reader.read())[:12] == answer


async def test_a_large_body_that_is_refused_unread_leaves_its_connection_usable(paths):
    async with serving(paths) as server:
        client = await server.connect()
        await client.ask(b"POST /refused HTTP/1.1\r\ncontent-length: 1000000\r\n\r\n" + b"x" * 1_000_000)
        assert (await client.ask(GET))[0].split()[1] == b"200"


async def test_headers_have_a_deadline_and_bodies_have_none(paths, monkeypatch):
    async with serving(paths) as server:
        uploading, second = await server.connect(), await server.connect()
        await uploading.ask(GET), await second.ask(GET)
        monkeypatch.setattr(connections, "HEADERS_WITHIN_S", 0.01)
        uploading.writer.write(POST + b"content-length: 2\r\n\r\nH")
        second.writer.write(POST)
        await (await server.connect()).until_closed(), await second.until_closed()
        assert (await uploading.ask(b"i"))[1] == b"Hi"


async def test_clients_cannot_take_all_file_descriptors(paths, monkeypatch):
    monkeypatch.setattr(connections.resource, "getrlimit", lambda _: (5, 5))
    monkeypatch.setattr(connections, "HEADERS_WITHIN_S", 2 * PATIENCE_S)
    async with serving(paths) as server:
        first, second, third = [await server.connect() for _ in range(3)]
        await third.until_closed()
        assert [(await client.ask(GET))[1] for client in (first, second)] == [b"", b""]
