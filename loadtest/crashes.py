"""SIGKILL of the ledger, the gateway or all of Slotbook, at random points under load. Nothing answered may be lost."""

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

_LIVES = 5
_KILLS_IN_A_LIFE = ["ray::Ledger"] * 7 + ["ray::ServeReplica"] * 2
"""Each life ends with one more, of `slotbook up` itself."""
_CONFIG = {
    "prices": {"gpu_hour": "2"},
    "models": [{"name": "sim", "engine": "simulated", "prices": {"input_mtok": "1", "output_mtok": "2"}}],
}


@dataclass
class Heard:
    answers: int = 0
    asked: int = 0
    bookings: set[str] = field(default_factory=set)
    cancelled: set[str] = field(default_factory=set)
    credits: int = 0


def main() -> None:
    heard, kills, chance, hours = Heard(), Counter[str](), random.Random(4), itertools.count(1)

    def chat(server: harness.Slotbook, client: httpx.Client) -> None:
        heard.asked += 1
        client.post("/completions", json={"model": "sim", "prompt": "Hi", "max_tokens": 2}).raise_for_status()
        heard.answers += 1

    def book(server: harness.Slotbook, client: httpx.Client) -> None:
        start = utc_now() + timedelta(minutes=10 * (number := next(hours)) + 60)
        body = {"model": "sim", "duration": "1m", "start": start.isoformat(), "tenant": "bench"}
        heard.bookings.add(booking := server.operator.post("/bookings", json=body).raise_for_status().json()["id"])
        if number % 2:
            server.operator.delete(f"/bookings/{booking}").raise_for_status()
            heard.cancelled.add(booking)
        server.operator.post("/tenants/bench/credits", json={"amount": "1"}).raise_for_status()
        heard.credits += 1

    with tempfile.TemporaryDirectory() as folder:
        for _ in range(_LIVES):
            with harness.slotbook(_CONFIG, "--simulate=2", state=Path(folder)) as server:
                over = threading.Event()
                clients = [threading.Thread(target=_repeat, args=(work, server, over)) for work in (chat, book)]
                for client in clients:
                    client.start()
                try:
                    for title in [*chance.sample(_KILLS_IN_A_LIFE, len(_KILLS_IN_A_LIFE)), None]:
                        _until_both_progress(heard)
                        time.sleep(chance.random())
                        family = server.process.children(recursive=True)
                        next(
                            p for p in family if p.name().startswith(title[:15])
                        ).kill() if title else server.process.kill()
                        kills[title or "slotbook up"] += 1
                        time.sleep(0.3)
                    psutil.wait_procs(family, 60)
                finally:
                    over.set()
                    for client in clients:
                        client.join()
        with harness.slotbook(_CONFIG, "--simulate=2", state=Path(folder)) as server:
            print(f"Killed {dict(kills)}")
            _compare(heard, server.operator)


def _repeat(
    work: Callable[[harness.Slotbook, httpx.Client], None], server: harness.Slotbook, over: threading.Event
) -> None:
    with harness.client(server.url, server.key) as client:
        while not over.wait(0.02):
            with suppress(httpx.HTTPError):
                work(server, client)


def _until_both_progress(heard: Heard) -> None:
    answers, credits, deadline = heard.answers, heard.credits, time.monotonic() + 120
    while heard.answers == answers or heard.credits == credits:
        if time.monotonic() > deadline:
            raise SystemExit("Slotbook did not recover.")
        time.sleep(0.05)


def _compare(heard: Heard, operator: httpx.Client) -> None:
    states = {name: operator.get(f"/bookings/{name}").json().get("state") for name in heard.bookings}
    lost = [name for name, state in states.items() if not state or (name in heard.cancelled and state != "cancelled")]
    accounts = {account["account"]: account["nanos"] for account in operator.get("/accounts").json()["data"]}
    billed, credits = operator.get("/usage").json()["requests"], -accounts["credit"] // 10**9 - harness.CREDIT
    print(f"{len(heard.bookings)} bookings and {len(heard.cancelled)} cancellations acknowledged, {len(lost)} lost")
    print(f"{heard.credits} credits acknowledged, {credits} kept; {heard.answers} requests answered, {billed} billed")
    if lost or credits < heard.credits or not heard.answers <= billed <= heard.asked or sum(accounts.values()):
        raise SystemExit("Something acknowledged was lost.")


if __name__ == "__main__":
    main()
