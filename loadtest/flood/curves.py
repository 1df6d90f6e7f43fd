"""Defines the engines that are flooded, and the requests that suit each."""

from dataclasses import dataclass, field
from typing import Any

from loadtest.harness import PRICES, Simulated
from loadtest.workload import RequestShape

SPOT_STREAMS = 64
SHORT, LONG = RequestShape(prompt=(10, 30), answer=(30, 90)), RequestShape(prompt=(1000, 3000), answer=(100, 300))


@dataclass(frozen=True)
class Curve:
    """An engine whose speed falls with load in a particular way, with the seat and the flood that are run on it."""

    name: str
    costs: str | None
    """The simulator's flags, or None for real llama.cpp."""
    slots: int = 64
    rate: float = 30
    """The tokens per second that the seat is promised."""
    seat: RequestShape = SHORT
    spot: RequestShape = LONG
    seat_size: dict[str, int] = field(default_factory=dict)
    """The seat's terms beside its rate, if the engine is too slow for a seat of the default size."""
    litellm_limit: int | None = None
    """LiteLLM's limit on spot streams, tuned on two cores. At the reference's limit its own work delays the seat."""

    @property
    def simulated(self) -> Simulated:
        assert self.costs is not None
        # Every trial sends the same prompts, so an engine that serves several would find the later ones' cached.
        return Simulated(self.name, self.slots, f"{self.costs} --no-enable-prefix-caching")

    def config(self) -> dict[str, Any]:
        if self.costs is not None:
            return self.simulated.config()
        source = {"source": "HuggingFaceTB/SmolLM2-135M-Instruct", "engine": "llamacpp", "gpus": 0}
        return {"name": self.name, **source, "slots": self.slots, "context": 2048, "prices": PRICES}


SIMULATED = (
    Curve("default", "--step-ms 10 --sequence-ms 0.5 --prefill-ms 0.05", litellm_limit=8),
    Curve("flat", "--step-ms 20 --sequence-ms 0.1 --prefill-ms 0.02"),
    # A spot stream's context costs a step about 1 ms more, which the profile's short prompts do not show.
    Curve("steep", "--step-ms 4 --sequence-ms 1.5 --prefill-ms 0.05 --context-ms 0.0005"),
    # One spot prompt takes 0.3 to 0.9 s to read, which is too long for a seat's first token to wait.
    Curve("slow-prefill", "--step-ms 10 --sequence-ms 0.5 --prefill-ms 0.3"),
)
# On one core a prompt's token costs nearly as much as an answer's. As on the default curve, a spot prompt stalls the
# seat for a few of its tokens. They are plain completions, since the chat template alone would be longer.
LLAMACPP = Curve(
    "llamacpp",
    None,
    slots=8,
    rate=6,
    seat=RequestShape(prompt=(2, 4), answer=(8, 20), chat=False),
    spot=RequestShape(prompt=(10, 24), answer=(25, 75), chat=False),
    seat_size={"prompt_tokens": 16, "requests_per_minute": 30},
)
CURVES = {curve.name: curve for curve in (*SIMULATED, LLAMACPP)}
