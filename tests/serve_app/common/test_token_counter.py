"""What is billed of the counts that a replica claims."""

import json

import pytest

from cluster.protocol.snapshot import Replica
from serve_app.common.streams import TokenCounter
from serve_app.pipeline.request import parse_request
from tests.support.fake_provider import chunk

SAID = [{"content": "a"}, {"content": "b"}]
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}


def chat(content="Hi", **fields):
    body = {"model": "m", "messages": [{"role": "user", "content": content}]} | fields
    return parse_request("chat/completions", json.dumps(body).encode())


def provider(dialect):
    return Replica("a", 1, dialect, "m", is_provider=True)


def counted(request, usage=None, said=SAID, dialect="openai"):
    counter = TokenCounter(request.token_bounds(4096), provider(dialect))
    for delta in said:
        counter.read(chunk(delta))
    counter.read(chunk({}, "stop"))
    counter.read({"choices": [], "usage": usage})
    return counter


def usage(prompt, completion, **details):
    return {"prompt_tokens": prompt, "completion_tokens": completion, **details}


@pytest.mark.parametrize("dialect", ["openai", "vllm", "llamacpp"])
@pytest.mark.parametrize("claim", [None, 0, -5, "many", True, [], 2_000_000_000, 2e9, 1e300])
def test_a_count_that_cannot_be_true_gives_way_to_the_estimate(claim, dialect):
    counter = counted(request := chat(), usage(claim, claim), dialect=dialect)
    assert (counter.count().estimated, counter.count()[:2]) == (True, (request.input_tokens, 2))


def test_so_does_no_count_at_all():
    counter = counted(request := chat())
    assert (counter.count().estimated, counter.count()[:2]) == (True, (request.input_tokens, 2))


@pytest.mark.parametrize("dialect", ["openai", "vllm", "llamacpp"])
def test_a_count_may_be_written_as_a_float(dialect):
    counter = counted(chat(), usage(7.0, 5.0), dialect=dialect)
    assert (counter.count().estimated, counter.count()[:2]) == (False, (7, 5))


def test_one_wrong_count_leaves_the_other_standing():
    assert counted(chat(max_tokens=5), usage(7, 6000)).count()[:2] == (7, 2)
    assert counted(chat(), usage(7, 50, total_tokens=2_000_000_000)).count()[:2] == (7, 50)


def test_no_more_than_max_tokens_is_billed_if_the_provider_ignores_it():
    assert counted(chat(max_tokens=3), usage(7, 10), SAID * 5).count()[:2] == (7, 3)


@pytest.mark.parametrize(
    ("request_", "claim"),
    [
        pytest.param(chat("x" * 300_000), usage(300_000, 2), id="a prompt beyond the configured context"),
        pytest.param(chat(), usage(3000, 2), id="a long template"),
        pytest.param(chat([IMAGE, IMAGE]), usage(90_000, 2), id="images"),
        pytest.param(chat(), usage(7, 120_000), id="hidden reasoning"),
        pytest.param(chat(max_tokens=100, n=3), usage(7, 300), id="several choices"),
        pytest.param(
            chat(max_tokens=5),
            usage(7, 902, completion_tokens_details={"reasoning_tokens": 900}),
            id="reasoning beyond max_tokens",
        ),
    ],
)
def test_honest_large_counts_are_billed_in_full(request_, claim):
    assert counted(request_, claim).count()[:2] == (claim["prompt_tokens"], claim["completion_tokens"])


def test_an_answer_in_one_chunk_is_not_estimated_at_one_token():
    assert counted(chat(), said=[{"content": "word " * 200}]).count().output_tokens == 200


def test_token_ids_are_not_estimated_by_their_digits():
    assert parse_request("completions", b'{"model": "m", "prompt": [15339, 1917]}').input_tokens == 2


def test_tokens_after_the_last_believable_running_count_are_estimated():
    counter = TokenCounter(chat().token_bounds(), provider("vllm"))
    for claim in (5, None, 2_000_000_000):
        counter.read(chunk({"content": "a"}) | {"usage": usage(7, claim)})
    assert (counter.count().estimated, counter.count()[:2], counter.longest) == (True, (7, 7), 7)


def test_a_role_is_not_the_first_token():
    counter = TokenCounter(chat().token_bounds(), provider("openai"))
    counter.read(chunk({"role": "assistant", "content": ""}))
    assert (counter.has_begun, counter.longest) == (True, 0)


