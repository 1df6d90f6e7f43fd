"""How long a step takes: by a straight line, or by what a model asks of a GPU's memory and arithmetic."""

import math
import random
from dataclasses import dataclass
from typing import NamedTuple, Protocol


class Step(NamedTuple):
    """The work in one step."""

    decodes: int
    """So many sequences compute only the token that they generated last."""
    decode_context: int
    chunks: list[tuple[int, int]]
    """Each piece of a prompt is given by the position at which it starts, and by its count of tokens."""

    @property
    def prefill_tokens(self) -> int:
        return sum(tokens for _, tokens in self.chunks)


class Costs(Protocol):
    def seconds(self, step: Step) -> float: ...


@dataclass(frozen=True)
class LinearCosts:
    """The seconds that a step takes by itself, and for each sequence, new prompt token and token of context in it."""

    step_s: float
    sequence_s: float
    prefill_token_s: float
    context_token_s: float = 0

    def seconds(self, step: Step) -> float:
        seconds = self.step_s + self.sequence_s * step.decodes + self.context_token_s * step.decode_context
        for start, tokens in step.chunks:
            seconds += self.sequence_s + self.prefill_token_s * tokens + self.context_token_s * (start + tokens)
        return seconds


@dataclass(frozen=True)
class RooflineCosts:
    """A step reads the weights once and does arithmetic for every token, and the slower of the two sets its time."""

    bytes_per_s: float
    flops_per_s: float
    """Both rates are what kernels achieve on all of the GPUs together, which is less than a data sheet says."""
    overhead_s: float
    """Every step pays this for launching kernels, and for the GPUs to exchange results."""
    weights_bytes: float
    """Every step reads these. They leave out the experts."""
    active_parameters: float
    kv_token_bytes: int
    attention_width: int
    """This is the product of the layers, the query heads and a head's size."""
    experts_bytes: float = 0
    experts_share: float = 0
    """A token is routed to this share of the experts, so a larger batch reads more of them."""
    sampling_s: float = 30e-6

    def seconds(self, step: Step) -> float:
        tokens = step.decodes + step.prefill_tokens
        read_bytes = self.weights_bytes + self.experts_bytes * (1 - (1 - self.experts_share) ** tokens)
        seconds = self.overhead_s + self.sampling_s * (step.decodes + len(step.chunks))
        seconds += self._kernel_s(read_bytes, 2 * self.active_parameters * _padded(tokens))
        seconds += self._attention_s(step.decode_context, step.decode_context)
        for start, count in step.chunks:
            seconds += self._attention_s(start + count, count * (start + (count + 1) / 2))
        return seconds

    def _attention_s(self, context: int, pairs: float) -> float:
        """Attention reads the context once, and does two multiplications and two additions for each pair of tokens."""
        return self._kernel_s(self.kv_token_bytes * context, 4 * self.attention_width * pairs)

    def _kernel_s(self, read_bytes: float, flops: float) -> float:
        # Reading and arithmetic never overlap perfectly, so the roofline's corner is round.
        return math.hypot(read_bytes / self.bytes_per_s, flops / self.flops_per_s)


def _padded(tokens: int) -> int:
    """Rounds up to a size for which vLLM has captured a CUDA graph. Above the largest, it runs without one."""
    if tokens <= 2 or tokens > 512:
        return tokens
    multiple = 4 if tokens <= 4 else 8 if tokens <= 256 else 16
    return -(-tokens // multiple) * multiple


class NoisyCosts:
    """Varies other costs by the share `noise`, both from step to step and in a drift that does not average out."""

    _DRIFT_KEPT = 0.995
    """A drift lasts for some hundreds of steps, which is as long as an answer."""

    def __init__(self, costs: Costs, noise: float, seed: int = 0) -> None:
        self._costs, self._noise, self._random, self._drift = costs, noise, random.Random(seed), 0.0

    def seconds(self, step: Step) -> float:
        kept = self._DRIFT_KEPT
        self._drift = kept * self._drift + self._random.gauss(0, math.sqrt(1 - kept**2))
        deviation = self._noise * (self._drift + self._random.gauss(0, 1)) / math.sqrt(2)
        return self._costs.seconds(step) * math.exp(deviation - self._noise**2 / 2)
