"""This benchmark measures a reconcile step on a large cluster, and how many calls the one ledger can take.

A step is given in CPU time, so that other work on the machine does not count. The driver and the ledger of a deployed
cluster run in this process, with the pickling between them. Each poll of an owner or a cache, and each planned step,
costs a real call through Ray, though one actor takes them all.

Run it with `python -m loadtest.scale`.
"""

import argparse
import asyncio
import pickle
import random
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, chdir, contextmanager, nullcontext
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from itertools import count
from pathlib import Path
from typing import cast

from cluster.common.fence import Fenced
from cluster.common.paths import Paths
from cluster.common.ports import PortClaims
from cluster.common.units import GIB
from cluster.config.models import ModelConfig
from cluster.config.schema import Config
from cluster.control.bookings.records import LIVE_BOOKINGS, BookingMade, BookingStarted
from cluster.control.bookings.sale import BookingRequest
from cluster.control.plane.actor import Ledger
from cluster.control.registry import SCHEMA
from cluster.deploy import state_dir
from cluster.deploy.ray_head import embedded_head
from cluster.devices.fit import engine_spec
from cluster.devices.simulated import simulated_gpu
from cluster.ledger.log import Log
from cluster.ledger.records import Event
from cluster.ledger.stores import Folder
from cluster.models.actor import ModelCache
from cluster.protocol.actual_state import ActualState
from cluster.protocol.booking import Seat
from cluster.protocol.callers import OPERATOR, BootInfo, ChangeContext, sha256
from cluster.protocol.devices import Device, DeviceTelemetry
from cluster.protocol.engines import DeviceStatus, EngineStatus
from cluster.protocol.heartbeat import Heartbeat
from cluster.protocol.hosts import HostReport, HostToken
from cluster.protocol.models import CacheStatus, cache_key
from cluster.protocol.reconcile import ReconcileStatus, ReplicaLoad
from cluster.protocol.records import UsageRecord, UsageShipped
from cluster.protocol.verification import CheckResults
from cluster.reconcile.clients import ActorClients
from cluster.reconcile.loop import Reconciler
from cluster.runtime.owner import RuntimeOwner
from loadtest.decisions import NOW, TENANTS, tenants, write
from loadtest.processes import across_processes, crossed
from loadtest.tables import print_table

_GPUS_A_NODE = 8
_BOOKINGS_A_DEVICE = 10
_MODELS = 20
_SIZES = (1000, 100)
_FIRST_STEPS, _STEPS = 3, 20
_TRIAL_S = 3
_REPORTS_A_SECOND = 4
_SHIP_EVERY = 5 * _REPORTS_A_SECOND
_RUNS_A_SHIPMENT = 50
_CHANGES = ("nothing", "every reading and load", "those, an engine and a booking", "the engine restarts too")
_HOSTS = 200

RayCall = Callable[..., Awaitable[None]]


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
        self.case, self.now = case, NOW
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
        since, specs = NOW - timedelta(hours=2), (engine_spec(m, None, (d,), 0) for d, m in self.model_on.items())
        self.engines = {
            spec.devices[0]: EngineStatus(spec, "ready", since, since, 20 * GIB, 1, 4242, "/run", build="1", start_s=10)
            for spec in specs
            if case.engines
        }

    def observed(self) -> ActualState:
        held = {(device.node, self.model_on[device].name) for device in self.devices}
        is_short = self.case.queues or not self.engines  # Any node may then get the next engine.
        caches = {
            node: {
                cache_key(m): CacheStatus(m, True, fetched=True, held=is_short or (node, m.name) in held)
                for m in self.models
            }
            for node in dict.fromkeys(device.node for device in self.devices)
        }
        return crossed(ActualState(tuple(map(self.status, self.devices)), caches))

    def status(self, device: Device, turn: int = 0) -> DeviceStatus:
        """Returns what the device's owner reports. The reading depends on the turn."""
        reading = DeviceTelemetry(20 * GIB, 80, 60, 300.0 + turn, {4242: 20 * GIB})
        is_booked = self.case.seats[int(device.id.removeprefix("gpu-")) % 10] != 0
        engines = (self.engines[device],) if self.engines else ()
        return DeviceStatus(device, reading=reading, engines=engines, booked=is_booked)

    def reports(self, turn: int = 0) -> list[Heartbeat]:
        waiting_s = {model.name: 5.0 + turn / 1000 for model in self.models if self.case.queues}
        loads: dict[str, dict[str, ReplicaLoad]] = defaultdict(dict)
        for number, (device, engine) in enumerate(self.engines.items()):
            busy = ReplicaLoad(engine.generation, 1 + turn % 3, gateway=device.node, silent_s=turn / 10**6)
            # Every other replica is idle, though never for long enough to be evicted.
            load = busy if number % 2 else replace(busy, running=0, idle_s=(number + turn) / 5 % 4)
            loads[device.node][engine.spec.id] = replace(load, checks=CheckResults("passed", "passed"))
        return [Heartbeat(node, loads=its_loads, waiting_s=waiting_s) for node, its_loads in loads.items()]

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
            ledger = Ledger(config, paths, BootInfo("benchmark"), lambda: self.now)
            await ledger.close()  # Its own timer runs on real time.
            for report in self.reports():
                await ledger.report(report)
            await ledger.observe(self.observed(), ReconcileStatus())
            with state_dir.run_folder(paths):
                ledger.plane.is_deployed = True
                yield ledger


