"""What the scheduler is told of prompts that come through real gateways, on the replica's node and on others."""

from contextlib import closing

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from cluster.protocol.models import Weights
from cluster.runtime.engine import EngineSupervisor
from tests.support.builders import model
from tests.support.fake_provider import HELLO, USAGE
from tests.support.nodes import NODES
from tests.support.scheduled import record_scheduled
from tests.support.scripted_provider import ScriptedProvider
from tests.support.waiting import PATIENCE_S, eventually

SIMULATED = model(args=["--step-ms", "1", "--prefill-ms", "0", "--enable-prompt-tokens-details"], context=200_000)


def saying(words):
    """The simulator takes each word for a token, which no estimate would expect of words like these."""
    return [{"role": "user", "content": " ".join(f"w{number:04x}" for number in range(words))}]


async def prompt_tokens(n, node, key, messages, **fields):
    return (await n.chat(node, key, messages=messages, **fields)).raise_for_status().json()["usage"]["prompt_tokens"]


async def test_hashes_and_cache_hits_reach_the_scheduler_from_every_node_and_are_a_tenants_own(nodes, monkeypatch):
    async with nodes(SIMULATED) as n:
        keys, scheduled = (await n.key("acme"), await n.key("other")), record_scheduled(monkeypatch)
        for node, key in (*((node, keys[0]) for node in NODES), ("head", keys[1])):
            await prompt_tokens(n, node, key, saying(1000))
        first, *again, other = scheduled
        assert (len(first.prefix_hashes), [one.prefix_hashes for one in again]) == (5, [first.prefix_hashes] * 2)
        assert set(first.prefix_hashes).isdisjoint(other.prefix_hashes)
        assert [one.cached_tokens for one in scheduled] == pytest.approx([0, 1000, 1000, 0], abs=16)


async def test_without_a_tokenizer_counts_are_learned_from_usage(nodes, monkeypatch):
    async with nodes(SIMULATED) as n:
        key, scheduled = await n.key("acme"), record_scheduled(monkeypatch)
        true = [await prompt_tokens(n, "head", key, saying(words)) for words in range(2000, 3000, 100)]
        assert (scheduled[0].input_tokens > 2 * true[0], scheduled[0].input_error > 0.5) == (True, True)
        assert abs(true[-1] / scheduled[-1].input_tokens - 1) < scheduled[-1].input_error < 0.05


async def test_every_node_counts_with_the_tokenizer_of_the_engines_node(nodes, monkeypatch, tmp_path):
    tokenizer = Tokenizer(models.WordLevel({"?": 0}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(path := tmp_path / "tokenizer.json"))

    async def fetch(_):
        return Weights(tmp_path, "none", "digest", path)

    monkeypatch.setattr(EngineSupervisor, "_fetch", fetch)
    monkeypatch.setattr("serve_app.gateway.tokenizer_pool._COUNT_WITHIN_S", PATIENCE_S)
    async with nodes(SIMULATED) as n:
        key, scheduled = await n.key("acme"), record_scheduled(monkeypatch)
        await prompt_tokens(n, "head", key, saying(1))
        for node in NODES:
            gateway = n.gateways[node]
            await eventually(lambda gateway=gateway: gateway.snapshot.routes["m"].replicas)
            await prompt_tokens(n, node, key, saying(500))  # Another node's tokenizer is fetched at the first need.
            await eventually(lambda gateway=gateway: gateway.tokenizers._running[str(path)].is_ready)
            true = await prompt_tokens(n, node, await n.key(f"new-{node}"), saying(100_000))
            assert abs(true / scheduled[-1].input_tokens - 1) < scheduled[-1].input_error < 0.01


async def test_a_truncated_prompt_teaches_nothing(nodes, monkeypatch):
    with closing(ScriptedProvider()) as provider:
        async with nodes({"name": "m", "context": 8000, "providers": [{"url": provider.url, "dialect": "vllm"}]}) as n:
            key, scheduled = await n.key("acme"), record_scheduled(monkeypatch)
            for fields in ({"truncate_prompt_tokens": 7}, {}, {}):
                await prompt_tokens(n, "head", key, saying(500), **fields)
            assert scheduled[0].input_tokens == scheduled[1].input_tokens > scheduled[2].input_tokens


async def test_a_provider_that_reports_only_hits_is_known_to_have_missed(nodes, monkeypatch):
    hit = USAGE | {"usage": USAGE["usage"] | {"prompt_tokens_details": {"cached_tokens": 4}}}
    with closing(ScriptedProvider()) as provider:
        async with nodes({"name": "m", "providers": [{"url": provider.url}]}) as n:
            key, scheduled = await n.key("acme"), record_scheduled(monkeypatch)
            for provider.answer in (HELLO, [*HELLO[:2], hit, "[DONE]"], HELLO):
                await prompt_tokens(n, "one", key, saying(7))
            assert [one.cached_tokens for one in scheduled] == [None, 4, 0]
