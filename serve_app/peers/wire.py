"""What two gateways say on a line, which is a WebSocket that lasts as long as what it stands for is held."""

import asyncio
import hmac
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from typing import Annotated, ClassVar, Literal, Self

import aiohttp
from aiohttp import web
from pydantic import BaseModel, Field, TypeAdapter

from cluster.common import errors
from cluster.protocol.callers import RateLimits
from cluster.protocol.snapshot import BookingHold, Replica
from serve_app.scheduler.request import PreemptionCause, QueueReason

HEARTBEAT_S = 10
"""A line is given up when a ping after this long a silence has no answer within half as long."""


def password(secret: bytes, gateway: str) -> str:
    """Of one gateway, so that nothing meant for an earlier one on its node is let in."""
    return f"Bearer {hmac.digest(secret, f'peer {gateway}'.encode(), 'sha256').hex()}"


class Enter(BaseModel):
    says: Literal["enter"] = "enter"
    model: str
    waited_s: float
    in_background: bool
    tenant: str
    key: str
    slots: int
    weight: float
    input_tokens: int
    max_tokens: int | None
    conversation: int | None
    only_replica: str | None
    booking: str | None = None
    avoid: frozenset[str]
    pays_per_token: bool
    can_continue: bool = False
    weights: str | None = None
    is_resumed: bool = False
    preemptions: int = 0


class Entered(BaseModel):
    says: Literal["entered"] = "entered"
    is_taken: bool
    """False if it was to be let in only under a booking, and none covers it."""
    reason: QueueReason = "none"


class Granted(BaseModel):
    says: Literal["granted"] = "granted"
    lease: str
    replica: Replica
    hold: BookingHold | None
    is_owed: bool


class Note(BaseModel):
    says: Literal["recall", "replica_failed", "cannot_continue", "booking_ended"]


class Leave(BaseModel):
    says: Literal["leave"] = "leave"
    used: tuple[int, int] | None


class Left(BaseModel):
    says: Literal["left"] = "left"
    hold: BookingHold | None
    busy_s: float
    preempted_for: PreemptionCause | None = None


class Knock(BaseModel):
    says: Literal["knock"] = "knock"
    key: str
    limits: RateLimits
    tokens: int


class Passed(BaseModel):
    says: Literal["passed"] = "passed"
    headers: dict[str, str]


class Spent(BaseModel):
    says: Literal["spent"] = "spent"
    tokens: int | None


class Refused(BaseModel):
    STATUS: ClassVar[int] = 409
    """When it answers a question."""

    says: Literal["refused"] = "refused"
    kind: str
    code: str
    message: str
    param: str | None
    headers: Mapping[str, str]

    @classmethod
    def of(cls, refusal: errors.Refusal) -> Self:
        return cls(kind=type(refusal).__name__, **vars(refusal))

    @property
    def refusal(self) -> errors.Refusal:
        kind: type[errors.Refusal] = getattr(errors, self.kind)
        return kind(self.code, self.message, param=self.param, headers=self.headers)


Message = Enter | Entered | Granted | Note | Leave | Left | Knock | Passed | Spent | Refused

_MESSAGE: TypeAdapter[Message] = TypeAdapter(Annotated[Message, Field(discriminator="says")])


class Line:
    def __init__(self, socket: aiohttp.ClientWebSocketResponse | web.WebSocketResponse) -> None:
        self._socket = socket
        self._sending: set[asyncio.Task[None]] = set()

    async def __aiter__(self) -> AsyncIterator[Message]:
        """Until it is closed or broken. Pings are answered only while this is read."""
        while (frame := await self._socket.receive()).type == aiohttp.WSMsgType.BINARY:
            yield _MESSAGE.validate_json(frame.data)

    def say(self, message: Message) -> None:
        self._sending.add(task := asyncio.create_task(self._send(message)))
        task.add_done_callback(self._sending.discard)

    async def close(self) -> None:
        await asyncio.gather(*self._sending)
        await self._socket.close()

    async def _send(self, message: Message) -> None:
        with suppress(ConnectionError):  # the reader sees that too
            await self._socket.send_bytes(message.model_dump_json().encode())
