"""Measures the longest gap that each large request or answer causes in another tenant's stream.

Run it with `python -m loadtest.stalls [PATTERN]`, where the pattern selects cases by name. Without one it runs them
all, and then measures the memory that many large waiting requests take.
"""

import asyncio
import re
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path
from statistics import median

import aiohttp
import psutil

from cluster.common.clock import utc_now
from cluster.common.paths import Paths
from cluster.common.units import MIB
from loadtest import harness
from loadtest.stalls import cases, large_ledger
from loadtest.stalls.cases import Case
from loadtest.tables import print_table

_STEP_MS = 5
_REPEATS = 3
_WAITING = 200
_STREAMED = harness.Simulated("streamed", 1, f"--step-ms {_STEP_MS} --sequence-ms 0", context=1_000_000)


@contextmanager
def _other_tenants_stream(server: harness.Slotbook) -> Iterator[list[float]]:
    """Keeps a fast stream open, and yields the growing list of the times at which its tokens came."""

    def listen() -> None:
        body = {"model": _STREAMED.name, "prompt": "Hi", "max_tokens": 300_000, "stream": True}
        with harness.client(server.url, key) as client, client.stream("POST", "/completions", json=body) as answer:
            for _ in answer.iter_raw():
                times_s.append(time.monotonic())
                if leaving.is_set():
                    return

    times_s: list[float] = []
    key, leaving = server.tenant("listener"), threading.Event()
    (listening := threading.Thread(target=listen)).start()
    try:
        harness.wait_until(lambda: len(times_s) > 100)
        yield times_s
    finally:
        leaving.set()
        listening.join()


async def _send(session: aiohttp.ClientSession, case: Case) -> tuple[int, int]:
    """Returns the status and the size of the answer."""
    async with session.request("POST" if case.body else "GET", case.path, data=case.body) as answer:
        return answer.status, sum([len(data) async for data in answer.content.iter_any()])


async def _measure(session: aiohttp.ClientSession, case: Case | None, times_s: list[float]) -> list[str]:
    """Returns the table's row for one case. Without a case it only waits, which shows the machine's own noise."""
    stalls_ms, size = [], 0
    for _ in range(_REPEATS):
        first = len(times_s) - 1
        status, size = await (_send(session, case) if case else asyncio.sleep(1, (0, 0)))
        if case and status != case.status:
            raise SystemExit(f"{case.name} got HTTP {status}.")
        await asyncio.sleep(0.3)
        gaps_s = [later - earlier for earlier, later in pairwise([*times_s[first:], time.monotonic()])]
        stalls_ms.append(1000 * max(gaps_s) - _STEP_MS)
    name, sent = (case.name, len(case.body or b"")) if case else ("Nothing", 0)
    return [name, f"{sent / MIB:.1f}", f"{size / MIB:.1f}", f"{median(stalls_ms):.0f}", f"{max(stalls_ms):.0f}"]


async def _pile_up(session: aiohttp.ClientSession, server: harness.Slotbook) -> None:
    """Sends many large requests to a provider that never answers, and prints how much memory they take."""

    def memory() -> int:
        total = 0
        for process in server.process.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                total += process.memory_info().rss
        return total

    before, case = memory(), cases.waiting_request()
    ended, waiting = await asyncio.wait(
        [asyncio.create_task(_send(session, case)) for _ in range(_WAITING)], timeout=20
    )
    statuses = Counter(repr(task.exception()) if task.exception() else task.result()[0] for task in ended)
    grown = (memory() - before) / MIB
    print(f"\nOf {_WAITING} bodies of 8 MB, {len(waiting)} wait and take {grown:.0f} MiB. The rest: {dict(statuses)}")
    for task in waiting:
        task.cancel()


async def _run(server: harness.Slotbook, pattern: str) -> None:
    def session(key: str) -> aiohttp.ClientSession:
        headers = {"authorization": key, "content-type": "application/json"}
        return aiohttp.ClientSession(server.url, headers=headers, connector=aiohttp.TCPConnector(limit=0))

    of_tenants = [*cases.large_requests(), *cases.large_answers()]
    of_operators = [Case(f"GET {route}", route) for route in large_ledger.routes(utc_now())]
    async with session(f"Bearer {server.key}") as tenant, session(server.operator.headers["authorization"]) as operator:
        with _other_tenants_stream(server) as times_s:
            rows = [await _measure(tenant, None, times_s)]
            for client, all_cases in ((tenant, of_tenants), (operator, of_operators)):
                rows += [await _measure(client, case, times_s) for case in all_cases if re.search(pattern, case.name)]
        print_table(["request", "sent, MiB", "answer, MiB", "stall, median ms", "worst ms"], rows)
        if not pattern:
            await _pile_up(tenant, server)


def main(pattern: str = "") -> None:
    port = harness.free_port()
    tasks = dict.fromkeys(("quick", "logprobs", "echo", "silent"), "generate") | {"floats": "embed", "base64": "embed"}
    models = [
        {"name": name, "task": task, "providers": [{"url": f"http://127.0.0.1:{port}/{name}"}]}
        for name, task in tasks.items()
    ]
    with tempfile.TemporaryDirectory() as state:
        large_ledger.fill(Paths.find(Path(state)), utc_now(), _STREAMED.name)
        with (
            harness.serving([sys.executable, "-m", "loadtest.stalls.provider", str(port)], port, "/quick/models"),
            harness.slotbook({"models": [_STREAMED.config(), *models]}, state=Path(state)) as server,
        ):
            server.wait_for_profiles()
            asyncio.run(_run(server, pattern))


if __name__ == "__main__":
    main(*sys.argv[1:])
