"""The table of engines, which is the one place where an engine is registered.

To add an engine, write its adapter as a module of `cluster.engines`, then add its name and its row here. The adapter
installs and starts the engine. The row holds the few facts that the configuration, the calendar and the placement of
models need, since those are pure and cannot import code that starts processes.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

EngineName = Literal["vllm", "llamacpp", "onnx", "simulated"]
Dialect = Literal["vllm", "llamacpp", "openai"]
WeightsFormat = Literal["safetensors", "gguf", "onnx"]


@dataclass(frozen=True)
class EngineTraits:
    """What Slotbook knows about an engine without running it."""

    adapter: str
    """This names the engine's subclass of `EngineAdapter`, as `module:Class`."""
    dialect: Dialect
    """The gateway speaks this variant of OpenAI's API to the engine."""
    weights_format: WeightsFormat | None
    """The engine loads weights of this format, or none at all. Safetensors are converted for one that loads GGUF."""
    kv_cache: Literal["paged", "per_slot", "none"]
    """How the engine lays out its KV cache decides which estimate of its memory `cluster.devices.fit` makes."""
    typical_load_s: int
    """A booking allows for a load of this length until one has been measured."""
    wrong_format_error: str | None = None
    """If this is set, it refuses weights of any other format. It may mention `{model}`, the model's configuration."""
    loras: Literal["live", "at_start"] = "live"
    """The engine loads LoRA adapters while it runs, or else only those that it is started with."""
    tasks: tuple[str, ...] = ("generate", "embed", "rerank")
    max_gpus: float = math.inf
    unsupported_error: str = "this engine does not support the model's task or gpus"
    """This refuses a model whose `task` is not among `tasks`, or whose `gpus` is above `max_gpus`."""
    reserved_flags: Mapping[str, str] = field(default_factory=dict)
    """Slotbook sets these flags itself. Each maps to the advice for an operator who puts it in `engine_args`."""


_PRIVATE = "engines listen on a private socket that only the gateway reaches"
_USE_SOURCE, _USE_NAME, _USE_SLOTS, _USE_CONTEXT, _USE_REVISION = (
    f"use the model's {key} key" for key in ("source", "name", "slots", "context", "revision")
)

ENGINES: dict[EngineName, EngineTraits] = {
    "vllm": EngineTraits(
        adapter="cluster.engines.vllm:VllmAdapter",
        dialect="vllm",
        weights_format="safetensors",
        kv_cache="paged",
        typical_load_s=300,
        wrong_format_error=(
            "Model {model.name} is a GGUF file, which vLLM needs a plugin for. Use engine: llamacpp, or safetensors."
        ),
        reserved_flags={
            **dict.fromkeys(["--host", "--port", "--uds", "--api-key", "--ssl-keyfile", "--ssl-certfile"], _PRIVATE),
            "--model": _USE_SOURCE,
            "--served-model-name": _USE_NAME,
            "--max-num-seqs": _USE_SLOTS,
            "--max-model-len": _USE_CONTEXT,
            "--revision": _USE_REVISION,
        },
    ),
    "llamacpp": EngineTraits(
        adapter="cluster.engines.llamacpp:LlamaCppAdapter",
        dialect="llamacpp",
        weights_format="gguf",
        kv_cache="per_slot",
        typical_load_s=60,
        loras="at_start",
        tasks=("generate",),
        unsupported_error="embeddings and reranking are served by engine: onnx or vllm, not llamacpp",
        reserved_flags={
            **dict.fromkeys(["--host", "--port", "--api-key", "--api-key-file", "--api-prefix"], _PRIVATE),
            **dict.fromkeys(["--ssl-key-file", "--ssl-cert-file"], _PRIVATE),
            **dict.fromkeys(["--model", "-m", "--hf-repo", "-hf", "--model-url"], _USE_SOURCE),
            **dict.fromkeys(["--alias", "-a"], _USE_NAME),
            **dict.fromkeys(["--parallel", "-np"], _USE_SLOTS),
            **dict.fromkeys(["--ctx-size", "-c"], _USE_CONTEXT),
        },
    ),
    "onnx": EngineTraits(
        adapter="cluster.engines.onnx:OnnxAdapter",
        dialect="openai",
        weights_format="onnx",
        kv_cache="none",
        typical_load_s=20,
        wrong_format_error=(
            "{model.source} has no model.onnx, which it needs to {model.task} on a CPU. Use an ONNX export of it, "
            "or serve it with vLLM on a GPU."
        ),
        tasks=("embed", "rerank"),
        max_gpus=1,  # One is the default, so it does not mean that the operator asked for a GPU.
        unsupported_error="engine: onnx only embeds and reranks, on the CPU. Add task: embed, and leave out gpus",
    ),
    "simulated": EngineTraits(
        adapter="cluster.engines.simulated:SimulatorAdapter",
        dialect="vllm",
        weights_format=None,
        kv_cache="paged",
        typical_load_s=3,
    ),
}

DIALECTS = {name: engine.dialect for name, engine in ENGINES.items()}
RESERVED_FLAGS = {flag: advice for engine in ENGINES.values() for flag, advice in engine.reserved_flags.items()}
"""Every engine's reserved flags are refused for every model, because `engine: auto` chooses one only on the node."""
