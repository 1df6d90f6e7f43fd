"""Converted models on real llama.cpp, against what transformers makes of the originals."""

import asyncio
import json
from contextlib import asynccontextmanager
from dataclasses import replace

import httpx
import pytest

from cluster.common.paths import Paths
from cluster.config.models import ModelConfig
from cluster.config.schema import CacheConfig
from cluster.devices.node import find_devices
from cluster.devices.placement_map import PlacementMap
from cluster.engines.llamacpp import CPU_BUILD
from cluster.models.actor import ModelCache
from cluster.protocol.engines import DeviceStatus
from cluster.protocol.models import cache_key
from cluster.runtime.owner import RuntimeOwner
from tests.support import conda_programs
from tests.support.smol import ANSWER, ANSWER_TOKENS, QUESTION, SMOL
from tests.support.tiny_models import CONFIGS, FIXTURES, write_tiny_model
from tests.support.waiting import PATIENCE_S

EXPECTED = json.loads((FIXTURES / "expected.json").read_text())


@asynccontextmanager
async def llama_server(paths, **keys):
    conda_programs.installed(CPU_BUILD, "llama-server")
    paths = replace(paths, cache=Paths.find().cache)  # the user's, so that llama.cpp is installed once
    cpu, model = find_devices("node")[-1], ModelConfig(name="m", context=256, slots=1, gpus=0, **keys)
    cache = ModelCache([cpu], paths, CacheConfig())
    await cache.inspect(model)
    owner = RuntimeOwner(cpu, paths, cache)
    try:
        await owner.start(
            PlacementMap([DeviceStatus(cpu)])
            .find_placement(model, (await cache.report())[cache_key(model)].metadata, [cpu])
            .spec
        )
        while (engine := (await owner.report()).engines[0]).state == "loading":
            await asyncio.sleep(0.02)
        assert engine.state == "ready", engine.failure
        transport = httpx.HTTPTransport(uds=engine.socket)
        with httpx.Client(transport=transport, base_url="http://engine", timeout=PATIENCE_S) as client:
            yield client
    finally:
        await owner.close()


def greedy(server, prompt, count):
    ask = {"prompt": prompt, "temperature": 0, "n_predict": count, "return_tokens": True}
    return server.post("/completion", json=ask).json()["tokens"]


def assert_agrees(server, expected):
    for case in expected["tokens"]:
        answer = server.post("/tokenize", json={"content": case["text"], "add_special": True})
        assert answer.json()["tokens"] == case["ids"], case["text"]
    for case in expected["greedy"]:
        assert greedy(server, case["prompt"], len(case["output"])) == case["output"], case["prompt"]


async def test_smol_tokenizes_and_generates_exactly_as_transformers_does(paths):
    async with llama_server(paths, source=SMOL, quantization="f32") as server:
        assert_agrees(server, EXPECTED[SMOL])


async def test_at_eight_bits_it_picks_every_token_that_leads_by_a_logit(paths):
    """Rounding the weights may tip a closer call, so each step starts from what transformers chose."""
    async with llama_server(paths, source=SMOL) as server:
        for case in EXPECTED[SMOL]["greedy"]:
            clear = [step for step, lead in enumerate(case["leads"]) if lead >= 1]
            picked = [greedy(server, [case["prompt"], *case["output"][:step]], 1)[0] for step in clear]
            assert picked == [case["output"][step] for step in clear] != []


async def test_the_answer_that_other_tests_rely_on_is_no_close_call(paths):
    ask = {"messages": [{"role": "user", "content": QUESTION}], "temperature": 0, "max_tokens": ANSWER_TOKENS}
    async with llama_server(paths, source=SMOL) as server:
        (choice,) = server.post("/v1/chat/completions", json=ask | {"logprobs": True, "top_logprobs": 2}).json()[
            "choices"
        ]
    leads = [step["logprob"] - step["top_logprobs"][1]["logprob"] for step in choice["logprobs"]["content"]]
    assert (choice["message"]["content"], min(leads) > 2) == (ANSWER, True)


@pytest.mark.parametrize("name", CONFIGS)
async def test_other_members_of_the_family_do_too(paths, tmp_path, name):
    source = write_tiny_model(tmp_path / name, name)
    async with llama_server(paths, source=str(source), quantization="f32", kv_cache_dtype="f32") as server:
        assert_agrees(server, EXPECTED[name])
