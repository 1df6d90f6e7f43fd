"""Idempotency-Key."""

from collections.abc import Iterator

from cluster.common.errors import Conflict
from cluster.ledger.records import Event, RequestRemembered
from cluster.ledger.state import LedgerState
from cluster.protocol.callers import ChangeContext


def earlier_subject(books: LedgerState, ask: ChangeContext) -> str | None:
    """What this same request made the first time, if it is a repeat."""
    if not (earlier := books.remembered.get(ask.idempotency_sha256 or "")):
        return None
    if earlier.value.request_sha256 != ask.request_sha256:
        raise Conflict("idempotency_key_reused", "This Idempotency-Key was used for a different request.")
    return earlier.value.subject


def remember(ask: ChangeContext, subject: str) -> Iterator[Event]:
    if ask.idempotency_sha256:
        yield RequestRemembered(
            idempotency_sha256=ask.idempotency_sha256, request_sha256=ask.request_sha256, subject=subject
        )
