"""This benchmark measures a reconcile step on a large cluster, and how many calls the one ledger can take.

It runs in this process, without Ray. A step is given in CPU time, so that other work on the machine does not count.

Run it with `python -m loadtest.scale`.
"""

import asyncio
import pickle
import random
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from itertools import count
from pathlib import Path
from typing import TypeVar

from cluster.common.paths import Paths
from cluster.common.units import GIB
from cluster.config.models import ModelConfig
from cluster.config.schema import Config
from cluster.control.bookings.records import BookingMade, BookingStarted
from cluster.control.bookings.sale import BookingRequest
from cluster.control.plane.actor import Ledger
from cluster.control.registry import SCHEMA
from cluster.devices.fit import engine_spec
from cluster.ledger.log import Log
from cluster.ledger.records import Event
from cluster.ledger.stores import Folder
from cluster.protocol.booking import Seat
from cluster.protocol.callers import OPERATOR, BootInfo, ChangeContext
from cluster.protocol.devices import Device, DeviceTelemetry
from cluster.protocol.engines import DeviceStatus, EngineStatus
from cluster.protocol.heartbeat import Heartbeat
from cluster.protocol.models import CacheStatus, cache_key
from cluster.protocol.reconcile import ActualState, ReconcileStatus, ReplicaLoad
from cluster.protocol.records import UsageRecord, UsageShipped
from cluster.protocol.verification import CheckResults
from cluster.reconcile.housekeeping import housekeeping_steps
from cluster.reconcile.plan import plan
from loadtest.decisions import NOW, TENANTS, tenants, write
from loadtest.tables import print_table

T = TypeVar("T")

_GPUS_A_NODE = 8
_BOOKINGS_A_DEVICE = 10
_MODELS = 20
_STEPS = 21
_TRIAL_S = 3
_REPORTS_A_SECOND = 4
_SHIP_EVERY = 5 * _REPORTS_A_SECOND
_RUNS_A_SHIPMENT = 50
_DECIDING = ("desired", "plan and upkeep", "observe")
_CROSSING = ("Desired", "Observed", "Snapshot")


@dataclass(frozen=True)
class Case:
    name: str
    seats: tuple[int | None, ...] = (None, None, None, None, 2, 2, 2, 0, 0, 0)
    """This is the number of active seats on each of ten devices. None stands for a booking of the whole device."""
    engines: bool = True
    queues: bool = False


USUAL = Case("a tenth active")
CASES = (
    USUAL,
    Case("the same, every model wants room", queues=True),
    Case("the same, no engine yet", engines=False),
    Case("none active, min_replicas for all, no engine yet", seats=(0,) * 10, engines=False),
    Case("all are active seats", seats=(_BOOKINGS_A_DEVICE,) * 10),
)


