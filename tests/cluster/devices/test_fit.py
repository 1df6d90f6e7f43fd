"""What a model needs of a device, and which context and slots it gets there."""

import json
from dataclasses import replace

import pytest

from cluster.common.errors import SlotbookError
from cluster.common.units import GIB, MIB
from cluster.config.models import ModelConfig
from cluster.devices.fit import check_servable, engine_spec, explain_misfit, least_bytes, with_smaller_pool
from cluster.devices.paged import BlockLayout
from cluster.devices.parallelism import parallelism
from cluster.models.gguf_header import from_gguf_settings
from cluster.models.metadata import from_transformers_config
from cluster.protocol.booking import EngineSize
from cluster.protocol.engines import changed_settings
from cluster.protocol.models import Layers
from tests.support.architectures import ARCHITECTURES
from tests.support.builders import gpu
from tests.support.locations import ROOT
from tests.support.published import FACTS

LLAMA = FACTS["Llama-3.1-8B"]
LLAMA_Q4 = replace(LLAMA, format="gguf", weights_bytes=4_920_000_000)
VLLM = json.loads((ROOT / "tests/fixtures/kv_cache/expected.json").read_bytes())


def model(**keys):
    return ModelConfig(name="m", source="a/b", **keys)


def device(gib, kind="gpu"):
    return gpu("GPU-0", kind=kind, gib=gib)


def spec(metadata, gib, kind="gpu", sold=None, **keys):
    return engine_spec(model(**keys), metadata, (device(gib, kind),), int(gib * GIB), sold)


def fits(metadata, gib, **keys):
    return least_bytes(model(**keys), metadata, device(gib)) <= gib * GIB


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_request_takes_what_vllm_itself_works_out(name):
    expected, metadata = VLLM["models"][name], FACTS[name]
    layout = BlockLayout(list(metadata.layers), 2)
    for context, vllm_bytes in expected["request_bytes"].items():
        # Where layers are unlike, blocks are a multiple of 32 tokens on the CPU that was asked, and of 16 on a GPU.
        tolerance = 0.03 if any(layers.state_bytes or layers.window for layers in metadata.layers) else 0
        peak = layout.request_bytes(int(context), 2 * VLLM["step_tokens"])
        is_delta_net = name.startswith(("Qwen3-Next", "Qwen3.5"))  # Its kernel there keeps no third state.
        assert (layout.request_bytes(int(context)) if is_delta_net else peak) == pytest.approx(
            vllm_bytes, rel=tolerance
        )
        keys = {"context": int(context), "engine_args": {"max-num-batched-tokens": VLLM["step_tokens"]}}
        assert vllm_bytes < spec(metadata, 0, **keys).footprint.kv_bytes < 1.15 * peak
    assert spec(metadata, 2000).context == min(expected["longest_context"], 131_072)


@pytest.mark.parametrize(
    ("name", "gib", "keys", "context", "slots"),
    [
        ("Llama-3.1-8B", 80, {}, 131_072, 64),
        ("Llama-3.1-8B", 24, {}, 49_152, 16),
        ("Qwen3-8B", 22.5, {}, 32_768, 16),
        ("Qwen3-8B-AWQ", 16, {}, 40_960, 16),
        ("gpt-oss-20b", 24, {}, 131_072, 64),
        ("Gemma-3-27B", 80, {}, 131_072, 32),
        ("Qwen3.5-27B", 80, {}, 131_072, 32),
        ("Llama-3.3-70B", 80, {"gpus": 2}, 49_152, 16),
        ("Llama-2-7B", 80, {}, 4096, 64),
        ("Llama-3.1-8B", 80, {"context": 4096}, 4096, 64),
        ("Llama-3.1-8B", 80, {"slots": 4}, 131_072, 4),
        ("Qwen3-8B", 80, {"slots": 256}, 40_960, 256),
        ("Llama-3.1-8B", 24, {"slots": 64}, 49_152, 64),
        ("Llama-3.1-8B", 80, {"task": "embed"}, 4096, 32),
    ],
)
def test_vllm_gets_the_longest_context_that_fits_and_then_slots(name, gib, keys, context, slots):
    made = spec(FACTS[name], gib, **keys)
    assert (made.context, made.slots) == (context, slots)
    assert made.footprint.total_bytes <= gib * GIB
    assert made.footprint.kv_tokens > context


