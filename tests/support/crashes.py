"""Kills the engines of `Nodes` at a known point of an answer."""

import psutil

from tests.support.waiting import eventually


def running(n):
    return [
        t for g in n.gateways.values() for replica in g.dispatcher.pools["m"].replicas for t in replica.spot_requests
    ]


async def kill_engine(n, requests=1):
    """Kills the engine that runs the spot requests, once each of their present attempts has five tokens."""
    await eventually(lambda: sum(request.progress.tokens >= 5 for request in running(n)) == requests)
    request = running(n)[0]
    await kill(n, request.replica.id)
    await eventually(lambda: request not in running(n))


async def kill(n, replica):
    (engine,) = (
        engine for engine in (await n.ledger.plane.services.devices.actual_state()).engines if engine.spec.id == replica
    )
    psutil.Process(engine.pid).kill()
