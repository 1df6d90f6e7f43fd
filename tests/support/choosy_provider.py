"""A provider that looks at each request before it answers, and one gateway in front of it for a whole test module."""

import json
import shutil
import threading
from contextlib import closing, contextmanager

from cluster.common.paths import Paths
from tests.support.builders import gpu
from tests.support.fake_provider import HELLO
from tests.support.local_http import LocalHttp
from tests.support.standalone import Standalone


class ChoosyProvider(LocalHttp):
    """`judge(body)` returns None to take a request, or the message or (status, body, headers) that refuses it.

    A request that is taken gets `answer`, in which an Event holds up what follows it until it is set.
    """

    def __init__(self):
        self.reset()
        super().__init__()

    def reset(self):
        self.judge, self.answer, self.asked = lambda body: None, HELLO, []

    def handle(self, request):
        if request.command == "GET":
            return request.answer(200, b'{"data": []}')
        self.asked.append(body := json.loads(request.rfile.read(int(request.headers["content-length"]))))
        if refusal := self.judge(body):
            status, error, headers = (400, {"error": {"message": refusal}}, {}) if isinstance(refusal, str) else refusal
            return request.answer(status, json.dumps(error).encode(), **headers)
        request.send_response(200)
        request.end_headers()
        for event in self.answer:
            if isinstance(event, threading.Event):
                event.wait(60)
            else:
                request.wfile.write(f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n".encode())
        return None


@contextmanager
def serving(folder, *others, **config):
    """Yields a gateway whose models `m` and `v` are its `provider`, in OpenAI's and in vLLM's dialect."""
    paths = Paths(folder / "state", folder / "cache")
    paths.state.mkdir()
    with closing(ChoosyProvider()) as provider:
        keys = {"context": 4096, "prices": {"input_mtok": "1", "output_mtok": "1000"}}
        models = [
            {"name": name, "providers": [{"url": provider.url, "dialect": dialect, "slots": 1}], **keys}
            for name, dialect in (("m", "openai"), ("v", "vllm"))
        ]
        with Standalone(paths, [gpu("gpu-0")], models=[*models, *others], **config) as server:
            server.provider = provider
            yield server
    shutil.rmtree(paths.run, ignore_errors=True)
