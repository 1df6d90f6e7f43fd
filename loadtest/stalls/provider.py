"""A provider whose answers are made beforehand, so that it takes little CPU. The URL's path picks the answer."""

import asyncio
import base64
import random
import sys
from array import array

import orjson
from aiohttp import web

from cluster.common.chunks import DONE, Json, sse_event
from cluster.common.units import GIB

INPUTS, DIMENSIONS = 2048, 4096
TOKENS, TOP_LOGPROBS = 32_000, 20
ECHOED_TOKENS = 2375


def _chunk(choice: Json) -> bytes:
    return sse_event({"id": "c", "object": "chunk", "created": 1, "choices": [{"index": 0, **choice}]})


def _answers() -> dict[str, list[bytes]]:
    candidates = [{"token": f" w{rank}", "logprob": -random.random(), "bytes": [32, 119, rank]} for rank in range(20)]
    step = {"delta": {"content": " w0"}, "logprobs": {"content": [candidates[0] | {"top_logprobs": candidates}]}}
    tops = [{f" w{random.randrange(50_000)}": -random.random() for _ in candidates} for _ in range(ECHOED_TOKENS)]
    echoed = {"tokens": [" w0"] * len(tops), "token_logprobs": [-0.5] * len(tops), "top_logprobs": tops}
    vector = [random.uniform(-1, 1) for _ in range(DIMENSIONS)]

    def vectors(one: object) -> list[bytes]:
        encoded = orjson.dumps(one)
        items = [b',{"index":%d,"embedding":%b}' % (index, encoded) for index in range(INPUTS)]
        return [b'{"data":[', items[0][1:], *items[1:], b"]}"]

    end = _chunk({"delta": {"content": "."}, "finish_reason": "stop"}) + DONE
    return {
        "quick": [end],
        "logprobs": [*[_chunk(step) * 10] * (TOKENS // 10 - 1), end],
        "echo": [_chunk({"text": " w0" * len(tops), "logprobs": echoed, "finish_reason": "length"}), DONE],
        "floats": vectors(vector),
        "base64": vectors(base64.b64encode(array("f", vector)).decode()),
    }


def main(port: int) -> None:
    answers = _answers()

    async def answer(request: web.Request) -> web.StreamResponse:
        async for _ in request.content.iter_any():
            pass
        if (name := request.match_info["answer"]) == "silent":
            await asyncio.Event().wait()
        await (response := web.StreamResponse()).prepare(request)
        for part in answers[name]:
            await response.write(part)
        return response

    async def models(request: web.Request) -> web.Response:
        return web.json_response({"data": []})

    app = web.Application(client_max_size=GIB)
    app.add_routes([web.get("/{answer}/models", models), web.post("/{answer}/{path:.*}", answer)])
    web.run_app(app, host="127.0.0.1", port=port, print=None, handler_cancellation=True, shutdown_timeout=0)


if __name__ == "__main__":
    main(int(sys.argv[1]))
