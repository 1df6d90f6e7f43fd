"""Several models share the CPU. These tests come last, because a booking unloads the other models."""

import numpy as np
from gguf import GGUFReader

from tests.support.waiting import until


def test_weights_that_are_swapped_under_a_running_engine_take_it_out_of_service(server, tenant, own_gguf):
    def engine_with(**checks):
        return until(lambda: [e for e in server.engines("own", None) if checks.items() <= e["checks"].items()])[0]

    server.cli("model", "add", "own", own_gguf, "--set", "context=256", "--set", "slots=1")
    engine_with(model_check="passed")
    tensors = {tensor.name: tensor.data for tensor in GGUFReader(own_gguf, "r+").tensors}
    one, other = tensors["blk.10.ffn_down.weight"], tensors["blk.11.ffn_down.weight"]
    one[:], other[:] = np.array(other), np.array(one)
    one.flush()

    assert engine_with(rejected=True)["state"] == "failed"
    until(lambda: tenant.chat("own").status_code == 503)
    assert "keeps failing its model check" in server.cli("status")
    server.cli("model", "remove", "own")
    until(lambda: not server.processes(str(own_gguf)))


def test_the_embedder_serves_everyone_on_a_booked_cpu(server, tenant):
    booking, rival = tenant.book("simulated"), server.tenant()
    try:
        answer = rival.http.post("/v1/embeddings", json={"model": "embed-onnx", "input": "a"})
        assert (answer.status_code, answer.headers["x-slotbook-tier"], rival.chat("llamacpp").status_code) == (
            200,
            "spot",
            503,
        )
        assert tenant.ask_to_book("embed-onnx").json()["error"]["code"] == "not_bookable"
    finally:
        tenant.cancel(booking)
