"""The limits on a body's shape, and JSON that is written in parts."""

import asyncio
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cluster.common.errors import Invalid, TooLarge
from serve_app.common.bodies import (
    EncodedList,
    dump,
    encode,
    parse_object,
    require_within_limits,
    send_body,
    within_if_waiting,
)

TEXT = st.text('a\\",[]{}\0')
VALUES = st.recursive(st.none() | TEXT, lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner))


def count(value):
    """An empty list or object counts as if it held one value."""
    inner = list(value.values()) if isinstance(value, dict) else value
    return max(1, len(inner)) + sum(map(count, inner)) if isinstance(inner, list) else 0


@given(VALUES)
def test_values_are_counted_exactly_whatever_their_text_holds(value):
    require_within_limits(content := json.dumps([value]).encode(), count([value]))
    with pytest.raises(TooLarge):
        require_within_limits(content, count([value]) - 1)


@pytest.mark.parametrize(
    ("item", "times", "limit"), [(b"1,", 1_000_000, "1000000 values"), (b"[[]],", 50_000, "100000 objects and lists")]
)
def test_too_many_are_refused_by_their_limit(item, times, limit):
    assert parse_object(b'{"a": [%b1]}' % (item * (times - 2)))
    with pytest.raises(TooLarge, match=limit):
        parse_object(b'{"a": [%b1]}' % (item * times))


@pytest.mark.parametrize("padding", [0, 300_000])
@pytest.mark.parametrize(("opening", "inmost", "closing"), [(b"[", b"", b"]"), (b'{"]":', b'"[["', b"}")])
def test_so_is_deep_nesting(opening, inmost, closing, padding):
    def nested(levels):
        return b'{"a": %b%b%b}' % (opening * (levels - 1), inmost, closing * (levels - 1)) + b" " * padding

    assert parse_object(nested(128))
    for levels in (129, 300, 5000):
        with pytest.raises(Invalid, match="limit is 128 levels"):
            parse_object(nested(levels))
    with pytest.raises(Invalid, match="limit is 128 levels"):
        require_within_limits(b"[" * 5000, most_values=4096)


@pytest.mark.parametrize("waits", [0, 1, 3])
async def test_work_gives_its_result_or_its_error_however_often_it_waits(waits):
    async def divide(by):
        for _ in range(waits):
            await asyncio.create_task(asyncio.sleep(0))
        return 6 / by

    assert await within_if_waiting(600, divide(2)) == 3
    with pytest.raises(ZeroDivisionError):
        await within_if_waiting(600, divide(0))


@pytest.mark.parametrize(("seconds", "error"), [(0, TimeoutError), (600, asyncio.CancelledError)])
async def test_work_that_waits_is_ended_by_its_time_or_its_task_and_may_tidy_up(seconds, error):
    async def wait_for_ever():
        try:
            if seconds:
                asyncio.get_running_loop().call_soon(asyncio.current_task().cancel)
            await asyncio.Future()
        finally:
            tidied.append(await asyncio.sleep(0, "after a wait"))

    tidied = []
    with pytest.raises(error):
        await asyncio.create_task(within_if_waiting(seconds, wait_for_ever()))
    assert tidied == ["after a wait"]


@given(VALUES, st.lists(VALUES))
def test_parts_that_were_encoded_beforehand_give_the_same_json(one, several):
    listed = EncodedList([*EncodedList.of(several[:2]), *EncodedList.of(several[2:])])
    assert json.loads(dump([listed, encode(one), one, {"a": listed}])) == [several, one, one, {"a": several}]


async def test_a_large_body_is_sent_in_bounded_writes():
    async def send(message):
        sent.append(message)

    sent, parts = [], [b"a" * 3_000_000, *[b"bc"] * 300_000]
    await send_body(send, parts)
    assert b"".join(message["body"] for message in sent) == b"".join(parts)
    assert max(len(message["body"]) for message in sent) <= 512 * 1024
    assert [message["more_body"] for message in sent] == [True] * (len(sent) - 1) + [False]
