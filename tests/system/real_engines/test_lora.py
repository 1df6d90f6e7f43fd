"""An adapter on a real engine answers as the model that it is merged into, and leaves its base's answers alone."""

from dataclasses import replace

import psutil
import pytest

from cluster.common.paths import Paths
from cluster.devices.node import cpu_of
from tests.support.loras import adapter_in, complete, set_adapters
from tests.support.standalone import Standalone
from tests.support.tiny_models import write_lora, write_tiny_model
from tests.support.waiting import DOWNLOAD_PATIENCE_S, until
from tests.system.real_engines.conftest import needs_vllm

_LLAMA_CPP = {"engine": "llamacpp", "quantization": "f32"}
_VLLM = {"engine": "vllm", "engine_args": "--dtype bfloat16 --enforce-eager --enable-lora"}


@pytest.mark.parametrize("engine", [_LLAMA_CPP, pytest.param(_VLLM, marks=needs_vllm)], ids=["llamacpp", "vllm"])
def test_adapters_come_and_go_while_their_base_serves(paths, tmp_path, llama_server, engine):
    base, shape = write_tiny_model(tmp_path / "base"), {"context": 500, "slots": 2, "gpus": 0}
    (base / "chat_template.jinja").write_text("{{ messages[-1].content }}")
    sources = {
        name: str(write_lora(tmp_path / name, base, tmp_path / f"{name}-merged", rank, seed))
        for name, rank, seed in (("one", 4, 1), ("two", 32, 2))
    }
    config = {"name": "base", "source": str(base), **shape, **engine}
    merged = [{"name": f"{n}-merged", "source": f"{sources[n]}-merged", **shape, **_LLAMA_CPP} for n in sources]
    paths = replace(paths, cache=Paths.find().cache)  # The user's cache has llama.cpp installed.
    with Standalone(paths, [cpu_of("node", True)], models=[config, *merged]) as server:
        tenant, (first,) = server.tenant(), until(lambda: server.engines("base"), DOWNLOAD_PATIENCE_S)
        # vLLM has LoRA on a CPU only at 16 bits, whose rounding soon tips a choice of these random weights.
        tokens = 12 if engine is _LLAMA_CPP else 3
        plain, *expected = (complete(tenant, name, tokens) for name in ("base", "one-merged", "two-merged"))
        assert len({plain, *expected}) == 3

        stream = tenant.stream("base", 400, extra_body={"ignore_eos": True}, stream_options={"include_usage": True})
        misfit = write_lora(tmp_path / "misfit", write_tiny_model(tmp_path / "other", intermediate_size=128))
        set_adapters(server, "base", misfit=str(misfit), **sources)
        answers = [complete(tenant, name, tokens) for name in ("one", "two", "base", "one")]
        assert answers == [*expected, plain, expected[0]]
        assert list(stream)[-1].usage.completion_tokens == 400
        assert "misfit could not be loaded" in adapter_in("failed", server, "base", "misfit")["problem"]
        assert tenant.chat("misfit").json()["error"]["code"] == "model_unavailable"
        (second,) = server.engines("base")
        assert (second["pid"] == first["pid"]) == (engine is _VLLM)

        set_adapters(server, "base", one=None, misfit=None)
        assert (tenant.chat("one").status_code, complete(tenant, "two", tokens)) == (404, expected[1])
        assert server.engines("base")[0]["pid"] == second["pid"]

        if engine is _LLAMA_CPP:
            psutil.Process(second["pid"]).kill()
            assert [complete(tenant, "two"), complete(tenant, "base")] == [expected[1], plain]
