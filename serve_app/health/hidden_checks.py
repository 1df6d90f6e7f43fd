"""Checks untrusted hosts by the answers that they give to tenants.

A host is sent nothing for this, and a request is chosen only after it was answered, so no host can tell which will be
checked. A trusted replica is asked how its own answer to the same request would begin, as spot work that nobody pays
for. `divergence.py` weighs the difference.
"""

import asyncio
import logging
import math
import random
import secrets
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from cluster.common.chunks import Json
from cluster.common.errors import Refusal
from cluster.engines.dialects.adapter import Endpoint
from cluster.engines.dialects.llamacpp import completion_logprobs
from cluster.protocol.records import HostCheckFailed
from cluster.protocol.snapshot import Replica, Route
from serve_app.common.bodies import dump
from serve_app.common.replica_errors import CONNECTION_ERRORS, FORMAT_ERRORS
from serve_app.common.streams import TokenBounds, TokenCounter, read_chunks
from serve_app.common.upstream_response import UpstreamResponse
from serve_app.health.canary import probabilities_of
from serve_app.health.divergence import ReferenceDelta, ReferenceToken, evidence_of
from serve_app.routing.dispatcher import Dispatcher
from serve_app.routing.router import Router
from serve_app.scheduler.queues import SPOT_QUEUE, is_open_to
from serve_app.scheduler.request import OPERATOR_TENANT, ScheduledRequest

logger = logging.getLogger(__name__)

GUILTY = math.log(1e9)
"""If its chances are as `divergence.py` takes them to be, an honest host gets here once in a billion tokens at most."""
_SUSPECT = 2
"""With this much evidence against it, a host has each answer checked that there is room for."""
_CHECKS_PER_INTERVAL = 10
_AT_ONCE = 2
_TOKENS = 24
_WITHIN_S = 120
_REMEMBERED = 256
_CHECKABLE = frozenset(
    """
    model messages prompt tools tool_choice parallel_tool_calls chat_template_kwargs reasoning_effort n stop seed
    temperature top_p top_k min_p max_tokens max_completion_tokens logprobs top_logprobs stream stream_options
    cache_salt timings_per_token
    """.split()  # noqa: SIM905
)
"""None of these fields makes the likeliest token any less likely. Any other may, as a penalty does."""


class Answered(NamedTuple):
    """A tenant's request for one sequence, and what an untrusted host said to it."""

    endpoint: Endpoint
    identity: bytes
    input_tokens: int
    body_for: Callable[[Replica, str], Json]
    """Returns the request's body for a replica and a cache salt."""
    text: str


@dataclass
class _HostRecord:
    due_s: float = 0
    evidence: Counter[bool] = field(default_factory=Counter)
    """Greedy and sampled answers are kept apart, so that honesty in one kind excuses nothing in the other."""
    checked: deque[bytes] = field(default_factory=lambda: deque(maxlen=_REMEMBERED))
    """A request that is repeated would show the same difference again, which is no new evidence."""


