"""This benchmark measures what one change costs, from the ledger's decision until a real gateway has applied it.

Both run in this process, without Ray, and every call between them is pickled. All figures are CPU time.

Run it with `python -m loadtest.changes`.
"""

import asyncio
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Iterator
from contextlib import asynccontextmanager
from datetime import timedelta
from pathlib import Path
from typing import TypeVar

from cluster.common.event_loop import freeze_loaded_objects
from cluster.common.paths import Paths
from cluster.common.units import GIB
from cluster.control.bookings.sale import BookingRequest
from cluster.control.keys.records import KeyCreated
from cluster.control.plane.actor import Ledger
from cluster.control.registry import SCHEMA
from cluster.control.tenants import TenantCreated
from cluster.ledger.log import Log
from cluster.ledger.records import Event
from cluster.ledger.stores import Folder
from cluster.protocol.actual_state import ActualState
from cluster.protocol.callers import OPERATOR, BootInfo, ChangeContext, sha256
from cluster.protocol.devices import Device
from cluster.protocol.engines import DeviceStatus
from cluster.protocol.models import CacheStatus, cache_key
from cluster.protocol.reconcile import ReconcileStatus
from loadtest.decisions import CONFIG, MODELS, NOW, write
from loadtest.processes import across_processes
from loadtest.tables import print_table
from serve_app.gateway.gateway import Gateway

T = TypeVar("T")

_SIZES = (100, 10_000, 100_000)
_TURNS = 21
_LARGE = "large"
"""This tenant has half of the keys. The others have ten each."""


def keys(count: int) -> Iterator[Event]:
    owners = [_LARGE if number % 2 else f"tenant-{number // 20}" for number in range(count)]
    yield from (TenantCreated(tenant=name, prepaid=False) for name in dict.fromkeys(owners))
    yield from (KeyCreated(key=f"key_{n:016x}", tenant=name, sha256=sha256(str(n))) for n, name in enumerate(owners))


@asynccontextmanager
async def ledger_with(count: int) -> AsyncIterator[tuple[Ledger, Paths]]:
    with tempfile.TemporaryDirectory() as folder:
        paths = Paths(Path(folder), Path(folder))
        write(Log(Folder(paths.ledger), SCHEMA), list(keys(count)))
        ledger = Ledger(CONFIG, paths, BootInfo("benchmark"), lambda: NOW)
        await ledger.close()  # Its own timer runs on real time.
        devices = tuple(DeviceStatus(Device(f"gpu-{n}", "node", "simulated", "GPU", 24 * GIB)) for n in range(_TURNS))
        cache = {cache_key(model): CacheStatus(model, inspected=True, fetched=True) for model in MODELS}
        await ledger.observe(ActualState(devices, {"node": cache}), ReconcileStatus(settled=True))
        freeze_loaded_objects()  # A real gateway's collector would not scan the ledger's objects.
        yield ledger, paths


async def measure(count: int) -> dict[str, float]:
    """Returns the median time of each kind of change, and the longest stall of a gateway that starts."""
    spent: dict[str, list[float]] = defaultdict(list)

    async def timed(what: str, change: Awaitable[T]) -> T:
        began_s = time.process_time()
        result = await change
        await ledger.plane.publisher.until_known()
        spent[what].append(1000 * (time.process_time() - began_s))
        assert gateway.snapshot.version == ledger.plane.snapshot.version
        return result

    async def until_ready() -> None:
        longest_s = 0.0
        while not gateway.is_ready:
            began_s = time.process_time()
            await asyncio.sleep(0)
            longest_s = max(longest_s, time.process_time() - began_s)
        spent["The longest stall while a new gateway takes the whole snapshot"].append(1000 * longest_s)

    async with ledger_with(count) as (ledger, paths):
        gateway, services = Gateway(across_processes(ledger), paths, "node"), ledger.services
        origin = ChangeContext(OPERATOR)
        await until_ready()
        await gateway.link.next_heartbeat()  # A change waits only for the gateways that are known to have a snapshot.
        for turn in range(_TURNS):
            key = await timed("Create a key", services.keys.create(origin, _LARGE, None))
            await timed("Revoke a key", services.keys.revoke(origin, key.id))
            await timed("Change a tenant's setting", services.tenants.change(origin, _LARGE, weight=2 + turn))
            request = BookingRequest(_LARGE, MODELS[0].name, timedelta(hours=1), None)
            booking = await timed("Book for now", services.bookings.book(origin, request))
            await services.bookings.cancel(origin, booking.id)
        await gateway.close()
    return {what: statistics.median(ms) for what, ms in spent.items()}


async def main() -> None:
    columns = [await measure(size) for size in _SIZES]
    print(f"In ms of CPU. A change is the median of {_TURNS}, for a tenant that has half of the keys.")
    rows = [
        [what, *(f"{ms[what]:.1f}" for ms in columns), f"{columns[-1][what] / least:.2f}"]
        for what, least in columns[0].items()
    ]
    print_table(["", *(f"{size:,} keys" for size in _SIZES), "last / first"], rows)


if __name__ == "__main__":
    asyncio.run(main())
