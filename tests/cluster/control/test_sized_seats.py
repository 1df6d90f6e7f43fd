"""These tests sell seats of a size through the ledger, on an engine with the costs of a 32B model on an H100."""

from dataclasses import replace
from datetime import timedelta
from zoneinfo import ZoneInfo

import pytest

from cluster.booking.recurrence import Recurrence
from cluster.cli.bookings import _describe_quote
from cluster.common.errors import Conflict
from cluster.config.models import ModelConfig
from cluster.control.bookings.records import LIVE_BOOKINGS, BookingMade
from cluster.control.bookings.sale import BookingRequest
from cluster.control.plane.integrity import violations
from cluster.protocol.booking import Seat
from cluster.protocol.callers import OPERATOR
from tests.support.builders import after, gpu, model, profile
from tests.support.world import AS_OPERATOR, BERLIN

CHAT = Seat(40, prompt_tokens=8000, requests_per_minute=2)
LONG = Seat(40, prompt_tokens=30_000, requests_per_minute=1)
HOUR = timedelta(hours=1)
PRICES = {"seat_tok_s_hour": "0.005"}


def measured(base_s=0.0175, **fields):
    return profile({n: 1 / (base_s + 0.0001 * n) for n in (1, 64)}, 1 / 0.00013, 85e-9, **fields)


@pytest.fixture
def served(world):
    async def serve(devices="a", context=32_768, *, provider=False, **fields):
        attached = [{"url": "http://127.0.0.1:1", "exclusive": True, "slots": 64}]
        keys = {"context": context, "prices": PRICES}
        m = ModelConfig(name="m", providers=attached, **keys) if provider else model(slots=64, min_replicas=0, **keys)
        w = await world([gpu(name, name) for name in devices], [m], prices={"gpu_hour": "2"})
        w.measured, w.load_s = measured(**fields), 2
        await (w.look() if provider else w.profile())
        return w

    return serve


async def quote(w, seat, **fields):
    return await w.services.bookings.quote(OPERATOR, BookingRequest("acme", "m", HOUR, after(hours=1), seat, **fields))


async def refusal(attempt):
    with pytest.raises(Conflict) as refused:
        await attempt
    return refused.value


async def book_without_a_size(w, name, minutes):
    """Records a seat as the releases before sizes did. By the step model, four of them do not fit together."""
    seat, window = Seat(50, batch=4, input_tokens_per_s=190), {"start": w.clock(), "end": after(minutes=minutes)}
    made = BookingMade(
        booking=name, tenant="acme", kind="seat", model="m", devices=("a",), hour_nanos=7 * 10**9, seat=seat, **window
    )
    await w.ledger.plane.commit("ledger", lambda state, now: iter([made]))
    return w.state[LIVE_BOOKINGS][name]


@pytest.mark.parametrize("provider", [False, True])
@pytest.mark.parametrize(("seat", "count"), [(CHAT, 4), (Seat(40), 4), (LONG, 2)])
async def test_seats_are_sold_on_the_terms_that_were_quoted_until_the_engine_is_full(served, provider, seat, count):
    w = await served(provider=provider)
    for _ in range(count):
        quoted, booked = await quote(w, seat), await w.book(at=60, minutes=60, seat=seat)
        size = (seat.prompt_tokens or 8000, seat.requests_per_minute or 2, quoted.first_token_s, quoted.price_nanos)
        assert (booked.prompt_tokens, booked.requests_per_minute, booked.first_token_s, booked.price_nanos) == size
        assert count <= quoted.first_token_s / (booked.prompt_tokens * 0.00013) < 8
    assert (await refusal(quote(w, seat))).next_available == after(hours=2)


@pytest.mark.parametrize("provider", [False, True])
async def test_an_extension_must_fit_beside_the_seats_that_follow(served, provider):
    w = await served(provider=provider)
    first = await w.book(at=60, seat=LONG)
    for _ in range(2):
        await w.book(at=80, seat=LONG)
    assert "at most 10m" in str(await refusal(w.services.bookings.extend(AS_OPERATOR, first.id, HOUR)))


async def test_a_refusal_names_the_shortage_and_what_would_fit(served):
    w = await served(kv_tokens=40_000)
    too_long = await refusal(quote(w, replace(LONG, prompt_tokens=50_000)))
    assert (too_long.code, too_long.param) == ("seat_too_large", "prompt_tokens")
    assert "too short a context for that seat. It would fit with prompts of at most 32768 tokens." in str(too_long)
    await w.book(at=60, minutes=60, seat=LONG)
    crowded = str(await refusal(quote(w, LONG)))
    assert "too little KV memory. It would fit with prompts of at most 8000 tokens." in crowded
    await quote(w, replace(LONG, prompt_tokens=8000))


