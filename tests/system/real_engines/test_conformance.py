"""Every adapter's engine behaves alike, as the openai client sees it through the gateway."""

import math
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import openai
import psutil
import pytest

from cluster.common.processes import is_alive
from cluster.common.units import MIB
from tests.support.smol import ANSWER_TOKENS, QUESTION
from tests.support.waiting import until
from tests.system.real_engines.conftest import needs_vllm

ASK = [{"role": "user", "content": QUESTION}]
PROFILE_PATIENCE_S = 400
"""A profile may take three minutes, and more on a busy machine."""


@pytest.fixture(params=["simulated", "llamacpp", pytest.param("vllm", marks=needs_vllm)])
def model(request):
    return request.param


@pytest.fixture
def chat(tenant, model):
    def chat(messages=ASK, **fields):
        fields = {"temperature": 0, "max_tokens": ANSWER_TOKENS, "extra_body": {"ignore_eos": True}} | fields
        return tenant.openai.chat.completions.create(model=model, messages=messages, **fields)

    return chat


def test_a_stream_and_a_whole_answer_agree_and_are_counted_alike(tenant, model, chat):
    whole = chat()
    *chunks, last = chat(stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole.choices[0].message.content != ""
    assert [chunk.choices[0].delta.role for chunk in chunks if chunk.choices[0].delta.role] == ["assistant"]
    assert [chunk.choices[0].finish_reason for chunk in chunks if chunk.choices[0].finish_reason] == ["length"]
    assert (len({chunk.id for chunk in chunks}), whole.model, last.model) == (1, model, model)
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (whole.usage.prompt_tokens, 6)
    assert (tenant.usage()["input_tokens"], tenant.usage()["output_tokens"]) == (2 * whole.usage.prompt_tokens, 12)


def test_a_response_says_the_same(tenant, model, chat):
    asked = {"model": model, "input": ASK, "temperature": 0, "max_output_tokens": ANSWER_TOKENS}
    *_, last = tenant.openai.responses.create(**asked, stream=True, extra_body={"ignore_eos": True})
    assert (last.response.output_text, last.response.usage.output_tokens) == (chat().choices[0].message.content, 6)


def test_choices_count_their_prompt_once(chat):
    one, two = chat(), chat(n=2, temperature=1)
    assert [choice.index for choice in two.choices] == [0, 1]
    assert (two.usage.prompt_tokens, two.usage.completion_tokens) == (one.usage.prompt_tokens, 12)


@pytest.mark.parametrize(("prompt", "tokens"), [("a b c", 3), ([100, 101], 2), (["a b c", "d"], 4)])
def test_completions_take_text_tokens_and_lists(tenant, model, prompt, tokens):
    body = {"model": model, "prompt": prompt, "max_tokens": 2, "ignore_eos": True}
    answer = tenant.http.post("/v1/completions", json=body).raise_for_status().json()
    assert (answer["usage"]["prompt_tokens"], answer["usage"]["completion_tokens"]) == (
        tokens,
        2 * len(answer["choices"]),
    )


def test_a_stop_string_ends_the_answer_and_is_left_out(chat):
    text = chat().choices[0].message.content
    stop = max(text.split()[1:], key=len)
    (choice,) = chat(stop=[stop]).choices
    assert (choice.finish_reason, choice.message.content) == ("stop", text.partition(stop)[0])


def test_log_probabilities(chat):
    steps = chat(logprobs=True, top_logprobs=3).choices[0].logprobs.content
    assert [len(step.top_logprobs) for step in steps] == [3] * 6
    assert all(0 < sum(math.exp(top.logprob) for top in step.top_logprobs) <= 1.001 for step in steps)


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_beyond_the_context_is_a_400(chat, stream):
    with pytest.raises(openai.BadRequestError) as refusal:
        chat([{"role": "user", "content": "word " * 1100}], stream=stream)
    assert refusal.value.code == "context_length_exceeded"


def test_more_requests_than_slots_are_all_served(chat):
    with ThreadPoolExecutor(7) as pool:
        assert list(pool.map(lambda _: chat().usage.completion_tokens, range(7))) == [6] * 7


def test_a_stream_that_is_left_frees_its_slots_and_is_metered(tenant, chat):
    with chat(stream=True, max_tokens=900, n=3, temperature=1) as stream:
        next(chunk for chunk in stream if chunk.choices[0].delta.content)
    assert 0 < until(lambda: tenant.usage()["output_tokens"]) < 2700
    assert len(chat(n=3, temperature=1).choices) == 3


def test_it_is_checked_and_profiled(server, model):
    (engine,) = until(
        lambda: [e for e in server.engines(model) if e["profile"] and e["checks"]["model_check"] == "passed"],
        PROFILE_PATIENCE_S,
    )
    assert engine["checks"]["self_check"] == "passed"
    assert list(engine["profile"]["decode_tokens_per_s"]) == ["1", "2", "3"]
    assert min(engine["profile"]["prefill_tokens_per_s"], *engine["profile"]["decode_tokens_per_s"].values()) > 0
    assert engine["profile"]["prefill_per_step"] == (512 if model == "simulated" else 64)
    assert engine["profile"]["prompts"]
    assert (engine["profile"]["kv_tokens"] is None) == (model == "llamacpp")


def test_after_a_kill_no_process_is_left_and_the_next_generation_answers_the_same(server, model, chat):
    text, (before,) = chat().choices[0].message.content, server.engines(model)
    tree = [process := psutil.Process(before["pid"]), *process.children(recursive=True)]
    process.kill()
    (after,) = until(lambda: [e for e in server.engines(model) if e["pid"] != before["pid"]], patience_s=600)
    assert (after["generation"] > before["generation"], any(map(is_alive, tree))) == (True, False)
    assert chat().choices[0].message.content == text
    until(lambda: server.engines(model)[0]["checks"] == before["checks"])


def test_a_stream_outlives_a_kill_and_a_stop_string_still_ends_it(server, tenant, model, chat):
    """Each token of this answer leads by more than a logit. At a near tie, even a plain repeat might differ."""
    count = [{"role": "user", "content": "Repeat this exactly: " + ", ".join(map(str, range(1, 61)))}]
    fields = {"max_tokens": 100, "stream": True, "stream_options": {"include_usage": True}}

    def heard(stream, after_some=lambda: None):
        chunks = [chunk for number, chunk in enumerate(stream) if number != 5 or not after_some()]
        choices = [choice for chunk in chunks for choice in chunk.choices]
        ends = [choice.finish_reason for choice in choices if choice.finish_reason]
        usage, ids = chunks[-1].usage, len({chunk.id for chunk in chunks})
        return (
            "".join(choice.delta.content or "" for choice in choices),
            ends,
            ids,
            usage.prompt_tokens,
            usage.total_tokens,
        )

    text = heard(chat(count, **fields))[0]
    stop = text[len(text) // 2 :][:30]
    plain, engine = heard(chat(count, stop=stop, **fields)), psutil.Process(server.engines(model)[0]["pid"])
    assert plain[:3] == (text[: text.index(stop)], ["stop"], 1)
    assert heard(chat(count, stop=stop, **fields), engine.kill) == plain
    until(lambda: server.engines(model)[0]["checks"]["model_check"] == "passed")


def test_llama_cpp_keeps_to_json_and_blames_the_client_for_its_mistakes(tenant):
    answer = tenant.chat("llamacpp", 8, response_format={"type": "json_object"}, temperature=0)
    assert answer.json()["choices"][0]["message"]["content"].lstrip().startswith(("{", "```json\n{"))
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}
    for mistake in ({"tools": [{"x": 1}]}, {"messages": [{"role": "user", "content": [image]}]}):
        assert tenant.chat("llamacpp", **mistake).status_code == 400


@pytest.mark.parametrize("model", ["llamacpp", pytest.param("vllm", marks=needs_vllm)])
def test_tools_are_refused_if_the_template_has_none(tenant, model):
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
    error = tenant.chat(model, tools=tools).json()["error"]
    assert (error["code"], error["param"]) == ("unsupported_parameter", "tools")
    assert "tool_parser" in error["message"]
    assert tenant.chat(model, tools=tools, tool_choice="none").is_success


def log_of(server, model):
    (log,) = [path for path in server.state.glob(f"logs/{model}@*.log") if "previous" not in path.name]
    return log.read_text()


real = pytest.mark.parametrize("model", ["llamacpp", pytest.param("vllm", marks=needs_vllm)])


@real
def test_a_choice_is_kept_to_whichever_engine_serves_it(chat):
    choices = ['Berlin "Mitte"', "東京\\\n"]
    answer = chat(max_tokens=40, extra_body={"guided_choice": choices}).choices[0]
    assert (answer.message.content in choices, answer.finish_reason) == (True, "stop")


@real
def test_a_completion_has_openais_log_probabilities_and_keeps_to_a_schema(tenant, model):
    complete = partial(tenant.openai.completions.create, model=model, prompt="The capital of", temperature=0)
    (choice,) = complete(max_tokens=3, logprobs=2).choices
    assert ("".join(choice.logprobs.tokens), len(choice.logprobs.token_logprobs)) == (choice.text, 3)
    assert [len(top) for top in choice.logprobs.top_logprobs] == [2] * 3
    wanted = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"enum": ["zebra"]}}}
    assert complete(max_tokens=20, extra_body={"response_format": wanted}).choices[0].text.strip() == '"zebra"'


