"""A client may send requests on one connection without waiting for the answers to those before."""

import asyncio
import json
import socket
from http.client import parse_headers

import pytest

from serve_app.api.app import App
from serve_app.api.connections import GatewayProtocol
from tests.support.chats import ENDLESS, simulated
from tests.support.server import HI
from tests.support.waiting import PATIENCE_S, eventually


def connect(n):
    (client := socket.socket()).setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.settimeout(PATIENCE_S)
    client.connect(("127.0.0.1", int(n.urls["head"].rpartition(":")[2])))
    return client


def chat(key, max_tokens, **fields):
    body = json.dumps({"model": "m", "messages": HI, "max_tokens": max_tokens, **fields})
    head = (
        f"POST /v1/chat/completions HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {key}\r\ncontent-length: {len(body)}"
    )
    return f"{head}\r\n\r\n{body}".encode()


@pytest.fixture
def records(monkeypatch):
    """Lists the records of the requests for runs, in the order in which the gateway begins them."""

    async def serve(app, scope, receive, send, headers, record, serve=App._serve):
        found.extend([record] if record else [])
        await serve(app, scope, receive, send, headers, record)

    found = []
    monkeypatch.setattr(App, "_serve", serve)
    return found


async def test_a_client_that_leaves_abandons_the_run_whose_answer_is_under_way(nodes, records):
    async with nodes(simulated()) as n:
        key = await n.key("acme", "10")
        for stream in (False, True):
            records.clear()
            with connect(n) as client:
                client.sendall(chat(key, 1) + 2 * chat(key, ENDLESS, stream=stream))
                await eventually(
                    lambda: len(records) == 2 and records[1]._so_far and records[1]._so_far().output_tokens
                )
            await eventually(lambda: records[1].outcome != "running")
            assert [(one.outcome, one.charged_nanos > 0) for one in records] == [
                ("completed", True),
                ("abandoned", True),
            ]


async def test_no_run_begins_until_its_client_has_read_the_answers_before_it(nodes, records, monkeypatch):
    def connection_made(protocol, transport, connection_made=GatewayProtocol.connection_made):
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        connection_made(protocol, transport)

    def read_statuses():
        with client.makefile("rb") as received:
            for _ in range(2):
                status, length = received.readline().split()[1], int(parse_headers(received)["content-length"])
                yield status, len(received.read(length)) == length

    async with nodes(simulated(("--step-ms", "0", "--sequence-ms", "0"))) as n:
        key = await n.key("acme")
        monkeypatch.setattr(GatewayProtocol, "connection_made", connection_made)
        with connect(n) as client:
            client.sendall(chat(key, 200, logprobs=True, top_logprobs=10) + chat(key, 1))
            await eventually(lambda: len(records) == 2)
            assert (await n.chat("head", key)).status_code == 200
            assert (records[1].key, n.gateways["head"].runs_in_flight) == (None, 0)
            assert await asyncio.to_thread(list, read_statuses()) == [(b"200", True)] * 2
