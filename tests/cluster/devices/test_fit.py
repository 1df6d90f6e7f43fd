from dataclasses import replace

import pytest

from cluster.common.units import GIB
from cluster.config.models import ModelConfig
from cluster.devices.fit import explain_misfit, footprint
from cluster.models.metadata import from_transformers_config
from cluster.protocol.models import context_of
from tests.support.builders import gpu
from tests.support.published import FACTS

GPU, KIB = gpu("GPU-0", kind="gpu"), 1024
LLAMA = FACTS["Llama-3.1-8B"]


def model(**keys):
    return ModelConfig(name="m", source="a/b", **keys)


@pytest.mark.parametrize(
    ("name", "keys", "weights_gib", "kv_kib_per_token", "smallest_gpu_gib"),
    [
        ("Llama-2-7B", {}, 12.6, 512, 24),
        ("Llama-3.1-8B", {}, 15.0, 128, 24),
        ("Llama-3.1-8B", {"quantization": "fp8", "kv_cache_dtype": "fp8"}, 7.5, 64, 16),
        ("Llama-3.1-8B", {"quantization": "FP8", "kv_cache_dtype": "FP8"}, 7.5, 64, 16),
        ("Llama-3.1-8B", {"engine": "llamacpp"}, 7.9, 128, 16),
        ("Llama-3.3-70B", {"gpus": 2}, 65.7, 160, 80),
        ("Llama-3.3-70B", {"gpus": 4}, 32.9, 80, 48),
        ("Mistral-Nemo-12B", {}, 22.8, 160, 48),
        ("Qwen2.5-7B", {}, 14.2, 56, 24),
        ("Qwen2.5-7B", {"gpus": 8}, 1.8, 14, 16),
        ("Gemma-2-9B", {}, 17.2, 336, 24),
        ("Qwen3-8B-AWQ", {}, 5.7, 144, 16),
    ],
)
def test_well_known_models(name, keys, weights_gib, kv_kib_per_token, smallest_gpu_gib):
    needs = {gib: footprint(model(**keys), FACTS[name], GPU, gib * GIB) for gib in (16, 24, 48, 80)}
    assert min(gib for gib, need in needs.items() if need.total_bytes <= gib * GIB) == smallest_gpu_gib
    assert (round(needs[80].weights_bytes / GIB, 1), needs[80].kv_bytes_per_token) == (
        weights_gib,
        kv_kib_per_token * KIB,
    )


def test_vllm_gets_the_pool_that_fits_and_llama_cpp_every_slots_whole_context():
    config = model(slots=64, context=8192)
    assert footprint(config, LLAMA, GPU, 200 * GIB).kv_tokens == 64 * 8192 + 256
    tight = footprint(config, LLAMA, GPU, 24 * GIB)
    assert 0 <= 24 * GIB - tight.total_bytes < tight.kv_bytes_per_token
    assert footprint(config, LLAMA, GPU, GIB).kv_tokens == 8192 + 256
    assert footprint(config, replace(LLAMA, format="gguf"), GPU, GIB).kv_bytes == 64 * GIB


def test_a_refusal_states_the_need_the_free_memory_and_what_would_fit():
    assert explain_misfit(model(slots=16, context=8192), replace(LLAMA, format="gguf"), GPU, 24 * GIB) == (
        "Model m does not fit: it needs 32.2 GiB (15.0 GiB of weights, 16.0 GiB of KV cache and 1.2 GiB of overhead), "
        "and the most room is 24.0 GiB, on GPU-0. It would fit with slots: 7 or context: 2048 or gpus: 2."
    )


def test_other_ways_of_stating_dimensions():
    def metadata(**config):
        return from_transformers_config(config, 0, None)

    gpt2 = metadata(n_layer=12, n_head=12, n_embd=768, n_positions=1024)
    assert (gpt2.kv_values_per_token, context_of(model(), gpt2)) == (2 * 12 * 768, 1024)
    latent = metadata(text_config={"num_hidden_layers": 61, "kv_lora_rank": 512, "qk_rope_head_dim": 64})
    assert latent.kv_values_per_token == 61 * 576
    yarn = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 32768}
    assert metadata(max_position_embeddings=32768, rope_scaling=yarn).longest_context == 131072
