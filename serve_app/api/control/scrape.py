"""GET /metrics. A scrape may reach any gateway, so each gives the whole cluster's figures, or all that it can get."""

import asyncio
import logging
import time
from collections.abc import Iterable, Iterator

from fastapi import APIRouter, Response
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4
from pydantic import TypeAdapter

from cluster.common.errors import Unavailable
from cluster.common.metrics import MetricSample
from serve_app.api.control.dependencies import STAFF_ONLY, TheGateway
from serve_app.gateway.gateway import Gateway
from serve_app.metrics.request_metrics import TIERS
from serve_app.metrics.text import as_text
from serve_app.scheduler.pool import Pool
from serve_app.scheduler.request import INTERNAL_TENANT

logger = logging.getLogger(__name__)

PATH = "/metrics"

_ANSWER_WITHIN_S = 2
_FIGURES = TypeAdapter(list[MetricSample])

router = APIRouter(dependencies=STAFF_ONLY, tags=["metrics"])


@router.get(PATH, response_class=Response)
async def metrics(gateway: TheGateway) -> Response:
    nodes = {*gateway.last_snapshot.nodes, *gateway.directory.peers}
    of_ledger, of_nodes = await asyncio.gather(_ask_ledger(gateway), of_gateways(gateway))
    figures = [*of_ledger, *of_nodes]

    def compose() -> bytes:
        silent = nodes - {figure.labels[0] for figure in figures if figure.name == "gateway_up"}
        return as_text([*figures, *(MetricSample("gateway_up", (node,), 0) for node in sorted(silent))])

    # In a large cluster this takes long enough for streams to notice.
    return Response(await asyncio.to_thread(compose), media_type=CONTENT_TYPE_PLAIN_0_0_4)


async def of_gateways(gateway: Gateway) -> list[MetricSample]:
    """Of all that answer. Each figure's first label is its node."""
    answers = await gateway.peers.call_all("figures", _ANSWER_WITHIN_S)
    return _own_figures(gateway) + await asyncio.to_thread(_parse, answers)


def _parse(answers: Iterable[bytes]) -> list[MetricSample]:
    return [figure for answer in answers for figure in _FIGURES.validate_json(answer)]


async def answer_peer(gateway: Gateway, _: bytes) -> bytes:
    return _FIGURES.dump_json(_own_figures(gateway))


async def _ask_ledger(gateway: Gateway) -> list[MetricSample]:
    try:
        async with asyncio.timeout(_ANSWER_WITHIN_S):
            return [MetricSample("ledger_up", (), 1), *await gateway.ledger.figures()]
    except (Unavailable, TimeoutError):
        pass
    except Exception:
        logger.exception("The ledger could not work out its figures")
    return [MetricSample("ledger_up", (), 0)]


def _own_figures(gateway: Gateway) -> list[MetricSample]:
    journal, models, now_s = gateway.journal, gateway.dispatcher.models(), time.monotonic()
    figures = (
        MetricSample("gateway_up", (), 1),
        MetricSample("gateway_uptime_seconds", (), now_s - gateway.born_s),
        MetricSample("gateway_ledger_silence_seconds", (), min(gateway.silence_s, now_s - gateway.born_s)),
        MetricSample("usage_unshipped_runs", (), journal.unshipped),
        MetricSample("usage_unshipped_seconds", (), journal.waited_s),
        MetricSample("journal_writable", (), int(journal.is_writable)),
        *gateway.metrics.figures(models),
        *(figure for model in models for figure in _of_pool(gateway.dispatcher.pool(model), now_s)),
    )
    return [MetricSample(name, (gateway.directory.node, *labels), value) for name, labels, value in figures]


def _of_pool(pool: Pool, now_s: float) -> Iterator[MetricSample]:
    model = pool.route.model
    yield MetricSample("slots", (model,), sum(member.replica.slots for member in pool.members if member.can_answer))
    yield MetricSample("slots_in_use", (model,), sum(member.used for member in pool.members))
    waiting = [
        (pool.tier_of(ticket), now_s - ticket.arrived_s)
        for ticket in pool.waiting()
        if ticket.tenant != INTERNAL_TENANT
    ]
    for tier in TIERS:
        waits_s = [waited_s for its_tier, waited_s in waiting if its_tier == tier]
        yield MetricSample("queue_depth", (model, tier), len(waits_s))
        yield MetricSample("queue_oldest_seconds", (model, tier), max(waits_s, default=0))
