"""What a request's headers ask of its run."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from cluster.common.errors import Invalid
from cluster.common.ids import new_id
from cluster.common.units import parse_duration

_UUID = re.compile(rb"[0-9a-f-]{36}")
_SECONDS = re.compile(r"[0-9]{0,9}\.?[0-9]{1,20}")


@dataclass(frozen=True)
class Options:
    run_id: str
    timeout_s: float | None = None
    replica: str | None = None
    may_continue: bool = True
    in_background: bool = False
    booking: str | None = None
    """The one booking under which it is to run."""

    @classmethod
    def of(cls, request_id: str, headers: Mapping[bytes, bytes]) -> "Options":
        timeout = headers.get(b"x-slotbook-timeout")
        return cls(
            request_id,
            _seconds(timeout.decode("latin-1")) if timeout else None,
            headers.get(b"x-slotbook-replica", b"").decode("latin-1") or None,
            _is_on(headers.get(b"x-slotbook-continuation", b"on")),
            booking=headers.get(b"x-slotbook-booking", b"").decode("latin-1") or None,
        )


def request_id_of(headers: Mapping[bytes, bytes]) -> str:
    """Serve makes a UUID unless the client sent an id, and a client's text is not for the ledger or a log."""
    given = headers.get(b"x-request-id", b"")
    return given.decode() if _UUID.fullmatch(given) else new_id("req")


def _seconds(text: str) -> float:
    try:
        return parse_duration(float(text) if _SECONDS.fullmatch(text) else text[:41]).total_seconds()
    except ValueError as error:
        raise Invalid("invalid_value", f"x-slotbook-timeout: {error}.", param="x-slotbook-timeout") from None


def _is_on(value: bytes) -> bool:
    if (word := value.strip().lower()) not in (b"on", b"off"):
        raise Invalid("invalid_value", "x-slotbook-continuation: give on or off.", param="x-slotbook-continuation")
    return word == b"on"
