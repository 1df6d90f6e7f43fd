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
from cluster.protocol.engine_choice import devices_for, engine_for
from cluster.protocol.engines import DeviceStatus
from cluster.protocol.models import Weights
from tests.support.builders import gpu
from tests.support.locations import CONFIGS
from tests.support.published import FACTS

GGUF = replace(FACTS["Qwen3-8B-AWQ"], format="gguf")
GPU, CPU = gpu("GPU-0", kind="gpu"), gpu("cpu", kind="cpu")


def command(paths, model, metadata, devices):
    spec = PlacementMap(map(DeviceStatus, devices)).find_placement(model, metadata, devices).spec
    launch = EngineLaunch(
        spec, EngineProgram(Path("engine"), "1"), Weights(Path("/weights"), "file", "d"), Path("/e.sock"), paths
    )
    return adapter_for(spec.engine).command(launch)


def flags(command, *names):
    return [flag_value(command, name) for name in names]


def test_the_single_gpu_example_fits_24_gib(paths):
    (model,) = load_config(CONFIGS / "single-gpu.yaml").models
    vllm = command(paths, model, FACTS["Qwen3-8B-AWQ"], [GPU])
    assert vllm[:5] == ["engine", "serve", "/weights", "--uds", "/e.sock"]
    assert flags(vllm, "--max-model-len", "--max-num-seqs", "--kv-cache-dtype") == ["16384", "32", "fp8"]
    assert vllm[-3:] == ["--max-num-batched-tokens", "4096", "--enable-prefix-caching"]
    assert 15 < int(flag_value(vllm, "--kv-cache-memory-bytes")) / 2**30 < 17
    environment = adapter_for("vllm").environment
    assert (environment["VLLM_NO_USAGE_STATS"], environment["VLLM_HOST_IP"]) == ("1", "127.0.0.1")


def test_the_four_gpu_example_spans_them_and_calls_tools(paths):
    (model,) = load_config(CONFIGS / "four-gpus.yaml").models
    devices = [gpu(f"GPU-{n}", kind="gpu", gib=80) for n in range(4)]
    vllm = command(paths, model, FACTS["Llama-3.3-70B"], devices)
    assert flags(vllm, "--tensor-parallel-size", "--tool-call-parser", "--enable-auto-tool-choice") == [
        "4",
        "llama3_json",
        "",
    ]
    assert flag_value(vllm, "--speculative-config").startswith('{"method": "ngram"')
    assert gpu_environment(tuple(devices))["CUDA_VISIBLE_DEVICES"] == "GPU-0,GPU-1,GPU-2,GPU-3"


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
