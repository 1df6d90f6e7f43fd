"""What each example configuration, and each kind of device, asks of the engines."""

from dataclasses import replace
from pathlib import Path

import pytest

from cluster.common.errors import SlotbookError
from cluster.config.engine_args import flag_value
from cluster.config.file import load_config
from cluster.config.models import ModelConfig
from cluster.devices.placement_map import PlacementMap
from cluster.engines.adapter import EngineLaunch, EngineProgram, adapter_for, gpu_environment
from cluster.models.metadata import from_transformers_config
from cluster.protocol.engine_choice import devices_for, engine_for
from cluster.protocol.engines import DeviceStatus, EngineStatus, changed_settings
from cluster.protocol.models import Weights, cache_key
from cluster.protocol.verification import engine_keys, profile_key_at
from tests.support.builders import NOW, gpu
from tests.support.locations import CONFIGS
from tests.support.published import FACTS

GGUF = replace(FACTS["Qwen3-8B-AWQ"], format="gguf")
GPU, CPU = gpu("GPU-0", kind="gpu"), gpu("cpu", kind="cpu")


def launch_of(paths, model, metadata, devices, folder=Path("/weights")):
    spec = PlacementMap(map(DeviceStatus, devices)).find_placement(model, metadata, devices).spec
    return EngineLaunch(spec, EngineProgram(Path("engine"), "1"), Weights(folder, "file", "d"), Path("/e.sock"), paths)


def command(paths, model, metadata, devices):
    launch = launch_of(paths, model, metadata, devices)
    return adapter_for(launch.spec.engine).command(launch)


def flags(command, *names):
    return [flag_value(command, name) for name in names]


def test_the_single_gpu_example_fits_24_gib(paths):
    (model,) = load_config(CONFIGS / "single-gpu.yaml").models
    vllm = command(paths, model, FACTS["Qwen3-8B-AWQ"], [GPU])
    assert vllm[:5] == ["engine", "serve", "/weights", "--uds", "/e.sock"]
    assert flags(vllm, "--max-model-len", "--max-num-seqs", "--max-num-batched-tokens") == ["40960", "32", "512"]
    assert 14 < int(flag_value(vllm, "--kv-cache-memory-bytes")) / 2**30 < 16
    environment = adapter_for("vllm").environment(launch_of(paths, model, FACTS["Qwen3-8B-AWQ"], [GPU]).spec)
    assert (environment["VLLM_NO_USAGE_STATS"], environment["VLLM_HOST_IP"]) == ("1", "127.0.0.1")


def test_the_four_gpu_example_spans_them_and_calls_tools(paths):
    (model,) = load_config(CONFIGS / "four-gpus.yaml").models
    devices = [gpu(f"GPU-{n}", kind="gpu", gib=80) for n in range(4)]
    vllm = command(paths, model, replace(FACTS["Llama-3.3-70B"], tool_parser="llama3_json"), devices)
    assert flags(vllm, "--max-model-len", "--max-num-seqs") == ["131072", "64"]
    assert flags(vllm, "--tensor-parallel-size", "--tool-call-parser", "--enable-auto-tool-choice") == [
        "4",
        "llama3_json",
        "",
    ]
    assert flag_value(vllm, "--speculative-config").startswith('{"method": "ngram"')
    assert flag_value(vllm, "--max-num-batched-tokens") == "1024"
    assert gpu_environment(tuple(devices))["CUDA_VISIBLE_DEVICES"] == "GPU-0,GPU-1,GPU-2,GPU-3"