@pytest.mark.parametrize(
    ("kind", "gib", "context", "slots"),
    [
        ("gpu", 8, 16_384, 1),
        ("gpu", 24, 32_768, 4),
        ("gpu", 80, 65_536, 8),
        ("cpu", 16, 32_768, 1),
        ("cpu", 256, 32_768, 4),
    ],
)
def test_llama_cpp_gets_an_agents_context_before_a_second_slot(kind, gib, context, slots):
    made = spec(LLAMA_Q4, gib, kind)
    assert (made.context, made.slots, made.footprint.kv_bytes) == (context, slots, context * slots * 128 * 1024)


def test_an_engine_keeps_what_was_sold_through_every_retry_with_less_memory():
    made, sizes = spec(LLAMA, 80, sold=EngineSize(32_768, 16)), []
    while made := with_smaller_pool(made):
        sizes.append((made.context, made.slots))
        assert made.footprint.kv_tokens > made.context
    assert (sizes[0], sizes[-1]) == ((131_072, 64), (32_768, 16))


def test_a_booking_from_before_defaults_were_derived_keeps_its_four_slots():
    made = spec(LLAMA_Q4, 8, sold=EngineSize())
    assert (made.context, made.slots) == (4096, 4)


def test_writing_a_default_out_or_erasing_it_restarts_the_engine():
    derived, written = spec(LLAMA, 80), spec(LLAMA, 80, context=4096, slots=4)
    assert changed_settings(written.model, derived) == ("slots",)
    assert changed_settings(derived.model, written) == ("context", "slots")
    assert changed_settings(model(min_replicas=0), derived) == ()


@pytest.mark.parametrize(
    ("name", "keys", "weights_gib"),
    [
        ("Llama-3.1-8B", {}, 15.0),
        ("Llama-3.1-8B", {"quantization": "FP8"}, 8.5),
        ("Llama-3.1-8B", {"quantization": "fp8_per_tensor"}, 8.5),
        ("Llama-3.1-8B", {"engine_args": "-q mxfp4"}, 5.4),
        ("Llama-3.1-8B", {"engine": "llamacpp"}, 7.9),
        ("Llama-3.1-8B", {"gpus": 2, "engine_args": "-dp 2"}, 15.0),
        ("Llama-3.1-8B", {"gpus": 3}, 5.4),
        ("Llama-3.1-8B", {"engine_args": "--cpu-offload-gb 5"}, 10.0),
        ("Llama-3.1-8B", {"engine_args": "--enable-lora"}, 16.3),
        ("Llama-3.3-70B", {"gpus": 4}, 32.9),
        ("Qwen3-Coder-30B-A3B", {"gpus": 2, "engine_args": "-dp 2"}, 32.2),
        ("Qwen3-32B-AWQ", {"quantization": "awq"}, 18.0),
        ("DeepSeek-V3", {"quantization": "fp8", "gpus": 8}, 80.2),
    ],
)
def test_the_weights_on_each_gpu(name, keys, weights_gib):
    assert round(spec(FACTS[name], 80, **keys).footprint.weights_bytes / GIB, 1) == weights_gib


@pytest.mark.parametrize(
    "changes",
    [
        {"torch_dtype": None},
        {"torch_dtype": "float32", "text_config": {"quantization_config": {"quant_method": "fp8"}}},
    ],
)
def test_weights_are_halved_only_if_they_are_known_to_have_32_bits(changes):
    metadata = from_transformers_config(ARCHITECTURES["Llama-3.1-8B"][1] | changes, 9 * GIB, None)
    assert spec(metadata, 80).footprint.weights_bytes == 9 * GIB


