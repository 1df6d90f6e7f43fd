"""Other people's clients work against a real model, given little but an address and a key. See docs/clients.md.

tests/system/shared_cluster/test_third_party_clients.py has the cases that also depend on `slotbook up`.
"""

import json
import re
import sys

import openai
import pytest
from langchain_openai import ChatOpenAI, OpenAI, OpenAIEmbeddings
from pydantic import BaseModel, Field

from serve_app.api.openai import shapes
from tests.support.batch_files import results, submit
from tests.support.clients import CHAT, COUNTING, GREEDY, RESPONSE, run
from tests.support.locations import ROOT
from tests.support.smol import ANSWER_TOKENS, QUESTION
from tests.support.waiting import until

PAGE = (ROOT / "docs/clients.md").read_text()

pytestmark = [
    pytest.mark.usefixtures("environment"),
    pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning"),  # openai gives it for /v1/completions.
]


class Capital(BaseModel):
    city: str = Field(pattern="^(Paris|Rome)$")


def watched(key, after_answer=lambda: None):
    statuses = []
    http = openai.DefaultHttpxClient(
        event_hooks={"response": [lambda r: (statuses.append(r.status_code), after_answer())]}
    )
    return openai.OpenAI(api_key=key, http_client=http, max_retries=20), statuses


def test_python_models(client):
    assert client.models.retrieve("llamacpp") in list(client.models.list())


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


def test_python_batches(client):
    line = json.dumps({"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": COUNTING}).encode()
    _, output, _ = results(client, submit(client, line, "/v1/completions"))
    assert output["a"]["response"]["body"]["choices"][0]["text"] == " 6,"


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
    overlong = [{"role": "user", "content": "a " * 6000}]
    for key, change, kind, code in [
        ("wrong", {}, openai.AuthenticationError, "invalid_api_key"),
        (server.api.headers["authorization"].split()[1], {}, openai.PermissionDeniedError, "tenant_key_required"),
        (tenant.key, {"model": "other"}, openai.NotFoundError, "model_not_found"),
        (tenant.key, {"messages": overlong}, openai.BadRequestError, "context_length_exceeded"),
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


@pytest.mark.parametrize("section", ["Python", "Node", "LangChain", "curl"])
def test_the_manuals_snippet(section, node_folder):
    language, code = re.search(rf"## {section}\n\n```(\w+)\n(.*?)```", PAGE, re.DOTALL).groups()
    program = {"python": (sys.executable, "-c"), "js": ("node", "--input-type=module", "-e"), "sh": ("sh", "-c")}
    code = code.replace('"smol"', '"llamacpp"').replace('"minilm"', '"embed-onnx"')
    assert "Paris" in run(*program[language], code, cwd=node_folder)
