"""Keeps a batch running throughout, and checks that each of its requests was answered once and billed once."""

import json
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import httpx

from cluster.ledger import records
from cluster.protocol.records import UsageShipped
from loadtest.chaos.deployment import SHARED, ChaosDeployment, require
from loadtest.chaos.history import HANGING_S
from loadtest.harness import CREDIT

TENANT = "batch"
_ENDPOINT, _REQUESTS = "/v1/chat/completions", 400
_BETWEEN_BATCHES_S = 5


class Batcher:
    """Sends a batch whenever the last has ended, on a thread. Each is large enough to be divided among the gateways."""

    def __init__(self, deployment: ChaosDeployment) -> None:
        deployment.client.call("POST", "/tenants", {"name": TENANT, "credit": CREDIT})
        headers = {"x-api-key": deployment.client.call("POST", f"/tenants/{TENANT}/keys", {})["key"]}
        url = f"{deployment.ray.head.url}/v1"
        self._http = httpx.Client(base_url=url, headers=headers, timeout=HANGING_S, trust_env=False)
        self._http.event_hooks = {"response": [deployment.client.note_refusal]}
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._work, daemon=True)

    def __enter__(self) -> "Batcher":
        self._thread.start()
        return self

    def __exit__(self, error: object, *_: object) -> None:
        self._stop.set()
        if not error:
            self._thread.join()

    def require_ended(self) -> None:
        require(not self._is_running(), "a batch has not ended")

    def wrong_results(self, events: Sequence[records.Event]) -> Iterator[str]:
        runs = (run for event in events if isinstance(event, UsageShipped) for run in event.runs)
        billed = Counter(run.id for run in runs if run.tenant == TENANT and run.nanos)
        answered = Counter[str]()
        for batch in self._batches():
            output, errors = (self._lines(batch[file]) for file in ("output_file_id", "error_file_id"))
            answered.update(line["response"]["request_id"] for line in output)
            if errors:
                yield f"{len(errors)} requests of {batch['id']} failed. The first is {errors[0]}."
            if sorted(int(line["custom_id"]) for line in output + errors) != list(range(_REQUESTS)):
                yield f"{batch['id']} does not have one result for each request."
        if not answered:
            yield "No batch was answered."
        if wrong := (billed - answered) + (answered - billed):
            yield f"{wrong.total()} of the batches' answers were not billed once, such as {next(iter(wrong))}."

    def _work(self) -> None:
        body = {"model": SHARED, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 30}
        lines = (json.dumps({"custom_id": str(number), "url": _ENDPOINT, "body": body}) for number in range(_REQUESTS))
        content = "\n".join(lines).encode()
        while not self._stop.wait(_BETWEEN_BATCHES_S):
            with suppress(httpx.HTTPError):
                if not self._is_running():
                    file = self._http.post("/files", data={"purpose": "batch"}, files={"file": content})
                    asked = {"endpoint": _ENDPOINT, "completion_window": "24h"}
                    self._http.post("/batches", json=asked | {"input_file_id": file.raise_for_status().json()["id"]})

    def _is_running(self) -> bool:
        return any(batch["status"] in ("in_progress", "finalizing") for batch in self._batches())

    def _batches(self) -> Iterator[Any]:
        query = {"limit": "100"}
        while page := self._http.get("/batches", params=query).raise_for_status().json()["data"]:
            yield from page
            query["after"] = page[-1]["id"]

    def _lines(self, file: str | None) -> list[Any]:
        content = self._http.get(f"/files/{file}/content").raise_for_status().content if file else b""
        return [json.loads(line) for line in content.splitlines()]
