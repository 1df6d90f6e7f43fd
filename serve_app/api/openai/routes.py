"""The /v1 routes."""

import asyncio
from contextlib import suppress
from functools import partial

from fastapi import APIRouter, Depends
from starlette.types import Receive, Send

from cluster.common.chunks import Json
from cluster.common.errors import Abandoned, Forbidden, Refusal
from cluster.protocol.callers import Caller
from serve_app.api.bodies import Body
from serve_app.api.control.dependencies import AnyCaller, TheGateway
from serve_app.common.errors import unexpected
from serve_app.gateway.gateway import Gateway
from serve_app.pipeline.embedding import Embedding, parse_embedding
from serve_app.pipeline.exchange import Exchange
from serve_app.pipeline.fields import Endpoint
from serve_app.pipeline.generation import Generation
from serve_app.pipeline.options import Options
from serve_app.pipeline.replies import StreamedReply, WholeReply
from serve_app.pipeline.request import parse_request
from serve_app.pipeline.run import Run

ENDPOINTS: dict[str, Endpoint] = {
    "/v1/chat/completions": "chat/completions",
    "/v1/completions": "completions",
    "/v1/embeddings": "embeddings",
}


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


async def require_payer(caller: Caller, options: Options) -> None:
    """The operator may try one replica, at nobody's cost."""
    if options.replica is None:
        await require_tenant(caller)
    elif caller.tenant is not None:
        raise Forbidden("operator_key_required", "Only the operator may choose a replica with x-slotbook-replica.")


async def create(
    gateway: Gateway, caller: Caller, path: str, options: Options, body: Body, receive: Receive, send: Send
) -> None:
    exchange: Exchange
    if (endpoint := ENDPOINTS[path]) == "embeddings":
        exchange = Embedding(await body.parse(parse_embedding, await body.read()), send)
    else:
        parser = partial(parse_request, endpoint, media_hosts=gateway.snapshot.limits.media_hosts)
        request = await body.parse(parser, await body.read())
        reply = StreamedReply(send, wants_usage=request.wants_usage) if request.stream else WholeReply(send)
        exchange = Generation(request, gateway.cache_salt(caller), reply)
    await serve(gateway, caller, exchange, options, receive)


async def serve(gateway: Gateway, caller: Caller, exchange: Exchange, options: Options, receive: Receive) -> None:
    """A run whose client waits for it."""
    run = Run(gateway, caller, exchange, options)
    # Serve notices a disconnect too, but any client can switch that off with a header.
    leaving = asyncio.ensure_future(receive())
    leaving.add_done_callback(lambda _: run.interrupt(Abandoned("disconnected", "The client has left.")))
    refusal = None
    try:
        await run.answer()
    except Refusal as error:
        refusal = error
    except Exception:  # the run logs it
        refusal = unexpected()
    finally:
        leaving.cancel()
        await run.settle()  # before the last byte, so that no whole answer goes unrecorded
    with suppress(TimeoutError):  # it may not be reading
        async with asyncio.timeout(gateway.dispatcher.limits.slow_reader_timeout.total_seconds()):
            await (exchange.break_off(refusal) if refusal else exchange.finish())
