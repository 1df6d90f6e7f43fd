"""Chat and completion requests are answered, queued, refused and billed as documented."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor, as_completed

import httpx
import openai
import pytest

from cluster.common.paths import Paths
from cluster.runtime.engine_registry import EngineRegistry
from tests.support.server import HI
from tests.support.waiting import until

LONG = 90_000  # tokens: longer than any test


def engine_metric(server, name):
    entries = EngineRegistry(Paths.find(server.state).run / "engines").records()
    (path,) = {e.status.socket for e in entries if e.status.spec.id == server.engines("sim")[0]["id"]}
    with httpx.Client(transport=httpx.HTTPTransport(uds=path)) as engine:
        lines = engine.get("http://engine/metrics").text.splitlines()
    return next(float(line.split()[-1]) for line in lines if line.startswith(name))


def test_models_are_listed_under_any_name(tenant):
    assert {"sim", "team/big:1.5"} <= {model.id for model in tenant.openai.models.list()}
    assert tenant.openai.models.retrieve("team/big:1.5").id == "team/big:1.5"


def test_streamed_and_whole_answers_agree_and_are_billed_as_counted(tenant):
    raw = tenant.openai.chat.completions.with_raw_response.create(model="sim", messages=HI, max_tokens=7)
    whole = raw.parse()
    quiet, counted = (
        list(tenant.stream("sim", 7)),
        list(tenant.stream("sim", 7, stream_options={"include_usage": True})),
    )

    assert "".join(chunk.choices[0].delta.content for chunk in quiet) == whole.choices[0].message.content
    assert [chunk.usage for chunk in quiet] == [None] * 8
    assert (counted[-1].choices, counted[-1].usage) == ([], whole.usage)
    assert (raw.headers["x-slotbook-tier"], raw.headers["x-slotbook-queue-reason"]) == ("spot", "none")
    assert "simulated" in raw.headers["x-slotbook-replica"]
    (request_id,) = raw.headers.get_list("x-request-id")
    assert tenant.http.get(f"/api/v1/requests/{request_id}").json()["first_token_s"] > 0
    usage = tenant.usage()
    assert (usage["requests"], usage["input_tokens"], usage["output_tokens"]) == (3, 3 * 4, 3 * 7)
    assert usage["charged_nanos"] == 3 * (4 * 1000 + 7 * 2000)


def test_completions_of_several_prompts(tenant):
    answer = tenant.openai.completions.create(model="sim", prompt=["a b c", "d"], max_tokens=4)
    assert [(choice.index, len(choice.text.split())) for choice in answer.choices] == [(0, 4), (1, 4)]
    assert (answer.object, answer.usage.prompt_tokens, answer.usage.completion_tokens) == ("text_completion", 4, 8)


def test_a_replica_never_has_more_requests_than_slots(server, tenant):
    # A check that gives way is hung up on, which the engine may notice only after the next request.
    until(lambda: (engine := server.engines("sim")[0])["profile"] and engine["checks"]["self_check"] == "passed")
    engine_metric(server, "simulator:most_requests_at_once")
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda n: tenant.chat("sim", 10, n=1 + n % 2), range(40)))
    assert {answer.status_code for answer in answers} == {200}
    assert engine_metric(server, "simulator:most_requests_at_once") == 2


def test_the_queue_is_bounded_and_says_why_a_request_waited(tenant):
    with ThreadPoolExecutor(9) as pool:
        with tenant.stream("sim", LONG, n=2):
            pending = as_completed([pool.submit(tenant.chat, "sim") for _ in range(9)])
            refused = next(pending).result()
        served = [future.result() for future in pending]
    assert (refused.status_code, refused.json()["error"]["code"], refused.headers["retry-after"]) == (
        429,
        "queue_full",
        "1",
    )
    assert [answer.headers["x-slotbook-queue-reason"] for answer in served] == ["slots"] * 8


@pytest.mark.parametrize("headers", [{}, {"x-request-disconnect-disabled": "?1"}])
@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_frees_its_slot_and_pays_for_what_was_generated(server, tenant, stream, headers):
    body = json.dumps({"model": "sim", "messages": HI, "max_tokens": LONG, "stream": stream})
    sent = {"host": "x", "authorization": f"Bearer {tenant.key}", "content-length": len(body), **headers}
    head = "".join(f"{name}: {value}\r\n" for name, value in sent.items())
    with socket.create_connection(("127.0.0.1", server.port)) as client:
        client.sendall(f"POST /v1/chat/completions HTTP/1.1\r\n{head}\r\n{body}".encode())
        until(lambda: engine_metric(server, "vllm:num_requests_running") == 1)
        server.tenant().chat("sim")  # some steps pass
    until(lambda: engine_metric(server, "vllm:num_requests_running") == 0)
    usage = until(lambda: tenant.usage()["requests"] and tenant.usage())
    assert (usage["requests"], usage["charged_nanos"]) == (1, 4 * 1000 + usage["output_tokens"] * 2000)
    assert 0 < usage["output_tokens"] < LONG


@pytest.mark.parametrize(
    ("fields", "exception", "code"),
    [
        ({"model": "nope"}, openai.NotFoundError, "model_not_found"),
        ({"messages": []}, openai.BadRequestError, "invalid_value"),
        ({"temperature": "hot"}, openai.BadRequestError, "invalid_value"),
        ({"n": 3}, openai.BadRequestError, "too_many_sequences"),
        ({"messages": [{"role": "user", "content": "x" * 2_000_000}]}, openai.APIStatusError, "body_too_large"),
        ({"model": "huge"}, openai.InternalServerError, "model_unavailable"),
        ({"model": "broken"}, openai.InternalServerError, "model_unavailable"),
        ({"extra_headers": {"Authorization": "Bearer wrong"}}, openai.AuthenticationError, "invalid_api_key"),
        (
            {"extra_headers": {"Authorization": "Bearer operator-secret"}},
            openai.PermissionDeniedError,
            "tenant_key_required",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_requests_raise_the_clients_usual_exceptions_and_cost_nothing(tenant, fields, exception, code):
    with pytest.raises(exception) as refusal:
        tenant.openai.chat.completions.create(**{"model": "sim", "messages": HI} | fields)
    assert (refusal.value.code, tenant.usage()["requests"]) == (code, 0)


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/completions", "/api/v1/bookings"])
@pytest.mark.parametrize("content", [b"{not json", b"", b"[]", b"\xff\xfe", b"[" * 5000, b'{"model": "\\ud800"}'])
def test_malformed_json_gets_openais_error_shape(tenant, path, content):
    answer = tenant.http.post(path, content=content, headers={"content-type": "application/json"})
    assert (answer.status_code, set(answer.json()["error"])) == (400, {"message", "type", "param", "code"})


def test_unknown_routes_and_methods_do_too(tenant):
    assert tenant.http.get("/v1/nothing").json()["error"]["code"] == "unknown_route"
    assert tenant.http.get("/v1/chat/completions").status_code in (404, 405)


@pytest.mark.without_ray
def test_a_prepaid_tenant_spends_its_credit_and_no_more(server):
    tenant = server.tenant(credit="0.005")

    def spend(_):
        while (answer := tenant.chat("sim", 100)).status_code == 200:
            pass
        return answer.status_code, answer.json()["error"]["code"]

    with ThreadPoolExecutor(6) as pool:
        assert set(pool.map(spend, range(6))) == {(429, "insufficient_quota")}
    spend(None)
    usage = tenant.usage()
    assert usage["charged_nanos"] + usage["balance_nanos"] == 5_000_000
    assert 0 <= usage["balance_nanos"] < 1_000_000  # less than one more could cost
    server.api.post(f"/api/v1/tenants/{tenant.name}/credits", json={"amount": "1"}).raise_for_status()
    assert tenant.chat("sim", 100).status_code == 200


def test_prompts_answers_and_keys_reach_no_file(server, tenant):
    tenant.chat("sim", messages=[{"role": "user", "content": "a-private-prompt"}]).raise_for_status()
    tenant.usage()
    files = [*server.state.rglob("*"), *(Paths.find(server.state).run / "ray").glob("session_2*/logs/**/*")]
    stored = b"".join(file.read_bytes() for file in files if file.is_file()) + server.output.encode()
    assert [
        secret
        for secret in ("a-private-prompt", tenant.key, "operator-secret", "their-secret")
        if secret.encode() in stored
    ] == []
