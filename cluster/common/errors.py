"""Defines every error that Slotbook expects. Each message names the cause and the cure.

The subclass of `Refusal` says what kind of refusal it is, from which the gateway chooses the HTTP status.
"""

import errno
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import KW_ONLY, dataclass, field
from datetime import date, datetime
from itertools import islice
from typing import Any, Self


class SlotbookError(Exception):
    """An expected error, whose message is shown to people as it is, with no traceback."""


@dataclass(eq=False, repr=False)
class Refusal(SlotbookError):
    """Says that a request will not be carried out. Programs match on `code`, and people read `message`.

    `param` names the field at fault. A refused booking may give `next_available`, the earliest start that would fit,
    and a refused series gives the days that did not fit as `conflicts`. `details` go into the error's body as they
    are, and `headers` into the HTTP response.
    """

    code: str
    message: str
    _: KW_ONLY  # The two above must be passed by position. They are then in `args`, so that it can be pickled.
    param: str | None = None
    next_available: datetime | None = None
    conflicts: Sequence[date] = ()
    details: Mapping[str, Any] = field(default_factory=dict)
    headers: Mapping[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        return self.message

    def with_headers(self, headers: Mapping[str, str]) -> Self:
        """Returns a copy with these headers added, because one refusal may end many requests."""
        copied = copy(self)
        copied.headers = {**headers, **self.headers}
        return copied


class Invalid(Refusal):
    """The request is wrong as written."""


class Unauthenticated(Refusal):
    """The key is missing, wrong or revoked."""


class Forbidden(Refusal):
    """The key's role does not allow this."""


class NotFound(Refusal):
    """The thing does not exist, or does not belong to the caller."""

    @classmethod
    def model(cls, name: str, known: Iterable[str]) -> "NotFound":
        """Makes the error for an unknown model, listing some of those that exist."""
        offered = ", ".join(islice(known, 20)) or "none yet"
        message = f"The model {name[:128]!r} does not exist. Models here: {offered}."
        return cls("model_not_found", message, param="model")


class Conflict(Refusal):
    """The request conflicts with something that exists."""


class TooLarge(Refusal):
    """The request's body is larger than its limit."""


class UnsupportedEncoding(Refusal):
    """The request's body is compressed in a way that Slotbook does not know."""


class OutOfFunds(Refusal):
    """A prepaid balance or a monthly budget does not cover the request."""


class Busy(Refusal):
    """No slot came free within the queue's limits."""


class RateLimited(Refusal):
    """The key has exceeded one of its rate limits."""


class Abandoned(Refusal):
    """The request's own client ended it, and pays for what was generated."""


class ReplicaFailed(Refusal):
    """The engine or provider broke while answering."""


class Unavailable(Refusal):
    """The request cannot be carried out now, but may succeed later."""


class Moved(Refusal):
    """Tells a waiting request to ask another gateway for its slots. Its client never sees this error."""

    @classmethod
    def away(cls) -> "Moved":
        return cls("moved", "Another gateway has room.")


class Superseded(Refusal):
    """A newer driver has taken over, so the caller must stop."""


def explain(error: Exception) -> str:
    """Describes any error in one paragraph, and adds a cure to those that the operating system raises."""
    if isinstance(error, SlotbookError):
        return str(error)
    if not isinstance(error, OSError) or not error.strerror:
        return f"{type(error).__name__}: {error}"
    place = f" at {error.filename}" if error.filename else ""
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"The disk is full{place}. Free some space, then try again; nothing stored was lost."
    return f"{error.strerror}{place}. Check the path and its permissions, then try again."
