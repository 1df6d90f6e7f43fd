"""This benchmark times a start and a month's report with 10 million requests in the ledger, and a start with none.

Run it with `python -m loadtest.restart`.
"""

import random
import statistics
import tempfile
import time
from datetime import timedelta
from pathlib import Path

from cluster.common.clock import utc_now
from cluster.common.paths import Paths
from cluster.control.registry import SCHEMA
from cluster.control.tenants import TenantCreated
from cluster.ledger.projection import Projection
from cluster.ledger.reader import Reader
from cluster.ledger.records import Change, Event
from cluster.ledger.stores import Folder
from cluster.protocol.records import UsageRecord, UsageShipped
from loadtest import harness

_REQUESTS = 10_000_000
_BATCH = 5_000
_DAYS = 30
_TENANTS, _KEYS, _MODELS = 50, 4, 5
_CONFIG = {"models": [{"name": "sim", "engine": "simulated"}]}


def fill(paths: Paths) -> None:
    """Writes the requests as the ledger would have, in the largest batches that a gateway ships. They take 3.3 GB."""
    reader, chance, now = (
        Reader(Folder(paths.ledger), Projection(SCHEMA, paths.projection)),
        random.Random(1),
        utc_now(),
    )

    def commit(*events: Event) -> None:
        reader.take(reader.log.append([Change(at=now, actor="benchmark", events=events)]))

    def run(day: int) -> UsageRecord:
        tenant, model = f"tenant-{chance.randrange(_TENANTS)}", f"model-{chance.randrange(_MODELS)}"
        return UsageRecord(
            id=f"{chance.getrandbits(144):036x}",
            at=now - timedelta(days=_DAYS - day),
            tenant=tenant,
            key=f"key-{chance.randrange(_KEYS)}-of-{tenant}",
            model=model,
            replica=f"{model}@gpu-0",
            tier="spot",
            input_tokens=500,
            output_tokens=200,
            nanos=90_000,
            outcome="completed",
        )

    commit(*(TenantCreated(tenant=f"tenant-{number}", prepaid=False) for number in range(_TENANTS)))
    batches = [tuple(run(day) for _ in range(_BATCH)) for day in range(_DAYS)]
    for first in range(0, _REQUESTS, _BATCH):
        commit(UsageShipped(journal="benchmark", first=first, runs=batches[first * _DAYS // _REQUESTS]))
    reader.projection.db.close()


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        empty, full = (Paths(Path(folder) / name, Path(folder)) for name in ("empty", "full"))
        fill(full)
        for name, paths in [("empty", empty), ("full", full)] * 2:
            began_s = time.perf_counter()
            with harness.slotbook(_CONFIG, state=paths.state) as server:
                print(f"{name}: ready in {time.perf_counter() - began_s:.1f} s", flush=True)
                for by in (["tenant", "model"], ["tenant", "key", "model", "day"]) if paths == full else ():
                    month = {"from": str((utc_now() - timedelta(days=_DAYS)).date()), "group_by": by}
                    answers = [server.operator.get("/usage", params=month).raise_for_status() for _ in range(5)]
                    report, took_s = answers[0].json(), [answer.elapsed.total_seconds() for answer in answers]
                    print(
                        f"  {report['requests']} requests by {', '.join(by)}, {len(report['groups'])} rows: median "
                        f"{statistics.median(took_s):.2f} s, slowest {max(took_s):.2f} s"
                    )


if __name__ == "__main__":
    main()
