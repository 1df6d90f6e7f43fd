"""The tenants' batches, and the check that each of their requests is answered once and billed once."""

import asyncio
from collections import Counter
from contextlib import suppress
from datetime import timedelta

import orjson

from cluster.common.errors import Refusal
from cluster.common.ids import new_id
from cluster.control.batches.records import BATCHES, PROGRESS, BatchCreated, FileUploaded
from cluster.protocol.batches import BatchTerms
from cluster.protocol.callers import ChangeContext
from serve_app.api.batches.lines import check_part
from serve_app.api.batches.store import FileStore
from tests.simulation.audit import PREPAID, ledger_time
from tests.simulation.disks import Store
from tests.simulation.loop import pause, require
from tests.simulation.replicas import TOKEN
from tests.support.batch_files import CHAT, jsonl, request_line

_TOKENS = 16
_KEPT_FOR = timedelta(days=1)
_REASONS = {"batch_expired", "batch_cancelled", "insufficient_quota", "request_suspected", "replica_failed"}


class FilesBucket(Store):
    """It is full or flaky whenever the log's store is."""

    def __init__(self, rng, log):
        super().__init__(rng, lambda: None)
        self._log = log

    def create(self, name, content):
        self.is_full, self.is_flaky = self._log.is_full, self._log.is_flaky
        super().create(name, content)

    def read_range(self, name, start, size):
        return self.files[name][start : start + size]

    def folders(self):
        return []


class InPlace:
    """Stands in for the file store's threads."""

    def __init__(self, *_):
        pass

    def submit(self, function, *arguments):
        return asyncio.ensure_future(asyncio.to_thread(function, *arguments))


class Batches:
    def __init__(self, deployment):
        self._d, self._rng, self._audit = deployment, deployment.rng, deployment.audit
        self._store, self._acknowledged = FileStore(deployment.files), []

    async def send(self, tenant, model, *, may_stop=True):
        """Uploads a file as the route does, makes a batch of it, and returns its id. Some are stopped early."""
        services, rng, file = self._d.remote_ledger().services, self._rng, new_id("file")
        callers = self._d.ledger.plane.snapshot.callers.values()
        lines = [request_line(str(number), tenant, model, max_tokens=_TOKENS) for number in range(rng.randint(1, 12))]
        if not (caller := next((caller for caller in callers if caller.tenant == tenant), None)):
            return None
        with suppress(Refusal, FileExistsError):
            await services.files.begin_upload(caller, file, range(size := len(content := jsonl(lines)), size))
            await self._store.write_input(file, 0, content)
            await self._store._call(
                self._store._create, f"{file}/index", check_part(content, 0, 1, size, False).entries
            )
            now = ledger_time()
            uploaded = FileUploaded(file=file, filename="f", size=size, parts=1, expires_at=now + _KEPT_FOR)
            await services.files.finish_upload(caller, uploaded)
            terms = BatchTerms(
                **{"id": new_id("batch"), "tenant": tenant, "key": caller.key, "endpoint": CHAT, "model": model},
                **{"input_file": file, "requests": len(lines), "created_at": now},
                expires_at=now + timedelta(seconds=rng.choice([5, 20, 90, 90]) if may_stop else 120),
            )
            origin = ChangeContext(caller, new_id("idempotency"))
            await services.batches.create(origin, BatchCreated(terms=terms, keep_results_for=_KEPT_FOR))
            self._acknowledged.append(terms.id)
            if may_stop and rng.random() < 0.2:
                await pause(rng.uniform(0, 8))
                await services.batches.cancel(ChangeContext(caller), terms.id)
            return terms.id
        return None

    def unresolved(self):
        batches = self._audit.state[BATCHES]
        require(all(name in batches for name in self._acknowledged), "lost: a batch was acknowledged")
        yield from (f"hanging: {batch}" for batch in batches.values() if not batch.ended_at)

    def is_completed(self, batch):
        return not self._audit.state[PROGRESS][batch].totals.failed

    def check(self):
        """Compares the results that tenants can download with the log. Returns how their requests ended."""
        endings, answers = Counter(), []
        for name, batch in self._audit.state[BATCHES].items():
            lines, terms = list(self._lines(name)), batch.terms
            ids = sorted(int(line["custom_id"]) for line in lines)
            require(ids == list(range(terms.requests)), f"answered twice or never: {name} has results for {ids}")
            for line in lines:
                body = line["response"]["body"] if line["response"] else line
                endings[ending := body["error"]["code"] if "error" in body else "completed"] += 1
                require(ending in {"completed", *_REASONS}, f"failed unexpectedly: {line}")
                require(ending != "insufficient_quota" or terms.tenant == PREPAID, f"failed unexpectedly: {line}")
                if ending == "completed":
                    answers.append(line["response"]["request_id"])
                    self._check_answer(terms, body["choices"][0]["message"], self._audit.batch_runs.get(answers[-1]))
        require(sorted(answers) == sorted(self._audit.batch_runs), "mischarged: an answer that nobody got was billed")
        return endings

    def _check_answer(self, terms, message, run):
        text = (message.get("reasoning_content") or "") + (message["content"] or "")
        require(text == TOKEN * _TOKENS, f"garbled: {message} in {terms.id}")
        require(run, f"unbilled: an answer of {terms.id}")
        may_be_less = terms.tenant == PREPAID or self._audit.was_booked(run)
        price = 1000 * self._audit.input_of(run) + 2000 * _TOKENS
        is_right = run.nanos in (price // 2, price) or (may_be_less and run.nanos < price)
        require(is_right and run.output_tokens == _TOKENS, f"mischarged: {run}")

    def _lines(self, batch):
        for number in range(self._audit.state[PROGRESS][batch].parts):
            for file, name in orjson.loads(self._store._require(f"{batch}/{number}"))["lines"].items():
                yield from map(orjson.loads, self._store._require(f"{file}/{name}").splitlines())
