"""Each HTTP stack that docs/clients.md names reaches real models through `slotbook up`.

tests/system/real_engines/test_clients.py has the cases that do not depend on what stands before the gateway.
This file comes last in its folder: fetching a model leaves a connection to the hub, which test_control.py forbids.
"""

import json

import pytest

from serve_app.api.openai import shapes
from serve_app.api.responses.shapes import Response
from tests.support.clients import CHAT, CHAT_MODEL, COUNTING, EMBEDDING_MODEL, RESPONSE, run
from tests.support.waiting import DOWNLOAD_PATIENCE_S, until

pytestmark = pytest.mark.usefixtures("real_models", "environment")


@pytest.fixture(scope="module")
def real_models(on_ray, llama_server):
    models = [CHAT_MODEL, EMBEDDING_MODEL | {"min_replicas": 1}]
    for model in models:
        # On a simulated GPU the simulator would stand in for the model.
        on_ray.api.post("/api/v1/models", json=model | {"gpus": 0}).raise_for_status()
    until(lambda: all(on_ray.engines(model["name"]) for model in models), DOWNLOAD_PATIENCE_S)
    yield
    for model in models:
        on_ray.api.delete(f"/api/v1/models/{model['name']}").raise_for_status()
    until(lambda: not any(device["engines"] for device in on_ray.devices() if device["kind"] == "cpu"))


def test_python_chat(client):
    whole = client.chat.completions.create(**CHAT, logprobs=True)
    ended = CHAT | {"max_completion_tokens": 60, "stop": "."}  # this helper raises at the limit
    with client.chat.completions.stream(**ended, stream_options={"include_usage": True}) as stream:
        streamed = stream.get_final_completion()
    assert all("Paris" in answer.choices[0].message.content for answer in (whole, streamed))
    assert (streamed.usage.prompt_tokens, bool(whole._request_id)) == (whole.usage.prompt_tokens, True)
    shapes.ChatCompletion.model_validate(whole.to_dict())


def test_node(server, node_folder, key_for_one_at_once):
    keys = {"KEY_WITHOUT_CREDIT": server.tenant(credit="0").key, "KEY_FOR_ONE_AT_ONCE": key_for_one_at_once}
    assert "# pass 8\n# fail 0\n" in run("node", "--test-reporter=tap", "client.mjs", cwd=node_folder, **keys)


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
    assert Response.model_validate_json(curl("responses", RESPONSE)).usage.output_tokens > 0
    assert json.loads(curl("chat/completions", RESPONSE))["error"]["param"] == "messages"
