"""The benchmark of traces: how it reads them, whom it counts, and that its fake clock runs the real scheduler."""

import json

import pytest

from loadtest.scoring import StreamResult, percentile
from loadtest.traces import on_fake_clock
from loadtest.traces.engines import MODES, EngineChoice
from loadtest.traces.replay import FINISH_WITHIN_S, Replay
from loadtest.traces.workloads import SEATS, Workload, chat, load
from loadtest.workload import BLOCK_TOKENS, Turn


@pytest.fixture(scope="module")
def drawn_chat():
    return chat()


def write(folder, text):
    (file := folder / "trace").write_text(text)
    return str(file)


def turn_lines(*turns):
    rows = ({"input_length": BLOCK_TOKENS * len(ids) - 1, "output_length": 9, "hash_ids": ids} for ids in turns)
    return "\n".join(map(json.dumps, rows))


def test_drawn_chat_has_the_percentiles_of_the_production_trace(drawn_chat):
    turns = [turn for (turn,) in drawn_chat.conversations]
    for lengths, expected in (
        ([turn.prompt_tokens for turn in turns], [1020, 2735, 4142]),
        ([turn.answer_tokens for turn in turns], [129, 424, 601]),
    ):
        assert [percentile(lengths, percent) for percent in (50, 90, 99)] == pytest.approx(expected, rel=0.05)


def test_turns_are_joined_by_their_prefixes_and_short_conversations_are_left_out(tmp_path):
    first, second, third = [0, 1, 2], [0, 1, 3, 4], [0, 1, 3, 5, 6]
    too_long = [0, 1, 3, 5, *range(100, 160)]
    trace = turn_lines(first, [0, 7, 8], second, [0, 7, 9, 10], third, too_long)
    (conversation,) = load(write(tmp_path, trace)).conversations
    assert [list(turn.blocks) for turn in conversation] == [first, second, third]


def test_prompts_share_exactly_the_text_of_the_blocks_that_they_share():
    one, other = (Turn(1000, 1, blocks).body()["messages"][0]["content"].split() for blocks in ((1, 2), (1, 3)))
    assert len(one) == len(other) == 1000
    assert one[:BLOCK_TOKENS] == other[:BLOCK_TOKENS]
    assert one[BLOCK_TOKENS : BLOCK_TOKENS + 16] != other[BLOCK_TOKENS : BLOCK_TOKENS + 16]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must name the columns"),
        ("ContextTokens,GeneratedTokens\n5,-1", "Line 2"),
        ("ContextTokens,GeneratedTokens\n", "has no conversation"),
        ('{"input_length": 600, "output_length": 1, "hash_ids": [1]}', "one of hash_ids for every"),
    ],
)
def test_a_wrong_trace_is_refused_with_what_is_wrong(tmp_path, text, message):
    with pytest.raises(SystemExit, match=message):
        load(write(tmp_path, text))


def test_a_seats_requests_count_against_it_if_they_overflow_fail_or_never_end():
    turn = Turn(10, 101, ())
    replay = Replay(Workload("chat", 8000, 2, 0.97, [[turn]]), 1, [2.0] * SEATS, 0)
    fast = {"first_s": 2, "last_s": 3, "tokens": 101, "ended_s": 3}
    seen = fast | {"tier": "seat"}, fast | {"tier": "spot"}, {"ended_s": 61, "error": "429"}, {}
    for client, fields in enumerate(seen):
        vars(replay.begin(client, turn, 1)).update(vars(StreamResult(1, **fields)))
    replay.end(100)
    assert not replay.is_over(101)
    assert replay.is_over(100 + FINISH_WITHIN_S)

    outcome = replay.outcome(100, 100 + FINISH_WITHIN_S)
    assert (outcome.kept_share, outcome.input_tokens, outcome.output_tokens) == (0.5, 20, 202)
    assert [request.is_on_seat for request in outcome.requests] == [True, False, False, False]
    assert [request.began_in_time for request in outcome.requests if request.is_within_terms] == [True, False, False]


@pytest.mark.parametrize("mode", MODES)
def test_seats_keep_their_rate_in_chat_where_the_bare_engine_loses_it(drawn_chat, mode):
    case = drawn_chat, EngineChoice("32b-h100", mode), 1, 60
    ours = on_fake_clock.through_slotbook(*case)
    alone, flooded = (on_fake_clock.on_bare_engine(*case, SEATS, streams) for streams in (0, 32))
    assert ours.seats == SEATS
    assert flooded.kept_share < 0.5 < 0.9 < ours.kept_share
    assert ours.output_per_s > 1.5 * alone.output_per_s
