"""The messages that two gateways send each other over a channel.

A channel stands for one slot lease or one rate limit permit at a time. That is given up when the channel closes, so
nothing stays held if either gateway dies. The asking gateway speaks first:

    AcquireSlots         ->  SlotsQueued if the request must wait, then SlotsGranted
    PostBody, the body   ->  AnswerBegun, the answer's parts, AnswerEnded
    ReleaseSlots         ->  SlotsReleased
    AcquirePermit        ->  PermitGranted
    ReleasePermit        ->  PermitReleased

The other gateway may send a PeerRefusal at any point, and either may send a LeaseEvent while a lease lasts. Each side's
release is its last word, and after both the channel is free for the next opening. SlotsReleased follows a whole answer
unasked if no booking is concerned, which spares the client a round trip.
"""

import hmac
from collections.abc import Callable, Mapping
from functools import lru_cache
from operator import attrgetter
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, Field, TypeAdapter

from cluster.common import errors
from cluster.protocol.callers import RateLimits
from cluster.protocol.snapshot import PublishedBooking, Replica
from serve_app.scheduler.request import AwaitedReplica, PreemptionCause, QueueReason, ScheduledRequest, SeatOverflow


@lru_cache(maxsize=4096)
def peer_password(secret: bytes, gateway: str) -> str:
    """Returns the password of one gateway's port. Each has its own, so nothing meant for an earlier one is let in."""
    return f"Bearer {hmac.digest(secret, f'peer {gateway}'.encode(), 'sha256').hex()}"


class _Opening(BaseModel):
    """The first message of a lease or a permit."""

    request_id: str = ""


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


_OF_REQUEST = tuple(name for name in AcquireSlots.model_fields if name in ScheduledRequest.__slots__)
_values_of_request = attrgetter(*_OF_REQUEST)


def fields_of_request(source: AcquireSlots | ScheduledRequest) -> dict[str, Any]:
    """Returns the fields that the two have in common."""
    return dict(zip(_OF_REQUEST, _values_of_request(source), strict=True))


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
    """A gateway of 0.4 posts the request's body to a path with this id."""
    replica: Replica
    booking: PublishedBooking | None
    overflow: SeatOverflow | None
    likely_cached_tokens: int


class PostBody(BaseModel):
    type: Literal["post_body"] = "post_body"
    path: str
    traceparent: str


class AnswerBegun(BaseModel):
    type: Literal["answer_begun"] = "answer_begun"
    status: int
    retry_after: str | None


class AnswerEnded(BaseModel):
    type: Literal["answer_ended"] = "answer_ended"
    is_whole: bool
    """Otherwise the connection to the replica broke, or could not be made."""


class LeaseEvent(BaseModel):
    """The replica's gateway sends `booking_ended`. The asking gateway sends the others, for a SlotLease's methods."""

    type: Literal["withdraw", "replica_failed", "cannot_continue", "abort", "booking_ended"]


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


class PermitReleased(BaseModel):
    type: Literal["permit_released"] = "permit_released"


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
_PermitMessage = AcquirePermit | PermitGranted | ReleasePermit | PermitReleased
PeerMessage = _LeaseMessage | PostBody | AnswerBegun | AnswerEnded | _PermitMessage | PeerRefusal

decode_message: Callable[[bytes], PeerMessage]
decode_message = TypeAdapter(Annotated[PeerMessage, Field(discriminator="type")]).validator.validate_json


def encode_message(message: PeerMessage) -> bytes:
    return message.__pydantic_serializer__.to_json(message)
