"""What only a real engine can show of /v1/messages: how it ends an answer, counts a prompt and takes a prefill."""

import anthropic
import pytest

from tests.support.clients import SHAPE
from tests.support.smol import ANSWER, ANSWER_TOKENS, QUESTION
from tests.support.waiting import PATIENCE_S
from tests.system.real_engines.conftest import needs_vllm

ASK = [{"role": "user", "content": QUESTION}]
PREFILL = {"role": "assistant", "content": "The capital of"}


@pytest.fixture(params=["llamacpp", pytest.param("vllm", marks=needs_vllm)])
def model(request):
    return request.param


@pytest.fixture
def client(server, tenant):
    return anthropic.Anthropic(base_url=server.url, api_key=tenant.key, max_retries=0, timeout=PATIENCE_S)


@pytest.fixture
def ask(client, model):
    def ask(messages=ASK, max_tokens=ANSWER_TOKENS, **fields):
        fields |= {"model": model, "messages": messages, "max_tokens": max_tokens, "extra_body": {"temperature": 0}}
        with client.messages.stream(**fields) as events:
            return events.get_final_message()

    return ask


@pytest.mark.parametrize(("messages", "text"), [(ASK, "The capital of France"), ([*ASK, PREFILL], " France")])
def test_the_stop_sequence_that_was_met_is_named(ask, messages, text):
    message = ask(messages, 50, stop_sequences=["Rome", " is Paris"])
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == (text, "stop_sequence", " is Paris")
    assert message.usage.output_tokens == ANSWER_TOKENS - 3 * (PREFILL in messages)


def test_a_prompt_is_counted_as_the_engine_counts_it_and_then_read_from_its_cache(ask, client, model):
    system = "You know the capitals of all countries. " * 30
    first, second = ask(system=system), ask(system=system)
    assert (first.content[0].text, first.stop_reason) == (ANSWER, "max_tokens")
    tokens = first.usage.input_tokens + first.usage.cache_read_input_tokens
    assert second.usage.input_tokens == tokens - second.usage.cache_read_input_tokens < tokens / 2
    counted = client.messages.count_tokens(model=model, messages=ASK, system=system)
    assert counted.input_tokens == pytest.approx(tokens, rel=0.05)


def test_a_full_context_ends_the_answer_and_then_refuses_the_prompt(ask):
    def counting(to):  # Each number takes a token for each digit, and two more.
        return [*ASK, {"role": "assistant", "content": "0, " + ", ".join(map(str, range(100, to))) + ","}]

    context = SHAPE["context"]
    message = ask(counting(293), 32_000)
    used = message.usage.input_tokens + message.usage.cache_read_input_tokens + message.usage.output_tokens
    assert (message.stop_reason, used) == ("model_context_window_exceeded", context)
    with pytest.raises(anthropic.BadRequestError, match=rf"prompt is too long: 1\d\d\d tokens > {context} maximum"):
        ask(counting(400), 32_000)
