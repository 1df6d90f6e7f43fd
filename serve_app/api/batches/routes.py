"""Serves /v1/files and /v1/batches."""

from collections.abc import AsyncIterator
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Annotated, Any, Literal
from urllib.parse import quote

from fastapi import APIRouter, Depends, Header, Query, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, ConfigDict, Field

from cluster.common.errors import Forbidden, Refusal, UnsupportedEncoding
from cluster.control.batches.records import BatchCreated
from cluster.control.batches.service import new_ordered_id
from cluster.control.batches.views import BatchPage, BatchView, DeletedFile, FilePage, FileView, file_view
from cluster.ledger.stores import SharedStores
from cluster.protocol.batches import BatchEndpoint, BatchTerms
from cluster.protocol.snapshot import READ_ONLY
from serve_app.api.batches.files import Files
from serve_app.api.batches.form import ExpirySeconds, UploadForm
from serve_app.api.batches.outline import batch_problems
from serve_app.api.batches.store import FileStore
from serve_app.api.control.dependencies import AnyCaller, Body, Origin, TheGateway, TheServices, pace_change
from serve_app.api.protocol import ApiProtocol, ClientCall
from serve_app.api.proxied_files import PART_HEADER, SIZE_HEADER
from serve_app.gateway.gateway import Gateway
from serve_app.pipeline.authorise import require_tenant

_BYTES = "application/octet-stream"
_COMPLETION_WINDOW = timedelta(hours=24)
_FORM = {"required": True, "content": {"multipart/form-data": {"schema": UploadForm.model_json_schema()}}}
_CONTENT: dict[int | str, dict[str, Any]] = {200: {"content": {_BYTES: {}}}}

_PLACED_S = 60
_NO_ENGINE = (
    "It has no engine yet: no device has idle room for it, or its files are not there. A batch waits for both, so ask "
    "the operator whether the model fits and can be fetched."
)

router = APIRouter(prefix="/v1", tags=["batches"])


class BatchesProtocol(ApiProtocol):
    run_routes = ()
    router = router

    def __init__(self, gateway: Gateway, stores: SharedStores) -> None:
        super().__init__(gateway, stores)
        self.store = FileStore(stores.files)
        self.files = Files(gateway, self.store)

    async def serve(self, call: ClientCall) -> None:
        raise AssertionError("This protocol has no run routes.")


async def _protocol(request: Request, caller: AnyCaller) -> Any:
    require_tenant(caller)
    return request.app.state.protocols[BatchesProtocol]


ForTenant = Annotated[BatchesProtocol, Depends(_protocol)]
After = Annotated[str | None, Query(max_length=64, description="The last id of the page before")]


async def _download_turn(protocol: ForTenant, caller: AnyCaller) -> AsyncIterator[None]:
    """Bounds the parts that a tenant's downloads hold in memory. Its further downloads wait."""
    async with protocol.files.download_turns[caller.tenant]:
        yield


# Files


@router.post("/files", openapi_extra={"requestBody": _FORM})
async def upload_file(request: Request, protocol: ForTenant, caller: AnyCaller) -> FileView:
    headers = request.headers
    if headers.get("content-encoding", "identity") != "identity":
        raise UnsupportedEncoding("unsupported_encoding", "Send a file with no Content-Encoding.")
    await pace_change(protocol.gateway, caller)
    size = int(headers["content-length"]) if "content-length" in headers else None
    return await protocol.files.upload(caller, headers.get("content-type", ""), size, request.stream())


@router.get("/files", dependencies=[Depends(_protocol)])
async def list_files(
    services: TheServices,
    caller: AnyCaller,
    purpose: str | None = None,
    after: After = None,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 10_000,
    order: Literal["asc", "desc"] = "desc",
) -> FilePage:
    files, has_more = await services.files.page(caller, purpose, after, limit, newest_first=order == "desc")
    return FilePage.of(files, has_more=has_more)


@router.get("/files/{id}", dependencies=[Depends(_protocol)])
async def get_file(id: str, services: TheServices, caller: AnyCaller) -> FileView:
    return file_view(await services.files.find(caller, id))


