"""The /v1 routes."""

import asyncio
import logging
import re
from contextlib import suppress

from fastapi import APIRouter, Depends
from starlette.types import Receive, Send

from cluster.chunks import Json
from cluster.errors import Forbidden, Refusal
from cluster.ledger.callers import Caller, new_id
from serve_app.control.dependencies import AnyCaller, TheGateway
from serve_app.errors import unexpected
from serve_app.gateway import Gateway
from serve_app.inference.embedding import Embedding
from serve_app.inference.exchange import Exchange
from serve_app.inference.generation import Generation
from serve_app.inference.request import Endpoint, parse_request
from serve_app.inference.run import Run

logger = logging.getLogger(__name__)

RUN_PATHS: dict[str, Endpoint | None] = {
    "/v1/chat/completions": "chat/completions",
    "/v1/completions": "completions",
    "/v1/embeddings": None,
}

_UUID = re.compile(r"[0-9a-f-]{36}")
_LAST_WORDS_WITHIN_S = 5


async def require_tenant(caller: AnyCaller) -> str:
    if caller.tenant is None:
        raise Forbidden(
            "tenant_key_required",
            "Only a tenant's key can use models, since otherwise nobody would be billed. Make a tenant's key with "
            "`slotbook key create TENANT`.",
        )
    return caller.tenant


router = APIRouter(dependencies=[Depends(require_tenant)], tags=["models"])


@router.get("/models")
async def list_models(gateway: TheGateway, caller: AnyCaller) -> Json:
    models = filter(caller.may_use, gateway.dispatcher.models())
    return {"object": "list", "data": [_describe(gateway, model) for model in models]}


@router.get("/models/{model:path}")
async def get_model(gateway: TheGateway, caller: AnyCaller, model: str) -> Json:
    caller.require_model(model)
    return _describe(gateway, model)


def _describe(gateway: Gateway, model: str) -> Json:
    context = gateway.dispatcher.pool(model).route.context
    return {"id": model, "object": "model", "created": 0, "owned_by": "slotbook", "max_model_len": context}


async def run_model(
    gateway: Gateway, caller: Caller, path: str, request_id: str, body: bytes, receive: Receive, send: Send
) -> None:
    salt = gateway.cache_salt(await require_tenant(caller))
    endpoint = RUN_PATHS[path]
    exchange: Exchange = Generation(parse_request(endpoint, body), salt, send) if endpoint else Embedding(body, send)
    # Serve makes a UUID unless the client sent an id, and a client's text is not for the ledger.
    run = Run(gateway, caller, exchange, request_id if _UUID.fullmatch(request_id) else new_id("req"))

    # Serve notices a disconnect too, but any client can switch that off with a header.
    serving = asyncio.create_task(_serve(run, exchange))
    leaving = asyncio.ensure_future(receive())
    try:
        await asyncio.wait([serving, leaving], return_when=asyncio.FIRST_COMPLETED)
    finally:
        leaving.cancel()
        serving.cancel()
    if serving.done():
        serving.result()


async def _serve(run: Run, exchange: Exchange) -> None:
    try:
        return await run.serve()
    except Refusal as error:
        refusal = error
    except Exception:
        logger.exception("A run failed")
        refusal = unexpected()
    with suppress(TimeoutError):  # it may have been cut off for not reading
        await asyncio.wait_for(exchange.break_off(refusal), _LAST_WORDS_WITHIN_S)
    return None
