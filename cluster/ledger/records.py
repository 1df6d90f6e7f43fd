"""What the log holds. Stored forever: add events and optional fields, and never change what one means."""

from typing import Annotated, Any, Literal

from pydantic import Field

from cluster.common.units import Instant
from cluster.protocol.booking import BookingKind, FinalState, PendingState, Seat
from cluster.protocol.records import EngineLoaded, FingerprintRecorded, ProfileMeasured, Role, Stored, UsageShipped


class TenantCreated(Stored):
    type: Literal["tenant_created"] = "tenant_created"
    tenant: str
    prepaid: bool


class CreditAdded(Stored):
    type: Literal["credit_added"] = "credit_added"
    tenant: str
    nanos: int


class BudgetSet(Stored):
    type: Literal["budget_set"] = "budget_set"
    tenant: str
    monthly_nanos: int | None


class WeightSet(Stored):
    type: Literal["weight_set"] = "weight_set"
    tenant: str
    weight: float


class KeyCreated(Stored):
    type: Literal["key_created"] = "key_created"
    key: str
    tenant: str | None
    sha256: str
    name: str | None = None
    role: Role = "tenant"
    maker: str | None = None
    """The tenant's key that made it."""
    issuer: str | None = None
    subject: str | None = None
    """Of the person who acts as it, by OpenID Connect. Nobody has the secret of such a key."""


class KeyLimited(Stored):
    """All of a key's limits; it replaces the last such event."""

    type: Literal["key_limited"] = "key_limited"
    key: str
    expires_at: Instant | None = None
    models: tuple[str, ...] | None = None
    monthly_nanos: int | None = None
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    concurrency: int | None = None


class OperatorKeySet(Stored):
    """The key that Slotbook was started with. It takes the place of the last such key."""

    type: Literal["operator_key_set"] = "operator_key_set"
    key: str
    sha256: str


class KeyRevoked(Stored):
    type: Literal["key_revoked"] = "key_revoked"
    key: str


class SignedIn(Stored):
    type: Literal["signed_in"] = "signed_in"
    sha256: str
    """Of its cookie."""
    key: str
    expires_at: Instant
    boot: str | None = None
    """For a key that lasts only as long as that start of Slotbook."""
    groups: tuple[str, ...] = ()
    """Those of a person's groups that the configuration named."""


class SignedOut(Stored):
    type: Literal["signed_out"] = "signed_out"
    sha256: str
    key: str


class FeedSet(Stored):
    """It takes the place of the tenant's last feed."""

    type: Literal["feed_set"] = "feed_set"
    tenant: str
    sha256: str | None
    """Of the secret in its address. None only revokes the last."""
    maker: str | None = None
    """The tenant's key that made it."""


class BookingMade(Stored):
    type: Literal["booking_made"] = "booking_made"
    booking: str
    tenant: str
    kind: BookingKind
    model: str
    devices: tuple[str, ...]
    hour_nanos: int
    opening_nanos: int = 0
    start: Instant
    end: Instant
    floats: bool = True
    lead_s: float = 0
    starts_engine: bool = False
    seat: Seat | None = None
    keys: tuple[str, ...] = ()
    lend: bool = False
    series: str | None = None
    capacity_version: int | None = None


class BookingMoved(Stored):
    type: Literal["booking_moved"] = "booking_moved"
    booking: str
    devices: tuple[str, ...]


class ActiveBookingMoved(Stored):
    """Its time until now stays with the devices that it leaves."""

    type: Literal["active_booking_moved"] = "active_booking_moved"
    booking: str
    devices: tuple[str, ...]


class BookingExtended(Stored):
    type: Literal["booking_extended"] = "booking_extended"
    booking: str
    end: Instant
    capacity_version: int | None


class BookingAdvanced(Stored):
    type: Literal["booking_advanced"] = "booking_advanced"
    booking: str
    state: PendingState


class BookingChecked(Stored):
    type: Literal["booking_checked"] = "booking_checked"
    booking: str
    result: Literal["passed", "inconclusive"]


class BookingStarted(Stored):
    type: Literal["booking_started"] = "booking_started"
    booking: str
    start: Instant
    end: Instant


class BookingInterrupted(Stored):
    type: Literal["booking_interrupted"] = "booking_interrupted"
    booking: str
    since: Instant
    cause: str


class BookingResumed(Stored):
    type: Literal["booking_resumed"] = "booking_resumed"
    booking: str
    at: Instant | None = None
    """If not when it was recorded."""


