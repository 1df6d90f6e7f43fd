"""What a host's owner offers to the cluster, and what the host is told of the bookings that were sold on it."""

from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field

from cluster.config.models import ModelConfig
from cluster.protocol.host_policy import model_refusal
from cluster.protocol.hours import Hours

OfferState = Literal["offering", "paused", "leaving"]
MOST_NAMES = 128

_Names = Annotated[tuple[Annotated[str, Field(max_length=128)], ...], Field(max_length=MOST_NAMES)]


@dataclass(frozen=True)
class HostOffer:
    """The ledger stores this by the names of its fields, so they cannot be renamed."""

    devices: _Names | None = None
    """The ids of the devices on offer, or None for all."""
    state: OfferState = "offering"
    """A host that is paused or leaving is drained: it takes nothing new, and active bookings run to their end."""
    hours: Hours | None = None
    """With None it is on offer at all hours."""
    allows: _Names = ()
    """The owner allows these of the `PERMISSIONS`, and these flags of engines."""
    has_vllm: bool = True
    """A host installs the other engines by itself."""

    def offers(self, device_id: str) -> bool:
        return self.devices is None or device_id in self.devices

    def takes_work_on(self, device_id: str) -> bool:
        return self.state == "offering" and self.offers(device_id)

    def closed_between(self, start: datetime, end: datetime) -> list[tuple[datetime, datetime]]:
        return self.hours.closed_between(start, end) if self.hours else []

    def refusal(self, model: ModelConfig) -> str | None:
        """Says why the host will neither fetch nor run the model, or returns None if it will."""
        return model_refusal(model, frozenset(self.allows))


@dataclass(frozen=True)
class HostBooking:
    """As much of a booking as its host needs to end it while cut off. It does not name the tenant."""

    id: str
    model: str
    devices: tuple[str, ...]
    start: datetime
    """The booking takes its devices at this time, which is the start of its changeover."""
    end: datetime
