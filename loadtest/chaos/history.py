"""Records what the clients were told, and what went wrong."""

from dataclasses import dataclass, field
from typing import NamedTuple

RUN_TIMEOUT_S = 30
HANGING_S = RUN_TIMEOUT_S + 15
"""No request may last this long. The gateway gives up on a control call after 30 s, as it does on a run."""


class SentRequest(NamedTuple):
    id: str
    kind: str
    sent: float
    took_s: float
    failure: str | None


class Finding(NamedTuple):
    """Something that should not have happened."""

    at: float
    """The time at which its cause began, as far as that is known."""
    text: str


@dataclass
class History:
    """Everything that the clients sent and that Slotbook acknowledged during the run."""

    requests: list[SentRequest] = field(default_factory=list)
    """The requests that locust sent to models."""
    probes: list[SentRequest] = field(default_factory=list)
    """The requests that the probes sent to models."""
    calls: list[SentRequest] = field(default_factory=list)
    """The calls to the control API."""
    others: list[SentRequest] = field(default_factory=list)
    """The calls about batches, and the chats with a named replica. These are not looked for in the log."""
    bookings: dict[str, float] = field(default_factory=dict)
    """The time at which each booking was acknowledged. `cancellations` and `credits` have the same form."""
    cancellations: dict[str, float] = field(default_factory=dict)
    credits: dict[int, float] = field(default_factory=dict)
    """A credit is identified by its amount in nanos, which no other has."""
    findings: list[Finding] = field(default_factory=list)