async def test_a_larger_seat_costs_more_in_proportion_to_its_share_and_a_smaller_one_no_less(served):
    w = await served(base_s=0.014)
    seats = [await w.book(at=60 * n, minutes=60, seat=seat) for n, seat in enumerate((CHAT, LONG), 2)]
    chat, long = (w.state[LIVE_BOOKINGS][seat.id].seat.share for seat in seats)
    assert [seat.price_nanos for seat in seats] == [200_000_000, pytest.approx(200_000_000 * long / chat)]
    assert 2 < long / chat < 3
    assert (await quote(w, Seat(40, prompt_tokens=100, requests_per_minute=1))).price_nanos == 200_000_000


async def test_the_quote_says_when_a_whole_gpu_is_cheaper(served):
    w = await served(context=4096, base_s=0.014)
    dear, cheap, whole = [await quote(w, seat) for seat in (Seat(40, 14), Seat(40, 10), None)]
    assert (dear.price_nanos, dear.cheaper_gpu_nanos) == (2_800_000_000, 2_000_000_000)
    assert (cheap.cheaper_gpu_nanos, whole.cheaper_gpu_nanos, whole.first_token_s) == (None, None, None)
    shown = [_describe_quote(one.model_dump(mode="json"), ZoneInfo("UTC")) for one in (dear, cheap)]
    assert ["A whole GPU is cheaper, at 2.00" in text for text in shown] == [True, False]
    assert f"At most {dear.first_token_s:g} s for the first token" in shown[0]


async def test_a_series_is_quoted_the_longest_first_token_time_of_its_bookings(served):
    w = await served(base_s=0.014)
    alone = await quote(w, CHAT)
    await w.book(at=60 + 1440, seat=LONG)
    series = await quote(w, CHAT, repeat=Recurrence(BERLIN, range(7), count=2))
    assert series.first_token_s == (await w.book(at=60 + 1440, seat=CHAT)).first_token_s > alone.first_token_s


async def test_a_large_context_does_not_cut_the_spot_slots(served):
    w = await served(context=128_000, base_s=0.014, kv_tokens=260_000)
    await w.active(rate=40)
    assert w.pools["m"].route.replicas[0].spot_slots == 63


async def test_no_seat_is_sold_from_a_profile_of_short_prompts(served):
    assert (await refusal(quote(await served(prompts=()), CHAT))).code == "not_profiled"


async def test_a_profile_of_short_prompts_is_replaced_and_its_seats_stay_although_they_no_longer_fit(served):
    w = await served(prompts=())
    old = [await book_without_a_size(w, f"old-{n}", 30) for n in range(4)]
    await w.run(10)
    w.measured = measured()
    await w.run(minutes=3)
    assert (w.pools["m"].route.replicas[0].profile, violations(w.state)) == (w.measured, [])
    assert {(b.seat, b.state) for b in w.state[LIVE_BOOKINGS].values()} == {(old[0].seat, "active")}
    assert (await refusal(w.book(seat=CHAT))).code == "no_capacity"
    assert (await quote(w, CHAT)).first_token_s


@pytest.mark.parametrize("prompts", [{}, {"prompts": ()}])
async def test_seats_without_a_size_keep_their_terms_and_price_when_extended_and_moved(served, prompts):
    w = await served("ab", **prompts)
    old = [await book_without_a_size(w, f"old-{n}", 60 if n else 10) for n in range(4)]
    await w.run(10)
    await w.services.bookings.extend(AS_OPERATOR, old[0].id, timedelta(minutes=20))
    w.dead.add("a")
    await w.look()
    await w.run(10)
    now = [w.state[LIVE_BOOKINGS][booking.id] for booking in old]
    assert {(b.seat, b.hour_nanos, b.devices, b.state) for b in now} == {(old[0].seat, 7 * 10**9, ("b",), "active")}
    assert ((await w.view(old[0])).prompt_tokens, violations(w.state)) == (None, [])


async def test_seats_are_not_moved_together_where_they_would_not_fit(served):
    w = await served("ab")
    for _ in range(3):
        await w.book(at=60, seat=LONG)
    assert (await refusal(w.book(at=60))).code == "no_capacity"


async def test_seats_leave_a_lost_device_together_although_the_margin_has_grown(served):
    w = await served("ab")
    seats = [await w.active(seat=CHAT) for _ in range(4)]
    await w.services.capacity.change(AS_OPERATOR, {"seat_margin_percent": 30})
    w.dead.add(lost := seats[0].devices[0])
    await w.look()
    assert {w.state[LIVE_BOOKINGS][seat.id].devices for seat in seats} == {("a",), ("b",)} - {(lost,)}
