"""What the two ends of a tunnel say to each other.

The host's hello is in the headers of its WebSocket. The gateway either refuses that with a `Goodbye`, or
opens the control stream, on which `Orders` go down and an `Update` comes up. Each later stream carries one request to
an engine: a `RequestHead` and its body, and then an `AnswerHead` and its body. A gateway that is being replaced
resets the control stream, and the host then opens a new tunnel while the other streams finish.

Give each new field a default, since an end ignores those that it does not know. Raise `PROTOCOL` only for a change
that an older end cannot ignore, and keep speaking the one before it for a release.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from importlib.metadata import version
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field

from cluster.common.errors import Conflict, Forbidden, Invalid, Refusal, Unauthenticated, Unavailable
from cluster.config.models import ModelConfig
from cluster.engines.dialects.adapter import Endpoint
from cluster.protocol.engines import EngineSpec
from cluster.protocol.hosts import HostCall, HostReport, TunnelNews
from cluster.tunnel.values import Codec, require_ordinary

PROTOCOL = OLDEST_PROTOCOL = 1
PROTOCOL_HEADER, VERSION_HEADER = "x-slotbook-protocol", "x-slotbook-version"
GOODBYE_HEADER = "x-slotbook-goodbye"
"""A refused handshake carries its reason here, with percent escapes, since aiohttp does not read its body."""
VERSION = version("slotbook")
TUNNEL_MOVED = "tunnel_moved"
"""With this code a gateway sends a host to another."""

ARGUMENTS: Mapping[str, Codec[Any]] = {
    "start": Codec(tuple[EngineSpec]),
    "drain": Codec(tuple[str, datetime | None]),
    "restart": Codec(tuple[str, int]),
    "set_loras": Codec(tuple[str, ModelConfig]),
    **dict.fromkeys(("sleep", "stop", "cancel"), Codec(tuple[str])),
    "note_booking": Codec(tuple[bool]),
    "clear_quarantine": Codec(tuple[()]),
    **dict.fromkeys(("inspect", "fetch", "pull"), Codec(tuple[ModelConfig])),
    "pin": Codec(tuple[ModelConfig, Annotated[str, Field(pattern="^[0-9a-f]{40}$")]]),
    "retain": Codec(tuple[frozenset[str], frozenset[str]]),
}
"""The cluster may call only these methods of a host's owners and cache."""

ENGINE_PATHS = {"/v1/models": "GET", "/metrics": "GET", **{f"/v1/{path}": "POST" for path in get_args(Endpoint)}}
"""The cluster may ask an engine only for these. vLLM has others, which load code or run any method of its workers."""

_CALLS_AT_ONCE = 32
_GOODBYES = {kind.__name__: kind for kind in (Conflict, Forbidden, Invalid, Unauthenticated, Unavailable)}


@dataclass(frozen=True)
class EncodedCall:
    """The arguments are decoded apart, so that a call which the host cannot read fails alone."""

    id: str
    host: str
    device: str | None
    method: str
    arguments: str

    @classmethod
    def of(cls, call: HostCall) -> Self:
        arguments = ARGUMENTS[call.method].encode(call.arguments)
        return cls(call.id, call.host, call.device, call.method, arguments.decode())

    def decode(self) -> HostCall:
        if self.method not in ARGUMENTS:
            raise Invalid("host_version", f"The host's Slotbook {VERSION} has no call {self.method!a}. Upgrade it.")
        arguments = ARGUMENTS[self.method].decode(self.arguments.encode())
        return HostCall(self.id, self.host, self.device, self.method, arguments)


@dataclass(frozen=True)
class Orders:
    news: TunnelNews
    calls: tuple[EncodedCall, ...] = ()

    @classmethod
    def of(cls, news: TunnelNews) -> Iterator[Self]:
        """Yields at least one, and more if the calls would make it too large."""
        for first in range(0, len(news.calls) or 1, _CALLS_AT_ONCE):
            calls = news.calls[first : first + _CALLS_AT_ONCE]
            yield cls(replace(news, calls=()), tuple(map(EncodedCall.of, calls)))


@dataclass(frozen=True)
class Update:
    report: HostReport | None = None
    """It is left out unless it has changed. It shows what the answered calls have done."""
    answers: Mapping[str, str | None] = field(default_factory=dict)
    """Maps the id of each call that has ended to its error, if it had one."""


@dataclass(frozen=True)
class RequestHead:
    engine: str
    generation: int
    path: str


@dataclass(frozen=True)
class AnswerHead:
    status: Annotated[int, Field(ge=200, le=599)] | Literal["unreachable"]
    content_type: str = ""


@dataclass(frozen=True)
class Goodbye:
    """Carries the refusal with which a gateway refuses or closes a tunnel."""

    kind: str
    code: str
    message: str


ORDERS, UPDATE = Codec(Orders), Codec(Update, require_ordinary)
REQUEST_HEAD, ANSWER_HEAD = Codec(RequestHead), Codec(AnswerHead)
_GOODBYE = Codec(Goodbye)


def encode_goodbye(refusal: Refusal) -> bytes:
    kind = next((name for name, kind in _GOODBYES.items() if isinstance(refusal, kind)), Unavailable.__name__)
    return _GOODBYE.encode(Goodbye(kind, refusal.code, refusal.message[:2000]))


def decode_goodbye(reason: bytes) -> Refusal:
    with suppress(Invalid):
        goodbye = _GOODBYE.decode(reason)
        message = "".join(filter(str.isprintable, goodbye.message))  # It is shown in the owner's terminal.
        return _GOODBYES.get(goodbye.kind, Unavailable)(goodbye.code, message)
    return Unavailable("tunnel_closed", "The cluster has closed the tunnel.")


def require_same_protocol(protocol: str, host_version: str) -> None:
    if protocol not in map(str, range(OLDEST_PROTOCOL, PROTOCOL + 1)):
        raise Forbidden(
            "host_version",
            f"This host runs Slotbook {host_version[:32] or 'of an unknown version'}, which cannot work with the "
            f"cluster's {VERSION}. Install that release on the host.",
        )
