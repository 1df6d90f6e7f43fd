"""Keys in either header, compressed bodies, pages of other origins, and streams that have to wait."""

import gzip
import json
import re
import threading
import tracemalloc
import zlib

import httpx
import openai
import pytest
import zstandard

from tests.support.choosy_provider import serving
from tests.support.fake_provider import HELLO, chunk
from tests.support.server import HI
from tests.support.waiting import until

MIB = 1 << 20
CHAT, BODY = "/v1/chat/completions", {"model": "m", "messages": HI, "max_tokens": 5}
ELSEWHERE = {"origin": "https://app.example"}
ENCODERS = {"gzip": gzip.compress, "deflate": zlib.compress, "zstd": zstandard.compress}

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    limits = {"max_body": 2 * MIB, "tenant_pending_bytes": 2 * MIB}
    with serving(tmp_path_factory.mktemp("http"), gateway=limits) as server:
        yield server


@pytest.fixture
def tenant(server):
    server.provider.reset()
    return server.tenant()


@pytest.fixture
def stranger(server):
    with httpx.Client(base_url=server.url, trust_env=False, verify=False) as client:
        yield client


def code(answer):
    return answer.status_code, answer.json()["error"]["code"]


def test_the_key_is_taken_from_either_header_whatever_the_other_holds(server, tenant, stranger):
    def ask(authorization, api_key):
        headers = {"authorization": authorization, "x-api-key": api_key}
        return stranger.post(CHAT, json=BODY, headers={name: value for name, value in headers.items() if value})

    other, bearer = server.tenant(), f"Bearer {tenant.key}"
    for authorization in ("", "Bearer", "Bearer unused", "Basic cHJveHk6cHc="):
        ask(authorization, tenant.key).raise_for_status()
    for api_key in ("unused", other.key):
        ask(bearer, api_key).raise_for_status()
    assert (tenant.usage()["requests"], other.usage()["requests"]) == (6, 0)
    assert (code(ask("Bearer a", "b")), code(ask("", ""))) == ((401, "invalid_api_key"), (401, "missing_api_key"))


@pytest.mark.parametrize(
    ("encoding", "compress"), [*ENCODERS.items(), ("Deflate", lambda data: zlib.compress(data, wbits=-15))]
)
def test_a_compressed_body_arrives_whole(server, tenant, encoding, compress):
    def post(path, body):
        headers = {"content-encoding": encoding, "content-type": "application/json"}
        return tenant.http.post(path, content=compress(json.dumps(body).encode()), headers=headers).raise_for_status()

    messages = [{"role": "user", "content": " ".join(map(str, range(0, 10**9, 7919)))}]
    post(CHAT, BODY | {"messages": messages})
    assert server.provider.asked[0]["messages"] == messages
    assert post(f"/api/v1/tenants/{tenant.name}/keys", {"name": "zipped"}).json()["key"]


@pytest.mark.parametrize("encoding", ENCODERS)
def test_the_limit_applies_to_what_a_body_expands_to_and_no_more_than_that_is_expanded(tenant, encoding):
    def post(path, content):
        return code(tenant.http.post(path, content=content, headers={"content-encoding": encoding}))

    bomb, whole = ENCODERS[encoding](b" " * (40 * MIB)), ENCODERS[encoding](json.dumps(BODY).encode())
    tracemalloc.start()
    try:
        assert post(CHAT, bomb) == post("/api/v1/quotes", bomb) == (413, "body_too_large")
        assert tracemalloc.get_traced_memory()[1] < 10 * MIB
    finally:
        tracemalloc.stop()
    assert post(CHAT, json.dumps(BODY)) == post(CHAT, whole + b"more follows") == (400, "invalid_encoding")
    assert post(CHAT, whole[:-12])[0] == 400