class HiddenChecker:
    def __init__(self, router: Router, dispatcher: Dispatcher, report: Callable[[HostCheckFailed], None]) -> None:
        self._router, self._dispatcher, self._report = router, dispatcher, report
        self._records: dict[tuple[str, str], _HostRecord] = {}
        self.running: set[asyncio.Task[None]] = set()

    def offer(self, model: str, replica: Replica, answered: Answered) -> None:
        """Checks the answer in the background, if a check of its host is due and a trusted replica can judge it."""
        assert replica.host
        record, now_s = self._records.setdefault((replica.host.name, model), _HostRecord()), time.monotonic()
        is_due = now_s >= record.due_s or max(record.evidence.values(), default=0) >= _SUSPECT
        if not is_due or len(self.running) >= _AT_ONCE or answered.identity in record.checked:
            return
        route, body = self._router.routes.get(model), answered.body_for(replica, "")
        if _is_checkable(body) and route and (trusted := _references(route, replica, has_tools="tools" in body)):
            interval_s = self._dispatcher.config.check_interval.total_seconds() / _CHECKS_PER_INTERVAL
            record.due_s = now_s + random.uniform(0, 2 * interval_s)
            record.checked.append(answered.identity)
            task = asyncio.create_task(self._check(model, replica.host.name, random.choice(trusted), answered))
            self.running.add(task)
            task.add_done_callback(self.running.discard)

    async def _check(self, model: str, host: str, trusted: Replica, answered: Answered) -> None:
        assert trusted.verification
        try:
            body = answered.body_for(trusted, secrets.token_hex(32))
            async with asyncio.timeout(_WITHIN_S):
                reference = await self._ask(model, trusted, answered, body)
        except (Refusal, *CONNECTION_ERRORS, *FORMAT_ERRORS) as error:  # Its message may quote the prompt.
            logger.info("%s could not check an answer of the host %s (%s).", trusted.id, host, type(error).__name__)
            return
        is_greedy, evidence = body.get("temperature") == 0, self._records[host, model].evidence
        found = evidence_of(answered.text, reference, trusted.verification.tolerance, is_greedy=is_greedy)
        evidence[is_greedy] = max(0, evidence[is_greedy] + found)  # type: ignore[assignment]
        if evidence[is_greedy] >= GUILTY:
            evidence.clear()
            reason = f"Its answers to tenants are not those of {model}, as a trusted engine gives them."
            self._report(HostCheckFailed(host=host, reason=reason))

    async def _ask(self, model: str, trusted: Replica, answered: Answered, body: Json) -> list[ReferenceDelta]:
        logprobs = {"logprobs": 20} if answered.endpoint == "completions" else {"logprobs": True, "top_logprobs": 20}
        most = min(_TOKENS, body.get("max_completion_tokens") or body.get("max_tokens") or _TOKENS)
        asked = body | logprobs | {"temperature": 0, "max_tokens": most}
        asked.pop("max_completion_tokens", None)
        request = ScheduledRequest(OPERATOR_TENANT, 1, time.monotonic(), only_replica=trusted.id, pays_per_token=True)
        request.input_tokens, request.max_tokens = answered.input_tokens, most
        async with asyncio.timeout(None) as deadline:

            def interrupt(refusal: Refusal) -> None:
                if not deadline.expired():
                    deadline.reschedule(0)

            lease = self._router.open(self._router.nodes_for(model, request)[0], model, request, interrupt)
            try:
                await lease.enter(interrupt, lambda: None, in_background=False)
                await lease.wait_for_slots()
                if not lease.is_current or request.granted_replica.is_untrusted:
                    return []
                async with lease.post(answered.endpoint, dump(asked)) as answer:
                    return await read_reference(answer, trusted, request)
            finally:
                self._router.close(lease)


async def read_reference(answer: UpstreamResponse, replica: Replica, request: ScheduledRequest) -> list[ReferenceDelta]:
    """Returns the deltas up to the first tool call, or the first token whose probabilities are missing."""
    counter, deltas, tokens_seen = (
        TokenCounter(TokenBounds(1, 1, request.input_tokens), replica),
        list[ReferenceDelta](),
        0,
    )
    async for chunks in read_chunks(answer, replica, counter):
        for chunk in chunks:
            counter.read(chunk)
            request.note_output(counter.longest, time.monotonic())
            for choice in chunk.get("choices") or ():
                delta = choice.get("delta") or {"content": choice.get("text")}
                logprobs = completion_logprobs(choice.get("logprobs") or {})
                steps = map(probabilities_of, logprobs.get("top_logprobs") or ())
                chosen = zip(logprobs.get("tokens") or (), steps, strict=True)
                tokens = [ReferenceToken(candidates.pop(token, 0), candidates) for token, candidates in chosen]
                tokens_seen += len(tokens)
                if delta.get("tool_calls") or tokens_seen < counter.longest:
                    return deltas
                reasoning = delta.get("reasoning") or delta.get("reasoning_content") or ""
                deltas.append(ReferenceDelta(reasoning + (delta.get("content") or ""), tokens))
    return deltas


def _is_checkable(body: Json) -> bool:
    is_plain = body.keys() <= _CHECKABLE and body.get("tool_choice") in (None, b'"auto"')
    return is_plain and (body.get("temperature") or 0) <= 1


def _references(route: Route, replica: Replica, *, has_tools: bool) -> list[Replica]:
    """Returns the trusted replicas that can judge the answer now. Other engines may lay tools out differently."""
    judges = replica.verification.references if replica.verification else ()
    ready = (one for one in route.replicas if one.id in judges and one.state == "ready" and is_open_to(one, SPOT_QUEUE))
    return [one for one in ready if one.dialect == replica.dialect or not has_tools]
