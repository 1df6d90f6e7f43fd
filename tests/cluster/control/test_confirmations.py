"""A change that carries its preview's code does what the preview showed, or nothing."""

from contextlib import contextmanager
from datetime import timedelta

import pytest

from cluster.booking.recurrence import Recurrence
from cluster.common.errors import Conflict
from cluster.control.bookings.records import LIVE_BOOKINGS
from cluster.control.bookings.sale import BookingRequest
from cluster.control.common.accounts import ACCOUNTS
from cluster.control.devices import BLOCKS, DRAINS
from tests.support.builders import after, gpu
from tests.support.world import AS_ACME, AS_OPERATOR, BERLIN, MINUTE

ACME = AS_ACME.caller
FEES = {"cancel_notice": "2d", "cancel_fee_percent": 50}
NODES = [gpu("a", "one"), gpu("b", "two")]
TEN_MINUTES = timedelta(minutes=10)


@contextmanager
def outdated(w):
    def state():
        return dict(w.state[LIVE_BOOKINGS]), dict(w.state[BLOCKS]), dict(w.state[DRAINS]), dict(w.state[ACCOUNTS])

    before = state()
    with pytest.raises(Conflict) as refused:
        yield
    assert (refused.value.code, state()) == ("confirmation_outdated", before)


@pytest.mark.parametrize("start", [None, after(days=1)])
@pytest.mark.parametrize("change", [{"cancel_fee_percent": 100}, {"cancel_notice": "3d"}])
async def test_a_quote_holds_while_time_passes_but_not_once_its_terms_have_changed(world, start, change):
    w = await world(capacity=FEES)
    request = BookingRequest("acme", "m", TEN_MINUTES, start)
    quote = await w.services.bookings.quote(ACME, request)
    await w.run(minutes=5)
    await w.services.capacity.change(AS_OPERATOR, {"gpus_at_once": 7})  # which the quote does not show
    assert (await w.services.bookings.book(AS_ACME, request, quote.confirmation)).price_nanos == quote.price_nanos

    await w.services.capacity.change(AS_OPERATOR, change)
    with outdated(w):
        await w.services.bookings.book(AS_ACME, request, quote.confirmation)


async def test_the_preview_of_cancelling_a_series_has_the_fee_of_every_booking(world):
    w = await world(capacity=FEES)
    first = await w.book(at=60, repeat=Recurrence(BERLIN, range(7), count=4))
    last = first.occurrences[-1]
    assert (await w.services.bookings.preview_cancellation(ACME, last.id)).fee_nanos == 0
    assert (await w.services.bookings.preview_cancellation(AS_OPERATOR.caller, last.id, series=True)).fee_nanos == 0
    shown = await w.services.bookings.preview_cancellation(ACME, last.id, series=True)
    assert [booking.fee_nanos for booking in shown.bookings] == [5 * MINUTE, 5 * MINUTE, 0, 0]
    assert len(w.state[LIVE_BOOKINGS]) == 4

    await w.services.bookings.cancel(AS_ACME, last.id, shown.confirmation, series=True)
    assert (
        sum(booking.charged_nanos for booking in await w.services.bookings.find(ACME)) == shown.fee_nanos == 10 * MINUTE
    )


async def test_a_free_cancellation_does_not_go_through_once_it_has_a_fee(world):
    w = await world(capacity=FEES)
    booking = await w.book(at=2 * 24 * 60 + 1)
    shown = await w.services.bookings.preview_cancellation(ACME, booking.id)
    await w.run(minutes=2)
    with outdated(w):
        await w.services.bookings.cancel(AS_ACME, booking.id, shown.confirmation)
    assert (shown.fee_nanos, (await w.services.bookings.preview_cancellation(ACME, booking.id)).fee_nanos) == (
        0,
        5 * MINUTE,
    )


async def test_an_active_bookings_fee_may_fall_but_not_rise(world):
    w = await world(capacity=FEES)
    kept, extended = await w.active(), await w.active()
    shown, other = [await w.services.bookings.preview_cancellation(ACME, booking.id) for booking in (kept, extended)]
    await w.run(minutes=2)
    await w.services.bookings.cancel(AS_ACME, kept.id, shown.confirmation)
    assert 0 < (await w.statement(kept)).lines[-1].nanos < shown.fee_nanos

    await w.services.bookings.extend(AS_ACME, extended.id, TEN_MINUTES)
    with outdated(w):
        await w.services.bookings.cancel(AS_ACME, extended.id, other.confirmation)


async def test_a_booking_whose_time_ran_out_is_not_reported_as_cancelled(world):
    w = await world()
    booking = await w.active()
    shown = await w.services.bookings.preview_cancellation(ACME, booking.id)
    w.clock.advance(minutes=11)  # and the ledger has not looked since
    with outdated(w):
        await w.services.bookings.cancel(AS_ACME, booking.id, shown.confirmation)
    assert (await w.services.bookings.preview_cancellation(ACME, booking.id)).bookings == []


async def test_an_extension_shows_the_new_total_and_is_made_once(world):
    w = await world()
    booking = await w.book(at=60, minutes=30)
    shown = await w.services.bookings.preview_extension(ACME, booking.id, TEN_MINUTES)
    assert (shown.end, shown.added_nanos, shown.price_nanos) == (after(minutes=100), 10 * MINUTE, 40 * MINUTE)
    longer = await w.services.bookings.extend(AS_ACME, booking.id, TEN_MINUTES, shown.confirmation)
    assert (longer.end, longer.price_nanos) == (shown.end, shown.price_nanos)
    with outdated(w):
        await w.services.bookings.extend(AS_ACME, booking.id, TEN_MINUTES, shown.confirmation)


@pytest.mark.parametrize("start", [None, after(minutes=30)])
async def test_maintenance_is_checked_again_for_bookings_made_since_its_review(world, start):
    w = await world(NODES)
    window = ("one",), start, timedelta(hours=3), None
    shown = await w.services.maintenance.schedule(AS_OPERATOR, *window, dry_run=True)
    booking = await w.book(at=60, prefer_device="a")
    with outdated(w):
        await w.services.maintenance.schedule(AS_OPERATOR, *window, shown.confirmation)

    shown = await w.services.maintenance.schedule(AS_OPERATOR, *window, dry_run=True)
    await w.run(minutes=1)
    made = await w.services.maintenance.schedule(AS_OPERATOR, *window, shown.confirmation)
    assert [one.id for one in shown.moved] == [one.id for one in made.moved] == [booking.id]


async def test_a_drain_does_what_its_preview_says(world):
    w = await world(NODES)
    active = await w.active(minutes=30)
    (here,) = active.devices
    node, elsewhere = ("one", "b") if here == "a" else ("two", "a")
    early = await w.services.nodes.preview_drain(AS_OPERATOR.caller, node)
    movable, stuck = [await w.book(at=at, prefer_device=here) for at in (60, 120)]
    await w.book(at=120, prefer_device=elsewhere)
    with outdated(w):
        await w.services.nodes.drain(AS_OPERATOR, node, early.confirmation)

    shown = await w.services.nodes.preview_drain(AS_OPERATOR.caller, node)
    assert [[one.id for one in part] for part in (shown.moved, shown.affected)] == [[active.id, movable.id], [stuck.id]]
    await w.services.nodes.drain(AS_OPERATOR, node, shown.confirmation)
    await w.look()
    assert [(await w.view(one)).devices for one in (active, movable, stuck)] == [[elsewhere], [elsewhere], [here]]
