"""The messages that two gateways send each other over a channel.

A channel is one WebSocket, which stands for one slot lease or one rate limit permit at a time. That is given up when
the channel closes, so nothing stays held if either gateway dies. The asking gateway speaks first:

    AcquireSlots  ->  SlotsQueued, then SlotsGranted
    ReleaseSlots  ->  SlotsReleased
    AcquirePermit ->  PermitGranted
    ReleasePermit

The other gateway may send a PeerRefusal at any point, and either may send a LeaseEvent while a lease lasts. After a
release it sends ChannelKept and waits for the next opening, or else it closes the channel, as an HTTP server may.
"""

import asyncio
import hmac
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Annotated, ClassVar, Literal, Self

import aiohttp
from aiohttp import web
from pydantic import BaseModel, Field, TypeAdapter

from cluster.common import errors
from cluster.protocol.callers import RateLimits
from cluster.protocol.snapshot import PublishedBooking, Replica
from serve_app.scheduler.request import AwaitedReplica, PreemptionCause, QueueReason, SeatOverflow

PING_AFTER_S = 10
"""A channel is pinged after this long a silence, and given up if no answer comes within half as long."""


@lru_cache(maxsize=4096)
def peer_password(secret: bytes, gateway: str) -> str:
    """Returns the password of one gateway's port. Each has its own, so nothing meant for an earlier one is let in."""
    return f"Bearer {hmac.digest(secret, f'peer {gateway}'.encode(), 'sha256').hex()}"


class _Opening(BaseModel):
    """The first message of a lease or a permit."""

    keeps_channel: bool = False
    """The asking gateway would use the channel again."""
    request_id: str = ""


class ChannelKept(BaseModel):
    type: Literal["channel_kept"] = "channel_kept"


class AcquireSlots(_Opening):
    """Asks to enter a model's pool. The fields from `tenant` on are those of the ScheduledRequest."""

    type: Literal["acquire_slots"] = "acquire_slots"
    model: str
    waited_s: float
    """The wait so far is sent in place of the time of arrival, since two gateways' clocks cannot be compared."""
    in_background: bool
    tenant: str
    key: str
    slots: int
    weight: float
    input_tokens: int
    input_error: float
    prefix_hashes: tuple[int, ...]
    max_tokens: int | None
    conversation: int | None
    cache_key: int | None
    home_node: str | None
    only_replica: str | None
    only_booking: str | None
    avoid: frozenset[str]
    pays_per_token: bool
    can_continue: bool
    weights_id: str | None
    is_resumed: bool
    preemptions: int
    overflow: SeatOverflow | None
    lora: str | None = None
    keep_in_cluster: bool = False
    untrusted_hosts: bool = False
    deadline_in_s: float | None = None
    """This stands for `deadline_s`, as `waited_s` does for the time of arrival."""


class SlotsQueued(BaseModel):
    type: Literal["slots_queued"] = "slots_queued"
    is_accepted: bool
    """A request is accepted if it pays per token, or if a booking at the replica's gateway covers it."""
    reason: QueueReason
    overflow: SeatOverflow | None
    awaited: AwaitedReplica | None


class SlotsGranted(BaseModel):
    type: Literal["slots_granted"] = "slots_granted"
    lease_id: str
    """The request's body is then posted to a path with this id."""
    replica: Replica
    booking: PublishedBooking | None
    overflow: SeatOverflow | None
    likely_cached_tokens: int


class LeaseEvent(BaseModel):
    """The replica's gateway sends `booking_ended`. The asking gateway sends the others, for a SlotLease's methods."""

    type: Literal["withdraw", "replica_failed", "cannot_continue", "booking_ended"]


class ReleaseSlots(BaseModel):
    type: Literal["release_slots"] = "release_slots"
    used: tuple[int, int] | None
    cached_tokens: int | None


class SlotsReleased(BaseModel):
    """Gives the facts that the request's bill needs, and that only the replica's gateway knows."""

    type: Literal["slots_released"] = "slots_released"
    booking: PublishedBooking | None
    busy_s: float
    expected_cached_tokens: int
    preempted_for: PreemptionCause | None
    overflow: SeatOverflow | None


class AcquirePermit(_Opening):
    type: Literal["acquire_permit"] = "acquire_permit"
    key: str
    limits: RateLimits
    tokens: int


class PermitGranted(BaseModel):
    type: Literal["permit_granted"] = "permit_granted"
    headers: dict[str, str]


class ReleasePermit(BaseModel):
    type: Literal["release_permit"] = "release_permit"
    tokens: int | None


class PeerRefusal(BaseModel):
    """Carries a Refusal to the other gateway, which raises it as its own."""

    STATUS: ClassVar[int] = 409
    """An answer to a method call has this status if its body is a PeerRefusal."""

    type: Literal["refused"] = "refused"
    kind: str
    code: str
    message: str
    param: str | None
    headers: Mapping[str, str]

    @classmethod
    def of(cls, refusal: errors.Refusal) -> Self:
        return cls(kind=refusal.__class__.__name__, **vars(refusal))

    @property
    def refusal(self) -> errors.Refusal:
        kind: Callable[..., errors.Refusal] = getattr(errors, self.kind)
        return kind(self.code, self.message, param=self.param, headers=self.headers)


Opening = AcquireSlots | AcquirePermit
_LeaseMessage = AcquireSlots | SlotsQueued | SlotsGranted | LeaseEvent | ReleaseSlots | SlotsReleased
PeerMessage = _LeaseMessage | AcquirePermit | PermitGranted | ReleasePermit | PeerRefusal | ChannelKept

_PARSER: TypeAdapter[PeerMessage] = TypeAdapter(Annotated[PeerMessage, Field(discriminator="type")])


class PeerChannel:
    """Sends and receives messages at either end of the WebSocket."""

    def __init__(self, socket: aiohttp.ClientWebSocketResponse | web.WebSocketResponse) -> None:
        self._socket = socket
        self._unsent: deque[bytes] = deque()
        self._sending: asyncio.Task[None] | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> PeerMessage:
        """Gives messages until the channel is closed or broken. Pings are answered only while this is being read."""
        if (frame := await self._socket.receive()).type != aiohttp.WSMsgType.BINARY:
            raise StopAsyncIteration
        return _PARSER.validate_json(frame.data)

    def send(self, message: PeerMessage) -> None:
        """Sends in the background, so that the scheduler's callbacks, which cannot wait, may call it."""
        self._unsent.append(message.model_dump_json().encode())
        if not self._sending or self._sending.done():
            self._sending = asyncio.create_task(self._send())

    async def close(self) -> None:
        if self._sending:
            await self._sending
        await self._socket.close()

    async def _send(self) -> None:
        with suppress(ConnectionError):  # The channel's reader sees the broken connection too, and acts on it.
            while self._unsent:
                await self._socket.send_bytes(self._unsent.popleft())
