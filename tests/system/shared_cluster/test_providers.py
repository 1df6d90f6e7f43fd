"""A server that somebody else runs is served under Slotbook's keys and metering."""

import openai
import pytest

from tests.support.fake_provider import HELLO, USAGE, chunk
from tests.support.server import HI
from tests.support.waiting import until

MODEL = "team/big:1.5"


def test_a_provider_serves_under_slotbooks_name_with_its_own_key(tenant, provider):
    answer = tenant.openai.chat.completions.create(model=MODEL, messages=HI)
    assert (answer.model, answer.choices[0].message.content) == (MODEL, "Hello")
    ((headers, body),) = provider.received
    assert (headers["authorization"], body["model"]) == ("Bearer their-secret", "theirs")
    assert tenant.usage()["charged_nanos"] == 7 * 1000 + 2 * 2000


def test_tools_pass_through(tenant, provider):
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
    call = {"index": 0, "id": "1", "type": "function", "function": {"name": "f", "arguments": "{"}}
    rest = {"index": 0, "function": {"arguments": "}"}}
    provider.events = [chunk({"tool_calls": [call]}), chunk({"tool_calls": [rest]}, "tool_calls"), USAGE, "[DONE]"]
    (made,) = tenant.openai.chat.completions.create(model=MODEL, messages=HI, tools=tools).choices[0].message.tool_calls
    assert (made.function.name, made.function.arguments, provider.received[0][1]["tools"]) == ("f", "{}", tools)


@pytest.mark.parametrize("ending", [[], ["[DONE]"], [{"error": {"message": "Out of memory"}}, "[DONE]"], ["<html>"]])
def test_an_answer_that_breaks_ends_in_an_error_never_an_invented_finish(tenant, provider, ending):
    provider.events = [HELLO[0], *ending]
    assert (tenant.chat(MODEL).status_code, tenant.usage()["charged_nanos"]) == (502, 0)
    with pytest.raises(openai.APIError, match="replica"):
        list(tenant.stream(MODEL))


def test_a_providers_400_is_passed_on_but_what_it_says_of_the_operators_key_is_not(tenant, provider):
    provider.status, provider.events = 400, {"error": {"message": "No such tool", "code": "bad_tool"}}
    assert tenant.chat(MODEL).json()["error"]["message"] == "No such tool"
    provider.status, provider.events = 401, {"error": {"message": "Wrong key: their-secret"}}
    answer = tenant.chat(MODEL)
    assert (answer.status_code, "their-secret" in answer.text) == (502, False)


def test_a_provider_that_is_down_leaves_the_pool_and_returns_by_itself(server, tenant, provider):
    provider.close()
    try:
        answer = tenant.chat(MODEL)
        assert (answer.status_code, "retry-after" in answer.headers) == (503, True)
        until(lambda: "does not answer" in (server.model(MODEL)["providers"][0]["fault"] or ""))
    finally:
        provider.start()
    until(lambda: tenant.chat(MODEL).status_code == 200)
