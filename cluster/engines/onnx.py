"""The adapter of Slotbook's own embedder, which embeds and reranks with ONNX models on a CPU."""

import sys
from importlib.metadata import version
from pathlib import Path

from cluster.common.paths import Paths
from cluster.engines.adapter import EngineAdapter, EngineLaunch, EngineProgram
from cluster.protocol.devices import Device


class OnnxAdapter(EngineAdapter):
    def find(self, paths: Paths, device: Device) -> EngineProgram:
        return EngineProgram(Path(sys.executable), f"onnxruntime {version('onnxruntime')}")

    def command(self, launch: EngineLaunch) -> list[str]:
        spec, weights = launch.spec, launch.fetched
        return [
            *(str(launch.program.path), "-P", "-m", "cluster.engines.embedder"),
            *("--uds", str(launch.socket)),
            *("--folder", str(weights.folder), "--graph", str(weights.path)),
            *("--served-model-name", spec.model.name),
            *("--task", spec.model.task),
            *("--max-model-len", str(spec.context)),
            *spec.model.engine_args,
        ]