@pytest.mark.parametrize(
    ("keys", "sleeps"),
    [
        ({}, True),
        ({"engine_args": "--no-enable-sleep-mode"}, False),
        ({"engine_args": "--kv-offloading-size 8"}, False),
        ({"gpus": 2}, False),
    ],
)
def test_vllm_gets_sleep_mode_and_its_development_routes_only_where_it_can_sleep(paths, keys, sleeps):
    model = ModelConfig(name="m", source="a/b", context=8192, slots=64, **keys)
    launch = launch_of(paths, model, FACTS["Llama-3.1-8B"], [GPU, gpu("GPU-1", kind="gpu")])
    vllm, environment = adapter_for("vllm").command(launch), adapter_for("vllm").environment(launch.spec)
    found = ["--enable-sleep-mode" in vllm, "--no-log-error-stack" in vllm, "VLLM_SERVER_DEV_MODE" in environment]
    assert found == [sleeps] * 3
    assert launch.spec.footprint.total_bytes <= 0.951 * GPU.memory_bytes


def test_the_provider_example():
    (provider,) = load_config(CONFIGS / "provider.yaml").models[0].providers
    assert (provider.url, provider.served_name, provider.slots) == ("http://127.0.0.1:9000/v1", "big", 32)


def test_the_operators_own_memory_and_parallelism_flags_win(paths):
    model = ModelConfig(name="m", source="a/b", gpus=2, engine_args="--gpu-memory-utilization 0.8 -pp 2")
    vllm = command(paths, model, FACTS["Llama-3.1-8B"], [GPU, gpu("GPU-1", kind="gpu")])
    assert flags(vllm, "--gpu-memory-utilization", "--kv-cache-memory-bytes", "--tensor-parallel-size") == [
        "0.8",
        None,
        None,
    ]


def test_llama_cpp_gives_each_slot_the_whole_context_and_names_its_gpu(paths):
    llama = command(paths, ModelConfig(name="m", source="a/b", context=1000, slots=3), GGUF, [GPU])
    assert flags(llama, "--ctx-size", "--parallel", "--device", "--n-gpu-layers") == ["3000", "3", "CUDA0", "999"]


@pytest.mark.parametrize(
    ("device", "metadata", "engine"),
    [
        (GPU, FACTS["Qwen2.5-7B"], "vllm"),
        (GPU, GGUF, "llamacpp"),
        (CPU, FACTS["Llama-2-7B"], "llamacpp"),
        (gpu("simulated"), GGUF, "simulated"),
    ],
)
def test_auto_picks_by_device_and_format(device, metadata, engine):
    assert engine_for(ModelConfig(name="m", source="a/b"), device, metadata) == engine


def test_a_cpu_beside_gpus_generates_only_when_asked():
    devices = [GPU, replace(CPU, bookable=False)]
    assert devices_for(ModelConfig(name="m", source="a/b"), devices, None) == devices[:1]
    assert devices_for(ModelConfig(name="m", source="a/b", gpus=0), devices, None) == devices[1:]


def test_the_users_llama_server_wins_but_must_list_the_gpu(paths, tmp_path, monkeypatch):
    def install(devices):
        own.write_text(f"#!/bin/sh\necho 'version: 42 (abc)'\necho 'Available devices:\n{devices}'\n")
        own.chmod(0o755)

    own = tmp_path / "llama-server"
    monkeypatch.setenv("PATH", str(tmp_path))
    install("  BLAS: MKL (0 MiB, 0 MiB free)")
    assert adapter_for("llamacpp").find(paths, CPU) == EngineProgram(own, "llama.cpp 42 (abc)")
    with pytest.raises(SlotbookError, match="does not list the GPU GPU-0"):
        adapter_for("llamacpp").find(paths, GPU)
    install("  CUDA0: NVIDIA L4 (22478 MiB, 22000 MiB free)")
    assert adapter_for("llamacpp").find(paths, GPU).path == own


TEXT = {"architectures": ["LlamaForCausalLM"]}
IMAGES = {"architectures": ["Gemma3ForConditionalGeneration"], "vision_config": {}}