class BookingEnded(Stored):
    type: Literal["booking_ended"] = "booking_ended"
    booking: str
    state: FinalState
    end: Instant
    nanos: int
    reason: str | None = None


class MissesCredited(Stored):
    """For misses that arrive once the books have forgotten their booking. It comes just before their usage."""

    type: Literal["misses_credited"] = "misses_credited"
    booking: str
    tenant: str
    key: str
    """The key that made the booking."""
    credit_nanos: dict[str, int]
    """By the month whose spending it lowers."""
    missed_ms: int
    settled_nanos: int
    """Like `missed_ms`, this is the booking's total from now on."""


class BlockSet(Stored):
    type: Literal["block_set"] = "block_set"
    block: str
    devices: tuple[str, ...]
    start: Instant
    end: Instant
    reason: str | None = None


class BlockEnded(Stored):
    type: Literal["block_ended"] = "block_ended"
    block: str


class DrainBegun(Stored):
    """Of all the node's devices, those that are seen later too."""

    type: Literal["drain_begun"] = "drain_begun"
    node: str


class DrainUndone(Stored):
    type: Literal["drain_undone"] = "drain_undone"
    node: str


class CapacitySet(Stored):
    type: Literal["capacity_set"] = "capacity_set"
    version: int
    limits: dict[str, Any]
    in_file: str
    """A hash of what the configuration file then said."""


class RequestRemembered(Stored):
    type: Literal["request_remembered"] = "request_remembered"
    idempotency_sha256: str
    request_sha256: str
    subject: str
    """The id of what the request made or changed."""


class ModelChanged(Stored):
    """All that the operator's commands now say of one model; it replaces the last such event."""

    type: Literal["model_changed"] = "model_changed"
    model: str
    in_file: str | None
    """A hash of what the configuration file then said of the model, if anything."""
    config: dict[str, Any] | None = None
    loaded: bool | None = None
    removed: bool = False
    file_settings: dict[str, Any] | None = None
    """What the file said, with a hash for whatever may be secret, so that the audit trail has the old values."""


class EvidenceForgotten(Stored):
    type: Literal["evidence_forgotten"] = "evidence_forgotten"
    keys: tuple[str, ...]


class DeviceSeen(Stored):
    type: Literal["device_seen"] = "device_seen"
    device: str
    node: str
    device_type: str
    bookable: bool = True


class QuarantineBegun(Stored):
    type: Literal["quarantine_begun"] = "quarantine_begun"
    device: str
    cause: str | None


class QuarantineCleared(Stored):
    """Says who asked the device's owner to end it. The ledger records its end once it sees the device ready."""

    type: Literal["quarantine_cleared"] = "quarantine_cleared"
    device: str


class QuarantineEnded(Stored):
    type: Literal["quarantine_ended"] = "quarantine_ended"
    device: str


class LedgerOpened(Stored):
    type: Literal["ledger_opened"] = "ledger_opened"
    boot: str
    """The same when only the ledger has restarted."""


class StillServing(Stored):
    """Written in a quiet spell, so that after a crash it is known until when bookings were served."""

    type: Literal["still_serving"] = "still_serving"


Event = (
    TenantCreated
    | CreditAdded
    | BudgetSet
    | WeightSet
    | KeyCreated
    | KeyLimited
    | OperatorKeySet
    | KeyRevoked
    | SignedIn
    | SignedOut
    | FeedSet
    | BookingMade
    | BookingMoved
    | ActiveBookingMoved
    | BookingExtended
    | BookingAdvanced
    | BookingChecked
    | BookingStarted
    | BookingInterrupted
    | BookingResumed
    | BookingEnded
    | MissesCredited
    | BlockSet
    | BlockEnded
    | DrainBegun
    | DrainUndone
    | CapacitySet
    | UsageShipped
    | RequestRemembered
    | ModelChanged
    | FingerprintRecorded
    | ProfileMeasured
    | EvidenceForgotten
    | DeviceSeen
    | QuarantineBegun
    | QuarantineCleared
    | QuarantineEnded
    | EngineLoaded
    | LedgerOpened
    | StillServing
)


class Change(Stored):
    """Events that happen together or not at all."""

    at: Instant
    actor: str
    events: tuple[Annotated[Event, Field(discriminator="type")], ...]


class Record(Stored):
    number: int
    previous: str | None
    """The checksum of the record before, so that logs cannot be mixed unnoticed."""
    writer: str | None = None
    """Random for each opening of the log, so that a writer knows its own."""
    changes: tuple[Change, ...]
