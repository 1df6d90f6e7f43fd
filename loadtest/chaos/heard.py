"""What the clients were told, and what went wrong."""

from dataclasses import dataclass, field
from typing import NamedTuple

RUN_TIMEOUT_S = 30
HANGING_S = RUN_TIMEOUT_S + 15
"""No request may last this long: the gateway gives up on a control call after 30 s too."""


class Request(NamedTuple):
    id: str
    kind: str
    sent: float
    took_s: float
    failure: str | None


class Finding(NamedTuple):
    at: float
    """When its cause began, as far as that is known."""
    text: str


@dataclass
class Heard:
    requests: list[Request] = field(default_factory=list)
    """Locust's, to models."""
    probes: list[Request] = field(default_factory=list)
    """The harness's own, to models."""
    calls: list[Request] = field(default_factory=list)
    """To the control API."""
    bookings: dict[str, float] = field(default_factory=dict)
    """When each was acknowledged, like the next two."""
    cancellations: dict[str, float] = field(default_factory=dict)
    credits: dict[int, float] = field(default_factory=dict)
    """By their nanos, which differ."""
    findings: list[Finding] = field(default_factory=list)
