"""Holds connections that send no request open against a server that the test has started."""

import resource
import selectors
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from threading import Event

import httpx

from tests.support.waiting import PATIENCE_S, until

IDLE = 4200
"""This is more than the 4,096 that Serve's HAProxy takes by default."""
_REQUEST = b"GET /healthz HTTP/1.1\r\nhost: slotbook\r\n\r\n"
_CHAT = b'{"model": "sim", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3}'


class Idle(ExitStack):
    """Opens many connections, most of which send nothing. Two never finish the headers of a first or second request."""

    def __init__(self, url, count):
        super().__init__()
        resource.setrlimit(resource.RLIMIT_NOFILE, (2 * IDLE, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        self._address = httpx.URL(url).host, httpx.URL(url).port
        self._open = self.enter_context(selectors.DefaultSelector())
        self._trickling = [self._connect(), self._connect()]
        self._trickling[1].sendall(_REQUEST)
        assert self._trickling[1].recv(4096).startswith(b"HTTP/1.1 200")
        for connection in self._trickling:
            connection.sendall(_REQUEST[:-2] + b"x-endless: ")
        for _ in range(count - len(self._trickling)):
            self._connect()

    def count_open(self):
        for connection in self._trickling:
            with suppress(OSError):
                connection.send(b"x")
        for key, _ in self._open.select(0):
            with suppress(ConnectionError):
                if key.fileobj.recv(4096):
                    continue
            self._open.unregister(key.fileobj)
        return len(self._open.get_map())

    def _connect(self):
        connection = self.enter_context(socket.create_connection(self._address, PATIENCE_S))
        self._open.register(connection, selectors.EVENT_READ)
        return connection


def assert_it_answers_beside_idle_connections_and_closes_them(url):
    for _ in range(3):  # On a busy machine the deadline may pass before all are open.
        with Idle(url, IDLE) as idle:
            httpx.get(f"{url}/readyz", timeout=PATIENCE_S, trust_env=False).raise_for_status()
            were_all_open = idle.count_open() == IDLE
            until(lambda: not idle.count_open())
        if were_all_open:
            return
    raise AssertionError("It answered only once it had closed idle connections.")


@contextmanager
def slow_requests(tenant):
    """Two streams, a request that waits behind them and an upload last as long as the block, and must then succeed.

    The model `sim` must have two slots.
    """
    finish = Event()

    def read(stream):
        with stream:
            return any(finish.is_set() for _ in stream)

    def trickle():
        while not finish.is_set():
            yield b" "
            time.sleep(0.2)
        yield _CHAT

    with ThreadPoolExecutor(4) as pool:
        try:
            streams = [pool.submit(read, tenant.stream("sim", 90_000)) for _ in range(2)]
            waiting = pool.submit(tenant.chat, "sim")
            upload = pool.submit(tenant.http.post, "/v1/chat/completions", content=trickle())
            yield
            assert not waiting.done()
        finally:
            finish.set()
    assert [stream.result() for stream in streams] == [True, True]
    assert (waiting.result().status_code, upload.result().status_code) == (200, 200)
