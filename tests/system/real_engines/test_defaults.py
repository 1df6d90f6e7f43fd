"""A model with no settings reasons and calls tools on a real engine, and keeps its fingerprint when the day changes."""

import asyncio
import json
from dataclasses import replace

import pytest

from cluster.protocol.snapshot import Replica
from cluster.protocol.verification import VerificationSpec, distance
from serve_app.health.canary import take_fingerprint
from serve_app.routing.upstreams import Upstreams
from tests.support.reciting_model import write_reciting_model
from tests.support.waiting import DOWNLOAD_PATIENCE_S, until
from tests.support.without_ray import WithoutRay
from tests.system.real_engines.conftest import needs_vllm
from tests.system.real_engines.test_continuation import TOOLS

_ON_CPU = {"llamacpp": {}, "vllm": {"engine": "vllm", "engine_args": "--dtype float32 --enforce-eager"}}
_CLOCK = "{%- if not tools and strftime_now('%S') | int is odd %}{{ '</think>' }}{% endif %}"
"""This ends a template, so that its model's answer changes each second as another's would at midnight."""


@pytest.fixture(scope="module", params=["llamacpp", pytest.param("vllm", marks=needs_vllm)])
def own_server(request, tmp_path_factory, llama_server):
    folder = tmp_path_factory.mktemp("defaults")
    source = write_reciting_model(folder / "model")
    settings = json.loads((source / "tokenizer_config.json").read_text())
    (source / "tokenizer_config.json").write_text(
        json.dumps(settings | {"chat_template": settings["chat_template"] + _CLOCK})
    )
    with WithoutRay(folder, {"models": [{"name": "m", "source": str(source), **_ON_CPU[request.param]}]}) as server:
        until(lambda: server.engines("m"), DOWNLOAD_PATIENCE_S)
        server.dialect = request.param
        yield server


def test_reasoning_and_a_call_are_parsed(own_server):
    message = own_server.tenant().chat("m", 100, temperature=0, **TOOLS).json()["choices"][0]["message"]
    assert (message["reasoning_content"].strip(), message["content"].strip()) == (
        "We need the weather.",
        "Let me look:",
    )
    (call,) = message["tool_calls"]
    assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == ("weather", {"city": "Paris"})


def test_the_fingerprint_does_not_depend_on_the_time(own_server):
    until(lambda: own_server.engines("m")[0]["checks"]["model_check"] == "passed")
    (socket,) = (own_server.paths.run / "engines").glob("*.sock")
    chatting = Replica("m", 1, own_server.dialect, "m", socket=str(socket))
    plain = replace(chatting, verification=VerificationSpec("f", "p", 100, 0.25, skips_template=True))

    async def fingerprints():
        upstreams = Upstreams()
        try:
            return [await take_fingerprint(upstreams, replica) for replica in (chatting, plain)]
        finally:
            await upstreams.close()

    def distances():
        gaps.append(list(map(distance, first, asyncio.run(fingerprints()))))
        return gaps[-1][0] > 0.25

    first, gaps = asyncio.run(fingerprints()), []
    until(distances)
    assert max(gap for _, gap in gaps) < 0.01
