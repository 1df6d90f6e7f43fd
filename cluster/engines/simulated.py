"""The adapter of the simulator, which serves `engine: simulated` and stands in for any engine on a simulated GPU."""

import sys
from pathlib import Path

from cluster.common.paths import Paths
from cluster.config.engine_args import flag_value
from cluster.devices.simulated import memory_folder
from cluster.engines.adapter import EngineAdapter, EngineLaunch, EngineProgram, Scheduling, optional
from cluster.engines.vllm import vllm_scheduling
from cluster.protocol.devices import Device
from cluster.protocol.engines import EngineSpec


class SimulatorAdapter(EngineAdapter):
    def find(self, paths: Paths, device: Device) -> EngineProgram:
        return EngineProgram(Path(sys.executable), "simulator 3")

    def command(self, launch: EngineLaunch) -> list[str]:
        spec, model = launch.spec, launch.spec.model
        gpus = [device for device in spec.devices if device.kind == "simulated"]
        arguments = _arguments(spec)
        return [
            *(str(launch.program.path), "-P", "-m", "cluster.engines.simulator"),
            *("--uds", str(launch.socket)),
            *("--served-model-name", model.name),
            *("--max-model-len", str(spec.context)),
            *("--max-num-seqs", str(spec.slots)),
            "--enable-prompt-tokens-details",
            *self.scheduling(launch).flags,
            *(["--enable-lora"] if spec.takes_loras else []),
            *(["--enable-sleep-mode"] if spec.sleeps else []),
            *("--memory-gib", str(spec.footprint.total_bytes / 2**30)),
            *(f"--memory-folder={memory_folder(launch.paths.run, gpu.id)}" for gpu in gpus),
            *(() if flag_value(arguments, "--shape") else _kv_memory(spec)),
            *optional("--reasoning-parser", spec.reasoning_parser),
            *optional("--tool-call-parser", spec.tool_parser),
            *arguments,
        ]

    def scheduling(self, launch: EngineLaunch) -> Scheduling:
        return vllm_scheduling(launch.spec, _arguments(launch.spec), on_cpu=False, can_cap=True)


def _arguments(spec: EngineSpec) -> tuple[str, ...]:
    """Where it stands in for a real engine, the arguments are that engine's."""
    return spec.model.engine_args if spec.model.engine == "simulated" else ()


def _kv_memory(spec: EngineSpec) -> list[str]:
    """Returns the flags that hold it to the KV memory of the real engine, if that could not fill every slot."""
    if spec.footprint.kv_tokens >= spec.slots * spec.context:
        return []
    return ["--block-size", "16", "--num-gpu-blocks-override", str(spec.footprint.kv_tokens // 16)]
