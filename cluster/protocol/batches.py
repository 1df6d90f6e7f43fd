"""Defines what the ledger and the gateways tell each other of batches. The stored ones are kept for ever in the log."""

from dataclasses import dataclass
from typing import Literal, Self

from cluster.common.units import Instant
from cluster.protocol.records import Stored

BatchEndpoint = Literal["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/embeddings"]


class BatchTerms(Stored):
    """Says what a batch is to do, for whom and by when. It never changes."""

    id: str
    tenant: str
    key: str
    """The batch's requests are made with this key."""
    endpoint: BatchEndpoint
    model: str
    """The name as the requests give it, which may be an alias or a LoRA adapter's."""
    input_file: str
    requests: int
    created_at: Instant
    expires_at: Instant

    @property
    def output_file(self) -> str:
        return self.id.replace("batch_", "file-") + "-output"

    @property
    def error_file(self) -> str:
        return self.id.replace("batch_", "file-") + "-errors"


class BatchStop(Stored):
    """Says why a batch must start no more requests, and the status in which it will end."""

    status: Literal["cancelled", "expired", "failed"]
    code: str
    message: str


class BatchTotals(Stored):
    """Adds up the results in one part of a batch, or in all of its parts so far."""

    completed: int = 0
    failed: int = 0
    output_bytes: int = 0
    error_bytes: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    reasoning_tokens: int = 0
    nanos: int = 0

    def __add__(self, other: Self) -> Self:
        return type(self)(**{name: count + getattr(other, name) for name, count in self})


class LineProblem(Stored):
    """Says why a file cannot be a batch. It quotes nothing from the file but a model's name, as it is in the log."""

    code: str
    message: str
    line: int | None = None
    param: str | None = None


@dataclass(frozen=True)
class PublishedBatch:
    """What the gateways are told of a batch that has not ended."""

    terms: BatchTerms
    stop: BatchStop | None = None
