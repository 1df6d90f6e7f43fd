"""Lists the largest requests that Slotbook takes, those that get its largest answers, and some that it refuses."""

from collections.abc import Iterator
from typing import NamedTuple

import orjson

from cluster.common.units import MIB
from loadtest.stalls import provider

_NEARLY_MAX_BODY = 8 * MIB - 4096
_HI = [{"role": "user", "content": "Hi"}]


class Case(NamedTuple):
    """A request and the status that it must get. One without a body is a GET."""

    name: str
    path: str
    body: bytes | None = None
    status: int = 200


def _post(name: str, path: str, status: int = 200, model: str = "quick", **fields: object) -> Case:
    return Case(name, path, orjson.dumps({"model": model, **fields}), status)


def large_requests() -> Iterator[Case]:
    chat, responses = "/v1/chat/completions", "/v1/responses"
    text = "😀" + "漢a" * (_NEARLY_MAX_BODY // 4)
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * _NEARLY_MAX_BODY}}
    many = [{"role": "user", "content": "Hi there, " * 5}] * 99_000
    yield _post("Chat: 8 MiB of text", chat, messages=[{"role": "user", "content": text}])
    yield _post("Chat: an 8 MiB image", chat, messages=[{"role": "user", "content": [image]}])
    yield _post("Chat: 99,000 messages", chat, messages=many)
    yield _post("Chat: 990,000 wrong messages", chat, 400, messages=[1] * 990_000)
    yield _post("Chat: 4 million wrong messages", chat, 413, messages=[1] * (_NEARLY_MAX_BODY // 2))
    yield _post("Chat: 8 MiB of lists in an unknown field", chat, 413, messages=_HI, x=[[[]]] * (_NEARLY_MAX_BODY // 5))
    yield _post("Completion: 990,000 token ids", "/v1/completions", prompt=[123_456] * 990_000)
    yield _post("Response: 99,000 items", responses, input=many)
    yield _post("Response: 1,300 items, parsed in the gateway", responses, input=many[:1300])
    yield _post("Response: 8 MiB of instructions, streamed", responses, input="Hi", instructions=text, stream=True)
    yield _post("Response: the same in the background", responses, input="Hi", instructions=text, background=True)
    yield Case("Quote: 4,000 wrong keys", "/api/v1/quotes", orjson.dumps({"keys": [1] * 4000}), 400)


def large_answers() -> Iterator[Case]:
    texts = ["word " * 800] * provider.INPUTS
    yield _post("Embeddings: 2,048 of 4,096 numbers", "/v1/embeddings", model="floats", input=texts)
    yield _post("Embeddings: in base64", "/v1/embeddings", model="base64", input=texts, encoding_format="base64")
    asked = {"model": "logprobs", "top_logprobs": provider.TOP_LOGPROBS}
    for name, path, fields in (
        ("Chat: 32,000 tokens with 20 log probabilities", "/v1/chat/completions", {"messages": _HI, "logprobs": True}),
        ("Response: the same, streamed", "/v1/responses", {"input": "Hi", "stream": True}),
        ("Response: in the background", "/v1/responses", {"input": "Hi", "stream": True, "background": True}),
    ):
        yield Case(name, path, orjson.dumps(asked | fields))
    prompt = [1] * provider.ECHOED_TOKENS
    yield _post("Completion: 50,000 echoed", "/v1/completions", model="echo", prompt=prompt, echo=True, logprobs=20)


def waiting_request() -> Case:
    return _post("", "/v1/chat/completions", model="silent", messages=[{"role": "user", "content": "x" * 8_000_000}])
