"""The harness's own requests. Each is remembered, for the checks."""

import itertools
import secrets
import time
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

import httpx

from loadtest.chaos.heard import HANGING_S, Heard, Request
from loadtest.ray_cluster import Node

CLERK = "clerk"
"""The tenant that gets the credits."""


class Refused(Exception):
    """Or not answered."""


class Client:
    def __init__(self, nodes: Sequence[Node]) -> None:
        self.heard = Heard()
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
        once: str = "",
    ) -> Any:
        """`once` is its idempotency key."""
        headers = {"idempotency-key": once} if once else {}
        answer = self._send(self.heard.calls, method, f"/api/v1{path}", body, via, who, headers)
        return answer.json() if answer.content else None

    def listed(self, path: str) -> list[Any]:
        return list(self.call("GET", path)["data"])

    def chat(self, who: str, model: str, via: Node | None = None, replica: str = "") -> httpx.Headers:
        body = {"model": model, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
        record, headers = ([], {"x-slotbook-replica": replica}) if replica else (self.heard.probes, {})
        return self._send(record, "POST", "/v1/chat/completions", body, via, who, headers).headers

    def new_amount(self) -> int:
        return next(self._amounts)

    def credit(self, nanos: int, via: Node | None = None) -> None:
        self.call(
            "POST",
            f"/tenants/{CLERK}/credits",
            {"amount": f"{Decimal(nanos) / 10**9}"},
            via=via,
            once=f"credit-{nanos}",
        )
        self.heard.credits[nanos] = time.time()

    def book(self, who: str, body: Mapping[str, object], via: Node | None = None, once: str = "") -> str:
        booking: str = self.call("POST", "/bookings", body, via=via, who=who, once=once)["id"]
        self.heard.bookings[booking] = time.time()
        return booking

    def cancel(self, booking: str, via: Node | None = None) -> None:
        self.call("DELETE", f"/bookings/{booking}", via=via)
        self.heard.cancellations[booking] = time.time()

    def _send(
        self,
        record: list[Request],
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
        record.append(Request(name, f"{method} {path}", sent, time.time() - sent, failure))
        if failure:
            raise Refused(failure)
        return answer


def _refusal(answer: httpx.Response) -> str:
    with suppress(ValueError, KeyError, TypeError):
        return f"{answer.status_code} {answer.json()['error']['code']}"
    return str(answer.status_code)
