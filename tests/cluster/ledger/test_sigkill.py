"""A ledger process under load is killed at random points. What it acknowledged is there afterwards."""

import asyncio
import itertools
import multiprocessing
import random
import time
from contextlib import suppress
from datetime import timedelta

from cluster.common.errors import Conflict
from cluster.control.common.accounts import account_nanos
from cluster.control.plane.integrity import violations
from cluster.control.registry import SCHEMA
from cluster.ledger.projection import Projection
from cluster.ledger.reader import Reader
from cluster.ledger.stores import Folder
from tests.support.builders import run
from tests.support.world import AS_OPERATOR, World, booking_in

KILLS = 50


def serve(paths, life, acknowledged):
    async def client(w, number):
        for turn in itertools.count():
            name = f"t-{life}-{number}-{turn}"
            await w.services.tenants.create(AS_OPERATOR, name, 10**12)
            acknowledged.send(("tenant", name))
            await w.ship(run(name, nanos=7))
            acknowledged.send(("usage", name))
            try:
                booking = await w.book(at=60 + 30 * random.randrange(2000), tenant=name)
            except Conflict:
                continue
            acknowledged.send(("booking", booking.id))
            if turn % 2:
                await w.services.bookings.extend(AS_OPERATOR, booking.id, timedelta(minutes=1))
                await w.services.bookings.cancel(AS_OPERATOR, booking.id)
                acknowledged.send(("cancelled", booking.id))

    async def main():
        w = await World(paths).open()
        await asyncio.gather(*(client(w, number) for number in range(8)))

    asyncio.run(main())


def test_nothing_acknowledged_is_lost(paths):
    context, chance, heard = multiprocessing.get_context("forkserver"), random.Random(4), []
    context.set_forkserver_preload(["tests.support.world"])
    for life in range(KILLS):
        ours, theirs = context.Pipe(duplex=False)
        (process := context.Process(target=serve, args=(paths, life, theirs))).start()
        theirs.close()
        heard += [ours.recv() for _ in range(chance.randrange(0, 60))]
        time.sleep(chance.random() / 50)  # between two acknowledgements, or while it opens the log
        process.kill()
        process.join()
        assert process.exitcode == -9
        with suppress(EOFError):
            while True:
                heard.append(ours.recv())

    resumed, replayed = (
        Reader(Folder(paths.ledger), p) for p in (Projection(SCHEMA, paths.projection), Projection(SCHEMA))
    )
    assert (resumed.state.differences(replayed.state), violations(replayed.state)) == ([], [])
    is_kept = {
        "tenant": lambda name: account_nanos(resumed.state, name, "credit") == -(10**12),
        "usage": lambda name: account_nanos(resumed.state, name, "spot") == 7,
        "booking": lambda name: booking_in(resumed, name),
        "cancelled": lambda name: booking_in(resumed, name).state == "cancelled",
    }
    assert {kind for kind, _ in heard} == is_kept.keys()
    assert [(kind, name) for kind, name in heard if not is_kept[kind](name)] == []
