"""A provider whose next answer a test writes, however odd that is."""

import json
import threading

from tests.support.fake_provider import HELLO
from tests.support.local_http import LocalHttp


class ScriptedProvider(LocalHttp):
    """Sends `answer`, which is events or a whole body, and then closes, drops or holds its connection."""

    def __init__(self):
        self.answer, self.ending, self.asked, self.closed = HELLO, "close", [], threading.Event()
        super().__init__()

    def handle(self, request):
        if request.command == "GET":
            return request.answer(200, b'{"data": []}')
        self.asked.append(json.loads(request.rfile.read(int(request.headers["content-length"]))))
        if isinstance(self.answer, dict):
            return request.answer(200, json.dumps(self.answer).encode(), content_type="application/json")
        for_each = (event if isinstance(event, str) else json.dumps(event) for event in self.answer)
        first, *rest = (f"data: {text}\n\n".encode() for text in for_each)
        length = len(first) + sum(map(len, rest)) + (self.ending != "close")
        request.answer(200, first, length, content_type="text/event-stream")
        self.closed.wait(0.02)  # The gateway is then busy with the first event when the rest and the end come.
        request.wfile.write(b"".join(rest))
        return self.ending == "hold" and self.closed.wait()

    def close(self):
        self.closed.set()
        super().close()
