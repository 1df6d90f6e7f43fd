"""The load that runs throughout: locust's requests, and a thread that books, cancels and adds credit."""

import json
import os
import random
import subprocess
import threading
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import TypeVar

from cluster.common.clock import utc_now
from loadtest.chaos.client import BOOKER, CallFailed
from loadtest.chaos.deployment import BOOKED, HOSTED, LONG_BOOKING, SHARED, ChaosDeployment
from loadtest.chaos.history import HANGING_S, SentRequest
from loadtest.chaos.hosts import HOST_GPU
from loadtest.harness import wait_until
from loadtest.ray_cluster import BIN, Node

T = TypeVar("T")

_USERS = 7
HOURS = 6
"""Bookings start within so few hours that the booker is often refused for lack of capacity."""


@contextmanager
def locust(deployment: ChaosDeployment) -> Iterator[None]:
    """Runs locust during the block, and then adds its requests to the history."""
    keys, notes = deployment.client.keys, deployment.ray.folder / "requests.jsonl"
    environment = {
        **{"LOCUST_SPOT_KEY": keys["spot"], "LOCUST_SEAT_KEY": keys["seat"], "CHAOS_BOOKED_KEY": keys["gpu"]},
        **{"CHAOS_BOOKED_MODEL": BOOKED, "CHAOS_NOTES": str(notes)},
        **{"CHAOS_HOSTED_MODEL": HOSTED, "CHAOS_HOSTED_KEY": keys[HOSTED]},
        "CHAOS_URLS": " ".join(node.url for node in deployment.ray.nodes),
    }
    command = [
        *(str(BIN / "locust"), "-f", str(Path(__file__).with_name("users.py")), "--headless", "--only-summary"),
        *(f"--host={deployment.ray.head.url}", f"--users={_USERS}", f"--spawn-rate={_USERS}", f"--model={SHARED}"),
        *("--answer-tokens=30", f"--stop-timeout={HANGING_S}"),
    ]
    with (deployment.ray.folder / "locust.log").open("w") as log:
        process = subprocess.Popen(
            command, env=os.environ | environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )
    wait_until(lambda: process.poll() is not None or (notes.exists() and notes.stat().st_size))
    yield
    if process.poll() is not None:
        raise SystemExit("Locust ended early. Its log says why.")
    process.terminate()
    process.wait()
    last_notes = {note[0]: SentRequest(*note) for note in map(json.loads, notes.read_text().splitlines())}
    deployment.client.history.requests += last_notes.values()


class Booker:
    """Books, cancels and adds credit on a thread, through nodes chosen at random."""

    def __init__(self, deployment: ChaosDeployment, seed: int) -> None:
        self._client, self._nodes, self._chance = deployment.client, deployment.ray.nodes, random.Random(seed)
        self._first_hour = utc_now() + LONG_BOOKING + timedelta(hours=1)
        self._live: list[str] = []
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._work, daemon=True)

    def __enter__(self) -> None:
        self._thread.start()

    def __exit__(self, error: object, *_: object) -> None:
        self._stop.set()
        if not error:
            self._thread.join()

    def _work(self) -> None:
        while not self._stop.wait(0.5):
            start = self._first_hour + timedelta(minutes=self._chance.randrange(60 * HOURS))
            body: dict[str, object] = {"duration": "1h", "start": start.isoformat()}
            kinds: list[dict[str, object]] = [
                {"kind": "bare", "gpus": self._chance.randint(1, 3)},
                {"model": BOOKED},
                {"model": HOSTED, "gpu_type": HOST_GPU},
            ]
            body |= self._chance.choices(kinds, [3, 5, 2])[0]
            if booking := self._retry(partial(self._client.book, BOOKER, body, idempotency_key=str(uuid.uuid4()))):
                self._live.append(booking)
            elif self._live:
                self._retry(partial(self._client.cancel, self._live.pop(self._chance.randrange(len(self._live)))))
            self._retry(partial(self._client.credit, self._client.new_amount()))

    def _retry(self, call: Callable[[Node], T]) -> T | None:
        """Repeats a call until its answer is final, as a client with an idempotency key does. A 4xx gives None."""
        while True:
            try:
                return call(self._chance.choice(self._nodes))
            except CallFailed as refusal:
                if str(refusal).startswith("4") or self._stop.wait(0.3):
                    return None
