"""Hosted providers work with default settings: their URLs, keys and fields, their context, and a proxy on the way."""

import os
import subprocess
import sys
from contextlib import ExitStack, closing

import pytest

from cluster.common.proxies import exempt_loopback, proxy_for
from cluster.config.models import ProviderConfig
from cluster.protocol.snapshot import Replica
from serve_app.common.streams import TokenBounds, TokenCounter
from serve_app.routing.upstreams import Upstreams
from tests.support.builders import gpu
from tests.support.fake_provider import chunk
from tests.support.hosted_providers import Azure, OpenAi, Proxy
from tests.support.server import HI
from tests.support.standalone import Standalone
from tests.support.waiting import until

KEYED = {"api_key_env": "HOSTED_KEY"}


@pytest.fixture
def serve(paths, monkeypatch):
    """Starts Slotbook in front of stand-ins. Each keyword is a model, with its provider's keys and then its own."""
    monkeypatch.setenv("HOSTED_KEY", "sk-right")
    with ExitStack() as stack:

        def start(*stand_ins, **models):
            for one in stand_ins:
                stack.callback(one.close)
            listed = [
                {"name": name, "providers": [provider], **dict(keys)} for name, (provider, *keys) in models.items()
            ]
            return stack.enter_context(Standalone(paths, [gpu("a")], models=listed))

        yield start


