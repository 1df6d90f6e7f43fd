"""A request with an `Idempotency-Key` takes effect only once, however often it is sent within 24 hours."""

from datetime import datetime, timedelta
from typing import Literal

from cluster.common.errors import Conflict
from cluster.ledger.schema import Feature
from cluster.ledger.state import Events, LedgerState, Stamped, TableSpec
from cluster.protocol.callers import ChangeContext
from cluster.protocol.records import Stored


class RequestRemembered(Stored):
    type: Literal["request_remembered"] = "request_remembered"
    idempotency_sha256: str
    request_sha256: str
    subject: str
    """The subject is the id of what the request made or changed."""


REMEMBERED = TableSpec("remembered", str, Stamped[RequestRemembered], keep_for=timedelta(hours=24), in_snapshot=False)


def _apply(state: LedgerState, event: RequestRemembered, at: datetime, author: str) -> None:
    state[REMEMBERED].put(event.idempotency_sha256, Stamped(at, author, event))


FEATURE = Feature(RequestRemembered, _apply, [REMEMBERED])


def earlier_subject(state: LedgerState, origin: ChangeContext) -> str | None:
    """Returns the id of what this request made the first time, or None if it is no repeat."""
    if not (earlier := state[REMEMBERED].get(origin.idempotency_sha256 or "")):
        return None
    if earlier.value.request_sha256 != origin.request_sha256:
        raise Conflict("idempotency_key_reused", "This Idempotency-Key was used for a different request.")
    return earlier.value.subject


def remember(origin: ChangeContext, subject: str) -> Events:
    if origin.idempotency_sha256:
        yield RequestRemembered(
            idempotency_sha256=origin.idempotency_sha256, request_sha256=origin.request_sha256, subject=subject
        )
