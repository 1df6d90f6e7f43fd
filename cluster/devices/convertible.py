"""Decides which safetensors models can be converted to GGUF for llama.cpp, and how large they become.

The estimate of an engine's memory needs this before any conversion, which `cluster.models.convert` carries out.
"""

from cluster.common.errors import SlotbookError
from cluster.config.models import ModelConfig
from cluster.protocol.models import ModelMetadata

BYTES_PER_WEIGHT = {"q8_0": 34 / 32, "f16": 2, "bf16": 2, "f32": 4}

_ARCHITECTURES = ("LlamaForCausalLM", "MistralForCausalLM")


class NotConvertible(SlotbookError):
    """The model cannot be converted. Its argument completes the words "cannot convert"."""

    def __init__(self, what: str) -> None:
        super().__init__(what)

    def __str__(self) -> str:
        return (
            f"Slotbook converts only Llama-family safetensors for llama.cpp, and cannot convert {self.args[0]}. "
            "Use a GGUF file as the source, or serve the model with vLLM."
        )


def target_type(model: ModelConfig) -> str:
    """Returns the GGUF type that the model's weights become."""
    target = (model.quantization or "q8_0").lower()
    if target not in BYTES_PER_WEIGHT:
        raise NotConvertible(f"to {model.quantization}, only to {', '.join(BYTES_PER_WEIGHT)}")
    return target


def converted_bytes(model: ModelConfig, metadata: ModelMetadata) -> int:
    """Returns the size of the converted weights, or raises for a model that cannot be converted."""
    if metadata.architecture not in _ARCHITECTURES:
        raise NotConvertible(f"{model.source}, which is a {metadata.architecture}")
    if metadata.bytes_per_weight is None:
        raise NotConvertible(f"{model.source}, which is already quantised")
    return int(metadata.weights_bytes / metadata.bytes_per_weight * BYTES_PER_WEIGHT[target_type(model)])
