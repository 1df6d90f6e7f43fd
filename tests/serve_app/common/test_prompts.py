"""What the scheduler is told of a prompt: its likely tokens, how far off they may be, and the hashes of its prefix."""

import json
import random
import re
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from serve_app.common.prompts import BLOCK_BYTES, Prompt, PromptCounter, PromptParts, fixed_estimate
from serve_app.pipeline.request import parse_request
from tests.support.locations import ROOT

WORDS = {
    "prose": ["the", "of a", "river runs", "past an old", "mill,", "and every team", "books its time.", "beforehand"],
    "code": ["\n        ", "self._slots[i]", "=", "max(0,", "x_2)", "if", "not", "->", "None:", "0x1F40", "{}"],
    "chinese": ["模型的", "速度。", "每个团队", "预订", "时间,", "服务器会回答"],
    "russian": ["каждая", "команда", "бронирует", "своё", "время,", "и", "модель", "отвечает"],
}
COARSE = r" ?[a-zA-Z]{1,8}| ?[\u0430-\u0451]{1,5}|\d{1,3}|\s+|[\u4e00-\u9fff]{1,2}|."
TOKENIZERS = {
    "by words": lambda text: len(text.split()),
    "coarse": lambda text: len(re.findall(COARSE, text)),
    "fine": lambda text: len(re.findall(rb" ?[a-zA-Z]{1,5}|[\x80-\xff]{1,2}|[\s\S]", text.encode())),
}


def prompt_of(*contents, **fields):
    messages = [each if isinstance(each, dict) else {"role": "user", "content": each} for each in contents]
    return parse_request("chat/completions", json.dumps({"model": "m", "messages": messages, **fields}).encode()).prompt


def text_of(rng, kind):
    return " ".join(rng.choices(WORDS[kind], k=rng.randint(500, 4000)))


@given(st.text(" \n\x1caB7,éя模😀", max_size=200))
def test_a_short_text_is_measured_as_a_long_one_is(text):
    short, padded = (Prompt.of(one.encode(), PromptParts(), b"", b"") for one in (text, text + " " * BLOCK_BYTES))
    words, changes, spaces, *others = short.characters
    assert padded.characters == [words, changes, spaces + BLOCK_BYTES, *others]


def count_and_learn(counter, text, tokenize, tenant="acme"):
    """Returns the share by which the true count exceeds the one given, and the error that was stated."""
    features, true = prompt_of(text).features(), tokenize(text) + 20
    tokens, error = counter.count("m", tenant, features)
    counter.learn("m", tenant, features, true)
    return true / tokens - 1, error


def image(data):
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}


@pytest.mark.parametrize("tokenizer", TOKENIZERS)
@pytest.mark.parametrize("kind", WORDS)
def test_the_error_covers_the_true_count_from_the_first_request_and_soon_becomes_small(kind, tokenizer):
    rng, counter = random.Random(1), PromptCounter()
    results = [count_and_learn(counter, text_of(rng, kind), TOKENIZERS[tokenizer]) for _ in range(40)]
    assert results[0][0] <= results[0][1] <= 1
    assert sum(missed > error for missed, error in results) <= 2
    assert max(abs(missed) for missed, _ in results[20:]) < 0.03
    assert sorted(error for _, error in results[20:])[10] < 0.05


@pytest.mark.parametrize("kind", ["code", "chinese", "russian"])
def test_the_error_widens_for_a_kind_of_text_that_the_tenant_has_not_sent_before(kind):
    rng, counter = random.Random(2), PromptCounter()
    *_, (_, before) = (count_and_learn(counter, text_of(rng, "prose"), TOKENIZERS["fine"]) for _ in range(30))
    missed, error = count_and_learn(counter, text_of(rng, kind), TOKENIZERS["fine"])
    assert max(abs(missed), 5 * before) < error


def test_counts_follow_a_model_whose_tokenizer_changes():
    rng, counter = random.Random(3), PromptCounter()
    for tokenizer in ("by words", "fine", "by words"):
        results = [count_and_learn(counter, text_of(rng, "code"), TOKENIZERS[tokenizer]) for _ in range(30)]
        assert max(abs(missed) for missed, _ in results[5:]) < 0.1


@pytest.mark.parametrize(("ratio", "after", "within"), [(1, 1, 0.005), (1.4, 5, 0.03), (0.6, 5, 0.03)])
def test_a_tokenizers_count_is_trusted_unless_the_replica_disagrees(ratio, after, within):
    rng, counter = random.Random(4), PromptCounter()
    for number in range(20):
        counted = TOKENIZERS["fine"](text := text_of(rng, "code"))
        features, true = prompt_of(text).features(counted, 1), round(ratio * counted) + 30
        tokens, error = counter.count("m", "acme", features)
        counter.learn("m", "acme", features, true)
        assert number < after or abs(true / tokens - 1) <= min(error, within)
        assert number < after or ratio != 1 or error < within


