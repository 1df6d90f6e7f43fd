"""The publisher hands snapshots to the gateways that wait for them, and knows when they all have one."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from cluster.common.clock import Clock
from cluster.config.gateway import GatewayConfig
from cluster.control.common.gateways import GatewayRegistry
from cluster.protocol.snapshot import Snapshot, SnapshotVersion

_WATCH_S = 5
_TELL_WITHIN_S = 1.5


class Publisher:
    def __init__(self, limits: GatewayConfig, gateways: GatewayRegistry, clock: Clock) -> None:
        self.snapshot = Snapshot(SnapshotVersion(gateways.epoch, 0), {}, {}, limits)
        self._gateways = gateways
        self._clock = clock
        self._published = _Signal()
        self._heard = _Signal()
        """This is a signal of its own, or each gateway's heartbeat would wake the long poll of every other."""

    def publish(self, **changes: Any) -> SnapshotVersion:
        """Changes fields of the snapshot, and returns its version. The version rises only if a field differs."""
        if (changed := replace(self.snapshot, **changes)) != self.snapshot:
            epoch, number = self.snapshot.version
            self.snapshot = replace(changed, version=SnapshotVersion(epoch, number + 1))
            self._published.notify()
        return self.snapshot.version

    async def next_after(self, seen: SnapshotVersion | None) -> Snapshot | None:
        """Answers a gateway's long poll with a snapshot other than `seen`, or with None if none comes for a while."""

        def is_new() -> bool:
            return self.snapshot.version.number > 0 and self.snapshot.version != seen

        await self._published.until(is_new, _WATCH_S)
        return self.snapshot if is_new() else None

    async def until_known(self, *, besides: str | None = None) -> None:
        """Waits until the live gateways have the current snapshot. The wait is bounded, as one may have just died."""
        version = self.snapshot.version
        await self._heard.until(
            lambda: self._gateways.all_know(version, self._clock(), besides=besides), _TELL_WITHIN_S
        )

    def note_heartbeat(self) -> None:
        self._heard.notify()


class _Signal:
    """A signal wakes its waiters so that they test their conditions again. Notifying it needs no lock."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self) -> None:
        self._event.set()
        self._event = asyncio.Event()

    async def until(self, condition: Callable[[], bool], timeout_s: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while not condition():
                    await self._event.wait()
