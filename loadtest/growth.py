"""This benchmark times a new head after a year of 10 million runs and after a tenth of it, and measures compaction.

Run it with `python -m loadtest.growth`. Every record goes through the real log, projection and compaction. To keep that
to minutes, the year is written in 100 records a day, whose usage records each count ten runs, as they do past a
retention. Its last block is real: 999 records of single runs, which is the most that a new head ever replays.

The second part has nothing synthesised but its clock. It is one block at 100 requests a second.
"""

import argparse
import asyncio
import random
import shutil
import tempfile
import time
from collections import deque
from collections.abc import Awaitable
from datetime import datetime, timedelta
from pathlib import Path

from cluster.common.clock import utc_now
from cluster.common.paths import Paths
from cluster.config.schema import Config, LedgerConfig
from cluster.control.common.service import LEDGER
from cluster.control.plane.actor import Ledger
from cluster.control.registry import SCHEMA
from cluster.control.tenants import TenantCreated
from cluster.ledger import segments
from cluster.ledger.compaction import Compactor
from cluster.ledger.log import Log
from cluster.ledger.projection import Projection
from cluster.ledger.reader import Reader
from cluster.ledger.records import Change, Event, StillServing
from cluster.ledger.stores import Folder
from cluster.protocol.callers import BootInfo
from cluster.protocol.records import UsageRecord, UsageShipped
from loadtest import harness

_RUNS, _DAYS, _RECORDS_A_DAY, _COUNT = 10_000_000, 365, 100, 10
_TENANTS, _KEYS, _MODELS = 50, 4, 5
_SHIPPED_EVERY = timedelta(seconds=5)
_CONFIG = {"models": [{"name": "sim", "engine": "simulated"}]}
_SOON = LedgerConfig(delete_delay=timedelta(seconds=1))


class Traffic:
    """Writes usage to a log as the ledger would have, from some time in the past on."""

    def __init__(self, paths: Paths, began: datetime) -> None:
        self.reader = Reader(Folder(paths.ledger), Projection(SCHEMA, paths.projection))
        self._chance, self._at, self._shipped = random.Random(1), began, 0
        self._commit(*(TenantCreated(tenant=f"tenant-{number}", prepaid=False) for number in range(_TENANTS)))

    def ship(self, runs: int, every: timedelta, count: int = 1) -> None:
        self._at += every
        batch = tuple(self._run(every, count) for _ in range(runs))
        self._commit(UsageShipped(journal="benchmark", first=self._shipped, runs=batch))
        self._shipped += runs

    def compact(self) -> None:
        for later in (timedelta(minutes=-1), timedelta(0)):
            deque(Compactor(self.reader, ()).work(_SOON, utc_now() + later), maxlen=0)

    def _commit(self, *events: Event) -> None:
        self.reader.take(self.reader.log.append([Change(at=self._at, actor="benchmark", events=events)]))

    def _run(self, within: timedelta, count: int) -> UsageRecord:
        chance = self._chance
        tenant, model = f"tenant-{chance.randrange(_TENANTS)}", f"model-{chance.randrange(_MODELS)}"
        prompt, answer = count * chance.randrange(2000), count * chance.randrange(500)
        return UsageRecord(
            id=f"{chance.getrandbits(144):036x}",
            at=self._at - within * chance.random(),
            tenant=tenant,
            key=f"key-{chance.randrange(_KEYS)}-of-{tenant}",
            model=model,
            replica=f"{model}@gpu-0",
            tier="spot",
            input_tokens=prompt,
            output_tokens=answer,
            nanos=100 * prompt + 200 * answer,
            busy_ms=chance.randrange(2000),
            outcome="completed",
            count=count,
        )


def size_of(folder: Path) -> str:
    sizes = [file.stat().st_size for file in folder.rglob("*") if file.is_file()]
    return f"{len(sizes)} files, {sum(sizes) / 1e6:.1f} MB"


