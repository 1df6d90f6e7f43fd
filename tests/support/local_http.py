"""Runs small servers on loopback, in place of what tests cannot reach, such as the hub and providers."""

import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from cluster.common.ports import PortClaims

_PORTS = range(18_000, 19_000)
"""The system hands out none of these, and the Ray nodes of the tests derive other ports by adding thousands."""
_claims = PortClaims()


def free_port():
    """Returns a port that no other test is given, in this process or another, for as long as this process lives."""
    return _claims.for_child(_PORTS)


class LocalHttp:
    """An HTTP server on a thread of its own. Subclasses define `handle(request)`."""

    address = "127.0.0.1"
    """Only a test in a network namespace of its own gives another."""

    def __init__(self):
        self.port = free_port()
        self.url = f"http://{self.address}:{self.port}"
        self.start()

    def start(self):
        outer = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                with suppress(ConnectionError):
                    outer.handle(self)

            do_HEAD = do_POST = do_PUT = do_DELETE = do_CONNECT = do_GET

            def answer(self, status, body=b"", length=None, **headers):
                self.send_response(status)
                self.send_header("content-length", str(length or len(body)))
                for name, value in headers.items():
                    self.send_header(name.replace("_", "-"), value)
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *arguments):
                pass

        self._server = ThreadingHTTPServer((self.address, self.port), Handler)
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()
