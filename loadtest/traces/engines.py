"""Defines the simulated engines that the traces are replayed on, and the ways in which Slotbook gets them."""

import sys
from dataclasses import dataclass
from typing import Literal, get_args

from cluster.engines.simulator.batch import Settings
from cluster.engines.simulator.costs import Costs, LinearCosts, NoisyCosts
from cluster.engines.simulator.shapes import SHAPES

SLOTS = 64
LINEAR = "32b-linear"
"""This has about the costs of `32b-h100` as a straight line, and memory without end."""
SHAPE_NAMES = (*SHAPES, LINEAR)
_LINEAR_MS = {"step": 15, "sequence": 0.1, "prefill": 0.13, "context": 0.000085}
_NOISE = 0.05
_ENGINE_CAP = 512
"""Slotbook starts an engine with this many tokens in a step."""

Mode = Literal["provider", "silent-provider", "engine"]
"""A provider runs with vLLM's defaults, and a silent one reports no cache hits or KV use. Slotbook starts an engine."""
MODES: tuple[Mode, ...] = get_args(Mode)


@dataclass(frozen=True)
class EngineChoice:
    shape: str
    mode: Mode
    chunk: int | None = None
    """A provider computes at most this many tokens in a step, in place of vLLM's default. With 0 it has no limit."""

    def costs(self, seed: int) -> Costs:
        linear = LinearCosts(*(ms / 1000 for ms in _LINEAR_MS.values()))
        return NoisyCosts(linear if self.shape == LINEAR else SHAPES[self.shape].costs, _NOISE, seed)

    @property
    def settings(self) -> Settings:
        shape = SHAPES.get(self.shape)
        kv_tokens = shape.kv_tokens if shape else Settings.kv_tokens
        if self.mode == "engine":
            return Settings(SLOTS, _ENGINE_CAP, scheduling_policy="priority", kv_tokens=kv_tokens)
        chunk = (shape or SHAPES["32b-h100"]).max_num_batched_tokens if self.chunk is None else self.chunk
        return Settings(SLOTS, chunk or sys.maxsize, kv_tokens=kv_tokens)
