"""What a model's own metadata says of it, known before its weights are downloaded."""

from dataclasses import dataclass

from cluster.common.errors import SlotbookError
from cluster.config.engines import WeightsFormat
from cluster.config.schema import ModelConfig


@dataclass(frozen=True)
class ModelMetadata:
    format: WeightsFormat
    revision: str | None
    architecture: str
    longest_context: int | None
    weights_bytes: int
    """As stored."""
    bytes_per_weight: int | None
    """None where the stored weights are already quantised."""
    kv_values_per_token: int
    """Keys and values, over all layers."""
    kv_heads: int


def context_of(model: ModelConfig, facts: ModelMetadata | None) -> int:
    """Tokens per slot: what the operator wrote, or else the default cut down to the model's own limit."""
    longest = facts.longest_context if facts else None
    if longest is None or model.context <= longest or _stretches_context(model):
        return model.context
    if "context" in model.model_fields_set:
        raise SlotbookError(
            f"Model {model.name} asks for a context of {model.context} tokens, but {model.source} supports "
            f"at most {longest}. Set its context to {longest} or less."
        )
    return longest


def _stretches_context(model: ModelConfig) -> bool:
    """An operator who overrides the position encoding knows better than the metadata."""
    return "VLLM_ALLOW_LONG_MAX_MODEL_LEN" in model.engine_env or any(
        hint in argument for argument in model.engine_args for hint in ("rope", "max_position_embeddings")
    )
