"""These views show files and batches in OpenAI's shapes, whose times are Unix times."""

from collections.abc import Sequence
from datetime import datetime
from typing import Generic, Literal, Self, TypeVar

from pydantic import BaseModel, Field

from cluster.control.batches.records import Batch, BatchProgress, File
from cluster.protocol.batches import BatchEndpoint, LineProblem

BatchStatus = Literal["in_progress", "finalizing", "cancelling", "completed", "failed", "expired", "cancelled"]


class FileView(BaseModel):
    id: str
    object: Literal["file"] = "file"
    bytes: int
    created_at: int
    expires_at: int
    filename: str
    purpose: Literal["batch", "batch_output"]
    status: Literal["processed"] = "processed"


class DeletedFile(BaseModel):
    id: str
    object: Literal["file"] = "file"
    deleted: bool = True


class BatchErrors(BaseModel):
    object: Literal["list"] = "list"
    data: list[LineProblem]


class RequestCounts(BaseModel):
    total: int
    completed: int
    failed: int


class BatchTokens(BaseModel):
    input_tokens: int
    input_tokens_details: dict[Literal["cached_tokens"], int]
    output_tokens: int
    output_tokens_details: dict[Literal["reasoning_tokens"], int]
    total_tokens: int


class BatchView(BaseModel):
    id: str
    object: Literal["batch"] = "batch"
    tenant: str
    endpoint: BatchEndpoint
    model: str | None
    input_file_id: str
    completion_window: Literal["24h"] = "24h"
    status: BatchStatus
    errors: BatchErrors | None = Field(description="The file's first bad lines, or why the batch stopped early")
    model_problem: str | None = Field(default=None, description="Why its model is down. Only retrieving it gives this")
    output_file_id: str | None
    error_file_id: str | None
    created_at: int
    expires_at: int
    in_progress_at: int | None
    finalizing_at: int | None
    cancelling_at: int | None
    completed_at: int | None = None
    failed_at: int | None = None
    expired_at: int | None = None
    cancelled_at: int | None = None
    request_counts: RequestCounts
    usage: BatchTokens
    charged_nanos: int
    metadata: dict[str, str] | None = Field(description="Only the batch's own tenant is shown it")


View = TypeVar("View", FileView, BatchView)


class CursorPage(BaseModel, Generic[View]):
    object: Literal["list"] = "list"
    data: list[View]
    first_id: str | None
    last_id: str | None
    has_more: bool

    @classmethod
    def of(cls, data: Sequence[View], *, has_more: bool) -> Self:
        first, last = (data[0].id, data[-1].id) if data else (None, None)
        return cls(data=list(data), first_id=first, last_id=last, has_more=has_more)


FilePage = CursorPage[FileView]
BatchPage = CursorPage[BatchView]


def file_view(file: File) -> FileView:
    return FileView(
        id=file.id,
        bytes=file.size,
        created_at=int(file.created_at.timestamp()),
        expires_at=int(file.expires_at.timestamp()),
        filename=file.filename or "",
        purpose=file.purpose,
    )


def status_of(batch: Batch) -> BatchStatus:
    if batch.problems:
        return "failed"
    if not batch.stop:
        return "completed" if batch.ended_at else "in_progress"
    if batch.ended_at:
        return batch.stop.status
    return "cancelling" if batch.stop.status == "cancelled" else "finalizing"


def batch_view(batch: Batch, progress: BatchProgress, *, is_own_tenant: bool) -> BatchView:
    terms, totals, stop, status = batch.terms, progress.totals, batch.stop, status_of(batch)
    is_cancelled, has_begun = status in ("cancelling", "cancelled"), not batch.problems
    errors = [LineProblem(code=stop.code, message=stop.message)] if stop else list(batch.problems)
    return BatchView(
        id=terms.id,
        tenant=terms.tenant,
        endpoint=terms.endpoint,
        model=terms.model or None,
        input_file_id=terms.input_file,
        status=status,
        errors=BatchErrors(data=errors) if errors else None,
        output_file_id=terms.output_file if batch.ended_at and totals.output_bytes else None,
        error_file_id=terms.error_file if batch.ended_at and totals.error_bytes else None,
        created_at=int(terms.created_at.timestamp()),
        expires_at=int(terms.expires_at.timestamp()),
        in_progress_at=_unix(terms.created_at) if has_begun else None,
        finalizing_at=_unix(batch.stopped_at or batch.ended_at) if has_begun and not is_cancelled else None,
        cancelling_at=_unix(batch.stopped_at) if is_cancelled else None,
        request_counts=RequestCounts(total=terms.requests, completed=totals.completed, failed=totals.failed),
        usage=BatchTokens(
            input_tokens=totals.input_tokens,
            input_tokens_details={"cached_tokens": totals.cached_tokens},
            output_tokens=totals.output_tokens,
            output_tokens_details={"reasoning_tokens": totals.reasoning_tokens},
            total_tokens=totals.input_tokens + totals.output_tokens,
        ),
        charged_nanos=totals.nanos,
        metadata=batch.metadata if is_own_tenant else None,
    ).model_copy(update={f"{status}_at": _unix(batch.ended_at)} if batch.ended_at else {})


def _unix(at: datetime | None) -> int | None:
    return int(at.timestamp()) if at else None
