"""Says which engines use vLLM's sleep mode.

A sleeping engine has copied its weights and CUDA graphs to host memory and dropped its KV cache. Its process lives on,
so its CUDA context and the libraries' workspaces stay on the GPU.
"""

from cluster.config.engine_args import flag_value
from cluster.config.engines import EngineName
from cluster.config.models import ModelConfig
from cluster.protocol.devices import Device

_NEVER_WITH = ("--no-enable-sleep-mode", "--config", "--kv-transfer-config", "--kv-offloading-size")
"""The operator's file may say anything, and vLLM refuses sleep mode beside most KV connectors."""


def can_sleep(model: ModelConfig, engine: EngineName, device: Device) -> bool:
    """An engine on several GPUs cannot, since it must have them to itself. The simulator can if it is asked to."""
    if device.kind == "cpu" or model.gpus > 1 or model.is_pooling:
        return False
    is_asked = flag_value(model.engine_args, "--enable-sleep-mode") is not None
    return is_asked or (engine == "vllm" and flag_value(model.engine_args, *_NEVER_WITH) is None)
