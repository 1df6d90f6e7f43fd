"""Describes what a node's model cache knows of a model: its metadata, the progress of its download, and its weights."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Literal

from cluster.common.errors import SlotbookError
from cluster.common.ids import stable_hash
from cluster.config.engines import WeightsFormat
from cluster.config.models import ModelConfig


@dataclass(frozen=True)
class ModelMetadata:
    """What a model's own configuration says of it. This is known before its weights are downloaded."""

    format: WeightsFormat
    revision: str | None
    architecture: str
    longest_context: int | None
    weights_bytes: int
    """The size of the weights as they are stored."""
    bytes_per_weight: int | None
    """The size of one stored weight, or None if the weights are already quantised."""
    kv_values_per_token: int
    """Each token adds this many numbers to the KV cache, counting keys and values in all layers."""
    kv_heads: int
    max_seq_length: int | None = None
    """sentence-transformers cuts a pooling model's input to this length, which is often below `longest_context`."""
    tool_parser: str | None = None
    reasoning_parser: str | None = None
    """These two name the parsers of vLLM that suit the model's own chat template."""
    template_has_tools: bool = True
    template_has_date: bool = False
    projector: str | None = None
    """The name of a GGUF model's `mmproj` file, whose size is a part of `weights_bytes`."""
    onnx_bytes: int = 0
    """The size of a pooling model's ONNX graph, with which it runs on a CPU, or 0 if it has none."""

    @property
    def formats(self) -> tuple[WeightsFormat, ...]:
        return (self.format, "onnx") if self.onnx_bytes else (self.format,)


def context_of(model: ModelConfig, metadata: ModelMetadata | None) -> int:
    """Returns the tokens per slot: what the operator wrote, or else the default cut down to the model's limit."""
    if metadata and metadata.max_seq_length and "context" not in model.model_fields_set:
        return min(model.context, metadata.max_seq_length)
    longest = metadata.longest_context if metadata else None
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


@dataclass(frozen=True)
class FetchProgress:
    """Says how far a slow step in the preparation of a model's files has come."""

    step: Literal["downloading", "verifying", "converting"]
    file: str
    done_bytes: int
    total_bytes: int


OnProgress = Callable[[FetchProgress], None]
"""Slow work calls this often. To cancel the work, raise an exception from it."""


def ignore_progress(progress: FetchProgress) -> None:
    """Serves as the `OnProgress` of work that is too brief to show."""


@dataclass(frozen=True)
class Weights:
    """A model's files on this node, ready for an engine to load."""

    folder: Path
    first_file: str
    digest: str
    """Equal weights have equal digests, wherever they came from."""
    tokenizer: Path | None = None
    """The source's tokenizer.json, if it has one. A bare GGUF file has none."""

    @property
    def path(self) -> Path:
        return self.folder / self.first_file


@dataclass(frozen=True)
class CacheStatus:
    """The state of one model in one node's cache."""

    model: ModelConfig
    inspected: bool = False
    """The cache has read the model's metadata."""
    metadata: ModelMetadata | None = None
    """After inspection, this is None only for a simulated model that has no source."""
    fetching: bool = False
    fetched: bool = False
    held: bool = False
    """The files are protected from eviction."""
    progress: FetchProgress | None = None
    error: str | None = None
    failed_at: datetime | None = None


@lru_cache(maxsize=4096)
def cache_key(model: ModelConfig) -> str:
    """Identifies a model together with the settings that its engines start with.

    The name alone would not do: an engine may still run, and need the files of, what the name meant before the model
    was replaced. The ledger stores this key, so it must not change between releases.
    """
    settings = model.engine_settings
    if model.prefill_per_step is None:  # Ledgers hold keys that were hashed without this setting.
        del settings["prefill_per_step"]
    return f"{model.name} {stable_hash(settings, model.context)}"
