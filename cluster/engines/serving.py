"""What Slotbook's own two engines, the simulator and the embedder, share as HTTP servers."""

import base64
from collections.abc import Sequence
from typing import Any

import orjson
from aiohttp import web
from aiohttp.typedefs import Handler

from cluster.common.chunks import Json
from cluster.common.units import GIB


async def listen(routes: Sequence[web.RouteDef], model: str, *, uds: str | None, port: int | None = None) -> None:
    async def health(request: web.Request) -> web.Response:
        return web.Response()

    async def models(request: web.Request) -> web.Response:
        return web.json_response({"object": "list", "data": [{"id": model, "object": "model"}]})

    application = web.Application(client_max_size=GIB, middlewares=[_let_clients_leave])  # the gateway limits size
    application.add_routes([web.get("/health", health), web.get("/v1/models", models), *routes])
    runner = web.AppRunner(application, access_log=None, handler_cancellation=True)
    await runner.setup()
    await (web.UnixSite(runner, uds) if uds else web.TCPSite(runner, "127.0.0.1", port)).start()
    print(f"Serving {model}", flush=True)


@web.middleware
async def _let_clients_leave(request: web.Request, handler: Handler) -> web.StreamResponse:
    """A write may come before the handler is cancelled, and would put a traceback in the engine's log."""
    try:
        return await handler(request)
    except ConnectionResetError:
        return web.Response(status=499)


def refusal(status: int, message: str) -> web.Response:
    """As vLLM words one."""
    kind = "NotFoundError" if status == 404 else "BadRequestError"
    return web.json_response(
        {"error": {"message": message, "type": kind, "param": None, "code": status}}, status=status
    )


def embeddings_input(body: Json) -> list[Any]:
    """Each text or list of token ids."""
    given = body["input"]
    return [given] if isinstance(given, str) or isinstance(given[0], int) else given


def embeddings_answer(body: Json, vectors: Sequence[Any], tokens: int) -> bytes:
    """The vectors are arrays of float32, from numpy or the standard library."""
    as_text = body.get("encoding_format") == "base64"
    data = [
        {"object": "embedding", "index": index, "embedding": base64.b64encode(vector).decode() if as_text else vector}
        for index, vector in enumerate(vectors)
    ]
    answer = {
        "object": "list",
        "data": data,
        "model": body["model"],
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }
    return orjson.dumps(answer, list, orjson.OPT_SERIALIZE_NUMPY)
