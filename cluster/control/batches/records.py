"""These are the events and tables of files and batches."""

from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from typing import Literal

from cluster.common.units import Duration, Instant
from cluster.control.keys.records import KeyRevoked, owner_keys
from cluster.control.usage import SHIPPED
from cluster.ledger.schema import Feature, Summary
from cluster.ledger.state import LedgerState, TableSpec
from cluster.protocol.batches import BatchStop, BatchTerms, BatchTotals, LineProblem
from cluster.protocol.records import Stored

KEY_REVOKED = BatchStop(status="cancelled", code="key_revoked", message="The key that made this batch was revoked.")


class UploadBegun(Stored):
    """An upload holds its part of the quota before its first byte is stored, and loses it if it is not done in time."""

    type: Literal["upload_begun"] = "upload_begun"
    file: str
    tenant: str
    key: str
    size: int
    expires_at: Instant


class FileUploaded(Stored):
    type: Literal["file_uploaded"] = "file_uploaded"
    file: str
    filename: str
    size: int
    parts: int
    expires_at: Instant


class FileDeleted(Stored):
    """A deleted file expires at once."""

    type: Literal["file_deleted"] = "file_deleted"
    file: str


class BatchCreated(Stored):
    type: Literal["batch_created"] = "batch_created"
    terms: BatchTerms
    keep_results_for: Duration
    metadata: dict[str, str] | None = None
    problems: tuple[LineProblem, ...] = ()
    """A batch with any of these has failed before it began."""


class BatchStopped(Stored):
    type: Literal["batch_stopped"] = "batch_stopped"
    batch: str
    stop: BatchStop


class BatchAdvanced(Stored):
    """The batch's next part is in the store, and holds these results."""

    type: Literal["batch_advanced"] = "batch_advanced"
    batch: str
    totals: BatchTotals


class BatchEnded(Stored):
    """The parts that were recorded by now are the batch's output and error files."""

    type: Literal["batch_ended"] = "batch_ended"
    batch: str


class FilesForgotten(Stored):
    """These files and batches have expired, and their contents may be removed from the store."""

    type: Literal["files_forgotten"] = "files_forgotten"
    ids: tuple[str, ...]


BatchEvent = (
    UploadBegun | FileUploaded | FileDeleted | BatchCreated | BatchStopped | BatchAdvanced | BatchEnded | FilesForgotten
)


@dataclass(frozen=True)
class File:
    id: str
    tenant: str
    owner_keys: tuple[str, ...]
    size: int
    created_at: datetime
    expires_at: datetime
    filename: str | None = None
    """It is None until the upload is whole."""
    parts: int = 0
    batch: str | None = None
    """An output or error file holds the results of this batch."""

    @property
    def purpose(self) -> Literal["batch", "batch_output"]:
        return "batch_output" if self.batch else "batch"


@dataclass(frozen=True)
class Batch:
    terms: BatchTerms
    owner_keys: tuple[str, ...]
    keep_results_for: timedelta
    metadata: dict[str, str] | None
    problems: tuple[LineProblem, ...]
    stop: BatchStop | None = None
    stopped_at: datetime | None = None
    ended_at: datetime | None = None


@dataclass(frozen=True)
class BatchProgress:
    parts: int = 0
    """The ledger has recorded this many parts, which are numbered from 0."""
    totals: BatchTotals = field(default_factory=BatchTotals)


