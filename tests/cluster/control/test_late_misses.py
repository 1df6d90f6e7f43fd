"""A seat's misses are credited however late their usage arrives."""

import asyncio

import pytest

from cluster.ledger import invariants
from cluster.ledger.projection import Projection
from cluster.ledger.reader import Reader
from cluster.ledger.stores import Folder
from tests.support.builders import run
from tests.support.locations import FIXTURES
from tests.support.world import ASK


@pytest.mark.parametrize("is_forgotten", [False, True])
@pytest.mark.parametrize(("missed_s", "charge"), [(60, 80_000_000), (400, 0)])
async def test_misses_that_come_a_day_after_the_end_are_credited_once(world, paths, is_forgotten, missed_s, charge):
    w = await world()
    await w.profile()
    await w.ledger.create_tenant(ASK, "paid", 10**9)
    booking = await w.active(rate=60, tenant="paid")  # 0.10 for its ten minutes
    await w.run(minutes=11)
    w.clock.advance(days=1)
    if is_forgotten:
        await w.ledger.create_tenant(ASK, "other", None)
    late = run(tenant="paid", nanos=0, tier="seat", booking=booking.id, missed_ms=1000 * missed_s)
    await asyncio.gather(w.ship(late), w.ship(late))

    usage, tenant = await w.usage(tenant="paid"), await w.ledger.tenant("paid")
    assert {(await w.statement(booking)).charged_nanos, usage.charged_nanos, tenant.month_nanos} == {charge}
    assert usage.balance_nanos == 10**9 - charge
    replayed = Reader(Folder(paths.ledger), Projection())
    assert (replayed.state.differences(w.state), invariants.violations(w.state)) == ([], [])
    assert replayed.booking(booking.id).settled_nanos == charge


def test_a_log_with_misses_that_were_credited_late_opens():
    reader = Reader(Folder(FIXTURES / "ledger-format-1-late-misses"), Projection())
    (booking,) = reader.state.late_misses
    assert (reader.booking(booking).settled_nanos, reader.state.amount("paid", "bookings")) == (90_000_000,) * 2
