"""One device of this node, with the facts about it that must outlive any actor."""

import asyncio
import logging
from contextlib import suppress
from dataclasses import dataclass

from pydantic import TypeAdapter, ValidationError

from cluster.common import files, processes
from cluster.common.errors import Conflict
from cluster.common.paths import Paths
from cluster.common.units import format_size
from cluster.devices.node import read_device
from cluster.protocol.allocation import Allocation, is_free
from cluster.protocol.devices import Device, DeviceTelemetry
from cluster.runtime.memory import MemoryUsage

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Quarantine:
    """Why a device takes no engines until the operator clears it. It is stored in the state directory."""

    cause: str
    engine_mark: str
    """The processes of the engine that did not go away have this mark."""
    share: MemoryUsage | None
    """The engine took this memory, from which a later check can tell whether it was freed."""
    allocation: Allocation | None = None
    """The processes of this bare booking overstayed, and it was no engine that did."""


_QUARANTINE = TypeAdapter(Quarantine)
NO_ENGINE = "unknown"
"""No process has this mark, so it stands in for one that is not known."""


class LocalDevice:
    """Reads one device, and keeps its count of generations and its quarantine in files."""

    def __init__(self, device: Device, paths: Paths) -> None:
        self.device = device
        self._run_folder = paths.run
        self._generation_file = paths.devices / f"{device.id}.generation"
        self._quarantine_file = paths.devices / f"{device.id}.quarantine.json"

    async def read(self) -> DeviceTelemetry:
        return await asyncio.to_thread(read_device, self.device, self._run_folder)  # A sick driver can block.

    def next_generation(self, after: int) -> int:
        """Returns a number for an engine's next start, above `after` and above every earlier start's on this device."""
        try:
            after = max(after, int(self._generation_file.read_bytes()))
        except FileNotFoundError:
            pass
        except ValueError:  # Only a change of the number matters, so the count can go on from the engine's own.
            logger.warning("%s is damaged, and is written anew.", self._generation_file)
        with suppress(OSError):  # A full disk must not keep a crashed engine from coming back.
            files.replace(self._generation_file, b"%d" % (after + 1))
        return after + 1

    @property
    def quarantine(self) -> Quarantine | None:
        try:
            return _QUARANTINE.validate_json(self._quarantine_file.read_bytes())
        except FileNotFoundError:
            return None
        except ValidationError:  # The file exists only during a quarantine, so the quarantine stands.
            cause = f"Its cause is unknown, since {self._quarantine_file} is damaged. Check the device, then clear it."
            return Quarantine(cause, NO_ENGINE, None)

    def save_quarantine(self, quarantine: Quarantine) -> None:
        files.replace(self._quarantine_file, _QUARANTINE.dump_json(quarantine))

    async def clear_quarantine(self) -> None:
        """Ends the quarantine, or raises Conflict if the engine's processes or memory are still there."""
        if (quarantine := self.quarantine) is None:
            return
        left = await asyncio.to_thread(processes.end_marked, processes.ENGINE_MARK, quarantine.engine_mark, grace_s=0)
        missing = quarantine.share.missing_bytes(await self.read()) if quarantine.share else 0
        if left or missing:
            still = f"{format_size(missing)} is still taken" if missing else "its processes still cannot be ended"
            raise Conflict(
                "still_quarantined",
                f"{self.device.id} stays in quarantine: {still}. Reset the device or restart the node, then "
                "clear it again.",
            )
        if quarantine.allocation and not is_free(await self.read(), quarantine.allocation.empty_bytes):
            message = f"{self.device.id} stays in quarantine: it is still in use. `nvidia-smi` shows by what."
            raise Conflict("still_quarantined", message)
        if self.quarantine == quarantine:
            self._quarantine_file.unlink()
        else:  # It was cleared meanwhile, or another engine has leaked, which needs a check of its own.
            await self.clear_quarantine()
