"""A statement counts every request of its tenant, says what became of each, and advises the next booking."""

from cluster.protocol.records import TermsRecord
from tests.support.builders import after, run


def seated(booking, prompt=10, requests=1, miss=None, **changes):
    terms = TermsRecord(booking=booking.id, miss=miss, prompt_tokens=prompt, stream_ms=9000, requests=requests)
    return run(nanos=0, tier="seat", booking=booking.id, terms=terms, **changes)


def overflowed(booking, reason, prompt=10, **changes):
    return run(terms=TermsRecord(booking=booking.id, overflow=reason, prompt_tokens=prompt, stream_ms=9000), **changes)


async def seat_in(world):
    w = await world()
    await w.profile()
    booking = await w.active(rate=30)
    await w.run(minutes=2)
    return w, booking


async def test_requests_that_fell_to_spot_are_counted_with_their_reason_and_the_seat_that_would_have_taken_them(world):
    w, booking = await seat_in(world)
    times = [after(seconds=10 * number) for number in range(6)]
    await w.ship(*(seated(booking, 2000, at=at, tokens_per_s=35) for at in times[:3]))
    await w.ship(*(overflowed(booking, "requests_per_minute", 2000, at=at) for at in times[3:]))
    statement = await w.statement(booking)

    delivered, advice = statement.delivered, statement.advice
    assert (delivered.requests, delivered.served_requests, delivered.overflowed) == (6, 3, 3)
    assert statement.summary == [
        "6 requests in all: 3 served on the seat, 3 overflowed.",
        "The seat did not take 3: 3 came when its input for the minute was used up.",
        "0 of the 3 within its terms missed the promise.",
        "They ran at 35 tokens/s on average, for 30 promised.",
    ]
    assert (advice.streams, advice.prompt_tokens >= 2000) == (1, True)
    assert advice.prompt_tokens * advice.requests_per_minute >= 12_000
    assert [sum(getattr(p, name) for p in delivered.periods) for name in ("requests", "overflowed")] == [6, 3]
    # What overflowed was paid for as spot, and is neither the seat's work nor a part of its bill.
    assert (delivered.output_tokens, statement.overrun_nanos, statement.credited_nanos) == (15, 0, 0)


async def test_requests_that_waited_for_the_seat_are_not_said_to_be_within_its_terms_and_get_advice(world):
    w, booking = await seat_in(world)
    waited = TermsRecord(booking=booking.id, waited_for="streams", prompt_tokens=10, stream_ms=9000)
    await w.ship(seated(booking), run(nanos=0, tier="seat", booking=booking.id, terms=waited))
    statement = await w.statement(booking)

    assert statement.summary == [
        "2 requests in all: 2 served on the seat, 0 overflowed.",
        "It took 1 with no promised first token: 1 found all of its streams in use.",
        "0 of the 2 on it missed the promise.",
    ]
    assert (statement.delivered.waited_by_reason["streams"], statement.advice.streams) == (1, 2)


async def test_requests_that_nobody_answered_are_credited_and_are_no_usage(world):
    w, booking = await seat_in(world)
    nothing = {"replica": "", "input_tokens": 0, "output_tokens": 0, "outcome": "failed"}
    await w.ship(
        seated(booking, requests=4, miss="failed", missed_ms=40_000, **nothing),
        seated(booking, miss="first_token", missed_ms=20_000),
        overflowed(booking, "unavailable", nanos=0, **nothing),
    )
    statement = await w.statement(booking)

    assert statement.summary == [
        "6 requests in all: 1 served on the seat, 1 overflowed, 4 not answered.",
        "The seat did not take 1: 1 came while it was down.",
        "5 of the 5 within its terms missed the promise: 1 had a late first token, 4 failed.",
        "5 of 6 requests ended with an error.",
    ]
    assert (("misses", 60) in await w.lines(booking), statement.advice) == (True, None)
    assert (await w.usage()).requests == 1


async def test_a_record_of_an_earlier_release_counts_as_served(world):
    w, booking = await seat_in(world)
    await w.ship(run(nanos=0, tier="seat", booking=booking.id, missed_ms=1000))
    assert (await w.statement(booking)).summary == [
        "1 request in all: 1 served on the seat, 0 overflowed.",
        "1 of the 1 within its terms missed the promise.",
    ]