@pytest.fixture
def proxy(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with closing(Proxy()) as proxy:
        for name in ("HTTP_PROXY", "HTTPS_PROXY"):
            monkeypatch.setenv(name, f"http://me:hush@127.0.0.1:{proxy.port}")
        yield proxy


def test_a_model_that_refuses_max_tokens_is_sent_it_only_once_in_any_protocol(serve):
    tenant = serve(openai := OpenAi(), gpt=[{"url": openai.url, **KEYED}]).tenant()
    for path, body in {
        "chat/completions": {"messages": HI, "max_tokens": 9000},
        "messages": {"messages": HI, "max_tokens": 32_000},
        "responses": {"input": "Hi", "max_output_tokens": 100_000},
    }.items():
        assert "Hello" in tenant.http.post(f"/v1/{path}", json={"model": "gpt", **body}).text
    assert [body["max_completion_tokens"] for body in openai.taken] == [9000, 32_000, 100_000]
    assert len(openai.refused) == 1
    # A tenant's temperature changes the answer, so it is never left out.
    assert tenant.chat("gpt", temperature=0).json()["error"]["param"] == "temperature"


def test_such_a_model_is_profiled_although_it_refuses_the_fields_of_slotbooks_own_prompts(serve):
    openai = OpenAi()
    server = serve(openai, gpt=[{"url": openai.url, "exclusive": True, "slots": 1, **KEYED}, ("context", 256)])
    (provider,) = until(lambda: [one for one in server.model("gpt")["providers"] if one["profile"]])
    assert provider["checks"]["self_check"] == "inconclusive"
    assert sum("max_tokens" in body or "logprobs" not in body for body in openai.refused) <= 2


def test_azure_is_probed_and_answers_at_each_form_of_its_url(serve):
    azure, deployment = Azure(), "/openai/deployments/ours"
    forms = {
        "pasted": {"url": f"{azure.url}{deployment}/chat/completions?api-version=2025-01-01-preview"},
        "resource": {"url": f"{azure.url}/", "served_name": "ours", "api_version": "2024-10-21"},
        "undated": {"url": f"{azure.url}{deployment}"},
        "old": {"url": f"{azure.url}{deployment}", "api_version": "2024-02-01"},
        "v1": {"url": f"{azure.url}/openai/v1/", "served_name": "ours"},
        "preview": {"url": azure.url, "served_name": "ours", "api_version": "preview"},
    }
    server = serve(azure, **{name: [keys | KEYED] for name, keys in forms.items()})
    tenant = server.tenant()
    for name in forms:
        assert server.model(name)["state"] == "ready"
        for limit in ("max_tokens", "max_completion_tokens"):
            answer = tenant.http.post("/v1/chat/completions", json={"model": name, "messages": HI, limit: 50})
            assert answer.json()["choices"][0]["message"]["content"] == "Hello", name


@pytest.mark.parametrize(
    ("keys", "outcome"),
    [
        ({"url": "https://ours.openai.azure.com"}, "https://ours.openai.azure.com/openai/v1"),
        ({"url": "http://h:1/v1/chat/completions"}, "http://h:1/v1"),
        ({"url": "http://h", "api_version": "2024-10-21"}, "served_name"),
        ({"url": "http://h/openai/deployments/d?api-version=2024-10-21&api-key=hush"}, "nothing after it"),
    ],
)
def test_a_url_is_taken_as_it_is_pasted(keys, outcome):
    if "://" in outcome:
        assert ProviderConfig(**keys).url == outcome
    else:
        with pytest.raises(ValueError, match=outcome):
            ProviderConfig(**keys)


OTHER = {"id": "other", "max_model_len": 99}
LLAMA = {"id": "m.gguf", "owned_by": "llamacpp", "meta": {"n_ctx_train": 131_072}}


@pytest.mark.parametrize(
    ("listing", "context"),
    [
        pytest.param({"data": [OTHER, {"id": "m:free", "max_model_len": 32_768}]}, 32_768, id="vLLM"),
        pytest.param({"data": [LLAMA | {"meta": {"n_ctx": 8192, "n_ctx_train": 131_072}}]}, 8192, id="llama.cpp"),
        pytest.param({"data": [LLAMA]}, 2048, id="older llama.cpp"),
        pytest.param(
            {"data": [OTHER, {"id": "m", "context_length": 1 << 20, "top_provider": {"context_length": 200_000}}]},
            200_000,
            id="OpenRouter",
        ),
        pytest.param({"data": [{"id": "m", "context_window": 131_072, "active": True}]}, 131_072, id="Groq"),
        pytest.param({"data": [{"id": "m", "max_context_length": 32_000}]}, 32_000, id="Mistral"),
        pytest.param([OTHER, {"id": "m", "context_length": 8192}], 8192, id="Together"),
        pytest.param({"data": [OTHER, {"id": "m"}]}, None, id="OpenAI"),
        *(pytest.param({"data": [{"id": "m", "max_model_len": odd}]}, None) for odd in (0, True, "8", 1 << 60)),
        *(pytest.param(odd, None) for odd in ("<html>", {"data": None}, {"data": [7]}, {})),
    ],
)
async def test_a_context_is_read_from_what_each_provider_reports(listing, context):
    with closing(OpenAi(key=None)) as provider:
        provider.pages = {"/v1/models": listing, "/props": {"default_generation_settings": {"n_ctx": 2048}}}
        upstreams, replica = Upstreams(), Replica("p", 1, "openai", "m:free", url=f"{provider.url}/v1")
        assert (await upstreams.probe(replica), await upstreams.read_context(replica)) == (None, context)
        await upstreams.close()


def test_a_written_context_wins_over_a_reported_one_and_without_either_nothing_is_held_to_4096(serve):
    provider = OpenAi(key=None)
    provider.pages["/v1/models"]["data"] += [{"id": name, "max_model_len": 40_000} for name in ("reported", "written")]
    at = {"url": provider.url}
    tenant = serve(provider, reported=[at], written=[at, ("context", 4096)], gpt=[at]).tenant()
    listed = {one["id"]: (one["context"], one["max_model_len"]) for one in tenant.http.get("/v1/models").json()["data"]}
    assert listed == {"reported": (40_000, 40_000), "written": (4096, 4096), "gpt": (None, 131_072)}
    for name in ("reported", "gpt"):
        answer = tenant.chat(name, messages=[{"role": "user", "content": "word " * 20_000}], max_tokens=8000)
        assert answer.json()["usage"]["prompt_tokens"] > 20_000
        assert provider.taken[-1]["max_completion_tokens"] == 8000


def test_seats_on_a_provider_are_sold_up_to_the_context_that_it_reported(serve):
    provider = OpenAi(key=None)
    provider.pages["/v1/models"]["data"] = [{"id": "m", "max_model_len": 10_000}]
    server = serve(provider, m=[{"url": provider.url, "exclusive": True, "slots": 1}])
    until(lambda: server.model("m")["providers"][0]["profile"])
    seat = {"model": "m", "kind": "seat", "duration": "10m", "tokens_per_s": 0.1, "requests_per_minute": 0.1}
    quotes = [server.tenant().http.post("/api/v1/quotes", json=seat | {"prompt_tokens": n}) for n in (9000, 11_000)]
    assert [quote.is_success for quote in quotes] == [True, False], quotes[0].text


def test_a_provider_is_reached_through_the_proxy_unless_it_is_on_loopback(serve, proxy):
    near = OpenAi(key=None)
    urls = {"far": "http://far.invalid/v1", "secure": "https://secure.invalid/v1", "near": near.url}
    server = serve(near, **{name: [{"url": url}] for name, url in urls.items()})
    tenant = server.tenant()
    assert [tenant.chat(name).status_code for name in ("far", "near")] == [200, 200]
    assert {(method, target) for method, target, _ in proxy.seen} == {
        ("GET", "http://far.invalid/v1/models"),
        ("POST", "http://far.invalid/v1/chat/completions"),
        ("CONNECT", "secure.invalid:443"),
    }
    assert {password for *_, password in proxy.seen} == {"Basic bWU6aHVzaA=="}
    fault = until(lambda: server.model("secure")["providers"][0]["fault"])
    assert "proxy" in fault and "hush" not in fault


def test_no_proxy_takes_names_and_ranges(proxy, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "corp.example, .lab.example,10.0.0.0/8")
    exempt = ["corp.example", "a.corp.example:81", "a.lab.example", "10.1.2.3:8000", "127.0.0.2", "[::1]", "localhost"]
    proxied = [host for host in [*exempt, "11.0.0.1", "notcorp.example"] if proxy_for(f"https://{host}/v1")]
    assert proxied == ["11.0.0.1", "notcorp.example"]


def test_libraries_that_read_the_environment_use_the_proxy_but_not_for_loopback(proxy):
    with closing(OpenAi(key=None)) as near:
        urls = [f"{near.url}/v1/models", "http://far.invalid/v1/models"]
        code = f"import cluster, httpx; [httpx.get(url).raise_for_status() for url in {urls}]"
        subprocess.run([sys.executable, "-c", code], check=True)
    assert [target for _, target, _ in proxy.seen] == urls[1:]


def test_no_proxy_keeps_what_it_held(proxy, monkeypatch):
    for name in ("NO_PROXY", "no_proxy"):
        monkeypatch.setenv(name, "corp.example, localhost")
    exempt_loopback()
    assert os.environ["NO_PROXY"] == "corp.example,localhost,127.0.0.1,::1"


@pytest.mark.parametrize("dialect", ["vllm", "openai"])
@pytest.mark.parametrize("later", [None, {"cached_tokens": None}, {"cached_tokens": 0}])
@pytest.mark.parametrize("first", [chunk({"role": "assistant"}), {"choices": []}])
def test_cached_tokens_that_only_the_first_chunk_has_are_kept(dialect, later, first):
    def usage(tokens, details):
        return {"usage": {"prompt_tokens": 100, "completion_tokens": tokens, "prompt_tokens_details": details}}

    counter = TokenCounter(TokenBounds(1, 1, 90), Replica("p", 1, dialect, "m", is_provider=True))
    counter.read(first | usage(0, {"cached_tokens": 64}))
    counter.read(chunk({"content": "Hi"}, "stop") | usage(1, later))
    counter.read({"choices": []} | usage(1, later))
    count = counter.count()
    assert (count.input_tokens, count.cached_tokens) == (100, 64)
    assert count.billed_cached_tokens == (64 if dialect == "vllm" else None)
