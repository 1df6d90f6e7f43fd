"""Checks, without starting vLLM, that this machine has what vLLM needs beyond its own wheel."""

import importlib.metadata
import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path

from cluster.common.units import MIB
from cluster.config.engine_args import flag_value
from cluster.config.models import ModelConfig
from cluster.devices.nvidia import cuda_support
from cluster.engines.adapter import Need
from cluster.protocol.devices import Device

SUPPORTED = "0.35"
_LEAST_CAPABILITY = (7, 5)
_SHARED_MEMORY, _LEAST_SHARED_BYTES = Path("/dev/shm"), 512 * MIB
"""The workers of several GPUs talk through buffers of 160 MiB each, and a container has 64 MiB by default."""
_PRINT_HEADERS = "import sysconfig; print(sysconfig.get_path('include'))"


def installed_version(script: Path, package: str) -> str | None:
    """Reads the version of a package beside this `vllm` script. Importing vLLM or torch would take many seconds."""
    found = importlib.metadata.distributions(name=package, path=list(map(str, _libraries(script))))
    return next((distribution.version for distribution in found), None)


def unmet_needs(script: Path, model: ModelConfig, device: Device, environment: Mapping[str, str]) -> Iterator[Need]:
    """`environment` is what the engine would be started with."""
    if (version := installed_version(script, "vllm")) and not version.startswith(f"{SUPPORTED}."):
        yield Need(f"Slotbook is made for vLLM {SUPPORTED}, and this is {version}. Install Slotbook's [vllm] extra.")
    if device.kind != "gpu":
        return
    driver_cuda, capability = cuda_support(device.id)
    yield from _driver(script, driver_cuda, environment)
    if capability < _LEAST_CAPABILITY:
        yield Need(
            f"vLLM needs compute capability 7.5 or more, and {device.type} has {capability[0]}.{capability[1]}. "
            "Use a GGUF source, which llama.cpp serves.",
            is_fatal=True,
        )
    yield from _triton(script, environment)
    yield from _flashinfer(script, model, capability, environment)
    if model.gpus > 1 and _SHARED_MEMORY.is_dir() and shutil.disk_usage(_SHARED_MEMORY).free < _LEAST_SHARED_BYTES:
        yield Need(
            f"vLLM on several GPUs needs 512 MiB free in {_SHARED_MEMORY}. Start its container with --shm-size 8g.",
            is_fatal=True,
        )


def _driver(script: Path, driver_cuda: int, environment: Mapping[str, str]) -> Iterator[Need]:
    texts = (file.read_text() for library in _libraries(script) for file in library.glob("torch/version.py"))
    built_for = re.search(r"^cuda\b.*= *(?:['\"](\d+)|None)", next(texts, ""), re.MULTILINE)
    if built_for and not built_for[1]:
        yield Need("The torch beside vLLM is not built for CUDA. Install the [vllm] extra afresh.", is_fatal=True)
    elif built_for and int(built_for[1]) > driver_cuda and "VLLM_ENABLE_CUDA_COMPATIBILITY" not in environment:
        yield Need(
            f"vLLM is built for CUDA {built_for[1]}, and the NVIDIA driver supports only CUDA {driver_cuda}. Upgrade "
            f"the driver (CUDA 13 needs 580 or later), or install a vLLM that is built for CUDA {driver_cuda}.",
            is_fatal=True,
        )


def _triton(script: Path, environment: Mapping[str, str]) -> Iterator[Need]:
    """Triton compiles a Python extension for its kernels when vLLM starts."""
    if not (environment.get("CC") or _which("gcc", environment) or _which("clang", environment)):
        yield Need("vLLM needs a C compiler. Install gcc, as with `apt install build-essential`.", is_fatal=True)
    if (python := script.with_name("python")).exists():
        headers = subprocess.run(
            [python, "-I", "-c", _PRINT_HEADERS], capture_output=True, text=True, timeout=60
        ).stdout
        if not Path(headers.strip(), "Python.h").exists():
            yield Need(
                "vLLM needs its Python's headers. Install them, as with `apt install python3-dev`.", is_fatal=True
            )


def _flashinfer(
    script: Path, model: ModelConfig, capability: tuple[int, int], environment: Mapping[str, str]
) -> Iterator[Need]:
    """vLLM takes FlashInfer's attention on Blackwell, and for an fp8 cache on all but Hopper, even if it cannot run."""
    is_fp8 = (flag_value(model.engine_args, "--kv-cache-dtype") or model.kv_cache_dtype or "").startswith("fp8")
    if is_fp8 and capability < (8, 0):
        yield Need("An fp8 KV cache needs compute capability 8.0 or more. Remove kv_cache_dtype.", is_fatal=True)
    home = environment.get("CUDA_HOME") or environment.get("CUDA_PATH")
    nvcc = shutil.which(f"{home or '/usr/local/cuda'}/bin/nvcc") or (not home and _which("nvcc", environment))
    missing = " and ".join(
        name for name, found in (("nvcc", nvcc), ("ninja", _which("ninja", environment))) if not found
    )
    if missing and not installed_version(script, "flashinfer-jit-cache"):
        is_chosen = flag_value(model.engine_args, "--attention-backend") is not None
        is_needed = not is_chosen and (capability[0] == 10 or (is_fp8 and capability[0] != 9))
        kernels = "the kernels that this model needs" if is_needed else "its fastest kernels"
        yield Need(
            f"Without {missing}, vLLM cannot compile {kernels}. Run `vllm download-kernels`, or install the CUDA "
            "toolkit and ninja and set CUDA_HOME.",
            is_fatal=is_needed,
        )


def _libraries(script: Path) -> list[Path]:
    return list(script.parent.parent.glob("lib/python*/*-packages"))


def _which(program: str, environment: Mapping[str, str]) -> str | None:
    return shutil.which(program, path=environment.get("PATH", os.defpath))
