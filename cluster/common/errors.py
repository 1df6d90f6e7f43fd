"""Every error that Slotbook expects. Each message names the cause and the cure."""

import errno
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from datetime import date, datetime
from itertools import islice
from typing import Self


class SlotbookError(Exception):
    """Shown to people as it is, with no traceback."""


class Refusal(SlotbookError):
    """A request that will not be carried out. Programs match on `code`."""

    def __init__(
        self,
        code: str,
        message: str,
        *,
        param: str | None = None,
        next_available: datetime | None = None,
        conflicts: Sequence[date] = (),
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(code, message)  # both in args, so that it pickles across actors
        self.code = code
        self.message = message
        self.param = param
        self.next_available = next_available
        self.conflicts = conflicts
        self.headers = headers or {}

    def __str__(self) -> str:
        return self.message

    def with_headers(self, headers: Mapping[str, str]) -> Self:
        """A copy, since one refusal may end many requests."""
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
    """No such thing, or not the caller's."""

    @classmethod
    def model(cls, name: str, known: Iterable[str]) -> "NotFound":
        offered = ", ".join(islice(known, 20)) or "none yet"
        return cls(
            "model_not_found", f"The model {name[:128]!r} does not exist. Models here: {offered}.", param="model"
        )


class Conflict(Refusal):
    """It clashes with something that exists."""


class TooLarge(Refusal):
    """The body is past its limit."""


class OutOfFunds(Refusal):
    """A prepaid balance or a monthly budget does not cover it."""


class Busy(Refusal):
    """No slot came free within the bounds."""


class RateLimited(Refusal):
    """The key is past one of its limits."""


class Abandoned(Refusal):
    """Its own client ended it, and pays for what was generated."""


class ReplicaFailed(Refusal):
    """The engine or provider broke while answering."""


class Unavailable(Refusal):
    """It cannot be done now, and may be later."""


class Moved(Refusal):
    """A waiting request is to ask another gateway for its slots. Its client never sees this."""

    @classmethod
    def away(cls) -> "Moved":
        return cls("moved", "Another gateway has room.")


class Superseded(Refusal):
    """Another driver has taken over."""


def explain(error: Exception) -> str:
    """One paragraph for any error, with a cure for the ones that the system raises."""
    if isinstance(error, SlotbookError):
        return str(error)
    if not isinstance(error, OSError) or not error.strerror:
        return f"{type(error).__name__}: {error}"
    place = f" at {error.filename}" if error.filename else ""
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"The disk is full{place}. Free some space, then try again; nothing stored was lost."
    return f"{error.strerror}{place}. Check the path and its permissions, then try again."
