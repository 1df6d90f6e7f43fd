"""The port of Ray's dashboard, with a small server in the dashboard's place."""

import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from cluster.deploy import lazy_dashboard
from tests.support.local_http import LocalHttp


class Echo(LocalHttp):
    def handle(self, request):
        request.answer(200, request.rfile.read(int(request.headers["content-length"])))


def listen(start):
    address = (listener := socket.create_server(("127.0.0.1", 0))).getsockname()
    lazy_dashboard.serve(listener, start)
    return address


def post(address, content):
    return httpx.post("http://{}:{}".format(*address), content=content, timeout=60, trust_env=False).content


def test_the_first_connection_starts_it_once_and_every_client_is_answered():
    started = []
    address = listen(lambda: started.append(Echo()) or started[0].port)
    assert not started
    bodies = [bytes([number]) * 2_000_000 for number in range(4)]
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(lambda body: post(address, body), bodies)) == bodies
    for _ in range(lazy_dashboard.MOST_CONNECTIONS + 1):  # None of these keeps its place.
        with socket.create_connection(address) as client:
            client.shutdown(socket.SHUT_WR)
            assert client.recv(1) == b""
    assert post(address, b"still") == b"still"
    (dashboard,) = started
    dashboard.close()


def test_a_dashboard_that_does_not_start_is_reported_and_leaves_no_client_waiting(caplog):
    def fail():
        raise OSError("No memory")

    with pytest.raises(httpx.TransportError, match=r"reset|refused|disconnected"):
        post(listen(fail), b"")
    assert "dashboard did not start" in caplog.text