@pytest.mark.parametrize(
    ("name", "gpus", "arguments", "flags"),
    [
        ("Llama-3.1-8B", 1, "", ""),
        ("Llama-3.1-8B", 3, "", "--pipeline-parallel-size 3"),
        ("Llama-3.2-3B", 3, "", "--pipeline-parallel-size 3"),  # Its 24 heads divide, but its 8 KV heads do not.
        ("Qwen2.5-7B", 8, "", "--tensor-parallel-size 4 --pipeline-parallel-size 2"),
        ("Llama-3.3-70B", 16, "", "--tensor-parallel-size 16"),
        ("Llama-3.3-70B", 4, "--data_parallel_size=2", "--tensor-parallel-size 2"),
        ("Llama-3.3-70B", 4, "-pp 4", ""),
    ],
)
def test_a_model_is_split_in_a_way_that_vllm_accepts(name, gpus, arguments, flags):
    config = model(gpus=gpus, engine_args=arguments)
    assert parallelism(config, FACTS[name]).flags(config) == flags.split()


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"gpus": 3, "engine_args": "-tp 3"}, "cannot split the 32 attention heads"),
        ({"engine_args": "-tp 2"}, "do not divide its gpus"),
        ({"engine_args": "--gpu-memory-utilization most"}, "needs a number, not 'most'"),
        ({"engine_args": "--speculative-config [1]"}, "--speculative-config of model m cannot be read"),
    ],
)
def test_flags_that_cannot_work_are_refused_before_any_download(keys, words):
    with pytest.raises(SlotbookError, match=words):
        check_servable(model(**keys), LLAMA, device(80))


def test_a_written_share_of_the_gpu_must_hold_the_model():
    def share(fraction):
        return {"engine_args": {"gpu-memory-utilization": fraction}}

    assert not fits(FACTS["Gemma-3-27B"], 24, **share(0.9))
    assert not fits(LLAMA, 80, **share(0.1))
    assert "--gpu-memory-utilization allows 8.0 GiB" in explain_misfit(model(**share(0.1)), LLAMA, device(80), 80 * GIB)
    made = spec(LLAMA, 80, **share(0.3))
    assert (made.footprint.total_bytes, made.context, with_smaller_pool(made)) == (24 * GIB, 49_152, None)