def test_what_an_image_costs_is_learned():
    counter = PromptCounter()
    for _ in range(3):
        counter.learn("m", "acme", prompt_of([image("AA")]).features(), 2510)
    assert counter.count("m", "acme", prompt_of([image("AB")] * 4).features()).tokens == pytest.approx(10_000, rel=0.03)


def test_tools_their_calls_and_reasoning_are_counted():
    words = "word " * 1000
    for prompt in (
        prompt_of("Hi", tools=[{"type": "function", "function": {"name": "f", "description": words}}]),
        prompt_of({"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": words}}]}),
        prompt_of({"role": "assistant", "reasoning_content": words}),
        prompt_of([{"type": "text", "text": words}]),
    ):
        assert 1000 < fixed_estimate(prompt.features()) < 1100


def test_no_report_makes_a_count_absurd_or_changes_another_tenants_or_models():
    rng, counter, features = random.Random(5), PromptCounter(), prompt_of("word " * 1000).features()
    untaught = counter.count("m", "other", features)
    for _ in range(500):
        text = text_of(rng, rng.choice(list(WORDS)))[: rng.choice([1, 100, 10_000])]
        counter.learn("m", "acme", prompt_of(text).features(), rng.choice([1, 50, 10_000]))
        tokens, error = counter.count("m", "acme", features)
        assert (tokens >= 1, 0 <= error <= 1) == (True, True)
    assert counter.count("m", "other", features) == counter.count("n", "acme", features) == untaught


def test_the_tenant_that_was_seen_longest_ago_is_forgotten(monkeypatch):
    monkeypatch.setattr("serve_app.common.prompts._MOST_TENANTS", 2)
    counter, features = PromptCounter(), prompt_of("word " * 1000).features()
    for tenant in "abac":
        counter.learn("m", tenant, features, 1200)
    assert [counter.count("m", tenant, features).tokens > 1150 for tenant in "abc"] == [True, False, True]


def test_silence_about_the_cache_means_a_miss_only_from_a_replica_that_has_reported_on_it():
    counter = PromptCounter()
    reports = [("a", None), ("a", 16), ("a", None), ("b", None)]
    assert [counter.cached(*report) for report in reports] == [None, 16, 0, None]


SYSTEM, QUESTION = {"role": "system", "content": "s" * 3000}, "q" * 3000


def shared_blocks(one, other):
    one, other = one.prefix_hashes("acme"), other.prefix_hashes("acme")
    shared = len(set(one) & set(other))
    assert one[:shared] == other[:shared]  # Nothing matches after the first difference.
    return shared


def test_a_later_turn_begins_with_the_hashes_of_the_earlier_one():
    first = prompt_of(SYSTEM, QUESTION)
    later = prompt_of(SYSTEM, QUESTION, {"role": "assistant", "content": "a" * 2000}, "And?", temperature=0.5, seed=1)
    assert (len(first.hashes), len(later.hashes), shared_blocks(first, later)) == (5, 7, 5)


@pytest.mark.parametrize(
    ("other", "shared"),
    [
        (prompt_of(SYSTEM, [{"type": "text", "text": QUESTION, "cache_control": {"type": "ephemeral"}}]), 5),
        (prompt_of(dict(reversed(SYSTEM.items())), QUESTION), 5),
        (prompt_of(SYSTEM, "Q" + QUESTION[1:]), 2),
        (prompt_of(SYSTEM, {"role": "tool", "content": QUESTION}), 2),
        (prompt_of(SYSTEM, QUESTION, tools=[{"type": "function", "function": {"name": "f"}}]), 0),
        (prompt_of(SYSTEM, QUESTION, chat_template_kwargs={"enable_thinking": False}), 0),
    ],
    ids=["parts", "order of keys", "text", "role", "tools", "template"],
)
def test_hashes_match_as_far_as_the_engine_would_see_the_same_prompt(other, shared):
    assert shared_blocks(prompt_of(SYSTEM, QUESTION), other) == shared


def test_an_image_takes_blocks_by_its_likely_tokens_and_not_by_its_bytes():
    small, large = (prompt_of(SYSTEM, [image(data)], QUESTION) for data in ("AA", "AB" * 50_000))
    assert (len(small.hashes), len(large.hashes), shared_blocks(small, large)) == (9, 9, 2)


def test_hashes_are_a_tenants_own_and_the_same_in_another_process():
    script = "import tests.serve_app.common.test_prompts as t; print(t.prompt_of(t.SYSTEM).prefix_hashes('acme'))"
    theirs = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, check=True).stdout
    ours = prompt_of(SYSTEM).prefix_hashes("acme")
    assert (theirs.strip(), len(ours)) == (str(ours), 2)
    assert set(ours).isdisjoint(prompt_of(SYSTEM).prefix_hashes("other"))


def test_what_is_kept_of_a_prompt_is_bounded():
    assert len(prompt_of([image("")] * 5000).hashes) < 1300
    beyond_any_context = prompt_of("a" * 8193 * BLOCK_BYTES)
    assert (beyond_any_context.text, beyond_any_context.prefix_hashes("acme")) == (b"", ())
