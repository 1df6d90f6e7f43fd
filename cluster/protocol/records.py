"""Defines the records of the ledger's log that also travel between processes.

The log is kept for ever, so no field may change its name or its meaning.
"""

from collections.abc import Iterator
from datetime import date
from functools import partial
from operator import eq, not_
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from cluster.common.units import Instant
from cluster.protocol.booking import DeviceSet, ModelBookingKind, OverflowReason
from cluster.protocol.verification import Fingerprint, Profile

Role = Literal["operator", "reader", "tenant"]
Tier = Literal[ModelBookingKind, "spot", "batch"]
"""A run is served under a booking of whole devices, under a seat, as a spot request, or in idle room for a batch."""
Outcome = Literal["completed", "abandoned", "failed"]
MissReason = Literal["rate", "first_token", "failed"]
"""A request within a seat's terms was too slow, or began late, or got no whole answer through Slotbook's fault."""


class Stored(BaseModel):
    """The base of every stored record."""

    # An older release must refuse what it does not understand, not skip it.
    model_config = ConfigDict(frozen=True, extra="forbid")


class TermsRecord(Stored):
    """Says how a run fared under its tenant's booking, whether or not the booking took it, and what it asked of it."""

    booking: str
    overflow: OverflowReason | None = None
    waited_for: OverflowReason | None = None
    """The run exceeded this term when it came, and ran on the seat all the same, as with `overflow: wait`."""
    miss: MissReason | None = None
    first_token_ms: int | None = None
    """The time from the run's arrival to its first token."""
    streams: int = 1
    stream_ms: int = 0
    """The run held its streams for this long, or waited this long for them in vain."""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    requests: int = 1
    """Runs that were refused at once for the same reason share one record, so that a flood cannot fill the log."""


class UsageRecord(Stored):
    """The usage and the charge of one run. It never holds the prompt or the answer."""

    id: str
    at: Instant
    tenant: str
    key: str
    model: str
    replica: str
    """It is empty if no replica answered. Such a run is recorded only for a booking's statement or for its cost."""
    tier: Tier
    booking: str | None = None
    input_tokens: int
    output_tokens: int
    nanos: int
    outcome: Outcome
    cached_input_tokens: int = 0
    """This part of the input came from the tenant's own prefix cache. A cache that tenants share does not count."""
    estimated: bool = False
    """The token counts are estimates, because the replica gave none."""
    busy_ms: int = 0
    """The run's share of the time for which its replica had work. Concurrent runs divide that time."""
    devices: tuple[str, ...] = ()
    """The ids of the replica's devices. They are left out if the replica's id already names its only one."""
    wait_ms: int = 0
    """The run waited this long for its slots."""
    tokens_per_s: float | None = None
    """The speed of a seat's run from its first token to its last, if it had at least two."""
    missed_ms: int = 0
    """The seat's stream time that is credited, because the run was too slow or had to wait."""
    paused_ms: int = 0
    """The time that was lost between the run's attempts, if it was preempted or its replica failed."""
    result_sha256: str | None = None
    """The hash of a background run's stored result."""
    terms: TermsRecord | None = None
    """It is None if the run's tenant had no booking for it, and in the records of releases before seats had sizes."""
    member: str | None = None
    user: str = ""
    """The tenant's program said that it made the request for this user of its own."""
    tags: tuple[str, ...] = ()
    """The tags of the request and of its key, in order."""
    cost_nanos: dict[str, int] = {}
    """What each provider that took an attempt charges the operator for it, by the provider's id as a device."""
    count: int = Field(default=1, exclude_if=partial(eq, 1))
    """Past the log's retention, one record stands for this many runs, and has the sums of their amounts."""
    moved_nanos: dict[str, int] = Field(default={}, exclude_if=not_)
    """These parts of `nanos` were earned by the devices of other replicas, on which the run was continued."""

    @property
    def device_ids(self) -> DeviceSet:
        return self.devices or (self.replica.rpartition("@")[2],)

    def nanos_by_devices(self) -> Iterator[tuple[DeviceSet, int]]:
        yield self.device_ids, self.nanos - sum(self.moved_nanos.values())
        yield from (((device,), nanos) for device, nanos in self.moved_nanos.items())

    def lowered_to(self, nanos: int) -> Self:
        """Forgives the rest of the charge, which all the devices that earned it then lose alike."""
        moved = {device: part * nanos // self.nanos for device, part in self.moved_nanos.items() if self.nanos}
        return self.model_copy(update={"nanos": nanos, "moved_nanos": moved})

    @property
    def statement_of(self) -> str | None:
        """Returns the booking whose statement counts the run."""
        return self.terms.booking if self.terms else self.booking

    @property
    def requests(self) -> int:
        return self.terms.requests if self.terms else self.count

    @property
    def missed_requests(self) -> int:
        return self.requests if self.booking and self.missed_ms else 0

    @property
    def overflow(self) -> OverflowReason | None:
        return self.terms.overflow if self.terms else None

    @property
    def day(self) -> date:
        return self.at.date()


class UsageShipped(Stored):
    """A batch of consecutive usage records from one gateway's journal."""

    type: Literal["usage_shipped"] = "usage_shipped"
    journal: str
    first: int
    """The first run's position in the journal, by which the ledger recognises a batch that is sent again."""
    runs: tuple[UsageRecord, ...]


class FingerprintRecorded(Stored):
    """The reference answer that later model checks are compared with, stored under a fingerprint key."""

    type: Literal["fingerprint_recorded"] = "fingerprint_recorded"
    key: str
    model: str
    steps: Fingerprint


class ProfileMeasured(Stored):
    """The measured speed of a model on one kind of replica, stored under a profile key."""

    type: Literal["profile_measured"] = "profile_measured"
    key: str
    model: str
    profile: Profile


class HostCheckFailed(Stored):
    """An untrusted host is out of the pool until the operator reinstates it."""

    type: Literal["host_check_failed"] = "host_check_failed"
    host: str
    reason: str


class EngineLoaded(Stored):
    """Records how a model loaded on a type of device, so that it can be booked while no engine runs it."""

    type: Literal["engine_loaded"] = "engine_loaded"
    replica: str
    generation: int
    settings: str
    """The model's `cache_key`."""
    device_type: str
    slowest_s: float
    """The slowest of this replica's recent loads took this many seconds."""
    profile_key: str
    most_streams: int
    """The number of streams, each with a full context, that fit in the engine's slots and KV cache."""
    context: int | None = None
    kv_tokens: int | None = None
    """The engine's KV cache holds this many tokens in all. Like `context`, it is None in older records."""
    slots: int | None = None
    """It is None in records from when every engine had the slots of its model's configuration."""
    slowest_wake_s: float | None = None
    """The slowest of this replica's recent wakes took this many seconds, if it has ever slept."""
    untrusted_host: str | None = None
    """The engine ran on this untrusted host, so nothing else is sold by this record."""
    fingerprint_key: str | None = None
    """Untrusted hosts' engines with the same settings are checked against the fingerprint under this key."""
