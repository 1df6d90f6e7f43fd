"""Pushes snapshots to the gateways, and knows when they have them."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from cluster.common.clock import Clock
from cluster.config.gateway import GatewayConfig
from cluster.ledger.gateways import Gateways
from cluster.protocol.snapshot import Snapshot, SnapshotVersion

_WATCH_S = 5
_TELL_WITHIN_S = 1.5


class Publisher:
    def __init__(self, limits: GatewayConfig, gateways: Gateways, clock: Clock) -> None:
        self.snapshot = Snapshot(SnapshotVersion(gateways.epoch, 0), {}, {}, limits)
        self._gateways = gateways
        self._clock = clock
        self._published = _Bell()
        self._heard = _Bell()  # apart, or each gateway's report would wake the watch of every other

    def publish(self, **changes: Any) -> SnapshotVersion:
        if (changed := replace(self.snapshot, **changes)) != self.snapshot:
            epoch, number = self.snapshot.version
            self.snapshot = replace(changed, version=SnapshotVersion(epoch, number + 1))
            self._published.ring()
        return self.snapshot.version

    async def next_after(self, seen: SnapshotVersion | None) -> Snapshot | None:
        """None if nothing changes for a while."""

        def is_new() -> bool:
            return self.snapshot.version.number > 0 and self.snapshot.version != seen

        await self._published.until(is_new, _WATCH_S)
        return self.snapshot if is_new() else None

    async def until_known(self, *, besides: str | None = None) -> None:
        """Until the live gateways have all that is published, within a bound: one may have just died."""
        version = self.snapshot.version
        await self._heard.until(
            lambda: self._gateways.all_know(version, self._clock(), besides=besides), _TELL_WITHIN_S
        )

    def wake(self) -> None:
        self._heard.ring()


class _Bell:
    def __init__(self) -> None:
        self._news = asyncio.Event()

    def ring(self) -> None:
        self._news.set()
        self._news = asyncio.Event()

    async def until(self, condition: Callable[[], bool], timeout_s: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while not condition():
                    await self._news.wait()
