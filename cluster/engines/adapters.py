"""The adapters, by the name that the configuration uses."""

from cluster.common.paths import Paths
from cluster.config.schema import EngineName
from cluster.engines.adapter import Adapter, Program
from cluster.engines.llamacpp import LlamaCpp
from cluster.engines.onnx import Onnx
from cluster.engines.simulated import Simulated
from cluster.engines.vllm import Vllm
from cluster.protocol.devices import Device

ADAPTERS: dict[EngineName, Adapter] = {"vllm": Vllm(), "llamacpp": LlamaCpp(), "onnx": Onnx(), "simulated": Simulated()}


def ensure_program(engine: EngineName, paths: Paths, device: Device) -> Program:
    adapter = ADAPTERS[engine]
    return adapter.find(paths, device) or adapter.install(paths, device)
