"""Serves GET /metrics.

A scrape may reach any gateway, so each answers for the whole cluster: it asks the ledger and the other gateways for
their samples, and gives all that it can get.
"""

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
from serve_app.metrics.catalog import as_text
from serve_app.metrics.request_metrics import TIERS
from serve_app.scheduler.pool import Pool
from serve_app.scheduler.request import INTERNAL_TENANT

logger = logging.getLogger(__name__)

PATH = "/metrics"

_ANSWER_WITHIN_S = 2
_SAMPLES = TypeAdapter(list[MetricSample])

router = APIRouter(dependencies=STAFF_ONLY, tags=["metrics"])


@router.get(PATH, response_class=Response)
async def metrics(gateway: TheGateway) -> Response:
    peers = gateway.directory.peers
    siblings = (name for peer in peers.values() for name in peer.siblings or ())
    nodes = {*gateway.last_snapshot.nodes, *peers, *siblings, *gateway.siblings}
    of_ledger, of_nodes = await asyncio.gather(_ledger_samples(gateway), gateway_samples(gateway))
    samples = [*of_ledger, *of_nodes]

    def compose() -> bytes:
        silent = nodes - {sample.labels[0] for sample in samples if sample.name == "gateway_up"}
        return as_text([*samples, *(MetricSample("gateway_up", (node,), 0) for node in sorted(silent))])

    # In a large cluster this takes long enough for streams to notice, so it runs in a thread.
    return Response(await asyncio.to_thread(compose), media_type=CONTENT_TYPE_PLAIN_0_0_4)


async def gateway_samples(gateway: Gateway) -> list[MetricSample]:
    """Returns the samples of every gateway that answers. Each sample's first label is its node."""
    answers = await gateway.peers.call_all("metrics", _ANSWER_WITHIN_S)
    return _own_samples(gateway) + await asyncio.to_thread(_parse, answers)


async def answer_peer(gateway: Gateway, _: bytes) -> bytes:
    """Implements the peer method "metrics", by which another gateway asks for this one's samples."""
    return _SAMPLES.dump_json(_own_samples(gateway))


def _parse(answers: Iterable[bytes]) -> list[MetricSample]:
    return [sample for answer in answers for sample in _SAMPLES.validate_json(answer)]


async def _ledger_samples(gateway: Gateway) -> list[MetricSample]:
    try:
        async with asyncio.timeout(_ANSWER_WITHIN_S):
            return [MetricSample("ledger_up", (), 1), *await gateway.ledger.metrics()]
    except (Unavailable, TimeoutError):
        pass
    except Exception:
        logger.exception("The ledger could not work out its metrics")
    return [MetricSample("ledger_up", (), 0)]


def _own_samples(gateway: Gateway) -> list[MetricSample]:
    journal, models, now_s = gateway.journal, gateway.dispatcher.models(), time.monotonic()
    pools = () if gateway.directory.is_retired else map(gateway.dispatcher.pool, models)
    samples = (
        MetricSample("gateway_up", (), 1),
        MetricSample("gateway_uptime_seconds", (), now_s - gateway.started_s),
        MetricSample("gateway_ledger_silence_seconds", (), min(gateway.ledger_silence_s, now_s - gateway.started_s)),
        MetricSample("usage_unshipped_runs", (), journal.unshipped),
        MetricSample("usage_unshipped_seconds", (), journal.waited_s),
        MetricSample("journal_writable", (), int(journal.is_writable)),
        *gateway.metrics.samples(models),
        *(sample for pool in pools for sample in _pool_samples(pool, now_s)),
    )
    return [MetricSample(name, (gateway.directory.name, *labels), value) for name, labels, value in samples]


def _pool_samples(pool: Pool, now_s: float) -> Iterator[MetricSample]:
    model = pool.route.model
    yield MetricSample("slots", (model,), sum(replica.info.slots for replica in pool.replicas if replica.can_answer))
    yield MetricSample("slots_in_use", (model,), sum(one.used_slots + one.batch_slots for one in pool.replicas))
    waiting = [(pool.tier_of(r), now_s - r.arrived_s) for r in pool.waiting() if r.tenant != INTERNAL_TENANT]
    for tier in TIERS:
        waits_s = [waited_s for its_tier, waited_s in waiting if its_tier == tier]
        yield MetricSample("queue_depth", (model, tier), len(waits_s))
        yield MetricSample("queue_oldest_seconds", (model, tier), max(waits_s, default=0))
