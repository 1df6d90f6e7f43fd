"""/v1/responses works both for a client that waits and in the background."""

import hashlib

import openai
import pydantic
import pytest

from tests.support.fake_provider import HELLO, USAGE, chunk
from tests.support.waiting import until

PROVIDED = "team/big:1.5"


def in_background(tenant, tokens=90_000, **fields):
    return tenant.openai.responses.create(model="sim", input="Hi", max_output_tokens=tokens, background=True, **fields)


def once(tenant, response, *statuses):
    return until(lambda: (found := tenant.openai.responses.retrieve(response.id)).status in statuses and found)


def stored(server, response):
    return sorted(path.suffix for path in (server.state / "runs").glob(f"{response.id}.*"))


def test_a_response_is_the_chats_answer_streamed_or_not_and_is_kept_unless_told_not_to(server, tenant):
    text = tenant.chat("sim", 5).json()["choices"][0]["message"]["content"]
    asked = {"model": "sim", "input": "Hi there", "max_output_tokens": 5}
    whole = tenant.openai.responses.create(**asked, store=False)
    events = list(tenant.openai.responses.create(**asked, stream=True))
    assert whole.output_text == events[-1].response.output_text == text
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == text
    assert (whole.status, whole.usage.output_tokens, tenant.usage()["output_tokens"]) == ("incomplete", 5, 15)
    assert tenant.openai.responses.retrieve(events[-1].response.id) == events[-1].response
    with pytest.raises(openai.NotFoundError):
        tenant.openai.responses.retrieve(whole.id)


def test_function_tools_and_structured_output(tenant, provider):
    class City(pydantic.BaseModel):
        name: str

    call = {"index": 0, "id": "c1", "type": "function", "function": {"name": "find", "arguments": "{}"}}
    provider.events = [chunk({"tool_calls": [call]}, "tool_calls"), USAGE]
    tools, asked = [{"type": "function", "name": "find", "parameters": {}}], [{"role": "user", "content": "Where?"}]
    with tenant.openai.responses.stream(model=PROVIDED, input=asked, tools=tools) as stream:
        (made,) = stream.get_final_response().output
    provider.events = [chunk({"content": '{"name": "Oslo"}'}, "stop"), USAGE]
    asked += [made, {"type": "function_call_output", "call_id": made.call_id, "output": "north"}]
    assert tenant.openai.responses.parse(model=PROVIDED, input=asked, text_format=City).output_parsed.name == "Oslo"
    sent = provider.received[1][1]
    assert (sent["messages"][-1]["tool_call_id"], sent["response_format"]["type"]) == ("c1", "json_schema")


def test_a_stream_that_breaks_raises(tenant, provider):
    provider.events = [HELLO[0]]
    with pytest.raises(openai.APIError, match="broke off"):
        list(tenant.openai.responses.create(model=PROVIDED, input="Hi", stream=True))


def test_a_background_run_is_polled_by_its_tenant_alone_and_the_log_has_only_its_digest(server, tenant):
    accepted = in_background(tenant, 20, instructions="a-kept-secret")
    done = once(tenant, accepted, "incomplete")
    assert (accepted.status, len(done.output_text.split()), tenant.usage()["output_tokens"]) == ("queued", 20, 20)
    assert tenant.openai.responses.cancel(done.id) == done
    log = b"".join(record.read_bytes() for record in (server.state / "ledger").glob("*.record"))
    digest = hashlib.sha256(tenant.http.get(f"/v1/responses/{done.id}").content).hexdigest()
    assert (digest.encode() in log, b"a-kept-secret" in log) == (True, False)

    rival, path = server.tenant().http, f"/v1/responses/{done.id}"
    assert {answer.status_code for answer in (rival.get(path), rival.post(f"{path}/cancel"), rival.delete(path))} == {
        404
    }
    assert stored(server, done) == [".input", ".request", ".result"]
    tenant.openai.responses.delete(done.id)
    assert (stored(server, done), tenant.http.get(path).status_code) == ([], 404)


def test_it_keeps_its_slot_with_no_listener_until_it_is_cancelled_or_deleted(server, tenant):
    with in_background(tenant, stream=True) as stream:
        listened = next(stream).response
        next(event for event in stream if event.type == "response.output_text.delta")
    unheard = once(tenant, in_background(tenant), "in_progress")
    until(lambda: sum(engine["slots_in_use"] for engine in server.engines("sim")) == 2)
    queued = in_background(tenant)
    assert tenant.openai.responses.cancel(queued.id).usage is None

    cancelled = tenant.openai.responses.cancel(listened.id)
    assert (cancelled.status, tenant.usage()["output_tokens"]) == ("cancelled", len(cancelled.output_text.split()))
    assert tenant.openai.responses.retrieve(listened.id) == cancelled
    with pytest.raises(openai.RateLimitError, match="may keep 3 background runs"):
        in_background(tenant)
    tenant.openai.responses.delete(unheard.id)
    assert (tenant.usage()["requests"], stored(server, unheard)) == (2, [])


def test_one_that_is_refused_leaves_nothing_and_one_that_breaks_reads_failed(server, provider):
    before, poor, tenant = set((server.state / "runs").glob("*")), server.tenant(credit="0"), server.tenant()
    with pytest.raises(openai.RateLimitError, match="balance"):
        in_background(poor)
    assert set((server.state / "runs").glob("*")) == before
    provider.status = 500
    failed = once(tenant, tenant.openai.responses.create(model=PROVIDED, input="Hi", background=True), "failed")
    assert (failed.error.slotbook_code, tenant.usage()["charged_nanos"]) == ("replica_failed", 0)
