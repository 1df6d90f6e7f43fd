"""A client meets seats, limits, budgets, pools and deadlines."""

import itertools
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import openai
import pytest

from tests.support.fake_provider import HELLO, FakeProvider
from tests.support.server import HI, Tenant
from tests.support.waiting import until
from tests.system.shared_cluster.conftest import simulated

LONG = 90_000
_numbers = itertools.count()


@contextmanager
def added(server, model):
    name = f"added-{next(_numbers)}"
    server.api.post("/api/v1/models", json=model | {"name": name}).raise_for_status()
    try:
        yield name
    finally:
        for booking in server.api.get("/api/v1/bookings", params={"live": True}).json()["data"]:
            server.api.delete(f"/api/v1/bookings/{booking['id']}")
        server.api.delete(f"/api/v1/models/{name}").raise_for_status()


def header(answer, name):
    return getattr(answer, "response", answer).headers[f"x-slotbook-{name}"]


def book_seat(server, tenant, model, rate, *more):
    arguments = ("book", model, "--tokens-per-s", str(rate), "--duration", "1h", *more, "--json")
    return server.cli(*arguments, key=tenant.key)


def statement(tenant, booking):
    return tenant.http.get(f"/api/v1/bookings/{booking['id']}/statement").json()


@pytest.mark.without_ray
def test_a_paced_seat_gets_no_more_than_its_rate_and_input_beyond_its_allowance_is_spot(server, tenant):
    model = simulated("", slots=2, context=64, min_replicas=0, pace_seats=True, engine_args={"prefill-ms": 5})
    with added(server, model) as name:
        booking = book_seat(server, tenant, name, 20)
        assert header(tenant.chat(name, 6), "tier") == "seat"
        assert 0 < statement(tenant, booking)["delivered"]["tokens_per_s"] <= 20 * 1.03
        long = [{"role": "user", "content": "word " * 55}]
        until(lambda: header(tenant.chat(name, 1, messages=long).raise_for_status(), "tier") == "spot")
        assert tenant.usage()["charged_nanos"] >= 57 * 1000


@pytest.mark.without_ray
def test_a_request_that_misses_the_seats_rate_is_credited(server, tenant, provider):
    provider.pause_s = 0.005
    provider.events = [HELLO[0]] * 60 + HELLO[1:2]
    model = {"providers": [{"url": provider.url, "slots": 1, "exclusive": True}], "prices": {"seat_tok_s_hour": "1"}}
    with added(server, model) as name:
        booking = book_seat(server, tenant, name, 10)
        provider.pause_s, provider.events = 0.6, HELLO[:2]
        assert header(tenant.chat(name), "tier") == "seat"
        tenant.cancel(booking)
        said, lines = server.cli("statement", booking["id"], key=tenant.key), statement(tenant, booking)["lines"]
    assert ("for 10 promised" in said, "1 of the 1 within its terms missed" in said) == (True, True)
    assert "1 of the 1 within its terms missed" in server.cli("statement", booking["id"], "--csv", key=tenant.key)
    assert (lines[1]["item"], lines[1]["nanos"] < 0) == ("misses", True)


def test_a_keys_limits_answer_with_openais_headers(server, tenant):
    made = server.cli("key", "create", tenant.name, "--rpm", "2", "--tpm", "100000", "--concurrency", "1", "--json")
    limited = Tenant(server, tenant.name, made["key"])
    with limited.stream("sim", LONG) as stream:
        assert stream.response.headers["x-ratelimit-remaining-requests"] == "1"
        with pytest.raises(openai.RateLimitError, match="1 requests under way"):
            limited.stream("sim", 1)
    assert server.cli("key", "limit", made["id"], "--concurrency", "none", "--json")["requests_per_minute"] == 2
    refused = until(lambda: "2 requests a minute" in (answer := limited.chat("sim")).text and answer)
    assert (refused.status_code, refused.json()["error"]["code"]) == (429, "rate_limit_exceeded")
    assert (refused.headers["x-ratelimit-limit-tokens"], 0 < int(refused.headers["retry-after"]) <= 30) == (
        "100000",
        True,
    )
    assert tenant.chat("sim").status_code == 200


def test_a_weight_is_set_without_touching_the_budget(server):
    tenant = server.tenant(monthly_budget="5")
    changed = server.cli("tenant", "weight", tenant.name, "2.5", "--json")
    assert (changed["weight"], changed["monthly_budget_nanos"]) == (2.5, 5 * 10**9)