@pytest.mark.parametrize(
    ("keys", "config", "cap", "known", "policy"),
    [
        ({}, TEXT, "512", 512, "priority"),
        ({"prefill_per_step": 1024}, TEXT, "1024", 1024, "priority"),
        ({"slots": 512}, TEXT, "1024", 1024, "priority"),
        ({}, IMAGES, None, None, "priority"),
        ({}, TEXT | {"vision_config": {}}, None, None, "priority"),
        ({}, {"architectures": ["Qwen3NextForCausalLM"], "linear_num_key_heads": 16}, None, None, "priority"),
        ({}, {"architectures": ["NemotronHForCausalLM"], "mamba_num_heads": 128}, None, None, "priority"),
        ({}, {"model_type": "unknown"}, None, None, "priority"),
        ({"prefill_per_step": 1024}, IMAGES, "1024", None, "priority"),
        ({"task": "embed", "prefill_per_step": 1024}, TEXT, None, None, None),
        ({"prefill_per_step": 64, "engine_args": "--max_num_batched_tokens=4k"}, TEXT, "4k", None, "priority"),
        ({"engine_args": {"enable-chunked-prefill": False}}, TEXT, None, None, "priority"),
        ({"engine_args": "--speculative-config.method ngram"}, TEXT, None, None, "priority"),
        ({"engine_args": "--scheduling-policy fcfs"}, TEXT, "512", 512, "fcfs"),
        ({"engine_args": "--scheduling-policy priority"}, TEXT, "512", 512, "priority"),
        ({"engine_args": "--config /etc/vllm.yaml"}, TEXT, None, None, None),
    ],
)
def test_vllm_gets_a_cap_and_priorities_wherever_it_can_start_with_them(paths, keys, config, cap, known, policy):
    model, adapter = ModelConfig(name="m", source="a/b", engine="vllm", **keys), adapter_for("vllm")
    launch = launch_of(paths, model, from_transformers_config(config, 10**9, None), [GPU])
    assert flags(adapter.command(launch), "--max-num-batched-tokens", "--scheduling-policy") == [cap, policy]
    assert adapter.scheduling(launch)[1:] == (known, policy == "priority")


@pytest.mark.parametrize(
    ("keys", "device", "cap"),
    [
        ({}, GPU, 512),
        ({}, CPU, 64),
        ({"prefill_per_step": 128}, CPU, 128),
        ({"engine_args": "-ub 1024"}, GPU, None),
        ({"engine_args": "--mmproj /p.gguf"}, GPU, None),
        ({"engine_env": {"LLAMA_ARG_BATCH": 1024}}, GPU, None),
    ],
)
def test_llama_cpp_gets_a_cap_that_suits_its_device(paths, keys, device, cap):
    launch, adapter = (
        launch_of(paths, ModelConfig(name="m", source="a/b", **keys), GGUF, [device]),
        adapter_for("llamacpp"),
    )
    assert flag_value(adapter.command(launch), "--batch-size") == (cap and str(cap))
    assert adapter.scheduling(launch)[1:] == (cap, False)


def test_a_written_cap_restarts_the_engine_and_needs_a_new_profile_and_without_one_stored_keys_hold(paths):
    plain, capped = (ModelConfig(name="m", source="a/b", **keys) for keys in ({}, {"prefill_per_step": 256}))
    specs = [launch_of(paths, model, GGUF, [GPU]).spec for model in (plain, capped)]
    assert changed_settings(capped, specs[0]) == changed_settings(plain, specs[1]) == ("prefill_per_step",)
    keys, capped_keys = (engine_keys(EngineStatus(spec, "ready", NOW, NOW, 0)) for spec in specs)
    assert (keys[0] == capped_keys[0], keys[1] == capped_keys[1]) == (True, False)
    earlier_key = profile_key_at(EngineStatus(specs[0], "ready", NOW, NOW, 0), 4096, 4)
    assert (cache_key(plain), earlier_key) == ("m 0752c49e7be062b143dcd836fbea6f77", "7fff1504fe4fb08cc2e5cb3592165b02")