def age(paths: Paths, share: float) -> None:
    """Writes this share of the year, and leaves only its log."""
    records = max(segments.SIZE, round(share * _DAYS * _RECORDS_A_DAY / segments.SIZE + 0.4) * segments.SIZE)
    each, rest = divmod(round(share * _RUNS / _COUNT), records)
    traffic = Traffic(paths, utc_now() - timedelta(days=share * _DAYS + 1))
    for number in range(records):
        traffic.ship(each + (number < rest), timedelta(days=share * _DAYS) / records, _COUNT)
    traffic.compact()
    for _ in range(segments.SIZE - 1):
        traffic.ship(2, _SHIPPED_EVERY)
    traffic.reader.projection.db.close()
    print(f"{share * _RUNS:,.0f} runs: the log has {size_of(paths.ledger)}, the projection {size_of(paths.projection)}")
    shutil.rmtree(paths.projection)


async def open_ledger(paths: Paths) -> Ledger:
    began_s = time.process_time()
    ledger = Ledger(Config(), paths, BootInfo("benchmark", None))
    await ledger.close()  # Its own loops would add records.
    state_s = time.process_time()
    await ledger.upkeep.load_history()
    history_s = time.process_time() - state_s
    print(f"  The ledger alone: {state_s - began_s:.2f} s of CPU to serve, {history_s:.2f} s more for history")
    return ledger


def start_head(paths: Paths) -> None:
    shutil.rmtree(paths.projection)
    began_s = time.perf_counter()
    with harness.slotbook(_CONFIG, state=paths.state) as server, harness.client(server.url, server.key) as tenant:
        chat = {"model": "sim", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
        tenant.post("/chat/completions", json=chat).raise_for_status()
        served_s = time.perf_counter() - began_s
        while (report := server.operator.get("/usage", params={"from": "2000-01-01"})).status_code == 503:
            time.sleep(0.1)
        runs, reported_s = report.raise_for_status().json()["requests"], time.perf_counter() - began_s
        print(f"  `up`: a chat after {served_s:.1f} s, a report of {runs:,} runs after {reported_s:.1f} s")


async def watch(ledger: Ledger, what: str, work: Awaitable[None], folder: Path) -> None:
    """Says what some compaction costs, and how long the ledger's changes take meanwhile."""
    task, began_s, took_s = asyncio.ensure_future(work), time.process_time(), []
    while not task.done():
        asked_s = time.perf_counter()
        await ledger.plane.commit(LEDGER, lambda state, now: [StillServing()])
        took_s.append(time.perf_counter() - asked_s)
        await asyncio.wait([task], timeout=1)
    assert not ledger.plane.upkeep_fault, ledger.plane.upkeep_fault
    cpu_s, slowest_ms = time.process_time() - began_s, 1000 * max(took_s)
    print(f"  {what}: {size_of(folder)}, {cpu_s:.1f} s of CPU; the slowest change took {slowest_ms:.0f} ms")


async def busy_block(paths: Paths, rate: int) -> None:
    traffic = Traffic(paths, utc_now() - timedelta(days=3))
    for _ in range(segments.SIZE):
        traffic.ship(rate * _SHIPPED_EVERY.seconds, _SHIPPED_EVERY)
    traffic.reader.projection.db.close()
    print(f"One block at {rate} requests a second, of which a day has 17.28: {size_of(paths.ledger)}")
    began_s, state = time.process_time(), SCHEMA.new_state()
    for change in (change for record in Log(Folder(paths.ledger), SCHEMA).replay() for change in record.changes):
        state.apply(change)
    print(f"  Replaying it without history, as a new head may have to: {time.process_time() - began_s:.1f} s of CPU")
    ledger = Ledger(Config(), paths, BootInfo("benchmark", None))
    await ledger.close()
    await watch(ledger, "Packed", ledger.upkeep.compact(), folder := paths.ledger / segments.FOLDER)
    ledger.plane.config = Config(ledger=_SOON.model_copy(update={"keep_runs_for": timedelta(days=1)}))
    ledger.plane.clock = lambda: utc_now() + timedelta(minutes=1)
    await watch(ledger, "Summed", ledger.upkeep.compact(), folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1, help="multiplies every size")
    parser.add_argument("--no-ray", action="store_true", help="time only the ledger, and not `slotbook up`")
    options = parser.parse_args()
    for share in (options.scale / 10, options.scale):
        with tempfile.TemporaryDirectory() as folder:
            age(paths := Paths(Path(folder) / "state", Path(folder)), share)
            asyncio.run(open_ledger(paths)).plane.db.close()
            if not options.no_ray:
                start_head(paths)
            asyncio.run(busy_block(Paths(Path(folder) / "busy", Path(folder)), max(1, round(100 * share))))


if __name__ == "__main__":
    main()