def test_a_waiting_request_whose_key_is_revoked_is_refused(server, tenant):
    made = server.api.post(f"/api/v1/tenants/{tenant.name}/keys", json={"concurrency": 1}).json()
    doomed = Tenant(server, tenant.name, made["key"])
    with ThreadPoolExecutor(2) as pool, tenant.stream("sim", LONG, n=2):
        both = [pool.submit(doomed.chat, "sim") for _ in range(2)]
        until(lambda: any(future.done() for future in both))  # so the other is waiting
        server.api.delete(f"/api/v1/keys/{made['id']}")
        assert sorted(future.result().status_code for future in both) == [401, 429]


def test_without_max_tokens_an_answer_is_capped_to_the_balance(server):
    tenant = server.tenant(credit="0.0001")
    (choice,) = tenant.openai.chat.completions.create(model="sim", messages=HI).choices
    usage = tenant.usage()
    assert (choice.finish_reason, usage["output_tokens"], usage["balance_nanos"]) == ("length", 31, 34_000)


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_may_shorten_its_deadline_and_pays_for_what_was_generated(tenant, stream):
    tenant.http.headers["x-slotbook-timeout"] = "0.5"
    answer = until(
        lambda: (answer := tenant.chat("sim", LONG, stream=stream)) and tenant.usage()["requests"] and answer
    )
    error = json.loads(answer.text.strip().rpartition("data: ")[2])["error"]
    assert (answer.status_code, error["code"]) == (200 if stream else 408, "deadline_exceeded")
    assert tenant.usage()["charged_nanos"] == 4000 + 2000 * tenant.usage()["output_tokens"]
    tenant.http.headers["x-slotbook-timeout"] = "soon"
    assert tenant.chat("sim").status_code == 400


def test_streams_arrive_whole_when_so_many_run_that_they_are_read_in_batches(server, tenant):
    with added(server, simulated("", slots=20, min_replicas=0)) as name, ThreadPoolExecutor(20) as pool:
        tenant.chat(name).raise_for_status()
        texts = pool.map(lambda _: "".join(c.choices[0].delta.content for c in tenant.stream(name, 80)), range(20))
        assert [len(text.split()) for text in set(texts)] == [80]


def test_a_client_that_stops_reading_is_cut_off(server, tenant, provider):
    provider.events = [HELLO[0] | {"padding": "x" * 10_000}] * 5000
    body = json.dumps({"model": "team/big:1.5", "messages": HI, "stream": True})
    head = f"host: x\r\nauthorization: Bearer {tenant.key}\r\ncontent-length: {len(body)}"
    with socket.create_connection(("127.0.0.1", server.port)) as client:
        client.sendall(f"POST /v1/chat/completions HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
        assert 0 < until(lambda: tenant.usage()["output_tokens"]) < 5000


@pytest.mark.parametrize("failure", [500, 429, "<html>"])
def test_a_failure_before_the_first_byte_goes_to_another_replica_even_one_for_overflow(
    server, tenant, provider, failure
):
    spare = FakeProvider()
    pool = [{"url": spare.url, "served_name": "spare", "overflow_only": True}, {"url": provider.url}]
    try:
        with added(server, {"providers": pool}) as name:
            assert header(tenant.chat(name).raise_for_status(), "replica") == f"{name}@provider-1"
            provider.status, provider.events = (200, [failure]) if failure == "<html>" else (failure, {})
            assert header(tenant.chat(name).raise_for_status(), "replica") == f"{name}@provider-0"
            assert ([body["model"] for _, body in spare.received], tenant.usage()["requests"]) == (["spare"], 2)
    finally:
        spare.close()


def test_only_the_operator_addresses_a_replica_and_nobody_pays(server, tenant):
    def ask(client, replica):
        body = {"model": "sim", "messages": HI, "max_tokens": 2}
        return client.post("/v1/chat/completions", json=body, headers={"x-slotbook-replica": replica})

    replica, before = server.engines("sim")[0]["id"], server.api.get("/api/v1/usage").json()["requests"]
    assert header(ask(server.api, replica).raise_for_status(), "replica") == replica
    assert [ask(tenant.http, replica).status_code, ask(server.api, "other").status_code] == [403, 404]
    assert server.api.get("/api/v1/usage").json()["requests"] == before


def test_media_by_url_passes_only_from_allowed_hosts(tenant, provider):
    def show(url):
        content = [{"type": "image_url", "image_url": {"url": url}}]
        return tenant.chat("team/big:1.5", messages=[{"role": "user", "content": content}]).status_code

    assert [show("http://127.0.0.1:9/a.png"), show("http://127.0.0.1:8/a.png"), len(provider.received)] == [200, 400, 1]
