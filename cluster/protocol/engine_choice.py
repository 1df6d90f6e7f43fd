"""Decides which devices a model may run on, and which engine serves it there.

The ledger sells bookings and the reconciler starts engines by these same rules, so that what is sold can be run.
"""

import json
from collections.abc import Iterable
from typing import NamedTuple

from cluster.common.errors import SlotbookError
from cluster.common.units import MIB
from cluster.config.engine_args import flag_value
from cluster.config.engines import EngineName
from cluster.config.models import ModelConfig
from cluster.protocol.devices import Device
from cluster.protocol.models import ModelMetadata

_TEMPLATE_FLAGS = ("--chat-template", "--chat-template-file", "--tokenizer", "--config")
_SMALL_GRAPH_BYTES = 200 * MIB
"""An embedder this small is fast enough on a CPU, where vLLM would take ten times its size from a GPU."""


def devices_for(model: ModelConfig, devices: Iterable[Device], metadata: ModelMetadata | None) -> list[Device]:
    """Returns the devices of a kind that suits the model, whether or not it fits in their memory.

    Without `metadata`, it returns the devices on which a model of unknown format would go.
    """
    if not model.runs_engines:
        return []
    if model.gpus == 0 or _is_onnx(model, metadata):
        return [device for device in devices if device.kind == "cpu"]
    # A CPU beside GPUs is not bookable, and takes only what cannot go elsewhere.
    takes_cpu, unsuited = model.gpus == 1, "gpu" if model.engine == "simulated" else None
    return [one for one in devices if (takes_cpu and one.bookable if one.kind == "cpu" else one.kind != unsuited)]


def engine_for(model: ModelConfig, device: Device, metadata: ModelMetadata | None) -> EngineName:
    """Returns the engine that serves the model on that device, resolving `engine: auto`."""
    if _is_onnx(model, metadata):
        return "onnx"
    if device.kind == "simulated":
        return "simulated"
    if model.engine != "auto":
        return model.engine
    if model.is_pooling:
        return "onnx" if device.kind == "cpu" else "vllm"
    return "llamacpp" if device.kind == "cpu" or (metadata and metadata.format == "gguf") else "vllm"


def has_own_template(model: ModelConfig) -> bool:
    """Says whether the engine uses the chat template that came with the model, and not one of the operator's."""
    is_in_variable = any(name.startswith("LLAMA_ARG_CHAT_TEMPLATE") for name in model.engine_env)
    return not is_in_variable and flag_value(model.engine_args, *_TEMPLATE_FLAGS) is None


def parsers_for(
    model: ModelConfig, engine: EngineName, metadata: ModelMetadata | None
) -> tuple[str | None, str | None]:
    """Returns the engine's tool parser and reasoning parser: those that are written, or else the model's own."""
    own = metadata if engine == "vllm" and has_own_template(model) else None

    def chosen(flag: str, written: str | None, suited: str | None) -> str | None:
        name = flag_value(model.engine_args, flag) or written or suited
        return name if name and name.lower() != "none" else None

    return (
        chosen("--tool-call-parser", model.tool_parser, own.tool_parser if own else None),
        chosen("--reasoning-parser", model.reasoning_parser, own.reasoning_parser if own else None),
    )


def devices_needed(model: ModelConfig) -> int:
    """Returns how many devices one replica takes. A model with `gpus: 0` takes the CPU."""
    return max(model.gpus, 1)


class Speculation(NamedTuple):
    """What the operator's flags say of speculative decoding."""

    source: str | None = None
    """The path or repository of the draft model."""
    has_layers: bool = False
    """The drafts come from layers with a KV cache of their own, and not from looking up n-grams."""
    tokens: int = 0


def speculation(model: ModelConfig) -> Speculation:
    """Reads vLLM's and llama.cpp's flags, in each of the forms that they take."""
    arguments, table = model.engine_args, ("--speculative-config", "-sc")

    def setting(key: str, *flags: str) -> str | None:
        dotted = (f"{flag}.{key.replace('_', '-')}" for flag in table)
        return flag_value(arguments, *flags, *dotted) or json.loads(flag_value(arguments, *table) or "{}").get(key)

    try:
        source = setting("model", "--spec-model", "--model-draft", "-md", "--spec-draft-model")
        method, tokens = (
            setting("method", "--spec-method"),
            int(setting("num_speculative_tokens", "--spec-tokens") or 0),
        )
    except (ValueError, TypeError, AttributeError) as error:
        raise SlotbookError(f"The --speculative-config of model {model.name} cannot be read: {error}.") from None
    has_layers = bool(method or source) and not str(method or source).startswith(("ngram", "suffix"))
    return Speculation(source if has_layers else None, has_layers, tokens)


def is_cpu_embedder(model: ModelConfig, device: Device) -> bool:
    """Says whether the model embeds or reranks on a CPU, which a booking of that CPU does not displace."""
    return device.kind == "cpu" and model.is_pooling


def _is_onnx(model: ModelConfig, metadata: ModelMetadata | None) -> bool:
    """Says whether the model runs as an ONNX graph on the CPU even where there are GPUs."""
    if model.engine == "auto" and model.is_pooling:
        if metadata is None or metadata.format == "onnx":
            return True
        return 0 < metadata.onnx_bytes <= _SMALL_GRAPH_BYTES and "gpus" not in model.model_fields_set
    return model.engine == "onnx"
