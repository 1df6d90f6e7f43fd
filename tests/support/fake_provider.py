"""An OpenAI-compatible server that records what it is sent, and says what it is told to."""

import json

from tests.support.local_http import LocalHttp


def chunk(delta, finish_reason=None):
    choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
    return {"id": "c", "object": "chat.completion.chunk", "created": 1, "model": "theirs", "choices": [choice]}


USAGE = chunk({}) | {"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 2, "total_tokens": 9}}
HELLO = [chunk({"role": "assistant", "content": "Hel"}), chunk({"content": "lo"}, "stop"), USAGE, "[DONE]"]


class FakeProvider(LocalHttp):
    def __init__(self):
        self.reset()
        super().__init__()

    def reset(self):
        self.received = []  # (headers, body)
        self.status, self.events = 200, HELLO

    def handle(self, request):
        if request.command == "GET":
            return request.answer(200, b'{"object": "list", "data": [{"id": "theirs"}]}')
        self.received.append((request.headers, json.loads(request.rfile.read(int(request.headers["content-length"])))))
        if self.status != 200:
            return request.answer(self.status, json.dumps(self.events).encode())
        lines = (f"data: {event if isinstance(event, str) else json.dumps(event)}\r\n\r\n" for event in self.events)
        return request.answer(200, "".join(lines).encode(), content_type="text/event-stream")
