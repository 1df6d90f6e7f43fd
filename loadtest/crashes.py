"""Checks that nothing acknowledged is lost when the ledger, the gateway or all of Slotbook gets SIGKILL under load.

Run it with `python -m loadtest.crashes`. It kills at seeded random moments, and fails if anything is missing.
"""

import itertools
import random
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path

import httpx
import psutil

from cluster.common.clock import utc_now
from loadtest import harness

_STARTS = 5
_KILLS_PER_START = ["ray::Ledger"] * 7 + ["ray::ServeReplica"] * 2
"""The processes that are killed after each start. A last kill, of `slotbook up` itself, follows them."""
_CONFIG = {
    "prices": {"gpu_hour": "2"},
    "models": [{"name": "sim", "engine": "simulated", "prices": {"input_mtok": "1", "output_mtok": "2"}}],
}


@dataclass
class Acknowledged:
    """What the clients were told had been done, and how many requests they sent."""

    answers: int = 0
    sent: int = 0
    bookings: set[str] = field(default_factory=set)
    cancelled: set[str] = field(default_factory=set)
    credits: int = 0


def main() -> None:
    acked, kills, rng, hours = Acknowledged(), Counter[str](), random.Random(4), itertools.count(1)

    def chat(server: harness.Slotbook, client: httpx.Client) -> None:
        acked.sent += 1
        client.post("/completions", json={"model": "sim", "prompt": "Hi", "max_tokens": 2}).raise_for_status()
        acked.answers += 1

    def book(server: harness.Slotbook, client: httpx.Client) -> None:
        start = utc_now() + timedelta(minutes=10 * (number := next(hours)) + 60)
        body = {"model": "sim", "duration": "1m", "start": start.isoformat(), "tenant": "bench"}
        acked.bookings.add(booking := server.operator.post("/bookings", json=body).raise_for_status().json()["id"])
        if number % 2:
            server.operator.delete(f"/bookings/{booking}").raise_for_status()
            acked.cancelled.add(booking)
        server.operator.post("/tenants/bench/credits", json={"amount": "1"}).raise_for_status()
        acked.credits += 1

    with tempfile.TemporaryDirectory() as folder:
        for _ in range(_STARTS):
            with harness.slotbook(_CONFIG, "--simulate=2", state=Path(folder)) as server:
                stop = threading.Event()
                clients = [threading.Thread(target=_repeat, args=(work, server, stop)) for work in (chat, book)]
                for client in clients:
                    client.start()
                try:
                    for title in [*rng.sample(_KILLS_PER_START, len(_KILLS_PER_START)), None]:
                        _until_both_progress(acked)
                        time.sleep(rng.random())
                        children = server.process.children(recursive=True)
                        # Linux cuts a process's name at 15 characters.
                        named = (p for p in children if title and p.name().startswith(title[:15]))
                        (next(named) if title else server.process).kill()
                        kills[title or "slotbook up"] += 1
                        time.sleep(0.3)
                    psutil.wait_procs(children, 60)
                finally:
                    stop.set()
                    for client in clients:
                        client.join()
        with harness.slotbook(_CONFIG, "--simulate=2", state=Path(folder)) as server:
            print(f"Killed {dict(kills)}")
            _compare(acked, server.operator)


def _repeat(
    work: Callable[[harness.Slotbook, httpx.Client], None], server: harness.Slotbook, stop: threading.Event
) -> None:
    with harness.client(server.url, server.key) as client:
        while not stop.wait(0.02):
            with suppress(httpx.HTTPError):
                work(server, client)


def _until_both_progress(acked: Acknowledged) -> None:
    """Waits until both clients have had another success, which shows that Slotbook has recovered."""
    answers, credits, deadline = acked.answers, acked.credits, time.monotonic() + 120
    while acked.answers == answers or acked.credits == credits:
        if time.monotonic() > deadline:
            raise SystemExit("Slotbook did not recover.")
        time.sleep(0.05)


def _compare(acked: Acknowledged, operator: httpx.Client) -> None:
    states = {name: operator.get(f"/bookings/{name}").json().get("state") for name in acked.bookings}
    lost = [name for name, state in states.items() if not state or (name in acked.cancelled and state != "cancelled")]
    accounts = {account["account"]: account["nanos"] for account in operator.get("/accounts").json()["data"]}
    billed, credits = operator.get("/usage").json()["requests"], -accounts["credit"] // 10**9 - harness.CREDIT
    print(f"{len(acked.bookings)} bookings and {len(acked.cancelled)} cancellations acknowledged, {len(lost)} lost")
    print(f"{acked.credits} credits acknowledged, {credits} kept; {acked.answers} requests answered, {billed} billed")
    if lost or credits < acked.credits or not acked.answers <= billed <= acked.sent or sum(accounts.values()):
        raise SystemExit("Something acknowledged was lost.")


if __name__ == "__main__":
    main()
