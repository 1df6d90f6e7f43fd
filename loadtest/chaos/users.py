"""Locust's users for the chaos run.

They write down each request when it is sent and again when it ends, and for a while avoid a node that did not answer.
"""

import json
import os
import random
import time
import uuid
from pathlib import Path
from typing import Any

from locust import between, events

from loadtest import locustfile
from loadtest.chaos.history import HANGING_S

_AVOID_S = 3
_URLS = os.environ["CHAOS_URLS"].split()
_notes = Path(os.environ["CHAOS_NOTES"]).open("a", buffering=1)  # noqa: SIM115
_avoid_until = dict.fromkeys(_URLS, 0.0)


def note_ending(context: dict[str, Any], exception: Exception | None, **_: object) -> None:
    failure = str(exception) if exception else None
    if failure and not (failure[0].isdigit() or failure.startswith(("broken", "served as", "no "))):
        failure = "cut off"  # The library's own message names the connection, so no two would be counted together.
    if failure == "no answer":
        _avoid_until[context["url"]] = time.time() + _AVOID_S
    _note(context, time.time() - context["sent"], failure)


def _note(request: dict[str, Any], took_s: float, failure: str | None) -> None:
    print(json.dumps([request["id"], request["kind"], request["sent"], took_s, failure]), file=_notes)


events.request.add_listener(note_ending)  # type: ignore[no-untyped-call]


class RecordedUser(locustfile.Tenant):
    abstract = True
    wait_time = between(0.2, 0.6)
    timeout_s = HANGING_S

    def context(self) -> dict[str, Any]:
        return self._request

    def chat(self, prompt_tokens: int) -> None:
        url = random.choice([url for url in _URLS if _avoid_until[url] < time.time()] or _URLS)
        self._request: dict[str, Any] = {"id": str(uuid.uuid4()), "kind": self.kind, "sent": time.time(), "url": url}
        self.client.base_url = url
        self.client.headers.update({"x-request-id": self._request["id"], "connection": "close"})
        _note(self._request, HANGING_S, "never ended")
        try:
            super().chat(prompt_tokens)
        except BaseException:  # As locust stops, it may kill a user that has only just woken.
            _note(self._request, time.time() - self._request["sent"], "given up")
            raise


class Spot(RecordedUser, locustfile.SpotUser):
    pass


class Seat(RecordedUser, locustfile.SeatUser):
    fixed_count = 1


class Booked(RecordedUser):
    kind, fixed_count, booking = "gpu", 1, "BOOKED"

    def on_start(self) -> None:
        super().on_start()
        self.client.headers["authorization"] = f"Bearer {os.environ[f'CHAOS_{self.booking}_KEY']}"

    @property
    def model(self) -> str:
        return os.environ[f"CHAOS_{self.booking}_MODEL"]

    def fault(self, tier: str, speed: float | None) -> str | None:
        return None if tier == "gpu" else f"served as {tier}"


class Hosted(Booked):
    booking = "HOSTED"
