"""Defines the simulated engines that the traces are replayed on, and the ways in which Slotbook gets them."""

from dataclasses import dataclass
from typing import Literal, get_args

from cluster.engines.simulator import options
from cluster.engines.simulator.batch import RunningBatch
from loadtest.harness import Simulated
from loadtest.traces.workloads import CONTEXT

SLOTS = 64
_AS_SLOTBOOK_STARTS_IT = "--max-num-batched-tokens 512 --scheduling-policy priority"

Mode = Literal["provider", "silent-provider", "engine"]
"""A provider runs with vLLM's defaults, and a silent one reports no cache hits or KV use. Slotbook starts an engine."""
MODES: tuple[Mode, ...] = get_args(Mode)


@dataclass(frozen=True)
class EngineChoice:
    shape: str
    mode: Mode
    chunk: int | None = None
    """A provider computes at most this many tokens in a step, in place of vLLM's default."""

    def costs(self, seed: int) -> str:
        """Returns the simulator's flags that stand for the model and the GPU."""
        return f"--shape {self.shape} --noise 0.05 --seed {seed}"

    def simulated(self, name: str, seed: int) -> Simulated:
        """Returns the simulator with all of its flags, for when Slotbook does not start it."""
        flags = [self.costs(seed)]
        if self.mode != "silent-provider":
            flags.append("--enable-prompt-tokens-details")
        if self.mode == "engine":
            flags.append(_AS_SLOTBOOK_STARTS_IT)
        elif self.chunk:
            flags.append(f"--max-num-batched-tokens {self.chunk}")
        return Simulated(name, SLOTS, " ".join(flags), CONTEXT)

    def batch(self, seed: int) -> RunningBatch:
        return options.new_batch(options.parse(self.simulated("m", seed).flags(port=0)))
