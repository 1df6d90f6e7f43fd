"""The deployments and loads that seeds take in turn, so that a run of consecutive seeds meets every combination."""

import itertools
from typing import NamedTuple, get_args

from cluster.config.engines import Dialect
from cluster.config.models import ModelConfig
from cluster.config.schema import Config
from tests.simulation.workspaces import DEFINITION
from tests.support.builders import model

_PRICES = {"input_mtok": "1", "output_mtok": "2", "seat_tok_s_hour": "0.0001"}
_SLEEPS = ["--enable-sleep-mode"]
_SHORT_TIMEOUTS = {
    "drain_timeout": "3s",
    "queue_timeout": "10s",
    "load_timeout": "20s",
    "resume_timeout": "20s",
    "run_timeout": "60s",
}
_COMBINATIONS = list(itertools.product(get_args(Dialect), *[(True, False)] * 4))
ROUND = len(_COMBINATIONS)
"""This many consecutive seeds cover every combination."""


class Setup(NamedTuple):
    """It describes the model `m`, which has four slots in all. The model `other` is loaded on demand beside it."""

    dialect: Dialect
    is_continuable: bool
    """Otherwise the model always reasons, and half of the requests have a penalty, which rules out continuing them.

    Either way, half of the rest are an agent's, whose answer is reasoning, text and a tool call.
    """
    has_seats: bool
    is_above_capacity: bool
    has_default_settings: bool
    """Only prices are set, which the audit needs, and `exclusive`, without which a provider has no seats."""
    has_providers: bool
    """Otherwise Slotbook's own engines serve it."""
    has_fallbacks: bool = False
    """The two models fall back to each other."""
    has_host: bool = False
    """A host has three of the four GPUs, and the node `two` has the other."""
    has_untrusted_host: bool = False
    """That host is untrusted. Only the tenant `acme` opts in to it, and sends most of the requests."""
    with_sibling: str | None = None
    """This node has two gateways. The head's serve the providers, and those of `one` have a GPU each."""

    @classmethod
    def of(cls, seed):
        """Engines and providers alternate, and change places each round. No engine generates in OpenAI's dialect."""
        rounds, place = divmod(seed, ROUND)
        dialect, *choices = _COMBINATIONS[place]
        has_providers = dialect == "openai" or (rounds + sum(choices)) % 2 == 1
        turn = rounds + place
        has_host = not has_providers and turn % 4 < 3
        has_sibling = turn % 5 < 2 or not (has_providers or has_host)
        return cls(
            dialect,
            *choices,
            has_providers,
            has_fallbacks=turn % 3 == 0,
            has_host=has_host,
            has_untrusted_host=has_host and turn % 8 > 3,
            with_sibling=("head" if has_providers else "one") if has_sibling else None,
        )

    @property
    def config(self):
        tuned = {} if self.has_default_settings else {"slots": 2, "idle_timeout": "10s", "args": _SLEEPS}
        m = self._on_providers() if self.has_providers else self._on_engines()
        other = model("other", gib=20, min_replicas=0, prices=_PRICES, **tuned)
        if self.has_fallbacks:
            m, other = m.model_copy(update={"fallbacks": ("other",)}), other.model_copy(update={"fallbacks": ("m",)})
        return Config(
            models=[m, other],
            workspaces=[DEFINITION],
            prices={"gpu_hour": "0.036"},
            capacity={"gpus_at_once": 1000},
            gateway={} if self.has_default_settings else _SHORT_TIMEOUTS,
        )

    def _on_engines(self):
        tuned = {"slots": 2, "min_replicas": 2, "max_replicas": 3, "idle_timeout": "20s", "args": _SLEEPS}
        parser = None if self.is_continuable else "qwen3"
        return model("m", gib=20, prices=_PRICES, reasoning_parser=parser, **{} if self.has_default_settings else tuned)

    def _on_providers(self):
        sizes = [{}] if self.has_default_settings else [{"slots": 2}] * 2
        providers = [
            {"url": f"http://provider-{number}.invalid", "dialect": self.dialect, "exclusive": self.has_seats, **size}
            for number, size in enumerate(sizes)
        ]
        return ModelConfig(name="m", providers=providers, prices=_PRICES)
