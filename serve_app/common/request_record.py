"""What a gateway notes of each request to a model, so that someone can later find out why it was slow or refused.

It holds no text of a prompt or an answer. That is why an error is kept without its message, which may quote one.
"""

import asyncio
import hashlib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from cluster.protocol.records import Outcome, Tier

RequestOutcome = Literal[Outcome, "refused", "running"]

USABLE_ID = re.compile(rb"[0-9a-f-]{36}|req_[0-9a-f]{16}")
"""Serve makes a UUID unless the client sent an id. A client's own text is not fit for the ledger or a log."""


def request_id_for(given: bytes) -> str:
    """Returns the id under which a request with this x-request-id is kept."""
    return given.decode() if USABLE_ID.fullmatch(given) else f"req_{hashlib.sha256(given).hexdigest()[:16]}"


@dataclass
class AttemptRecord:
    """One wait for slots, and the time in them. Each time is in seconds since the request arrived."""

    model: str
    replica: str | None
    tier: Tier | None
    queue_reason: str
    queued_s: float
    started_s: float | None
    ended_s: float
    preempted_for: str | None


@dataclass(slots=True)
class RequestRecord:
    """The fields are filled in as the request goes on. `RequestView` describes them.

    Those that begin with an underscore are the gateway's own, and orjson leaves them out.
    """

    id: str
    at: datetime
    endpoint: str
    _arrived_s: float

    tenant: str | None = None
    key: str | None = None
    key_name: str | None = None
    parent_key: str | None = None
    member: str | None = None
    user: str = ""
    tags: tuple[str, ...] = ()
    requested_model: str | None = None

    model: str | None = None
    fallbacks: Sequence[dict[str, str]] = ()
    tier: Tier | None = None
    booking: str | None = None
    overflow: str | None = None
    attempts: Sequence[AttemptRecord] = ()
    first_token_s: float | None = None
    tokens_per_s: float | None = None
    paused_s: float = 0
    slow_reader_s: float = 0
    max_tokens: int | None = None
    input_tokens: int = 0
    cached_input_tokens: int = 0
    output_tokens: int = 0
    estimated: bool = False
    charged_nanos: int = 0

    outcome: RequestOutcome = "running"
    status: int | None = None
    error: str | None = None
    duration_s: float = 0
    response_id: str | None = None
    trace_id: str | None = None
    _span_id: str = ""
    _parent_span_id: str = ""
    _background: asyncio.Task[None] | None = None
    """The task of a run that goes on after its request has been answered."""
    _so_far: "Callable[[], RequestRecord] | None" = None
    """While the request is scheduled, this returns a copy that says where it is now."""
    _has_ended: bool = False
