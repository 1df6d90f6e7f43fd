"""Other people's clients against the real model, given little but an address and a key. See docs/clients.md."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import openai
import pytest
from langchain_openai import ChatOpenAI, OpenAI, OpenAIEmbeddings
from pydantic import BaseModel, Field

from serve_app.api.openai import shapes
from tests.support import npm
from tests.support.smol import ANSWER_TOKENS, QUESTION
from tests.support.waiting import PATIENCE_S, until

NODE = Path(__file__).with_name("node")
PAGE = (Path(__file__).parents[3] / "docs/clients.md").read_text()

GREEDY = {"model": "llamacpp", "temperature": 0}
CHAT = GREEDY | {"messages": [{"role": "user", "content": QUESTION}], "max_completion_tokens": ANSWER_TOKENS}
RESPONSE = GREEDY | {"input": QUESTION, "max_output_tokens": ANSWER_TOKENS}
COUNTING = GREEDY | {"prompt": "1, 2, 3, 4, 5,", "max_tokens": 3}


pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # openai's, at /v1/completions


class Capital(BaseModel):
    city: str = Field(pattern="^(Paris|Rome)$")


@pytest.fixture(autouse=True)
def environment(server, tenant, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("OPENAI_", "LANGCHAIN_", "LANGSMITH_"))]:
        monkeypatch.delenv(name)  # another server, or tracing
    monkeypatch.setenv("OPENAI_BASE_URL", f"{server.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", tenant.key)
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture
def client():
    """It checks each answer against its own types, which by default it takes on trust."""
    return openai.OpenAI(_strict_response_validation=True)


@pytest.fixture
def key_for_one_at_once(tenant):
    made = tenant.http.post(f"/api/v1/tenants/{tenant.name}/keys", json={"concurrency": 1})
    return made.raise_for_status().json()["key"]


@pytest.fixture(scope="module")
def node_folder():
    return npm.installed(NODE)


def run(*command, cwd=None, **env):
    done = subprocess.run(
        command, cwd=cwd, env=os.environ | env, capture_output=True, text=True, timeout=3 * PATIENCE_S
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def watched(key, after_answer=lambda: None):
    statuses = []
    http = openai.DefaultHttpxClient(
        event_hooks={"response": [lambda r: (statuses.append(r.status_code), after_answer())]}
    )
    return openai.OpenAI(api_key=key, http_client=http, max_retries=20), statuses


def test_python_models(client):
    assert client.models.retrieve("llamacpp") in list(client.models.list())


def test_python_chat(client):
    whole = client.chat.completions.create(**CHAT, logprobs=True)
    ended = CHAT | {"max_completion_tokens": 60, "stop": "."}  # this helper raises at the limit
    with client.chat.completions.stream(**ended, stream_options={"include_usage": True}) as stream:
        streamed = stream.get_final_completion()
    assert all("Paris" in answer.choices[0].message.content for answer in (whole, streamed))
    assert (streamed.usage.prompt_tokens, bool(whole._request_id)) == (whole.usage.prompt_tokens, True)
    shapes.ChatCompletion.model_validate(whole.to_dict())


def test_python_structured_output(client):
    chat = client.chat.completions.parse(**CHAT | {"max_completion_tokens": 60}, response_format=Capital)
    response = client.responses.parse(**RESPONSE | {"max_output_tokens": 60}, text_format=Capital)
    assert chat.choices[0].message.parsed == response.output_parsed == Capital(city="Paris")


def test_python_completions(client):
    whole = client.completions.create(**COUNTING)
    assert whole.choices[0].text == shapes.Completion.model_validate(whole.to_dict()).choices[0].text == " 6,"
    # Not strictly, since its type wants a finish_reason in every chunk, which OpenAI does not send either.
    assert (
        "".join(chunk.choices[0].text for chunk in openai.OpenAI().completions.create(**COUNTING, stream=True)) == " 6,"
    )


def test_python_embeddings(client):
    (vector,) = client.embeddings.create(model="embed-onnx", input="a cat", encoding_format="float").data
    assert len(vector.embedding) == 384


def test_python_responses(client):
    whole = client.responses.create(**RESPONSE)
    ended = RESPONSE | {"max_output_tokens": 60, "text_format": Capital}  # this helper raises at the limit
    with client.responses.stream(**ended) as stream:
        text = "".join(event.delta for event in stream if event.type == "response.output_text.delta")
        assert stream.get_final_response().output_text == text
    kept = client.responses.create(**RESPONSE, background=True)
    until(lambda: client.responses.retrieve(kept.id).status not in ("queued", "in_progress"))
    assert all("Paris" in said for said in (whole.output_text, text, client.responses.retrieve(kept.id).output_text))


def test_python_does_not_retry_what_a_retry_cannot_cure(server, tenant):
    long = {"max_completion_tokens": 900, "extra_body": {"ignore_eos": True}}
    for key, change, kind, code in [
        ("wrong", {}, openai.AuthenticationError, "invalid_api_key"),
        (server.api.headers["authorization"].split()[1], {}, openai.PermissionDeniedError, "tenant_key_required"),
        (tenant.key, {"model": "other"}, openai.NotFoundError, "model_not_found"),
        (tenant.key, {"max_completion_tokens": 5000}, openai.BadRequestError, "context_length_exceeded"),
        (server.tenant(credit="0").key, {}, openai.RateLimitError, "insufficient_quota"),
        (
            tenant.key,
            long | {"extra_headers": {"x-slotbook-timeout": "0.1"}},
            openai.APIStatusError,
            "deadline_exceeded",
        ),
    ]:
        refused, statuses = watched(key)
        with pytest.raises(kind) as refusal:
            refused.chat.completions.create(**CHAT | change)
        assert (refusal.value.code, len(statuses)) == (code, 1)


def test_python_retries_a_rate_limit(key_for_one_at_once):
    first = openai.OpenAI(api_key=key_for_one_at_once).chat.completions.create(
        **CHAT | {"max_completion_tokens": 900}, stream=True, extra_body={"ignore_eos": True}
    )
    second, statuses = watched(key_for_one_at_once, first.close)
    assert "Paris" in second.chat.completions.create(**CHAT).choices[0].message.content
    assert list(dict.fromkeys(statuses)) == [429, 200]


def test_node(server, node_folder, key_for_one_at_once):
    keys = {"KEY_WITHOUT_CREDIT": server.tenant(credit="0").key, "KEY_FOR_ONE_AT_ONCE": key_for_one_at_once}
    assert "# pass 8\n# fail 0\n" in run("node", "--test-reporter=tap", "client.mjs", cwd=node_folder, **keys)


@pytest.mark.parametrize("use_responses_api", [False, True])
async def test_langchain_chat(tenant, use_responses_api):
    def model(max_tokens=ANSWER_TOKENS):
        return ChatOpenAI(**GREEDY, max_tokens=max_tokens, stream_usage=True, use_responses_api=use_responses_api)

    whole, (first, *rest) = model().invoke(QUESTION), [chunk async for chunk in model().astream(QUESTION)]
    streamed = sum(rest, first)
    assert ("Paris" in whole.text, "Paris" in streamed.text) == (True, True)
    assert whole.usage_metadata["total_tokens"] + streamed.usage_metadata["total_tokens"] == sum(
        tenant.usage()[way] for way in ("input_tokens", "output_tokens")
    )
    again = model().invoke([("user", QUESTION), whole, ("user", "And what is the capital of Italy?")])
    assert "Rome" in again.text
    assert model(60).with_structured_output(Capital).invoke(QUESTION) == Capital(city="Paris")


def test_langchain_completions_and_embeddings():
    model = OpenAI(**GREEDY, max_tokens=3)
    assert model.batch([COUNTING["prompt"]] * 2) == [" 6,"] * 2
    assert "".join(model.stream(COUNTING["prompt"])) == " 6,"
    embeddings = OpenAIEmbeddings(model="embed-onnx", check_embedding_ctx_length=False)
    assert embeddings.embed_documents(["a form", "a cat"])[1] == pytest.approx(
        embeddings.embed_query("a cat"), abs=1e-5
    )


def test_curl(server, tenant):
    def curl(path, body, *flags):
        key = f"Authorization: Bearer {tenant.key}"
        return run("curl", "--silent", f"{server.url}/v1/{path}", "-H", key, "-d", json.dumps(body), *flags)

    *events, done, _ = curl("completions", COUNTING | {"stream": True}, "--no-buffer").split("\n\n")
    assert "".join(json.loads(event.removeprefix("data: "))["choices"][0]["text"] for event in events) == " 6,"
    assert done == "data: [DONE]"
    # curl adds this itself to a large body.
    answer = curl("embeddings", {"model": "embed-onnx", "input": "a cat"}, "-H", "Expect: 100-continue")
    assert len(shapes.Embeddings.model_validate_json(answer).data[0].embedding) == 384
    assert shapes.Response.model_validate_json(curl("responses", RESPONSE)).usage.output_tokens > 0
    assert json.loads(curl("chat/completions", RESPONSE))["error"]["param"] == "messages"


@pytest.mark.parametrize("section", ["Python", "Node", "LangChain", "curl"])
def test_the_manuals_snippet(section, node_folder):
    language, code = re.search(rf"## {section}\n\n```(\w+)\n(.*?)```", PAGE, re.DOTALL).groups()
    program = {"python": (sys.executable, "-c"), "js": ("node", "--input-type=module", "-e"), "sh": ("sh", "-c")}
    code = code.replace('"smol"', '"llamacpp"').replace('"minilm"', '"embed-onnx"')
    assert "Paris" in run(*program[language], code, cwd=node_folder)