@dataclass
class Actor:
    """Stands for an owner or a cache. It obeys no step, so every plan has the same work to do."""

    call: RayCall
    read: Callable[[], bytes]
    changed: asyncio.Future[None] | None = None

    async def report(self, *arguments: object) -> object:
        await self.call(*arguments)
        return pickle.loads(self.read())

    def until_changed(self) -> asyncio.Future[None]:
        self._watching, self.changed = asyncio.ensure_future(self.call()), asyncio.Future()
        return self.changed

    def __getattr__(self, method: str) -> RayCall:
        return self.call


class Reports:
    """Has the actors' reports ready, each pickled apart."""

    def __init__(self, cluster: Cluster, call: RayCall) -> None:
        self._cluster = cluster
        caches = {node: pickle.dumps(cache) for node, cache in cluster.observed().caches.items()}
        self._owners = {device: Actor(call, partial(self._read, device.id)) for device in cluster.devices}
        self.clients = ActorClients(
            {device: cast(RuntimeOwner, owner) for device, owner in self._owners.items()},
            {node: cast(ModelCache, Actor(call, partial(caches.__getitem__, node))) for node in caches},
        )

    def prepare(self, turn: int, *, changes: bool, restarts: bool) -> None:
        """Has every reading follow the turn, and with `changes` one engine too."""
        cluster = self._cluster
        device = cluster.devices[turn * 37 % len(cluster.devices)]
        if changes and (engine := cluster.engines.get(device)):
            cluster.engines[device] = replace(engine, pid=turn, generation=engine.generation + restarts)
            if changed := self._owners[device].changed:
                changed.set_result(None)
        self._pickled = {device.id: pickle.dumps(cluster.status(device, turn)) for device in cluster.devices}

    def _read(self, device_id: str) -> bytes:
        return self._pickled[device_id]


async def step_ms(ledger: Ledger, reconciler: Reconciler, prepare: Callable[[int], Awaitable[None]]) -> float:
    """Returns the mean time of a step, until its calls have ended. The first ones, which send all, do not count."""
    spent, position = [], None
    for turn in range(_FIRST_STEPS + _STEPS):
        await prepare(turn)
        await asyncio.sleep(0)
        others, began_s = asyncio.all_tasks(), time.process_time()
        await reconciler.step()
        await asyncio.gather(*(asyncio.all_tasks() - others if not reconciler.actual.hosts else ()))  # No host answers.
        pickle.dumps(for_gateways := ledger.plane.publisher.log.since(position))
        spent.append(1000 * (time.process_time() - began_s))
        position = for_gateways.position
    return statistics.mean(spent[_FIRST_STEPS:])


async def cluster_ms(case: Case, size: int, call: RayCall) -> list[float]:
    """Returns the time of a step for each of `_CHANGES`."""
    reports = Reports(cluster := Cluster(case, size), call)
    async with cluster.ledger() as ledger:

        async def prepare(level: int, turn: int) -> None:
            turn = level and level * 1000 + turn
            cluster.now += timedelta(seconds=0.2)
            reports.prepare(turn, changes=level > 1, restarts=level > 2)
            for report in cluster.reports(turn):
                await ledger.report(crossed(report))
            if level > 1:
                booking = ledger.plane.state[LIVE_BOOKINGS][f"{cluster.devices[0].id}-0"]
                ledger.plane.state[LIVE_BOOKINGS].put(booking.id, booking.extended(timedelta(seconds=1)))
                ledger.plane.publish()  # The write of such a change would do this.

        reconciler = Reconciler(across_processes(ledger), reports.clients)
        return [await step_ms(ledger, reconciler, partial(prepare, level)) for level in range(len(_CHANGES))]


async def hosts_ms(count: int, call: RayCall) -> float:
    """Returns the time of a step with this many hosts, which know of every model and run none."""
    cluster = Cluster(USUAL, 0)
    clients = ActorClients(caches={"head": cast(ModelCache, Actor(call, partial(pickle.dumps, {})))})
    cache = {cache_key(model): CacheStatus(model, inspected=True) for model in cluster.models}
    async with cluster.ledger() as ledger:
        await ledger.report(Heartbeat("gateway", node="head"))
        for name in (f"host-{number}" for number in range(count)):
            added = await ledger.services.hosts.add(ChangeContext(OPERATOR), name, trusted=True)
            admission = await ledger.tunnels.admit(sha256(HostToken.parse(added.token or "").secret), name, "gateway")
            await ledger.tunnels.report(admission.tunnel, HostReport((DeviceStatus(simulated_gpu(name, "0")),), cache))
        return await step_ms(ledger, Reconciler(across_processes(ledger), clients), lambda _: asyncio.sleep(0))


