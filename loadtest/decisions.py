"""This benchmark measures how long a booking decision takes on a large calendar, in this process and without Ray.

Run it with `python -m loadtest.decisions`.
"""

import asyncio
import random
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cluster.common.errors import Conflict
from cluster.common.paths import Paths
from cluster.common.units import GIB
from cluster.config.models import ModelConfig
from cluster.config.schema import Config
from cluster.control.bookings.records import BookingMade
from cluster.control.bookings.sale import BookingRequest
from cluster.control.plane.actor import Ledger
from cluster.control.registry import SCHEMA
from cluster.control.tenants import CreditAdded, TenantCreated
from cluster.devices.fit import engine_spec
from cluster.ledger.log import Log
from cluster.ledger.records import Change, Event
from cluster.ledger.stores import Folder
from cluster.protocol.actual_state import ActualState
from cluster.protocol.booking import Seat
from cluster.protocol.callers import OPERATOR, BootInfo, ChangeContext
from cluster.protocol.devices import Device
from cluster.protocol.engines import DeviceStatus, EngineStatus
from cluster.protocol.models import CacheStatus, cache_key
from cluster.protocol.reconcile import ReconcileStatus
from cluster.protocol.records import EngineLoaded, ProfileMeasured
from cluster.protocol.verification import Profile, PromptSample

NOW = datetime(2030, 1, 1, tzinfo=UTC)
TENANTS = [f"tenant-{number}" for number in range(50)]
MODELS = [ModelConfig(name=f"model-{n}", engine="simulated", min_replicas=0, gpus=1 + (n == 4)) for n in range(5)]
CONFIG = Config.model_validate({"prices": {"gpu_hour": "2"}, "capacity": {"gpus_at_once": 1000}, "models": MODELS})

_DAYS = 88
_LEAD = timedelta(seconds=50)
_DECISIONS = 2000


def write(log: Log, events: list[Event], at: datetime = NOW) -> None:
    log.append([Change(at=at, actor="benchmark", events=tuple(events))])


def tenants() -> Iterator[Event]:
    for name in TENANTS:
        yield TenantCreated(tenant=name, prepaid=True)
        yield CreditAdded(tenant=name, nanos=10**17)


def bookings(device: Device, count: int, fill: float, chance: random.Random) -> Iterator[Event]:
    """Yields bookings of mixed lengths and models, one after another. A fifth of them are seats that leave no room."""
    shares = [chance.uniform(0.2, 1.8) for _ in range(count)]
    start, unit = NOW + timedelta(hours=1), timedelta(days=_DAYS) / sum(shares)
    for number, share in enumerate(shares):
        seat = Seat(80, batch=1) if chance.random() < 0.2 else None
        yield BookingMade(
            booking=f"{device.id}-{number}",
            tenant=chance.choice(TENANTS),
            kind="seat" if seat else "gpu",
            model=chance.choice(MODELS[:4]).name,
            devices=(device.id,),
            hour_nanos=2 * 10**9,
            start=start,
            end=start + unit * share * fill - _LEAD,
            floats=False,
            lead_s=_LEAD.total_seconds(),
            seat=seat,
        )
        start += unit * share


def busy(device: Device, model: ModelConfig) -> DeviceStatus:
    spec = engine_spec(model, None, (device,), 0)
    return DeviceStatus(device, engines=(EngineStatus(spec, "ready", NOW, NOW, spec.footprint.total_bytes),))


def profiles() -> Iterator[Event]:
    for model in MODELS:
        profile = Profile({1: 100, 4: 50}, 10_000, prompts=(PromptSample(4000, 0.41),))
        yield ProfileMeasured(key=model.name, model=model.name, profile=profile)
        yield EngineLoaded(
            replica=model.name,
            generation=1,
            settings=cache_key(model),
            device_type="GPU",
            slowest_s=10,
            profile_key=model.name,
            most_streams=4,
        )


@asynccontextmanager
async def large_calendar(
    device_count: int, booking_count: int, fill: float, chance: random.Random
) -> AsyncIterator[Ledger]:
    devices = [Device(f"gpu-{n:03}", f"node-{n // 8}", "simulated", "GPU", 24 * GIB) for n in range(device_count)]
    cache = {cache_key(model): CacheStatus(model, inspected=True, fetched=True) for model in MODELS}
    observed = ActualState(
        tuple(busy(device, chance.choice(MODELS[:4])) for device in devices), {device.node: cache for device in devices}
    )
    with tempfile.TemporaryDirectory() as folder:
        paths = Paths(Path(folder), Path(folder))
        write(log := Log(Folder(paths.ledger), SCHEMA), [*tenants(), *profiles()])
        for device in devices:
            write(log, list(bookings(device, -(-booking_count // device_count), fill, chance)))
        ledger = Ledger(CONFIG, paths, BootInfo("benchmark"), lambda: NOW)
        await ledger.close()
        await ledger.observe(observed, ReconcileStatus())
        yield ledger


def random_request(chance: random.Random) -> BookingRequest:
    return BookingRequest(
        chance.choice(TENANTS),
        chance.choice(MODELS).name,
        timedelta(minutes=chance.choice([15, 30, 60, 120, 480, 1440])),
        NOW + timedelta(minutes=chance.randrange(120, _DAYS * 1440)),
        Seat(chance.choice([20, 60])) if chance.random() < 0.3 else None,
    )


async def decisions(device_count: int, booking_count: int, fill: float) -> str:
    """Times whole quotes: limits, placement, moves, and for a refusal the next opening. No write is timed."""
    chance = random.Random(1)
    async with large_calendar(device_count, booking_count, fill, chance) as ledger:
        times_ms = defaultdict(list)
        for _ in range(_DECISIONS):
            request = random_request(chance)
            began_s, outcome = time.perf_counter(), "refused"
            with suppress(Conflict):
                await ledger.plane.services.bookings.quote(OPERATOR, request)
                outcome = "booked"
            times_ms[outcome].append(1000 * (time.perf_counter() - began_s))
            if outcome == "booked":  # The next quote then finds the calendar changed.
                await ledger.plane.services.bookings.book(ChangeContext(OPERATOR), request)
    every = [*times_ms["booked"], *times_ms["refused"]]
    return (
        f"{device_count} devices, {booking_count} bookings, {fill:.0%} full: median {statistics.median(every):.1f} ms, "
        f"p99 {statistics.quantiles(every, n=100)[-1]:.1f} ms, most {max(every):.0f} ms; "
        f"{len(times_ms['refused'])} of {len(every)} refused"
    )


async def main() -> None:
    for fill in (0.6, 0.97):
        for size in ((256, 100_000), (26, 10_000)):
            print(await decisions(*size, fill), flush=True)


if __name__ == "__main__":
    asyncio.run(main())
