"""A real gateway and real owners, whose simulated engines are sized from a model's metadata."""

import json

from cluster.config.models import ModelConfig
from tests.support.architectures import ARCHITECTURES
from tests.support.builders import gpu, model
from tests.support.standalone import Standalone
from tests.support.waiting import until


def ready_engines(server, count):
    until(lambda: len(server.engines("m")) == count)
    return server.engines("m")


def test_a_long_prompt_goes_only_to_the_replica_that_holds_it(paths, tmp_path):
    size, config = ARCHITECTURES["Llama-3.1-8B"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    with (tmp_path / "model.safetensors").open("wb") as sparse:
        sparse.truncate(size)
    llama = ModelConfig(name="m", source=str(tmp_path), min_replicas=2, slots=1)
    with Standalone(paths, [gpu("large", gib=24), gpu("small", gib=18)], models=[llama]) as server:
        assert {e["id"]: e["context"] for e in ready_engines(server, 2)} == {"m@large": 49_152, "m@small": 8192}
        tenant = server.tenant()
        assert tenant.http.get("/v1/models").json()["data"][0]["context"] == 49_152
        for number in range(4):
            messages = [{"role": "user", "content": f"{number} " + "word " * 12_000}]
            answer = tenant.chat("m", 1, messages=messages)
            assert (answer.status_code, answer.headers["x-slotbook-replica"]) == (200, "m@large")


def test_the_kv_cache_that_an_engine_reports_replaces_the_estimate(paths):
    shaped = model(args=["--shape", "32b-h100"], context=32_768, slots=64)
    with Standalone(paths, [gpu("a")], models=[shaped]) as server:
        assert ready_engines(server, 1)[0]["kv_tokens"] == 140_000 + 16  # It counts the block that it keeps back.
