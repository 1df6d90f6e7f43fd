"""A real gateway serves TLS to real clients."""

import asyncio
import math
import socket
import ssl
import stat
import subprocess
from contextlib import suppress

import aiohttp
import httpx
import pytest
from starlette.responses import PlainTextResponse

from cluster.common.certificates import Certificate
from cluster.common.clock import utc_now
from cluster.common.paths import Paths
from cluster.devices.node import find_devices
from cluster.protocol.hosts import PINNED_NAME
from loadtest.ray_cluster import BIN
from serve_app.api import tls_listener
from serve_app.api.tls_listener import TlsListener
from serve_app.gateway import gateway
from serve_app.gateway.node_share import NodeShare
from tests.support.local_http import free_port
from tests.support.standalone import OPERATOR_KEY, Standalone
from tests.support.waiting import eventually, until


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setattr(tls_listener, "ASK_EVERY_S", 0.05)
    port = free_port()

    def start(**tls):
        paths, models = Paths(tmp_path / "state", tmp_path / "cache"), [{"name": "sim", "engine": "simulated"}]
        tls = {"host": "127.0.0.1", "port": port, **tls}
        server = Standalone(paths, find_devices("node", 1), tls=tls, models=models)
        server.tls_url = f"https://127.0.0.1:{port}"
        return server

    return start


def trusting(pem):
    context = ssl.create_default_context(cadata=pem)
    context.verify_flags |= ssl.VERIFY_X509_STRICT  # This is the default from Python 3.13 on.
    return context


def answers(server, pem, **options):
    with httpx.Client(verify=trusting(pem), trust_env=False) as client:
        try:
            return client.get(f"{server.tls_url}/readyz", **options).is_success
        except httpx.ConnectError:
            return False


def answers_a_host(server, pin):
    async def dial():
        pinned = {"ssl": aiohttp.Fingerprint(bytes.fromhex(pin)), "server_hostname": PINNED_NAME}
        async with aiohttp.ClientSession() as session, session.get(f"{server.tls_url}/readyz", **pinned) as response:
            return response.ok

    return asyncio.run(dial())


def test_clients_that_trust_the_made_certificate_stream_and_sign_in_and_it_outlasts_a_restart(start, tmp_path):
    with start(names="gpus.example.org") as server:
        tls = server.api.get("/api/v1/tls").json()
        until(lambda: answers(server, tls["certificate"]))
        assert tls["url"] == server.tls_url.replace("127.0.0.1", "gpus.example.org")
        assert "PRIVATE" not in tls["certificate"]
        assert answers(server, tls["certificate"], extensions={"sni_hostname": "gpus.example.org"})
        assert not answers(server, tls["certificate"], extensions={"sni_hostname": "other.example.org"})

        server.api.post("/api/v1/tenants", json={"name": "lab"}).raise_for_status()
        key = server.api.post("/api/v1/tenants/lab/keys", json={}).json()["key"]
        with httpx.Client(base_url=server.tls_url, verify=trusting(tls["certificate"]), trust_env=False) as client:
            chat = {"model": "sim", "messages": [{"role": "user", "content": "Hi"}], "stream": True, "max_tokens": 5}
            streamed = client.post("/v1/chat/completions", json=chat, headers={"x-api-key": key}, timeout=60)
            assert streamed.text.endswith("data: [DONE]\n\n")
            assert str(client.get("/console", follow_redirects=True).url).startswith(server.tls_url)
            signed_in = client.post("/api/v1/sign-in", json={"key": key}, headers={"x-slotbook-console": "1"})
            assert "Secure" in signed_in.headers["set-cookie"]

        (tmp_path / "slotbook.pem").write_text(tls["certificate"])
        env, command = server.env(OPERATOR_KEY) | {"SLOTBOOK_URL": server.tls_url}, [BIN / "slotbook", "certificate"]
        assert "set SSL_CERT_FILE" in subprocess.run(command, env=env, capture_output=True, text=True).stderr
        env["SSL_CERT_FILE"] = str(tmp_path / "slotbook.pem")
        assert subprocess.check_output(command, env=env, text=True) == tls["certificate"]

    assert stat.S_IMODE((server.paths.tls / "slotbook.pem").stat().st_mode) == 0o600
    with start() as server:
        until(lambda: answers(server, tls["certificate"]))
        assert answers_a_host(server, tls["sha256"])


def test_a_renewal_reaches_clients_and_locks_no_host_out_and_a_bad_one_is_reported(start, tmp_path):
    def renew():
        issued = (authority := Certificate.new_authority(utc_now())).issue(["127.0.0.1"], utc_now())
        file.write_bytes(issued.key + issued.chain)
        return authority.chain.decode()

    file = tmp_path / "both.pem"
    first = renew()
    with start(certificate=str(file)) as server:
        pin = server.api.get("/api/v1/tls").json()["sha256"]
        until(lambda: answers(server, first))
        assert answers_a_host(server, pin)

        second = renew()
        until(lambda: answers(server, second))
        assert not answers(server, first)
        assert answers_a_host(server, pin)

        file.write_text("half written")
        until(lambda: "holds no whole certificate" in server.api.get("/api/v1/faults").text)
        assert answers(server, second)


async def test_a_gateway_listens_once_it_knows_its_sibling_and_shows_the_same_certificate(nodes, monkeypatch):
    monkeypatch.setattr(tls_listener, "ASK_EVERY_S", 0.01)
    monkeypatch.setattr(gateway, "_MEETS_PEERS_WITHIN_S", math.inf)
    address = "127.0.0.1", free_port()

    async def shown():
        with suppress(OSError):
            return await asyncio.to_thread(ssl.get_server_certificate, address)

    async with nodes(tls={"host": address[0], "port": address[1]}) as n:
        await n.stop("one")
        first = n.start("one", NodeShare(n.paths["one"].run, 0, 2))
        listener = TlsListener(first, PlainTextResponse())
        await eventually(lambda: first.link.snapshot)
        assert not await shown()

        sibling = n.start("one", NodeShare(n.paths["one"].run, 1, 2))
        of_first = await eventually(shown)
        await eventually(listener.stop)
        listener = TlsListener(sibling, PlainTextResponse())
        assert await eventually(shown) == of_first
        await eventually(listener.stop)


def test_a_port_that_is_taken_is_reported_and_used_once_it_is_free(start):
    server = start()
    with socket.create_server(("127.0.0.1", server.config.tls.port)) as rival, server:
        until(lambda: "cannot serve TLS" in server.api.get("/api/v1/faults").text)
        rival.close()
        until(lambda: answers(server, server.api.get("/api/v1/tls").json()["certificate"]))
        until(lambda: "cannot serve TLS" not in server.api.get("/api/v1/faults").text)
