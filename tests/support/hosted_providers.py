"""Stand-ins for hosted providers and for a proxy, each with the URLs, headers and refusals that its maker documents."""

import json
from urllib.parse import parse_qs, urlsplit

from tests.support.fake_provider import USAGE, chunk
from tests.support.local_http import LocalHttp


def refusal(param, code, message):
    return {"error": {"message": message, "type": "invalid_request_error", "param": param, "code": code}}


class OpenAi(LocalHttp):
    """Serves a reasoning model, which refuses `max_tokens`, `temperature` and `logprobs`, and reports no context."""

    def __init__(self, key="sk-right"):
        self.key, self.taken, self.refused = key, [], []
        self.pages = {
            "/v1/models": {"object": "list", "data": [{"id": "gpt", "object": "model", "owned_by": "system"}]}
        }
        super().__init__()

    def handle(self, request):
        content = request.rfile.read(int(request.headers["content-length"] or 0))
        if not self.is_authorised(request.headers):
            error = refusal(None, "invalid_api_key", f"Incorrect API key provided: {request.headers['authorization']}")
            return request.answer(401, json.dumps(error).encode())
        if (path := self.path_of(urlsplit(request.path))) in self.pages:
            return request.answer(200, json.dumps(self.pages[path]).encode())
        if path != "/v1/chat/completions":
            return request.answer(404, b'{"error": {"code": "404", "message": "Resource not found"}}')
        if error := self.judge(body := json.loads(content)):
            self.refused.append(body)
            return request.answer(400, json.dumps(error).encode())
        self.taken.append(body)
        events = "".join(f"data: {json.dumps(event)}\n\n" for event in self.events(body))
        return request.answer(200, f"{events}data: [DONE]\n\n".encode(), content_type="text/event-stream")

    def is_authorised(self, headers):
        return not self.key or headers["authorization"] == f"Bearer {self.key}"

    def path_of(self, url):
        return url.path

    def judge(self, body):
        for name, advice in {"max_tokens": " Use 'max_completion_tokens' instead.", "logprobs": ""}.items():
            if name in body:
                message = f"Unsupported parameter: '{name}' is not supported with this model.{advice}"
                return refusal(name, "unsupported_parameter", message)
        if body.get("temperature", 1) != 1:
            message = f"Unsupported value: 'temperature' does not support {body['temperature']} with this model."
            return refusal("temperature", "unsupported_value", message)
        return None

    def events(self, body):
        prompt = len(str(body["messages"]).split())
        usage = {"prompt_tokens": prompt, "completion_tokens": 2, "total_tokens": prompt + 2}
        return [
            chunk({"role": "assistant", "content": "Hel"}),
            chunk({"content": "lo"}, "stop"),
            USAGE | {"usage": usage},
        ]


class Azure(OpenAi):
    """Serves the deployment `ours` under both of Azure's APIs. It takes a bearer token for one of Entra's."""

    def is_authorised(self, headers):
        return headers["api-key"] == self.key

    def path_of(self, url):
        self.version = parse_qs(url.query).get("api-version", ["v1"])[0]
        if self.version in ("v1", "preview"):
            return url.path.removeprefix("/openai") if url.path.startswith("/openai/v1/") else None
        dated = {"/openai/models": "/v1/models", "/openai/deployments/ours/chat/completions": "/v1/chat/completions"}
        return dated.get(url.path)

    def judge(self, body):
        if self.version > "2024-09":
            return super().judge(body)
        unknown = sorted(body.keys() & {"max_completion_tokens", "stream_options"})
        return unknown and refusal(None, None, f"Unrecognized request argument supplied: {unknown[0]}")

    def events(self, body):
        """The content filter's verdicts come in chunks of their own, which lack most fields."""
        blank = {"id": "", "object": "", "created": 0, "model": ""}
        first, *rest = super().events(body)
        verdict = blank | {"choices": [{"index": 0, "finish_reason": None, "content_filter_results": {}}]}
        return [blank | {"choices": [], "prompt_filter_results": [{"prompt_index": 0}]}, first, verdict, *rest]


class Proxy(OpenAi):
    """Answers plain requests itself, in the place of any host, and refuses to open tunnels."""

    def __init__(self):
        self.seen = []
        super().__init__(key=None)

    def handle(self, request):
        self.seen.append((request.command, request.path, request.headers["proxy-authorization"]))
        return request.answer(403) if request.command == "CONNECT" else super().handle(request)
