"""Keeps one device's allocation to a bare booking, and quarantines the device if the booking's processes overstay.

Those processes are not Slotbook's, so nothing here signals one.
"""

import logging
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import psutil
from pydantic import TypeAdapter, ValidationError

from cluster.common import files
from cluster.common.paths import Paths
from cluster.common.units import format_duration, format_size
from cluster.protocol.allocation import Allocation
from cluster.protocol.booking import Booking
from cluster.protocol.devices import Device, DeviceTelemetry
from cluster.runtime.local_device import NO_ENGINE, LocalDevice, Quarantine

logger = logging.getLogger(__name__)

_ALLOCATION = TypeAdapter(Allocation)
_HOST_PID_NAMESPACE = 0xEFFFFFFC
"""Linux gives its first namespace of process ids this inode."""
_MOST_NAMED = 8


class Allocator:
    """The allocation is kept in the state directory, since the tenant's processes outlive any restart of Slotbook."""

    def __init__(self, local: LocalDevice, paths: Paths) -> None:
        self._local = local
        self._file = paths.devices / f"{local.device.id}.allocation.json"
        self.allocation: Allocation | None = None
        try:
            self.allocation = _ALLOCATION.validate_json(self._file.read_bytes())
        except FileNotFoundError:
            pass
        except ValidationError:  # The reconciler allocates the device again if its booking goes on.
            logger.warning("%s is damaged, and is written anew.", self._file)

    def allocate(self, booking: Booking, now: datetime) -> None:
        self._save(self.allocation or Allocation.begin(booking, now))

    def deallocate(self, booking_id: str, has_workspace: bool, now: datetime) -> None:
        if self.allocation and self.allocation.booking == booking_id:
            self._save(self.allocation.ended(now, has_workspace))

    def follow(self, reading: DeviceTelemetry, now: datetime) -> None:
        """Moves the allocation on. If that cannot be stored, the device stays as it is until a later reading."""
        allocation = self.allocation and self.allocation.after(reading, now)
        with suppress(OSError):
            if allocation and allocation.state == "overstayed":
                cause = (
                    f"It is still in use {format_duration(allocation.grace)} after booking {allocation.booking} of "
                    f"{allocation.tenant} ended, by {_holders(self._local.device, reading)}. Slotbook signals no "
                    "process that it did not start. Have the memory freed, then clear the quarantine."
                )
                self._local.save_quarantine(Quarantine(cause, NO_ENGINE, None, allocation))
                allocation = None
            self._save(allocation)

    def warnings(self, reading: DeviceTelemetry) -> tuple[str, ...]:
        if not self.allocation or self.allocation.state != "occupied":
            return ()
        holders = _holders(self._local.device, reading)
        return (f"Booking {self.allocation.booking} cannot start here, since the device is in use by {holders}.",)

    def _save(self, allocation: Allocation | None) -> None:
        if allocation == self.allocation:
            return
        if allocation:
            files.replace(self._file, _ALLOCATION.dump_json(allocation))
        else:
            self._file.unlink(missing_ok=True)
        self.allocation = allocation


def _holders(device: Device, reading: DeviceTelemetry) -> str:
    """Names the largest processes on the device, but never their arguments, which may hold secrets."""
    largest = sorted(reading.processes.items(), key=lambda process: -(process[1] or 0))[:_MOST_NAMED]
    named = (
        f"process {pid} ({_identity(device, pid)}, {format_size(size) if size else 'size unknown'})"
        for pid, size in largest
    )
    return " and ".join(named) or f"{format_size(reading.used_bytes or 0)} for which the driver names no process"


def _identity(device: Device, pid: int) -> str:
    """In a container the driver's ids may be the host's, and the process with that id here would be another."""
    with suppress(OSError, psutil.Error):
        if device.kind == "simulated" or Path("/proc/self/ns/pid").stat().st_ino == _HOST_PID_NAMESPACE:
            process = psutil.Process(pid)
            return f"{process.name()!r} of user {process.username()}"
    return "by the driver's count, which may be the host's"
