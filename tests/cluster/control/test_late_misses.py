"""A seat's misses are credited however late their usage arrives."""

import asyncio

import pytest

from cluster.control.bookings.records import LATE_MISSES
from cluster.control.common.accounts import account_nanos
from cluster.control.plane.integrity import violations
from cluster.control.registry import SCHEMA
from cluster.ledger.projection import Projection
from cluster.ledger.reader import Reader
from cluster.ledger.stores import Folder
from tests.support.builders import run
from tests.support.locations import FIXTURES
from tests.support.world import AS_OPERATOR, booking_in


@pytest.mark.parametrize("is_forgotten", [False, True])
@pytest.mark.parametrize(("missed_s", "charge"), [(60, 80_000_000), (400, 0)])
async def test_misses_that_come_a_day_after_the_end_are_credited_once(world, paths, is_forgotten, missed_s, charge):
    w = await world()
    await w.profile()
    await w.services.tenants.create(AS_OPERATOR, "paid", 10**9)
    booking = await w.active(rate=60, tenant="paid")  # 0.10 for its ten minutes
    await w.run(minutes=11)
    w.clock.advance(days=1)
    if is_forgotten:
        await w.services.tenants.create(AS_OPERATOR, "other", None)
    late = run(tenant="paid", nanos=0, tier="seat", booking=booking.id, missed_ms=1000 * missed_s)
    await asyncio.gather(w.ship(late), w.ship(late))

    usage, tenant = await w.usage(tenant="paid"), await w.services.tenants.get("paid")
    assert {(await w.statement(booking)).charged_nanos, usage.charged_nanos, tenant.month_nanos} == {charge}
    assert usage.balance_nanos == 10**9 - charge
    replayed = Reader(Folder(paths.ledger), Projection(SCHEMA))
    assert (replayed.state.differences(w.state), violations(w.state)) == ([], [])
    assert booking_in(replayed, booking.id).settled_nanos == charge


def test_a_log_with_misses_that_were_credited_late_opens():
    reader = Reader(Folder(FIXTURES / "ledger-format-1-late-misses"), Projection(SCHEMA))
    (booking,) = reader.state[LATE_MISSES]
    assert (booking_in(reader, booking).settled_nanos, account_nanos(reader.state, "paid", "bookings")) == (
        90_000_000,
    ) * 2
