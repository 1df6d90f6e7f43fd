"""The adapter of llama.cpp's `llama-server`, which is the default engine on a CPU and for GGUF files."""

import os
import re
import subprocess
from collections.abc import Iterable
from pathlib import Path

import psutil

from cluster.common.errors import SlotbookError
from cluster.common.paths import Paths
from cluster.common.processes import usable_cores
from cluster.config.engine_args import has_flag
from cluster.config.models import ModelConfig
from cluster.engines import conda
from cluster.engines.adapter import (
    EngineAdapter,
    EngineLaunch,
    EngineProgram,
    Need,
    Scheduling,
    capped_prefill,
    gpu_environment,
    on_path,
    optional,
)
from cluster.protocol.devices import Device

CPU_BUILD = conda.Package("llama.cpp", "9222", "cpu")
CUDA_BUILD = conda.Package("llama.cpp", "7880", "cuda")

_CPU_INFO = Path("/proc/cpuinfo")
_ANSWER_WITHIN_S = 60
_STEP_FLAGS = ("--batch-size", "-b", "--ubatch-size", "-ub", "--mmproj", "-mm", "--mmproj-url", "-mmu")
_STEP_VARIABLES = {"LLAMA_ARG_BATCH", "LLAMA_ARG_UBATCH", "LLAMA_ARG_MMPROJ", "LLAMA_ARG_MMPROJ_URL"}
"""These and the flags above size a step, or bring in images, which some models must read in one."""


class LlamaCppAdapter(EngineAdapter):
    """Prefers the operator's own `llama-server` on PATH, and otherwise installs a build from conda-forge."""

    program = "llama-server"

    def find(self, paths: Paths, device: Device) -> EngineProgram | None:
        own = on_path("llama-server")
        path = own or conda.find(_package(device), paths.engines, "llama-server")
        if path is None:
            return None
        if device.kind == "gpu":
            _require_listed(path, device)
        if not own:  # All of conda-forge's builds call themselves version 1.
            return EngineProgram(path, f"llama.cpp b{_package(device).version} {_package(device).flavour}")
        version = re.search(r"^version: (.+)", _output(path, "--version", device), re.MULTILINE)
        return EngineProgram(path, f"llama.cpp {version[1] if version else 'of unknown version'}")

    def install(self, paths: Paths, device: Device) -> EngineProgram:
        conda.install(_package(device), paths.engines, "llama-server", otherwise="put your own llama-server on PATH")
        program = self.find(paths, device)
        assert program is not None
        return program

    def unmet_needs(self, program: EngineProgram, model: ModelConfig, device: Device) -> Iterable[Need]:
        """conda-forge has no build for newer instructions."""
        is_own = program.path == on_path("llama-server")
        if device.kind == "cpu" and not is_own and _CPU_INFO.exists() and " avx2 " in _CPU_INFO.read_text():
            yield Need(
                "This CPU has AVX2, which conda-forge's llama.cpp does not use. For faster answers, put the "
                "llama-server of llama.cpp's own release on PATH."
            )

    def command(self, launch: EngineLaunch) -> list[str]:
        spec, model = launch.spec, launch.spec.model
        on_cpu = spec.devices[0].kind == "cpu"
        # Naming the GPUs makes a start without them fail, where it would otherwise use the CPU.
        gpus = ",".join(f"CUDA{number}" for number in range(len(spec.devices)))
        return [
            *(str(launch.program.path), "--model", str(launch.fetched.path)),
            *("--host", str(launch.socket)),
            *("--alias", model.name),
            *("--parallel", str(spec.slots)),
            *("--ctx-size", str(spec.slots * spec.context)),  # It divides this among the slots.
            *(("--device", "none", "--threads", str(_threads())) if on_cpu else ("--device", gpus)),
            *("--n-gpu-layers", "0" if on_cpu else "999", "--fit", "off"),
            *_projector(launch, on_cpu=on_cpu),
            *self.scheduling(launch).flags,
            *("--cache-ram", "0"),  # By default it takes up to 8 GiB more.
            *("--log-verbosity", "1"),  # This logs errors only, since its warnings quote requests.
            # At a scale of 0, an adapter applies only to the requests that name it.
            *optional("--lora-scaled", ",".join(f"{lora.path}:0" for lora in launch.loras)),
            *("--jinja", "--no-webui", "--no-slots", "--offline"),
            *optional("--cache-type-k", model.kv_cache_dtype),
            *optional("--cache-type-v", model.kv_cache_dtype),
            *model.engine_args,
        ]

    def scheduling(self, launch: EngineLaunch) -> Scheduling:
        """It has no priorities."""
        model, on_cpu = launch.spec.model, launch.spec.devices[0].kind == "cpu"
        is_plain = not has_flag(model.engine_args, _STEP_FLAGS) and not model.engine_env.keys() & _STEP_VARIABLES
        is_plain &= not (launch.spec.metadata and launch.spec.metadata.projector)
        return capped_prefill(launch.spec, "--batch-size", on_cpu=on_cpu, is_plain=is_plain)


def _projector(launch: EngineLaunch, *, on_cpu: bool) -> list[str]:
    if not (name := launch.spec.metadata and launch.spec.metadata.projector):
        return []
    # The projector ignores --device, and would take any GPU that Vulkan finds.
    return ["--mmproj", str(launch.fetched.folder / name), *(["--no-mmproj-offload"] if on_cpu else [])]


def _package(device: Device) -> conda.Package:
    return CUDA_BUILD if device.kind == "gpu" else CPU_BUILD


def _threads() -> int:
    """Leaves a core for the gateway. The engine's threads wait for each other, so one on a busy core slows them all."""
    usable = usable_cores()
    return max(1, min(usable - 1, psutil.cpu_count(logical=False) or usable))


def _require_listed(path: Path, device: Device) -> None:
    """Raises unless this build of the server can see the GPU."""
    listed = _output(path, "--list-devices", device)
    if not re.search(r"^\s*CUDA0:", listed, re.MULTILINE):
        raise SlotbookError(
            f"{path} does not list the GPU {device.id}; it says: {' '.join(listed.split())[-300:]}. Use a CUDA "
            "build of llama.cpp and a working driver, or give the model gpus: 0 to run it on the CPU."
        )


def _output(path: Path, flag: str, device: Device) -> str:
    """Runs the server with a flag that only prints something, and returns what it prints."""
    try:
        return subprocess.run(
            [path, flag],
            env=os.environ | gpu_environment((device,)),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            timeout=_ANSWER_WITHIN_S,
        ).stdout
    except subprocess.TimeoutExpired:
        raise SlotbookError(f"`{path} {flag}` hangs. Repair it, or take it off PATH.") from None
