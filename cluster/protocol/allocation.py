"""An allocation gives one device to a bare booking, from when its engines have left until it is seen to be free again.

Its steps are pure, so that the device's owner and the simulations take the same ones.
"""

from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Literal, Self

from cluster.common.units import GIB
from cluster.protocol.booking import CLEANUP, Booking
from cluster.protocol.devices import TOLERANCE_BYTES, DeviceTelemetry

AllocationState = Literal["clearing", "occupied", "ready", "ending", "overstayed"]

EMPTY_BYTES = 3 * GIB // 2
"""A GPU that nothing computes on may show this much in use, which is the driver's own memory and a desktop's."""


def is_free(reading: DeviceTelemetry, empty_bytes: int = EMPTY_BYTES) -> bool:
    """Says whether nothing uses a GPU. A small process is let be, since NVIDIA's MPS server outlives its clients."""
    is_computing = any(size is None or size > TOLERANCE_BYTES for size in reading.processes.values())
    return not is_computing and (reading.used_bytes or 0) <= empty_bytes


@dataclass(frozen=True)
class Allocation:
    """An allocation is `clearing` until the memory is free, and `occupied` if that is overdue. Then it is `ready`.

    Once the booking has left, it is `ending` until the memory is free again, and `overstayed` if that is overdue.
    """

    booking: str
    tenant: str
    grace: timedelta
    state: AllocationState
    since: datetime
    """The allocation entered its state at this time."""
    empty_bytes: int = EMPTY_BYTES
    """The device counts as free with this much memory in use."""
    has_workspace: bool = False
    """The booking's workspace is still stopping. It may use the device until then, even if it does not now."""

    @classmethod
    def begin(cls, booking: Booking, now: datetime) -> Self:
        """A booking that is active has lost its allocation with its node's files, and what runs there is its own."""
        assert booking.bare
        return cls(booking.id, booking.tenant, booking.bare.grace, "ready" if booking.is_active else "clearing", now)

    @property
    def was_given(self) -> bool:
        """Says whether whatever uses the device now belongs to the booking's tenant."""
        return self.state not in ("clearing", "occupied")

    def is_ready_for(self, booking_id: str) -> bool:
        return (self.booking, self.state) == (booking_id, "ready")

    def after(self, reading: DeviceTelemetry, now: datetime) -> Self | None:
        """Returns the allocation in the light of a reading, or None if the device may go back to serving."""
        if self.has_workspace:
            return self
        if is_free(reading, self.empty_bytes):
            if self.was_given:
                return self if self.state == "ready" else None
            # What would pass for empty at the start does so at the end, since a desktop's memory comes and goes.
            empty_bytes = max(EMPTY_BYTES, (reading.used_bytes or 0) + TOLERANCE_BYTES)
            return replace(self, state="ready", since=now, empty_bytes=empty_bytes)
        if self.state == "clearing" and now >= self.since + CLEANUP:
            return replace(self, state="occupied", since=now)
        if self.state == "ending" and now >= self.since + self.grace + CLEANUP:
            return replace(self, state="overstayed", since=now)
        return self

    def ended(self, now: datetime, has_workspace: bool) -> Self | None:
        """Begins the grace period, or notes that the workspace has stopped. One that was never given needs neither."""
        if self.state == "ready":
            return replace(self, state="ending", since=now, has_workspace=has_workspace)
        if self.has_workspace and not has_workspace:  # However late it stopped, its memory gets time to come back.
            return replace(self, since=max(self.since, now - self.grace), has_workspace=False)
        return self if self.was_given else None
