"""Killing the engines of `Nodes` at a known point of an answer."""

import psutil

from tests.support.waiting import eventually


def running(n):
    return [t for g in n.gateways.values() for member in g.dispatcher.pools["m"].members for t in member.spot]


async def kill_engine(n, requests=1):
    """The one that has them, once each piece has five tokens."""
    await eventually(lambda: sum(ticket.progress.tokens >= 5 for ticket in running(n)) == requests)
    ticket = running(n)[0]
    await kill(n, ticket.replica.id)
    await eventually(lambda: ticket not in running(n))


async def kill(n, replica):
    (engine,) = (engine for engine in (await n.ledger.observed()).engines if engine.spec.id == replica)
    psutil.Process(engine.pid).kill()
