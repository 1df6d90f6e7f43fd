"""What the log holds. Stored forever: add events and optional fields, and never change what one means."""

from datetime import date, datetime
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from cluster.booking.booking import FinalState, PendingState
from cluster.evidence import Fingerprint, Profile

Tier = Literal["gpu", "spot"]
Outcome = Literal["completed", "abandoned", "failed"]


class Stored(BaseModel):
    # An older release must refuse what it does not understand, not skip it.
    model_config = ConfigDict(frozen=True, extra="forbid")


class TenantCreated(Stored):
    type: Literal["tenant_created"] = "tenant_created"
    tenant: str
    prepaid: bool


class CreditAdded(Stored):
    type: Literal["credit_added"] = "credit_added"
    tenant: str
    nanos: int


class KeyCreated(Stored):
    type: Literal["key_created"] = "key_created"
    key: str
    tenant: str
    sha256: str
    name: str | None = None


class KeyRevoked(Stored):
    type: Literal["key_revoked"] = "key_revoked"
    key: str


class BookingMade(Stored):
    type: Literal["booking_made"] = "booking_made"
    booking: str
    tenant: str
    kind: Literal["gpu"]
    model: str
    devices: tuple[str, ...]
    hour_nanos: int
    start: datetime
    end: datetime


class BookingAdvanced(Stored):
    type: Literal["booking_advanced"] = "booking_advanced"
    booking: str
    state: PendingState


class BookingStarted(Stored):
    type: Literal["booking_started"] = "booking_started"
    booking: str
    start: datetime
    end: datetime


class BookingEnded(Stored):
    type: Literal["booking_ended"] = "booking_ended"
    booking: str
    state: FinalState
    end: datetime
    nanos: int
    reason: str | None = None


class Run(Stored):
    """One request's usage. Never its prompt or answer."""

    id: str
    at: datetime
    tenant: str
    key: str
    model: str
    replica: str
    tier: Tier
    booking: str | None = None
    input_tokens: int
    output_tokens: int
    nanos: int
    outcome: Outcome
    estimated: bool = False
    """The replica gave no counts."""

    @property
    def day(self) -> date:
        return self.at.date()


class UsageShipped(Stored):
    type: Literal["usage_shipped"] = "usage_shipped"
    journal: str
    first: int
    """The position of the first run in its journal, by which a repeat is recognised."""
    runs: tuple[Run, ...]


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


class FingerprintRecorded(Stored):
    type: Literal["fingerprint_recorded"] = "fingerprint_recorded"
    key: str
    model: str
    steps: Fingerprint


class ProfileMeasured(Stored):
    type: Literal["profile_measured"] = "profile_measured"
    key: str
    model: str
    profile: Profile


class EvidenceForgotten(Stored):
    type: Literal["evidence_forgotten"] = "evidence_forgotten"
    keys: tuple[str, ...]


Event = (
    TenantCreated
    | CreditAdded
    | KeyCreated
    | KeyRevoked
    | BookingMade
    | BookingAdvanced
    | BookingStarted
    | BookingEnded
    | UsageShipped
    | RequestRemembered
    | ModelChanged
    | FingerprintRecorded
    | ProfileMeasured
    | EvidenceForgotten
)


class Change(Stored):
    """Events that happen together or not at all."""

    at: datetime
    actor: str
    events: tuple[Annotated[Event, Field(discriminator="type")], ...]


class Record(Stored):
    number: int
    previous: str | None
    """The checksum of the record before, so that logs cannot be mixed unnoticed."""
    changes: tuple[Change, ...]