@router.get(
    "/files/{id}/content", dependencies=[Depends(_download_turn)], response_class=StreamingResponse, responses=_CONTENT
)
async def get_file_content(
    id: str,
    protocol: ForTenant,
    services: TheServices,
    caller: AnyCaller,
    part: Annotated[int | None, Header(alias=PART_HEADER, ge=0, include_in_schema=False)] = None,
) -> Response:
    if protocol.gateway.snapshot.read_only:  # It has the log, but not the store.
        raise Forbidden(*READ_ONLY)
    file = await services.files.find(caller, id)
    headers = {"content-disposition": f"attachment; filename*=UTF-8''{quote(file.filename or '', safe='')}"}
    first, following = await protocol.files.read(file, part or 0)  # Until the status is sent, a failure can be named.
    if part is not None:
        headers |= {SIZE_HEADER: str(file.size)} | ({PART_HEADER: str(following)} if following else {})
        return Response(first, headers=headers, media_type=_BYTES)

    async def content(parts: bytes, following: int | None) -> AsyncIterator[bytes]:
        yield parts
        while following:
            parts, following = await protocol.files.read(file, following)
            yield parts

    headers["content-length"] = str(file.size)  # By this a client can tell that a download was cut short.
    return StreamingResponse(content(first, following), headers=headers, media_type=_BYTES)


@router.delete("/files/{id}")
async def delete_file(id: str, protocol: ForTenant, caller: AnyCaller) -> DeletedFile:
    await protocol.files.delete(caller, id)
    return DeletedFile(id=id)


# Batches


class OutputExpiry(Body):
    anchor: Literal["created_at"]
    seconds: ExpirySeconds


class NewBatch(BaseModel):
    model_config = ConfigDict(extra="forbid")

    input_file_id: str = Field(max_length=64)
    endpoint: BatchEndpoint
    completion_window: Literal["24h"]
    metadata: dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]] | None = Field(
        default=None, max_length=16, description="It stays in the ledger's log, so put nothing secret in it"
    )
    output_expires_after: OutputExpiry | None = None


@router.post("/batches")
async def create_batch(
    body: NewBatch, protocol: ForTenant, gateway: TheGateway, services: TheServices, origin: Origin
) -> BatchView:
    """A file with bad lines gives a batch that has failed, whose `errors` name the first of them."""
    caller = origin.caller
    await pace_change(gateway, caller)
    file = await services.files.find_input(caller, body.input_file_id)
    outline, now = await protocol.store.outline(file.id), gateway.clock()
    problems = batch_problems(outline, body.endpoint, partial(gateway.router.route, caller=caller))
    terms = BatchTerms(
        id=new_ordered_id("batch_", now),
        tenant=file.tenant,
        key=caller.key,
        endpoint=body.endpoint,
        model=outline.model,
        input_file=file.id,
        requests=0 if problems else outline.requests,
        created_at=now,
        expires_at=now + _COMPLETION_WINDOW,
    )
    keep_for = protocol.files.keep_for(body.output_expires_after.seconds if body.output_expires_after else None)
    created = BatchCreated(terms=terms, keep_results_for=keep_for, metadata=body.metadata, problems=problems)
    return await services.batches.create(origin, created)


@router.get("/batches")
async def list_batches(
    services: TheServices, caller: AnyCaller, after: After = None, limit: Annotated[int, Query(ge=1, le=100)] = 20
) -> BatchPage:
    """The newest come first. The operator and readers see every tenant's."""
    batches, has_more = await services.batches.page(caller, after, limit)
    return BatchPage.of(batches, has_more=has_more)


@router.get("/batches/{id}")
async def get_batch(id: str, gateway: TheGateway, services: TheServices, caller: AnyCaller) -> BatchView:
    batch = await services.batches.get(caller, id)
    if batch.status == "in_progress" and batch.model:
        with suppress(Refusal):  # A model that has gone soon stops the batch, which then says so.
            route = gateway.router.route(batch.model, caller)
            opted_in = (caller.untrusted_hosts or not caller.tenant) and not route.lora
            is_served = any(one.state == "ready" and (opted_in or not one.is_untrusted) for one in route.replicas)
            problem = None if is_served else route.problem_for(opted_in=opted_in)
            batch.model_problem = (route.lora and route.lora.problem) or problem
            if (
                not (route.replicas or batch.model_problem)
                and gateway.clock().timestamp() - batch.created_at > _PLACED_S
            ):
                batch.model_problem = _NO_ENGINE
    return batch


@router.post("/batches/{id}/cancel")
async def cancel_batch(id: str, services: TheServices, origin: Origin) -> BatchView:
    return await services.batches.cancel(origin, id)
