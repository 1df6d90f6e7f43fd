"""The /v1 routes."""

import asyncio
import logging
from contextlib import suppress

from fastapi import APIRouter, Depends
from starlette.types import Receive, Send

from cluster.chunks import Json
from cluster.errors import Forbidden, Refusal
from cluster.ledger.callers import Caller, new_id
from serve_app.control.dependencies import AnyCaller, TheGateway
from serve_app.errors import unexpected
from serve_app.gateway import Gateway
from serve_app.inference.replies import Reply, StreamedReply, WholeReply
from serve_app.inference.request import Endpoint, parse_request
from serve_app.inference.run import Run

logger = logging.getLogger(__name__)

_LAST_WORDS_WITHIN_S = 5


async def require_tenant(caller: AnyCaller) -> None:
    if caller.tenant is None:
        raise Forbidden(
            "tenant_key_required",
            "The operator's key cannot use models, since nobody would be billed. Make a tenant's key with "
            "`slotbook key create TENANT`.",
        )


router = APIRouter(dependencies=[Depends(require_tenant)], tags=["models"])


@router.get("/models")
async def list_models(gateway: TheGateway) -> Json:
    return {"object": "list", "data": [_describe(gateway, model) for model in gateway.dispatcher.pools]}


@router.get("/models/{model:path}")
async def get_model(gateway: TheGateway, model: str) -> Json:
    return _describe(gateway, model)


def _describe(gateway: Gateway, model: str) -> Json:
    context = gateway.dispatcher.pool(model).route.context
    return {"id": model, "object": "model", "created": 0, "owned_by": "slotbook", "max_model_len": context}


async def generate(
    gateway: Gateway, caller: Caller, endpoint: Endpoint, request_id: str, body: bytes, receive: Receive, send: Send
) -> None:
    await require_tenant(caller)
    request = parse_request(endpoint, body)
    reply: Reply = StreamedReply(send, wants_usage=request.wants_usage) if request.stream else WholeReply(send)
    run = Run(gateway, caller, request, request_id or new_id("req"), reply)

    # Serve notices a disconnect too, but any client can switch that off with a header.
    serving = asyncio.create_task(_serve(run, reply))
    leaving = asyncio.ensure_future(receive())
    try:
        await asyncio.wait([serving, leaving], return_when=asyncio.FIRST_COMPLETED)
    finally:
        leaving.cancel()
        serving.cancel()
    if serving.done():
        serving.result()


async def _serve(run: Run, reply: Reply) -> None:
    try:
        return await run.serve()
    except Refusal as error:
        refusal = error
    except Exception:
        logger.exception("A run failed")
        refusal = unexpected()
    with suppress(TimeoutError):  # it may have been cut off for not reading
        await asyncio.wait_for(reply.break_off(refusal), _LAST_WORDS_WITHIN_S)
    return None