def test_an_expanded_body_counts_among_the_pending_bytes(server, tenant):
    content = gzip.compress(json.dumps(BODY | {"stream": True, "user": "x" * (MIB + MIB // 2)}).encode())
    request = {"content": content, "headers": {"content-encoding": "gzip"}}
    server.provider.answer = [HELLO[0], end := threading.Event(), *HELLO[1:]]
    with tenant.http.stream("POST", CHAT, **request) as running:
        assert code(tenant.http.post(CHAT, **request)) == (429, "too_many_pending_bytes")
        end.set()
        running.read()


def test_a_byte_order_mark_is_passed_over(tenant):
    tenant.http.post(CHAT, content=json.dumps(BODY).encode("utf-8-sig")).raise_for_status()


def test_an_unknown_encoding_is_refused_with_those_that_are_known(tenant):
    for path in (CHAT, "/v1/messages"):
        answer = tenant.http.post(path, json=BODY, headers={"content-encoding": "compress"})
        assert (code(answer), "zstd" in answer.headers["accept-encoding"]) == ((415, "unsupported_encoding"), True)


def preflight(client, path, headers):
    asking = {"access-control-request-method": "POST", "access-control-request-headers": headers}
    return client.options(path, headers=ELSEWHERE | asking)


def test_a_page_of_another_origin_may_use_a_key_and_read_refusals_too(tenant, stranger):
    allowed = preflight(stranger, CHAT, asked := "authorization, content-type, x-api-key, x-stainless-os")
    assert (allowed.is_success, allowed.headers["access-control-allow-headers"]) == (True, asked)
    answers = [
        tenant.http.post(CHAT, json=BODY, headers=ELSEWHERE),
        tenant.http.post(CHAT, json=BODY | {"stream": True}, headers=ELSEWHERE),
        tenant.http.get("/v1/models", headers=ELSEWHERE),
        tenant.http.get("/v1/nothing", headers=ELSEWHERE),
        stranger.post("/v1/messages", json=BODY, headers=ELSEWHERE),
    ]
    assert [answer.status_code for answer in answers] == [200, 200, 200, 404, 401]
    assert {answer.headers["access-control-expose-headers"] for answer in answers} == {"*"}
    for answer in (allowed, *answers):
        assert answer.headers["access-control-allow-origin"] == "*"
        assert "access-control-allow-credentials" not in answer.headers


def test_no_page_of_another_origin_may_use_the_cookie_or_the_control_api(tenant, stranger):
    answers = [preflight(stranger, CHAT, "X-Slotbook-Console"), preflight(stranger, "/api/v1/keys", "authorization")]
    stranger.post("/api/v1/sign-in", json={"key": tenant.key}).raise_for_status()
    answers += [stranger.get("/v1/models", headers=ELSEWHERE), stranger.post(CHAT, json=BODY, headers=ELSEWHERE)]
    answers.append(tenant.http.get("/api/v1/usage", headers=ELSEWHERE))
    assert [answer.status_code for answer in answers] == [401, 401, 200, 403, 200]
    assert not [name for answer in answers for name in answer.headers if name.startswith("access-control")]


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr("serve_app.pipeline.run.KEEP_ALIVE_S", 0.02)


@pytest.mark.usefixtures("impatient")
def test_a_stream_shows_life_in_a_queue_before_its_first_token_and_between_tokens(server, tenant):
    def pings(stream, count=2):
        assert [next(stream).choices[0].delta.to_dict() for _ in range(count)] == [{}] * count

    def text(stream):
        return next(said for chunk in stream if (said := chunk.choices[0].delta.content))

    first, second = threading.Event(), threading.Event()
    server.provider.answer = [first, HELLO[0], second, *HELLO[1:]]
    running = tenant.stream("m")
    assert next(running).choices[0].delta.role == "assistant"
    pings(running)
    with tenant.openai.chat.completions.stream(**BODY) as queued:
        headers = queued._response.headers
        assert ("x-slotbook-gateway" in headers, "x-slotbook-replica" in headers) == (True, False)
        first.set()
        assert text(running) == "Hel"
        pings(running)
        second.set()
        assert text(running) == "lo"
        message = queued.get_final_completion().choices[0].message
    assert (message.role, message.content) == ("assistant", "Hello")
    running.close()


@pytest.mark.usefixtures("impatient")
def test_a_late_refusal_is_an_error_event_in_a_stream_and_keeps_its_status_otherwise(server, tenant):
    def refuse_late(body):
        return told.wait(60 if len(server.provider.asked) == 1 else 0.1) and "prompt is too long: 9 tokens > 8 maximum"

    def counted():
        return float(re.findall(r'request_errors_total{.*status="400".*} (.+)', server.api.get("/metrics").text)[0])

    told, server.provider.judge, before = threading.Event(), refuse_late, counted()
    stream = tenant.stream("m")
    told.set()
    with pytest.raises(openai.APIError) as raised:
        list(stream)
    assert (raised.value.code, raised.value.body["status"]) == ("context_length_exceeded", 400)
    until(lambda: counted() == before + 1)
    server.provider.judge, server.provider.answer = lambda body: threading.Event().wait(0.1), [chunk({}, "abort")]
    assert code(tenant.chat("m")) == (502, "replica_failed")
    assert tenant.usage()["charged_nanos"] == 0


def test_a_quick_refusal_of_a_stream_keeps_its_status(server, tenant):
    server.provider.judge = lambda body: "No."
    assert code(tenant.chat("m", stream=True)) == (400, "invalid_request")
