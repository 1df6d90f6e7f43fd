"""Real engines' templates, parsers and grammars, on answers that are broken off at every token."""

import json
from dataclasses import replace

import httpx
import pytest

from tests.support.cuts import CutChat
from tests.support.pools import replica
from tests.support.reciting_model import write_reciting_model
from tests.support.waiting import DOWNLOAD_PATIENCE_S, PATIENCE_S, until
from tests.support.without_ray import WithoutRay
from tests.system.real_engines.conftest import needs_vllm

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = {"tools": [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]}
SCHEMA = {"response_format": {"type": "json_schema", "json_schema": {"name": "place", "schema": CITY}}}
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
_VLLM = {"engine_args": "--dtype float32 --enforce-eager"}


def engine_at(socket):
    http = httpx.Client(transport=httpx.HTTPTransport(uds=socket), base_url="http://engine/v1/", timeout=PATIENCE_S)

    def engine(path, body):
        answer = http.post(path, json=body, headers={"connection": "close"})
        events = [json.loads(line[6:]) for line in answer.text.splitlines() if line.startswith("data: {")]
        return answer.status_code, events if answer.is_success else [answer.json()]

    return engine


@pytest.fixture(scope="module", params=["llamacpp", pytest.param("vllm", marks=needs_vllm)])
def reciting(request, tmp_path_factory, llama_server):
    """Gives a function that starts a chat with the engine."""
    folder, name = tmp_path_factory.mktemp("reciting"), request.param
    model = {"name": "m", "source": str(write_reciting_model(folder / "model")), "context": 1024, "slots": 2}
    with WithoutRay(folder, {"models": [model | {"engine": name} | (_VLLM if name == "vllm" else {})]}) as server:
        until(lambda: server.engines("m"), DOWNLOAD_PATIENCE_S)
        (socket,) = (server.paths.run / "engines").glob("*.sock")
        on = replace(replica(weights_id="w", context=1024), dialect=name)
        yield lambda fields: CutChat(engine_at(str(socket)), on, temperature=0, max_tokens=100, **fields)


@pytest.mark.parametrize(
    ("fields", "content", "calls"),
    [
        (TOOLS, "Let me look:", [("weather", {"city": "Paris"})]),
        (TOOLS | NO_THINKING, "Let me look:", [("weather", {"city": "Paris"})]),
        (TOOLS | {"tool_choice": "required"}, None, [("weather", {"city": "Paris"})]),
        (SCHEMA, '{"city": "Paris"}', []),
    ],
    ids=["tools", "tools with no reasoning", "a forced call", "a schema"],
)
async def test_the_client_gets_the_unbroken_answer_and_pays_for_it_once(reciting, fields, content, calls):
    expected = await (unbroken := reciting(fields)).run()
    assert expected.reasoning.strip() == ("" if "chat_template_kwargs" in fields else "We need the weather.")
    assert [(name, json.loads(arguments)) for name, arguments in expected.calls] == calls
    assert content in (None, expected.content.strip())
    for cut in range(1, unbroken.events - 1):  # The last event has only the usage.
        assert await reciting(fields).run(cut) == expected, cut
