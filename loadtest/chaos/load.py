"""What goes on all the while: locust's requests, and a clerk who books, cancels and adds credit."""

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
from loadtest.chaos.client import CLERK, Refused
from loadtest.chaos.heard import HANGING_S, Request
from loadtest.chaos.stage import BOOKED, KEPT_FOR, SHARED, Stage
from loadtest.ray_cluster import BIN, Node

T = TypeVar("T")

_USERS = 6
_HOURS = 6
"""So few that the clerk is often refused for lack of room."""


@contextmanager
def locust(stage: Stage) -> Iterator[None]:
    keys, notes = stage.client.keys, stage.ray.folder / "requests.jsonl"
    environment = {
        **{"LOCUST_SPOT_KEY": keys["spot"], "LOCUST_SEAT_KEY": keys["seat"], "CHAOS_BOOKED_KEY": keys["gpu"]},
        **{"CHAOS_BOOKED_MODEL": BOOKED, "CHAOS_NOTES": str(notes)},
        "CHAOS_URLS": " ".join(node.url for node in stage.ray.nodes),
    }
    command = [
        *(str(BIN / "locust"), "-f", str(Path(__file__).with_name("users.py")), "--headless", "--only-summary"),
        *(f"--host={stage.ray.head.url}", f"--users={_USERS}", f"--spawn-rate={_USERS}", f"--model={SHARED}"),
        *("--answer-tokens=30", f"--stop-timeout={HANGING_S}"),
    ]
    with (stage.ray.folder / "locust.log").open("w") as log:
        process = subprocess.Popen(
            command, env=os.environ | environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )
    yield
    if process.poll() is not None:
        raise SystemExit("Locust ended early. Its log says why.")
    process.terminate()
    process.wait()
    last_notes = {note[0]: Request(*note) for note in map(json.loads, notes.read_text().splitlines())}
    stage.client.heard.requests += last_notes.values()


class Clerk:
    def __init__(self, stage: Stage, seed: int) -> None:
        self._client, self._nodes, self._chance = stage.client, stage.ray.nodes, random.Random(seed)
        self._first_hour = utc_now() + KEPT_FOR + timedelta(hours=1)
        self._live: list[str] = []
        self._over = threading.Event()
        self._thread = threading.Thread(target=self._work, daemon=True)

    def __enter__(self) -> None:
        self._thread.start()

    def __exit__(self, error: object, *_: object) -> None:
        self._over.set()
        if not error:
            self._thread.join()

    def _work(self) -> None:
        while not self._over.wait(0.5):
            start = self._first_hour + timedelta(minutes=self._chance.randrange(60 * _HOURS))
            body = {"model": BOOKED, "duration": "1h", "start": start.isoformat()}
            if booking := self._insist(partial(self._client.book, CLERK, body, once=str(uuid.uuid4()))):
                self._live.append(booking)
            elif self._live:
                self._insist(partial(self._client.cancel, self._live.pop(self._chance.randrange(len(self._live)))))
            self._insist(partial(self._client.credit, self._client.new_amount()))

    def _insist(self, ask: Callable[[Node], T]) -> T | None:
        """Until the answer is final, as a client that has an idempotency key does."""
        while True:
            try:
                return ask(self._chance.choice(self._nodes))
            except Refused as refusal:
                if str(refusal).startswith("4") or self._over.wait(0.3):
                    return None
