"""The chaos run's own client, which records every request for the checks."""

import itertools
import secrets
import time
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

import httpx

from loadtest.chaos.history import HANGING_S, History, SentRequest
from loadtest.ray_cluster import Node

BOOKER = "booker"
"""The tenant whose bookings, cancellations and credits go on throughout the run."""


class CallFailed(Exception):
    """A request was refused or was not answered."""


class RecordingClient:
    """Calls Slotbook as `who` through the node `via`, which by default are the operator and the head."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.history = History()
        self.keys = {"operator": secrets.token_hex(16)}
        self._nodes = nodes
        self._amounts = itertools.count(10**9 + 1)
        # A connection that is kept may be closed just as it is used again, which is no failure of Slotbook's.
        self._http = httpx.Client(timeout=HANGING_S, trust_env=False, limits=httpx.Limits(max_keepalive_connections=0))

    def call(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        via: Node | None = None,
        who: str = "operator",
        idempotency_key: str = "",
    ) -> Any:
        """Calls the control API, and returns the JSON of its answer."""
        headers = {"idempotency-key": idempotency_key} if idempotency_key else {}
        answer = self._send(self.history.calls, method, f"/api/v1{path}", body, via, who, headers)
        return answer.json() if answer.content else None

    def get_list(self, path: str) -> list[Any]:
        return list(self.call("GET", path)["data"])

    def metrics(self, via: Node) -> str:
        return self._send(self.history.others, "GET", "/metrics", None, via, "operator", {}).text

    def chat(self, who: str, model: str, via: Node | None = None, replica: str = "") -> httpx.Headers:
        """Sends a short chat and returns the answer's headers."""
        body = {"model": model, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
        record, headers = (
            (self.history.others, {"x-slotbook-replica": replica}) if replica else (self.history.probes, {})
        )
        return self._send(record, "POST", "/v1/chat/completions", body, via, who, headers).headers

    def new_amount(self) -> int:
        """Returns an amount that no other credit has, by which the credit is found in the log."""
        return next(self._amounts)

    def credit(self, nanos: int, via: Node | None = None) -> None:
        self.call(
            "POST",
            f"/tenants/{BOOKER}/credits",
            {"amount": f"{Decimal(nanos) / 10**9}"},
            via=via,
            idempotency_key=f"credit-{nanos}",
        )
        self.history.credits[nanos] = time.time()

    def book(self, who: str, body: Mapping[str, object], via: Node | None = None, idempotency_key: str = "") -> str:
        booking: str = self.call("POST", "/bookings", body, via=via, who=who, idempotency_key=idempotency_key)["id"]
        self.history.bookings[booking] = time.time()
        return booking

    def cancel(self, booking: str, via: Node | None = None) -> None:
        self.call("DELETE", f"/bookings/{booking}", via=via)
        self.history.cancellations[booking] = time.time()

    def note_refusal(self, answer: httpx.Response) -> None:
        """Another client has this as its hook for responses."""
        if answer.is_error:
            answer.read()
            kind = f"{answer.request.method} {answer.url.path}"
            self.history.others.append(
                SentRequest(answer.headers.get("x-request-id"), kind, time.time(), 0, _refusal(answer))
            )

    def _send(
        self,
        record: list[SentRequest],
        method: str,
        path: str,
        body: object,
        via: Node | None,
        who: str,
        headers: Mapping[str, str],
    ) -> httpx.Response:
        name, sent = str(uuid.uuid4()), time.time()
        headers = {"authorization": f"Bearer {self.keys[who]}", "x-request-id": name, **headers}
        try:
            answer = self._http.request(method, (via or self._nodes[0]).url + path, json=body, headers=headers)
            failure = None if answer.is_success else _refusal(answer)
        except httpx.TransportError:
            failure = "no answer"
        record.append(SentRequest(name, f"{method} {path}", sent, time.time() - sent, failure))
        if failure:
            raise CallFailed(failure)
        return answer


def _refusal(answer: httpx.Response) -> str:
    with suppress(ValueError, KeyError, TypeError):
        return f"{answer.status_code} {answer.json()['error']['code']}"
    return str(answer.status_code)
