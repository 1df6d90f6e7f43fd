"""Lets one gateway at a time grant a node's slots, and passes that role on during an upgrade.

A new gateway asks for the lock by leaving a file beside it. The one that has the lock then retires: it finishes its
streams, but gets slots for new requests from its successor, as it would from any other node.
"""

import asyncio
import time
from pathlib import Path
from typing import Protocol

from filelock import AsyncFileLock

_POLL_EVERY_S = 0.2
_TAKEN_WITHIN_S = 20


class Retiring(Protocol):
    async def retire(self) -> None: ...

    async def reinstate(self) -> None: ...


class NodeLock:
    def __init__(self, run_folder: Path) -> None:
        self._lock = AsyncFileLock(run_folder / "gateway.lock")
        self._wanted = run_folder / "gateway.wanted"

    async def acquire(self) -> None:
        """Waits until the node's last gateway has retired or died."""
        self._wanted.touch()
        try:
            await self._lock.acquire()
        finally:
            self._wanted.unlink(missing_ok=True)

    async def release(self) -> None:
        await self._lock.release()

    async def yield_to_successors(self, gateway: Retiring) -> None:
        """Retires the gateway when another asks for the lock, and reinstates it if that one fails to start or dies."""
        while True:
            while not self._wanted.exists():
                await asyncio.sleep(_POLL_EVERY_S)
            await gateway.retire()
            await self._lock.release()
            until_s = time.monotonic() + _TAKEN_WITHIN_S
            while self._wanted.exists() and time.monotonic() < until_s:
                await asyncio.sleep(_POLL_EVERY_S)
            self._wanted.unlink(missing_ok=True)
            await self._lock.acquire(poll_interval=_POLL_EVERY_S)
            await gateway.reinstate()