def test_a_finish_reason_that_is_repeated_does_not_finish_another_choice():
    counter = counted(chat(n=2))
    counter.read(chunk({}, "stop"))
    assert not counter.is_finished


@pytest.mark.parametrize(("dialect", "shown"), [("vllm", {"cached_tokens": 6}), ("openai", {})])
def test_cached_tokens_are_shown_only_where_tenants_caches_are_apart(dialect, shown):
    claim = usage(7, 2, prompt_tokens_details={"cached_tokens": 6, "audio_tokens": 1})
    counter = counted(chat(), claim, dialect=dialect)
    assert counter.details(counter.count()) == {"prompt_tokens_details": {"audio_tokens": 1, **shown}}


@pytest.mark.parametrize(
    ("dialect", "is_provider", "billed"),
    [("vllm", False, 6), ("vllm", True, 6), ("llamacpp", False, 6), ("llamacpp", True, None), ("openai", True, None)],
)
def test_cached_tokens_are_billed_only_where_tenants_caches_are_apart(dialect, is_provider, billed):
    counter = TokenCounter(chat().token_bounds(), Replica("a", 1, dialect, "m", is_provider=is_provider), 5)
    counter.read(chunk({"content": "a"}))
    assert counter.count().billed_cached_tokens == (billed and min(5, counter.count().input_tokens))
    counter.read({"choices": [], "usage": usage(7, 1, prompt_tokens_details={"cached_tokens": 6})})
    assert (counter.count().cached_tokens, counter.count().billed_cached_tokens) == (6, billed)


@pytest.mark.parametrize(("details", "billed"), [(None, None), ({"cached_tokens": 0}, 0), ({"cached_tokens": 99}, 7)])
def test_a_whole_answers_usage_replaces_the_likely_hit_and_no_more_than_the_prompt_is_cached(details, billed):
    counter = TokenCounter(chat().token_bounds(), provider("vllm"), 5)
    counter.read({"choices": [], "usage": usage(7, 1, prompt_tokens_details=details)})
    assert counter.count().billed_cached_tokens == billed


@pytest.mark.parametrize(
    ("beside", "billed"),
    [({}, 302), ({"completion_tokens_details": {"reasoning_tokens": 300}}, 302), ({"cache_read_input_tokens": 300}, 2)],
)
def test_hidden_reasoning_that_only_the_total_holds_is_billed(beside, billed):
    assert counted(chat(), usage(7, 2, total_tokens=309, **beside)).count()[:2] == (7, billed)


def test_hidden_reasoning_that_passes_max_tokens_by_a_little_is_billed_up_to_it():
    assert counted(chat(max_tokens=100), usage(7, 101), said=[]).count()[:2] == (7, 100)


@pytest.mark.parametrize("later", ["n/a", usage(0, 0), usage(7, 50, prompt_tokens_details=[1])], ids=str)
def test_an_odd_usage_block_spoils_neither_the_answer_nor_the_counts_before_it(later):
    counter = counted(chat(), usage(7, 50))
    counter.read({"choices": [], "usage": later})
    assert (counter.count()[:2], counter.details(counter.count())) == ((7, 50), {})


@pytest.mark.parametrize("dialect", ["openai", "vllm", "llamacpp"])
@pytest.mark.parametrize(("details", "cached"), [({"cached_tokens": 6}, 6), ({"cached_tokens": 0}, 0), (None, None)])
def test_a_miss_of_the_cache_is_told_from_a_replica_that_does_not_say(dialect, details, cached):
    assert counted(chat(), usage(7, 2, prompt_tokens_details=details), dialect=dialect).cached_tokens == cached


@pytest.mark.parametrize(
    ("dialect", "counts"),
    [
        ("vllm", {"usage": usage(7, 1, prompt_tokens_details={"cached_tokens": 6})}),
        ("llamacpp", {"timings": {"prompt_n": 1, "cache_n": 6, "predicted_n": 1}}),
    ],
)
def test_cached_tokens_are_known_from_the_first_chunk_that_has_them(dialect, counts):
    counter = TokenCounter(chat().token_bounds(), provider(dialect))
    counter.read(chunk({"content": "a"}) | counts)
    assert (counter.count().input_tokens, counter.cached_tokens) == (7, 6)
    counter.read({"choices": [], "usage": usage(7, 1)})
    assert counter.cached_tokens == 6
