"""Says how much room vLLM makes for LoRA adapters on a GPU."""

from cluster.config.engine_args import flag_number
from cluster.config.models import ModelConfig

_AT_ONCE, _RANK = 4, 64
"""Few published adapters have a higher rank. For a model of 8B, each place for one takes 0.3 GiB."""


def lora_slots(model: ModelConfig) -> tuple[int, int]:
    """Returns how many different adapters one step can apply, and the highest rank that one may have."""
    count, rank = (flag_number(model.engine_args, flag) for flag in ("--max-loras", "--max-lora-rank"))
    return int(count or _AT_ONCE), int(rank or _RANK)