@needs_vllm
def test_vllm_avoids_bad_words_and_truncates_a_prompt(tenant):
    answer = tenant.chat("vllm", 12, messages=ASK, temperature=0, bad_words=["Paris"]).json()
    assert "Paris" not in answer["choices"][0]["message"]["content"]
    assert tenant.chat("vllm", truncate_prompt_tokens=5).json()["usage"]["prompt_tokens"] == 5


def test_llama_cpp_reuses_a_prompt_for_its_own_tenant_alone(server, tenant):
    def is_read_in_full(asker):
        def counts():
            return re.findall(r"prompt eval time = .*? / +(\d+) tokens", log_of(server, "llamacpp")[seen:])

        seen, secret = len(log_of(server, "llamacpp")), [{"role": "user", "content": "A secret. " * 50}]
        asker.chat("llamacpp", 1, messages=secret).raise_for_status()
        return max(map(int, until(counts))) > 100

    until(lambda: server.engines("llamacpp")[0]["profile"], PROFILE_PATIENCE_S)  # Its prompts would be in the log too.
    assert [is_read_in_full(asker) for asker in (tenant, tenant, server.tenant())] == [True, False, True]


def test_the_estimate_matches_what_llama_cpp_says_it_takes(server):
    (engine,), log = server.engines("llamacpp"), log_of(server, "llamacpp")
    kv_mib, cells = re.search(r"llama_kv_cache: size = +([\d.]+) MiB \( *(\d+) cells", log).groups()
    assert (engine["kv_tokens"], engine["kv_tokens"] * 11520 * 2 / MIB) == (3 * int(cells), float(kv_mib))
    assert engine["estimated_bytes"] / 2 < engine["memory_bytes"] <= engine["estimated_bytes"]


@needs_vllm
def test_the_pool_holds_the_tokens_that_were_planned(server):
    held = int(re.search(r"KV cache size: ([\d,]+) tokens", log_of(server, "vllm"))[1].replace(",", ""))
    assert 3 * 1024 <= held <= server.engines("vllm")[0]["kv_tokens"]
