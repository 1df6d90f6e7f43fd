"""Says how many tokens an engine computes in one step, which bounds both a stream's wait and the engine's memory."""

from cluster.common.units import GIB
from cluster.config.engine_args import flag_number, has_flag
from cluster.config.models import ModelConfig
from cluster.protocol.devices import Device
from cluster.protocol.models import ModelMetadata

_GPU_PREFILL_PER_STEP, _CPU_PREFILL_PER_STEP = 512, 64
"""Each is about the least that keeps its kind of device busy. More would only hold running streams up for longer."""
VLLM_SCHEDULER_FLAGS = ("--config", "--scheduler-cls")
"""With these, Slotbook cannot tell how the engine schedules, and its own flags would override the operator's file."""
VLLM_STEP_FLAGS = (
    *("--max-num-batched-tokens", "--max-num-scheduled-tokens", "--long-prefill-token-threshold"),
    *("--no-enable-chunked-prefill", "--speculative-config", "-sc", "--spec-method", "--spec-model"),
    *VLLM_SCHEDULER_FLAGS,
)


def prefill_cap(model: ModelConfig, slots: int, *, on_cpu: bool, is_plain: bool) -> int | None:
    """Returns the cap that Slotbook puts on the tokens of a step, if any.

    `is_plain` says that neither the model nor the operator's flags have a say in the size of a step. Otherwise there
    is no default, with which the engine might not start, and the profiler finds out what came of a written cap.
    """
    default = _CPU_PREFILL_PER_STEP if on_cpu else _GPU_PREFILL_PER_STEP
    cap = model.prefill_per_step or (default if is_plain else None)
    return max(cap, 2 * slots) if cap and not model.is_pooling else None  # Each stream takes one of a step's tokens.


def vllm_can_cap(metadata: ModelMetadata) -> bool:
    """vLLM does not start if a step cannot hold a model's image or audio, or a block of its recurrent layers."""
    return metadata.architecture.endswith(("ForCausalLM", "LMHeadModel")) and not metadata.shape.needs_long_steps


def vllm_step_tokens(model: ModelConfig, metadata: ModelMetadata, device: Device, context: int, slots: int) -> int:
    """Returns the tokens of vLLM's longest step. Left to itself, it goes by the GPU's memory."""
    arguments = model.engine_args
    is_plain = vllm_can_cap(metadata) and not has_flag(arguments, VLLM_STEP_FLAGS)
    cap = prefill_cap(model, slots, on_cpu=device.kind == "cpu", is_plain=is_plain)
    gib = 0 if device.kind == "cpu" or "a100" in device.type.lower() else device.memory_bytes / GIB
    default = 16_384 if gib >= 160 else 8192 if gib >= 70 else 2048
    unchunked = context * (model.is_pooling or has_flag(arguments, ["--no-enable-chunked-prefill"]))
    return int(flag_number(arguments, "--max-num-batched-tokens") or cap or max(default, unchunked))
