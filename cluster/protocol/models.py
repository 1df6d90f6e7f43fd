"""Describes what a node's model cache knows of a model: its metadata, the progress of its download, and its weights."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Literal, NamedTuple

from cluster.common.errors import SlotbookError
from cluster.common.ids import stable_hash
from cluster.config.engines import WeightsFormat
from cluster.config.models import ModelConfig
from cluster.protocol.pickled import PickledOnce


class Layers(NamedTuple):
    """Layers that each keep the same of a request: the keys and values of its tokens, or a state of fixed size."""

    number: int
    kv_heads: int = 0
    head_values: int = 0
    """Each head keeps this many numbers of each token."""
    window: int | None = None
    """The layers attend to only this many of the latest tokens."""
    state_bytes: int = 0


@dataclass(frozen=True)
class Shape:
    """The dimensions that decide how vLLM can split a model across GPUs, and how large its activations are."""

    depth: int = 1
    hidden_size: int = 0
    heads: int = 0
    mlp_size: int = 0
    active_mlp_size: int = 0
    """A token passes through this many units of the widest layer, counting all the experts that are chosen for it."""
    vocabulary: int = 0
    ties_embeddings: bool = False
    experts: int = 0
    expert_share: float = 0
    """Experts make up at least this part of the layers' weights."""
    is_latent: bool = False
    has_encoder: bool = False
    """The model takes images or audio."""
    needs_long_steps: bool = False
    """It has an encoder or recurrent layers."""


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
    layers: tuple[Layers, ...]
    shape: Shape = field(default_factory=Shape)
    native_context: int | None = None
    """The model takes this many tokens without stretching its position encoding, so a default context ends here."""
    draft: "ModelMetadata | None" = None
    """The draft model that the operator's flags name, if it could be read."""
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
    """Returns the least context that an engine has: what is written, or the default cut down to the model's limit."""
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
class Sharing:
    """What one of the cluster's own nodes has found out in order to put a model on untrusted hosts."""

    is_public: bool = False
    """Anyone may download its weights, with no token."""
    tokenizer: str | None = None
    """The path of the file with which gateways count its tokens."""
    error: str | None = None
    """Says why it could not be found out."""


@dataclass(frozen=True)
class CacheStatus(PickledOnce):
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
    sharing: Sharing | None = None
    asked_at: datetime | None = None
    """The ledger first asked the host to fetch the model at this time, and has started no engine of it there since."""


def metadata_in(reports: Collection[CacheStatus]) -> ModelMetadata | None:
    """Returns a model's metadata from any node that has read it, once some node has found that it can run it."""
    read = [cached.metadata for cached in reports if cached.metadata]
    return read[0] if read and any(cached.inspected for cached in reports) else None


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