class Listener(Fenced):
    async def hear(self, *arguments: object) -> None:
        """Takes any call, and does nothing."""


@contextmanager
def ray_call() -> Iterator[RayCall]:
    with tempfile.TemporaryDirectory() as folder, chdir(folder), PortClaims() as claims:  # Ray changes the folder too.
        paths = Paths(Path(folder), Path(folder))
        with state_dir.run_folder(paths), embedded_head(paths, 0, claims, gpus=0):
            from cluster.deploy import actors  # Ray may be imported only once its settings are in place.

            yield actors.start(Listener, "listener", paths).hear


async def only_pickled(*arguments: object) -> None:
    pickle.dumps(arguments)


def beside_a_tenth(ms: float, tenth_ms: float) -> str:
    return f"{ms:.1f} / {tenth_ms:.1f} = {ms / tenth_ms:.1f}"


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


def _runs(number: int) -> tuple[UsageRecord, ...]:
    fields = {"id": "r", "at": NOW, "key": "k", "model": "model-0", "replica": "r", "tier": "spot", "nanos": 100}
    fields |= {"input_tokens": 300, "output_tokens": 100, "outcome": "completed"}
    return tuple(UsageRecord.model_validate(fields | {"tenant": TENANTS[n % 10]}) for n in range(number))


async def recording_us(runs_a_shipment: int) -> float:
    """Returns the CPU time that the ledger takes for each run that it is sent, from unpickling to the synced write."""
    runs, spent_s = _runs(runs_a_shipment), []
    async with Cluster(USUAL, _SIZES[-1]).ledger() as ledger:
        for turn in range(_STEPS):
            usage = UsageShipped(journal="gateway", first=turn * len(runs), runs=runs)
            sent, began_s = pickle.dumps(Heartbeat("gateway", usage=usage)), time.process_time()
            reply = await ledger.report(pickle.loads(sent))
            spent_s.append(time.process_time() - began_s)
            assert reply and reply.recorded
    return 1e6 * statistics.median(spent_s) / len(runs)


async def report_row(size: int) -> list[str]:
    """Measures heartbeats from a gateway on each node, which also waits for snapshots.

    Pickling counts on both sides.
    """
    cluster, shipped = Cluster(USUAL, size), count(0, _RUNS_A_SHIPMENT)
    reports = cluster.reports()
    runs = _runs(_RUNS_A_SHIPMENT)
    async with cluster.ledger() as ledger:

        async def send(number: int) -> None:
            report = reports[number % len(reports)]
            if number % _SHIP_EVERY == 0:
                usage = UsageShipped(journal=report.gateway, first=next(shipped), runs=runs)
                report = replace(report, usage=usage)
            await ledger.report(crossed(report))

        async def watch() -> None:
            seen = position = None
            while True:
                if changes := await ledger.watch_changes(seen, position):
                    seen, position = changes.version, changes.page.position

        watchers = [asyncio.create_task(watch()) for _ in reports]
        measured = await rate(send, len(reports))
        for watcher in watchers:
            watcher.cancel()
        return [f"{size}", "reports", *measured]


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


async def print_steps(call: RayCall) -> None:
    print(f"One step in ms of CPU, the mean of {_STEPS}: at {_SIZES[0]} devices / at {_SIZES[1]} = their ratio.")
    rows = [[one.name, *map(beside_a_tenth, *[await cluster_ms(one, size, call) for size in _SIZES])] for one in CASES]
    print_table([f"{_BOOKINGS_A_DEVICE} bookings a device", *(f"what changes: {what}" for what in _CHANGES)], rows)
    hosts = [await hosts_ms(count, call) for count in (_HOSTS, _HOSTS // 10)]
    print(f"With {_HOSTS} idle hosts: {beside_a_tenth(*hosts)}")


async def print_rates() -> None:
    print(f"\nThe ledger by itself, with every write synced. A gateway reports {_REPORTS_A_SECOND} times a second.")
    rows = [await report_row(size) for size in _SIZES]
    rows += [await booking_row(size, callers) for size in _SIZES for callers in (1, 32)]
    print_table(["devices", "calls", "callers", "a second", "a second of CPU"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-ray", action="store_true", help="leave out what Ray takes for each call")
    with nullcontext(only_pickled) if parser.parse_args().no_ray else ray_call() as call:
        asyncio.run(print_steps(call))
    asyncio.run(print_rates())


if __name__ == "__main__":
    main()
