"""Small servers on loopback, for the parts of the world that tests cannot have: the hub, and a provider."""

import os
import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def free_port():
    """Below the range that the system hands out, where another process could take it meanwhile.

    Each run of the tests begins at another place, so that two at once do not take each other's.
    """
    for port in (18_000 + (os.getpid() * 389 + step) % 2000 for step in range(2000)):
        if port not in _given:
            with suppress(OSError), socket.create_server(("127.0.0.1", port)):
                _given.add(port)
                return port
    raise AssertionError("no free port")


_given = set()


class LocalHttp:
    """Subclasses define `handle(request)`."""

    def __init__(self):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.start()

    def start(self):
        outer = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                with suppress(ConnectionError):
                    outer.handle(self)

            do_POST = do_PUT = do_DELETE = do_CONNECT = do_GET

            def answer(self, status, body=b"", length=None, **headers):
                self.send_response(status)
                self.send_header("content-length", str(length or len(body)))
                for name, value in headers.items():
                    self.send_header(name.replace("_", "-"), value)
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *arguments):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", self.port), Handler)
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()
