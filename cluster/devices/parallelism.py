"""Decides how vLLM splits a model across its GPUs."""

import math
from typing import NamedTuple

from cluster.common.errors import SlotbookError
from cluster.config.engine_args import flag_number
from cluster.config.models import ModelConfig
from cluster.protocol.engine_choice import devices_needed
from cluster.protocol.models import ModelMetadata

_VOCABULARY_PADDING = 64


class Parallelism(NamedTuple):
    """The sizes of vLLM's three kinds of parallelism, whose product is the number of GPUs."""

    tensor: int
    pipeline: int
    data: int

    def flags(self, model: ModelConfig) -> list[str]:
        """Returns the flags for the sizes that the operator has not written."""
        chosen = (kind for kind, size in self._asdict().items() if size > 1 and not _written(model, kind))
        return [word for kind in chosen for word in (f"--{kind}-parallel-size", str(getattr(self, kind)))]


def parallelism(model: ModelConfig, metadata: ModelMetadata) -> Parallelism:
    """Splits each layer across as many GPUs as its dimensions allow, and gives the other GPUs whole layers."""
    gpus = devices_needed(model)
    tensor, pipeline, data = (_written(model, kind) for kind in Parallelism._fields)
    left, remainder = divmod(gpus, (tensor or 1) * (pipeline or 1) * (data or 1))
    if remainder:
        raise SlotbookError(
            f"The parallel sizes in the engine_args of model {model.name} do not divide its gpus, which is {gpus}. "
            "Set gpus to their product."
        )
    if not tensor:
        tensor = left if pipeline else max(n for n in range(1, left + 1) if left % n == 0 and _splits(metadata, n))
        left //= tensor
    if not _splits(metadata, tensor):
        raise SlotbookError(
            f"vLLM cannot split the {metadata.shape.heads} attention heads and other dimensions of model {model.name} "
            f"across {tensor} GPUs. Take the parallel sizes out of its engine_args, and Slotbook will choose them."
        )
    return Parallelism(tensor, pipeline or left, data or 1)


def _written(model: ModelConfig, kind: str) -> int:
    return int(flag_number(model.engine_args, f"--{kind}-parallel-size", f"-{kind[0]}p") or 0)


def _splits(metadata: ModelMetadata, gpus: int) -> bool:
    """GPUs either share out the KV heads evenly, or each hold a copy of one."""
    shape = metadata.shape
    vocabulary = math.ceil(shape.vocabulary / _VOCABULARY_PADDING) * _VOCABULARY_PADDING
    kv_heads = (layers.kv_heads for layers in metadata.layers)
    is_even = all(size % gpus == 0 for size in (shape.heads, shape.mlp_size, vocabulary))
    return is_even and all(heads % gpus == 0 or gpus % heads == 0 for heads in kv_heads)
