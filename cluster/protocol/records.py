"""The stored records that also travel between processes. They are kept for ever, so none may change its meaning."""

from datetime import date
from typing import Literal

from pydantic import BaseModel, ConfigDict

from cluster.common.units import Instant
from cluster.protocol.booking import BookingKind
from cluster.protocol.verification import Fingerprint, Profile

Role = Literal["operator", "reader", "tenant"]
Tier = Literal[BookingKind, "spot"]
Outcome = Literal["completed", "abandoned", "failed"]


class Stored(BaseModel):
    # An older release must refuse what it does not understand, not skip it.
    model_config = ConfigDict(frozen=True, extra="forbid")


class UsageRecord(Stored):
    """One request's usage. Never its prompt or answer."""

    id: str
    at: Instant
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
    busy_ms: int = 0
    """Its part of the time for which its replica had work. The parts of runs that overlap do not."""
    devices: tuple[str, ...] = ()
    """Unless the replica's id names its one device."""
    wait_ms: int = 0
    """For its slots."""
    tokens_per_s: float | None = None
    """Under a seat: from its first token to its last, if it had two."""
    missed_ms: int = 0
    """The time of the seat's streams that is credited, because it was too slow or had to wait."""
    paused_ms: int = 0
    """Lost between its pieces, if it was paused or broken off."""
    result_sha256: str | None = None
    """Of a background run."""

    @property
    def day(self) -> date:
        return self.at.date()


class UsageShipped(Stored):
    type: Literal["usage_shipped"] = "usage_shipped"
    journal: str
    first: int
    """The position of the first run in its journal, by which a repeat is recognised."""
    runs: tuple[UsageRecord, ...]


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


class EngineLoaded(Stored):
    """What bookings of a model go by while no engine runs it."""

    type: Literal["engine_loaded"] = "engine_loaded"
    replica: str
    generation: int
    settings: str
    """The model's cache key."""
    device_type: str
    slowest_s: float
    """Of this replica's recent loads."""
    profile_key: str
    most_streams: int
    """With a full context each, in its slots and KV memory."""