class TenantFiles:
    """The index finds a tenant's files and batches, and the batches that have not ended, without a search."""

    def __init__(self) -> None:
        self.files: dict[str, dict[str, File]] = {}
        self.batches: dict[str, dict[str, Batch]] = {}
        self.unfinished: dict[str, Batch] = {}

    def replace_claim(self, old: File | Batch | None, new: File | Batch | None) -> None:
        if isinstance(old, File):
            del self.files[old.tenant][old.id]
        elif old:
            del self.batches[old.terms.tenant][old.terms.id]
            self.unfinished.pop(old.terms.id, None)
        if isinstance(new, File):
            self.files.setdefault(new.tenant, {})[new.id] = new
        elif new:
            self.batches.setdefault(new.terms.tenant, {})[new.terms.id] = new
            if not new.ended_at:
                self.unfinished[new.terms.id] = new

    def files_of(self, tenant: str) -> list[File]:
        return list(self.files.get(tenant, {}).values())

    def batches_of(self, tenant: str) -> list[Batch]:
        return list(self.batches.get(tenant, {}).values())

    def unfinished_of(self, tenant: str) -> list[Batch]:
        return [batch for batch in self.unfinished.values() if batch.terms.tenant == tenant]


FILES = TableSpec("files", str, File, index=TenantFiles, in_snapshot=False)
BATCHES = TableSpec("batches", str, Batch, index=TenantFiles)
PROGRESS = TableSpec("batch_progress", str, BatchProgress, in_snapshot=False)


def _apply(state: LedgerState, event: BatchEvent | KeyRevoked, at: datetime, author: str) -> None:
    files, batches, progress = state[FILES], state[BATCHES], state[PROGRESS]
    match event:
        case UploadBegun():
            owners = owner_keys(state, event.key)
            files.put(event.file, File(event.file, event.tenant, owners, event.size, at, event.expires_at))
        case FileUploaded():
            uploaded = event.model_dump(exclude={"type", "file"})
            files.put(event.file, replace(files[event.file], **uploaded, created_at=at))
        case FileDeleted():
            files.put(event.file, replace(files[event.file], expires_at=at))
        case BatchCreated(terms=terms):
            batch = Batch(terms, owner_keys(state, terms.key), event.keep_results_for, event.metadata, event.problems)
            batches.put(terms.id, replace(batch, ended_at=at) if event.problems else batch)
            progress.put(terms.id, BatchProgress())
        case BatchStopped():
            batches.put(event.batch, replace(batches[event.batch], stop=event.stop, stopped_at=at))
        case BatchAdvanced():
            so_far = progress[event.batch]
            progress.put(event.batch, BatchProgress(so_far.parts + 1, so_far.totals + event.totals))
        case BatchEnded():
            batches.put(event.batch, batch := replace(batches[event.batch], ended_at=at))
            _add_result_files(state, batch, at)
        case FilesForgotten():
            for table in (files, batches, progress, state[SHIPPED]):
                for name in filter(table.__contains__, event.ids):
                    table.put(name, None)
        case KeyRevoked():
            for batch in list(state[TenantFiles].unfinished.values()):
                if batch.terms.key == event.key and not batch.stop:
                    batches.put(batch.terms.id, replace(batch, stop=KEY_REVOKED, stopped_at=at))


def _add_result_files(state: LedgerState, batch: Batch, at: datetime) -> None:
    terms, progress = batch.terms, state[PROGRESS][batch.terms.id]
    for file, kind, size in (
        (terms.output_file, "output", progress.totals.output_bytes),
        (terms.error_file, "error", progress.totals.error_bytes),
    ):
        if size:
            row = File(file, terms.tenant, batch.owner_keys, size, at, at + batch.keep_results_for)
            name = f"{terms.id}_{kind}.jsonl"
            state[FILES].put(file, replace(row, filename=name, parts=progress.parts, batch=terms.id))


def _summarize(event: BatchCreated | BatchStopped, *_: object) -> Summary:
    if isinstance(event, BatchStopped):
        return event.batch, f"Stopped {event.batch}. {event.stop.message}"
    terms = event.terms
    return terms.id, f"Created {terms.id} for {terms.tenant}, with {terms.requests} requests"


FEATURE = Feature(
    BatchEvent,
    _apply,
    [FILES, BATCHES, PROGRESS],
    _summarize,
    routine=UploadBegun | FileUploaded | FileDeleted | BatchAdvanced | BatchEnded | FilesForgotten,
    also_applies=KeyRevoked,
)