def test_a_draft_model_adds_its_weights_and_its_layers():
    def least(metadata, **speculation):
        arguments = {"speculative-config": speculation | {"num_speculative_tokens": 3}}
        return spec(metadata, 0, context=8192, engine_args=arguments).footprint

    plain, small = least(LLAMA, method="ngram"), FACTS["Llama-3.2-3B"]
    drafted = least(replace(LLAMA, draft=small), model="/draft")
    assert drafted.weights_bytes == plain.weights_bytes + small.weights_bytes
    assert drafted.kv_bytes == plain.kv_bytes * (32 + 28) // 32
    head = least(LLAMA, method="mtp")
    assert (head.weights_bytes, head.kv_bytes) == (plain.weights_bytes, plain.kv_bytes * 33 // 32)


def test_the_overhead_grows_with_what_vllm_must_keep_beside_the_pool():
    def overhead(name, **keys):
        return spec(FACTS[name], 80, **{"context": 32_768, "slots": 64} | keys).footprint.overhead_bytes / GIB

    plain = overhead("Llama-3.1-8B")
    assert 2 < plain < 2.5
    assert overhead("Llama-3.1-8B", slots=1024) > plain + 4.5
    assert overhead("Llama-3.1-8B", gpus=2) > plain + 1.5
    assert overhead("Gemma-3-27B") > overhead("Gemma-3-27B", engine_args="--language-model-only") > plain + 2


def test_seats_are_sold_fewer_tokens_where_each_request_has_a_state_and_what_the_engine_reports_counts():
    hybrid, plain = spec(FACTS["Qwen3.5-27B"], 80), spec(LLAMA, 80)
    assert 0.5 < hybrid.size().kv_tokens / hybrid.footprint.kv_tokens < 0.7
    assert (plain.size().kv_tokens, plain.size(300_000).kv_tokens) == (plain.footprint.kv_tokens, 300_000)


def gguf(architecture, depth, **settings):
    named = {f"{architecture}.{key.replace('__', '.')}": value for key, value in settings.items()}
    common = {"general.architecture": architecture, f"{architecture}.block_count": depth}
    return from_gguf_settings(common | named, GIB, None)


def attention(heads, kv_heads, key, value=None, **more):
    sizes = {"head_count": heads, "head_count_kv": kv_heads, "key_length": key, "value_length": value or key} | more
    return {f"attention__{name}": size for name, size in sizes.items()}


GEMMA = gguf("gemma3", 62, **attention(32, 16, 128, sliding_window=1024))
DELTA_NET = {"ssm__conv_kernel": 4, "ssm__state_size": 128, "ssm__group_count": 16, "ssm__inner_size": 6144}


@pytest.mark.parametrize(
    ("metadata", "arguments", "mib"),
    [
        (GEMMA, "", 5120 + 624),
        (GEMMA, "--swa-full", 31_744),
        (
            gguf(
                "gemma4",
                2,
                **attention(
                    8,
                    [4, 1],
                    512,
                    key_length_swa=256,
                    value_length_swa=256,
                    sliding_window=512,
                    sliding_window_pattern=[True, False],
                ),
            ),
            "",
            4 + 128,
        ),
        (gguf("phi3", 32, **attention(32, 32, 96, sliding_window=2047)), "", 24_576),
        (gguf("deepseek2", 61, **attention(128, 1, 576, 512, key_length_mla=192)), "", 4392),
        (gguf("deepseek2", 27, **attention(16, 16, 192, 128, kv_lora_rank=512)), "", 17_280),
        (gguf("qwen35", 64, **attention(24, 4, 256), **DELTA_NET), "", 4096 + 150),
        (gguf("granitehybrid", 4, **attention(32, [0, 8, 0, 0], 128), **DELTA_NET), "", 256 + 9),
    ],
)
def test_llama_cpp_keeps_only_what_each_layer_attends_to(metadata, arguments, mib):
    assert round(spec(metadata, 80, context=65_536, slots=1, engine_args=arguments).footprint.kv_bytes / MIB) == mib


@pytest.mark.parametrize(
    ("metadata", "logged_mib"),
    [
        (gguf("gemma3", 12, **attention(2, 2, 32, sliding_window=1024)), 23.5),
        (gguf("deepseek2", 2, **attention(2, 1, 576, 512, key_length_mla=192)), 72),
        (gguf("qwen35", 4, **attention(2, 2, 32), **DELTA_NET | {"ssm__group_count": 2, "ssm__inner_size": 512}), 9.57),
    ],
)
def test_the_estimate_is_what_llama_cpp_b9222_logged_for_tiny_models(metadata, logged_mib):
    assert round(spec(metadata, 80, context=16_384, slots=2).footprint.kv_bytes / MIB, 2) == logged_mib


def test_a_refusal_states_the_need_the_free_memory_and_what_would_fit():
    assert explain_misfit(model(slots=16, context=8192), replace(LLAMA, format="gguf"), device(24), 24 * GIB) == (
        "Model m does not fit: it needs 32.2 GiB (15.0 GiB of weights, 16.0 GiB of KV cache and 1.2 GiB of overhead), "
        "and the most room is 24.0 GiB, on GPU-0. It would fit with slots: 7 or context: 2048 or gpus: 2."
    )


def test_other_ways_of_stating_dimensions():
    def metadata(**config):
        return from_transformers_config(config, 0, None)

    gpt2 = metadata(n_layer=12, n_head=12, n_embd=768, n_positions=1024)
    assert (gpt2.layers, spec(gpt2, 80).context) == ((Layers(12, 12, 128),), 1024)
    yarn = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 32768}
    stretched = metadata(n_layer=1, n_embd=64, max_position_embeddings=32768, rope_scaling=yarn)
    assert (stretched.longest_context, spec(stretched, 80).context) == (131_072, 32_768)
    unknown = metadata(n_layer=2, n_embd=64, sliding_window=128, layer_types=["sliding_attention", "novel_attention"])
    assert (unknown.layers, spec(unknown, 80).context) == ((Layers(1, 1, 128, 128), Layers(1, 1, 128)), 4096)
