"""The HTTP server that Slotbook's own two engines, the simulator and the embedder, have in common."""

import base64
from collections.abc import Sequence
from typing import Any

import orjson
from aiohttp import web
from aiohttp.typedefs import Handler

from cluster.common.chunks import Json
from cluster.common.units import GIB


async def listen(routes: Sequence[web.RouteDef], model: str, *, uds: str | None, port: int | None = None) -> None:
    """Starts to serve `routes`, /health and /v1/models on a unix socket, or else on a port of 127.0.0.1."""

    async def health(request: web.Request) -> web.Response:
        return web.Response()

    async def models(request: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": [{"id": model, "object": "model"}]})

    # The gateway limits the size of a request.
    application = web.Application(client_max_size=GIB, middlewares=[_let_clients_leave])
    application.add_routes([web.get("/health", health), web.get("/v1/models", models), *routes])
    runner = web.AppRunner(application, access_log=None, handler_cancellation=True)
    await runner.setup()
    await (web.UnixSite(runner, uds) if uds else web.TCPSite(runner, "127.0.0.1", port)).start()
    print(f"Serving {model}", flush=True)


@web.middleware
async def _let_clients_leave(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Ignores a client that has left. A write may come before the handler is cancelled, and would log a traceback."""
    try:
        return await handler(request)
    except ConnectionResetError:
        return web.Response(status=499)


def refusal(status: int, message: str) -> web.Response:
    """Returns an error in the shape of vLLM's."""
    kind = "NotFoundError" if status == 404 else "BadRequestError"
    error = {"message": message, "type": kind, "param": None, "code": status}
    return web.json_response({"error": error}, status=status)


def embeddings_input(body: Json) -> list[Any]:
    """Returns a request's inputs as a list, in which each is a text or a list of token ids."""
    given = body["input"]
    return [given] if isinstance(given, str) or isinstance(given[0], int) else given


def embeddings_answer(body: Json, vectors: Sequence[Any], tokens: int, *, truncated: bool = False) -> bytes:
    """Encodes the answer to an embeddings request. Each vector is a float32 array, of numpy or of `array`."""
    as_text = body.get("encoding_format") == "base64"
    data = [
        {"object": "embedding", "index": index, "embedding": base64.b64encode(vector).decode() if as_text else vector}
        for index, vector in enumerate(vectors)
    ]
    return _pooling_answer({"object": "list", "data": data}, body, tokens, truncated)


def rerank_answer(body: Json, scores: Sequence[Any], tokens: int, *, truncated: bool = False) -> bytes:
    """Encodes the answer to a rerank request, given a score for each of its documents."""
    best = sorted(range(len(scores)), key=lambda index: -scores[index])[: body.get("top_n") or None]
    results = [{"index": index, "relevance_score": scores[index]} for index in best]
    return _pooling_answer({"results": results}, body, tokens, truncated)


def _pooling_answer(results: Json, body: Json, tokens: int, truncated: bool) -> bytes:
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    answer = results | {"model": body["model"], "usage": usage, "truncated": truncated}
    return orjson.dumps(answer, list, orjson.OPT_SERIALIZE_NUMPY)