class Cluster:
    """The cluster has nodes of two types, with room for one engine on each GPU."""

    def __init__(self, case: Case, size: int) -> None:
        self.case = case
        self.devices = [
            Device(f"gpu-{n:04}", f"node-{n // _GPUS_A_NODE}", "simulated", f"GPU {n // _GPUS_A_NODE % 2}", 24 * GIB)
            for n in range(size)
        ]
        least = sum(seats == 0 for seats in case.seats) * size // 10 // _MODELS
        settings = {"engine": "simulated", "engine_args": ["--memory-gib", "20"], "slots": 16, "max_replicas": 1000}
        self.models = [
            crossed(ModelConfig.model_validate({"name": f"model-{n}", "min_replicas": least, **settings}))
            for n in range(_MODELS)
        ]
        self.model_on = {device: self.models[n // 10 % _MODELS] for n, device in enumerate(self.devices)}
        self.loads: dict[str, dict[str, ReplicaLoad]] = defaultdict(dict)
        for device, model in self.model_on.items() if case.engines else ():
            load = ReplicaLoad(1, running=2, gateway=device.node, checks=CheckResults("passed", "passed"))
            self.loads[device.node][f"{model.name}@{device.id}"] = load

    def observed(self) -> ActualState:
        """Returns what the reconciler sees.

        Each part is pickled apart, as by its own actor, so that none share objects.
        """
        cache = {cache_key(model): CacheStatus(model, inspected=True, fetched=True) for model in self.models}
        nodes = dict.fromkeys(device.node for device in self.devices)
        return ActualState(
            tuple(crossed(self._status(d)) for d in self.devices), {node: crossed(cache) for node in nodes}
        )

    def reports(self) -> list[Heartbeat]:
        waiting_s = {model.name: 5.0 for model in self.models if self.case.queues}
        return [Heartbeat(node, loads=loads, waiting_s=waiting_s) for node, loads in self.loads.items()]

    def bookings(self) -> Iterator[Event]:
        """Yields every device's bookings. Those that are not active come one a day."""
        for number, device in enumerate(self.devices):
            seats = self.case.seats[number % 10]
            active = 1 if seats is None else seats
            for turn in range(_BOOKINGS_A_DEVICE):
                name, start = f"{device.id}-{turn}", NOW + timedelta(days=max(0, turn + 1 - active), hours=-1)
                yield BookingMade(
                    booking=name,
                    tenant=TENANTS[(number + turn) % len(TENANTS)],
                    kind="seat" if seats else "gpu",
                    model=self.model_on[device].name,
                    devices=(device.id,),
                    hour_nanos=2 * 10**9,
                    start=start,
                    end=(end := start + timedelta(hours=4)),
                    floats=False,
                    lead_s=50,
                    seat=Seat(20, batch=16) if seats else None,
                )
                if turn < active:
                    yield BookingStarted(booking=name, start=start, end=end)

    @asynccontextmanager
    async def ledger(self) -> AsyncIterator[Ledger]:
        with tempfile.TemporaryDirectory() as folder:
            paths = Paths(Path(folder), Path(folder))
            write(Log(Folder(paths.ledger), SCHEMA), [*tenants(), *self.bookings()])
            config = Config.model_validate(
                {"prices": {"gpu_hour": "2"}, "capacity": {"gpus_at_once": 1000}, "models": self.models}
            )
            ledger = Ledger(config, paths, BootInfo("benchmark"), lambda: NOW)
            await ledger.close()  # Its own timer runs on real time.
            for report in self.reports():
                await ledger.report(report)
            await ledger.observe(self.observed(), ReconcileStatus())
            yield ledger

    def _status(self, device: Device) -> DeviceStatus:
        model, since = self.model_on[device], NOW - timedelta(hours=2)
        spec = engine_spec(model, None, (device,), 0)
        engine = EngineStatus(spec, "ready", since, since, 20 * GIB, 1, 4242, f"/run/{spec.id}", build="1", start_s=10)
        reading = DeviceTelemetry(20 * GIB, 80, 60, 300.0, {4242: 20 * GIB})
        return DeviceStatus(device, reading=reading, engines=(engine,) if self.case.engines else ())


def crossed(value: T) -> T:
    """Returns a value as it would arrive in another process."""
    copy: T = pickle.loads(pickle.dumps(value))
    return copy


async def step_ms(cluster: Cluster) -> dict[str, list[float]]:
    """Returns the times of each part of a step. Nobody obeys the plan, so every step has the same work to do."""
    spent: dict[str, list[float]] = defaultdict(list)

    @contextmanager
    def timed(part: str) -> Iterator[None]:
        began_s = time.process_time()
        yield
        spent[part].append(1000 * (time.process_time() - began_s))

    async with cluster.ledger() as ledger:
        for _ in range(_STEPS):
            observed = cluster.observed()
            with timed("desired"):
                target = await ledger.target_state()
            with timed("Desired"):
                target = crossed(target)
            with timed("plan and upkeep"):
                status = plan(target, observed, NOW).status
                list(housekeeping_steps(target, observed))
            with timed("Observed"):
                observed, status = crossed((observed, status))
            with timed("observe"):
                await ledger.observe(observed, status)
            snapshot = await ledger.watch(None)
            with timed("Snapshot"):
                crossed(snapshot and replace(snapshot))  # The copy is pickled afresh, like a new snapshot.
    return spent


async def step_row(case: Case, size: int) -> list[str]:
    spent = await step_ms(Cluster(case, size))
    steps = [sum(parts) for parts in zip(*(spent[part] for part in _DECIDING), strict=True)]
    medians = [*(spent[part] for part in _DECIDING), steps]
    crossing = " / ".join(f"{statistics.median(spent[part]):.0f}" for part in _CROSSING)
    return [
        f"{size}",
        case.name,
        *(f"{statistics.median(ms):.1f}" for ms in medians),
        f"{min(steps):.0f} to {max(steps):.0f}",
        crossing,
    ]


async def rate(call: Callable[[int], Awaitable[object]], callers: int) -> list[str]:
    """Measures calls a second, while each caller calls again as soon as it is answered."""
    await call(0)  # The first call builds the indexes.
    numbers, began_s, began_cpu_s = count(), time.monotonic(), time.process_time()

    async def keep_calling() -> None:
        while time.monotonic() - began_s < _TRIAL_S:
            await call(next(numbers))
            await asyncio.sleep(0)

    await asyncio.gather(*(keep_calling() for _ in range(callers)))
    calls, took_s, cpu_s = next(numbers), time.monotonic() - began_s, time.process_time() - began_cpu_s
    return [f"{callers}", f"{calls / took_s:.0f}", f"{calls / cpu_s:.0f}"]


async def report_row(size: int) -> list[str]:
    """Measures heartbeats from a gateway on each node, which also waits for snapshots.

    Pickling counts on both sides.
    """
    cluster, shipped = Cluster(USUAL, size), count(0, _RUNS_A_SHIPMENT)
    reports = cluster.reports()
    fields = {"id": "r", "at": NOW, "key": "k", "model": "model-0", "replica": "r", "tier": "spot", "nanos": 100}
    fields |= {"input_tokens": 300, "output_tokens": 100, "outcome": "completed"}
    runs = tuple(UsageRecord.model_validate(fields | {"tenant": TENANTS[n % 10]}) for n in range(_RUNS_A_SHIPMENT))
    async with cluster.ledger() as ledger:

        async def send(number: int) -> None:
            report = reports[number % len(reports)]
            if number % _SHIP_EVERY == 0:
                usage = UsageShipped(journal=report.gateway, first=next(shipped), runs=runs)
                report = replace(report, usage=usage)
            await ledger.report(crossed(report))

        async def watch() -> None:
            seen = None
            while True:
                snapshot = await ledger.watch(seen)
                seen = snapshot.version if snapshot else seen

        watchers = [asyncio.create_task(watch()) for _ in reports]
        measured = await rate(send, len(reports))
        for watcher in watchers:
            watcher.cancel()
        return [f"{size}", "reports", *measured]


async def snapshot_row(size: int) -> list[str]:
    """Measures handing out a snapshot, which each change of the routes costs once for each gateway."""
    async with Cluster(USUAL, size).ledger() as ledger:

        async def hand_out(_: int) -> None:
            pickle.dumps(await ledger.watch(None))

        return [f"{size}", "snapshots", *await rate(hand_out, 1)]


async def booking_row(size: int, callers: int) -> list[str]:
    cluster, chance = Cluster(USUAL, size), random.Random(1)
    async with cluster.ledger() as ledger:

        async def book(number: int) -> None:
            start = NOW + timedelta(days=11, minutes=chance.randrange(70 * 1440))
            model = cluster.models[number % _MODELS].name
            await ledger.plane.services.bookings.book(
                ChangeContext(OPERATOR), BookingRequest(chance.choice(TENANTS), model, timedelta(hours=1), start)
            )

        return [f"{size}", "bookings", *await rate(book, callers)]


async def main() -> None:
    sizes = (1000, 100)
    print(f"One step, with {_BOOKINGS_A_DEVICE} bookings for each device: the median of {_STEPS}, in ms of CPU.")
    heading = ["devices", "bookings", *_DECIDING, "step", "range", f"pickling of {' / '.join(_CROSSING)}"]
    print_table(heading, [await step_row(case, size) for size in sizes for case in CASES])
    print(f"\nThe ledger by itself, with every write synced. A gateway reports {_REPORTS_A_SECOND} times a second.")
    rows = [await row(size) for row in (report_row, snapshot_row) for size in sizes]
    rows += [await booking_row(size, callers) for size in sizes for callers in (1, 32)]
    print_table(["devices", "calls", "callers", "a second", "a second of CPU"], rows)


if __name__ == "__main__":
    asyncio.run(main())
