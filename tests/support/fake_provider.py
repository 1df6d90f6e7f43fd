"""Stands in for an OpenAI-compatible server that somebody else runs."""

import json
import time

from tests.support.local_http import LocalHttp


def chunk(delta, finish_reason=None):
    choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
    return {"id": "c", "object": "chat.completion.chunk", "created": 1, "model": "theirs", "choices": [choice]}


USAGE = chunk({}) | {"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 2, "total_tokens": 9}}
HELLO = [chunk({"role": "assistant", "content": "Hel"}), chunk({"content": "lo"}, "stop"), USAGE, "[DONE]"]


class FakeProvider(LocalHttp):
    """Records the requests that it is sent, and answers with the status and events that a test has set."""

    def __init__(self):
        self.reset()
        super().__init__()

    def reset(self):
        self.received = []  # (headers, body)
        self.status, self.events, self.pause_s = 200, HELLO, 0

    def handle(self, request):
        if request.command == "GET":
            return request.answer(200, b'{"object": "list", "data": [{"id": "theirs"}]}')
        self.received.append((request.headers, json.loads(request.rfile.read(int(request.headers["content-length"])))))
        if self.status != 200:
            return request.answer(self.status, json.dumps(self.events).encode())
        texts = (event if isinstance(event, str) else json.dumps(event) for event in self.events)
        lines, pause_s = [f"data: {text}\r\n\r\n".encode() for text in texts], self.pause_s
        request.answer(200, length=sum(map(len, lines)), content_type="text/event-stream")
        for line in lines:
            time.sleep(pause_s)
            request.wfile.write(line)
        return None
