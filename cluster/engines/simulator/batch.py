"""Simulates continuous batching, in which every step gives each running sequence one token. It has no clock."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Costs:
    """The seconds that a step takes by itself, and for each sequence, new prompt token and token of context in it."""

    step_s: float
    sequence_s: float
    prefill_token_s: float
    context_token_s: float = 0


@dataclass(eq=False)
class Sequence:
    """One choice in the batch, which ends after `length` tokens."""

    prompt_tokens: int
    length: int
    on_token: Callable[[], None]
    generated: int = 0


class Batch:
    """The running and waiting sequences. Its user calls `schedule`, waits that long, and calls `finish_step`."""

    def __init__(self, slots: int, costs: Costs) -> None:
        self._slots = slots
        self._costs = costs
        self.running: list[Sequence] = []
        self.waiting: deque[Sequence] = deque()
        self.most_at_once = 0

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)
        self.most_at_once = max(self.most_at_once, len(self.running) + len(self.waiting))

    def abort(self, sequence: Sequence) -> None:
        for queue in (self.running, self.waiting):
            if sequence in queue:
                queue.remove(sequence)

    def schedule(self) -> float:
        """Fills the free slots, and returns how long the step takes."""
        prefill_tokens = 0
        while self.waiting and len(self.running) < self._slots:
            self.running.append(self.waiting.popleft())
            prefill_tokens += self.running[-1].prompt_tokens
        costs, context_tokens = self._costs, sum(one.prompt_tokens + one.generated for one in self.running)
        decode_s = costs.step_s + costs.sequence_s * len(self.running) + costs.context_token_s * context_tokens
        return decode_s + costs.prefill_token_s * prefill_tokens

    def finish_step(self) -> None:
        for sequence in self.running:
            sequence.generated += 1
            sequence.on_token()
        self.running = [sequence for sequence in self.running if sequence.generated < sequence.length]
