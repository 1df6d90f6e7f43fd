"""Steps the simulator's batch on a fake clock, with nothing but a network's delay in front of it."""

from collections.abc import Callable
from dataclasses import dataclass, field

from cluster.engines.simulator.batch import RunningBatch, Sequence
from cluster.engines.simulator.blocks import hash_parts
from loadtest.fake_clock.clock import Clock
from loadtest.scoring import StreamResult
from loadtest.workload import BLOCK_TOKENS, Turn

NETWORK_S = 0.001


@dataclass(eq=False)
class Run:
    """One client's request, over however many attempts it takes."""

    tenant: str
    turn: Turn
    result: StreamResult
    on_end: Callable[[], object]
    sequence: Sequence = field(default_factory=lambda: Sequence(0, 0, lambda: None))
    """The engine's view of the present attempt, which is empty until one is sent."""

    def end(self, now_s: float, error: str | None = None) -> None:
        self.result.ended_s, self.result.error = now_s, error
        self.on_end()


class Engine:
    def __init__(self, clock: Clock, batch: RunningBatch) -> None:
        self.clock, self.batch = clock, batch
        self._is_stepping = False

    def send(self, run: Run, priority: int = 0, on_token: Callable[[], object] = lambda: None) -> None:
        """Generates the rest of the run's answer. Each tenant has a prefix cache of its own."""
        turn, result = run.turn, run.result

        def note_token() -> None:
            result.tokens, result.last_s = result.tokens + 1, self.clock.now_s
            result.first_s = result.first_s or result.last_s
            on_token()
            if result.tokens == turn.answer_tokens:
                run.end(self.clock.now_s)

        sizes = (min(BLOCK_TOKENS, turn.prompt_tokens - start) for start in range(0, turn.prompt_tokens, BLOCK_TOKENS))
        parts = [*zip(turn.blocks, sizes, strict=True), ("answer", turn.answer_tokens)] if turn.blocks else []
        lengths = turn.prompt_tokens + result.tokens, turn.answer_tokens - result.tokens
        hashes = hash_parts(parts, run.tenant, self.batch.settings.block_size)
        run.sequence = Sequence(*lengths, note_token, hashes, priority)
        self.batch.add(run.sequence)
        if not self._is_stepping:
            self._is_stepping = True
            self.clock.after(NETWORK_S, self._step)

    def _step(self) -> None:
        self.batch.finish_step()
        self._is_stepping = bool(self.batch.running or self.batch.waiting)
        if self._is_stepping:
            self.clock.after(self.batch.schedule(), self._step)
