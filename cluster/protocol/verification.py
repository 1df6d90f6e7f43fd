"""What is known of a replica's answers and speed, and how two answers are compared."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from cluster.common.ids import stable_hash
from cluster.config.schema import ModelConfig, ProviderConfig
from cluster.protocol.engines import EngineStatus

Fingerprint = tuple[Mapping[str, float], ...]
"""For each token of the answer to one fixed prompt, the probabilities of the likeliest candidates."""

SelfCheck = Literal["passed", "differs", "inconclusive"]
ModelCheck = Literal["passed", "failed", "inconclusive"]


@dataclass(frozen=True)
class Profile:
    decode_tokens_per_s: Mapping[int, float]
    """For each stream, by the number of streams in the batch."""
    prefill_tokens_per_s: float


@dataclass(frozen=True)
class VerificationSpec:
    """What the gateway needs in order to check and profile one replica."""

    fingerprint_key: str | None
    """None for a provider, whose weights are not known."""
    profile_key: str
    context: int
    tolerance: float
    fingerprint: Fingerprint | None = None
    profiled: bool = False
    files_intact: bool | None = None
    hashes_suffice: bool = False
    """An embedder has no tokens to take a fingerprint of."""


@dataclass(frozen=True)
class CheckResults:
    """None until there is a result for the replica's present generation."""

    self_check: SelfCheck | None = None
    model_check: ModelCheck | None = None
    detail: str | None = None
    rejected: bool = False
    """It failed its model check repeatedly, and gets no requests until it passes."""


def engine_keys(engine: EngineStatus) -> tuple[str, str]:
    """Its fingerprint's, of whatever can change an answer; and its profile's, of whatever can change the speed too."""
    spec = engine.spec
    return _keys(spec.model, spec.context, engine.weights_digest, engine.build, spec.devices[0].type, len(spec.devices))


@lru_cache(maxsize=4096)
def _keys(model: ModelConfig, context: int, *numerics: str | int | None) -> tuple[str, str]:
    settings = (model.quantization, model.kv_cache_dtype, model.reasoning_parser, model.engine_args, model.engine_env)
    answers = (*numerics, model.task, *settings)
    return stable_hash(*answers), stable_hash(*answers, model.slots, context)


def provider_profile_key(model: ModelConfig, provider: ProviderConfig) -> str:
    return stable_hash(provider.url, provider.served_name or model.name, provider.slots, model.context)


def provider_replica(model: str, number: int) -> str:
    return f"{model}@provider-{number}"


def provider_device(provider: ProviderConfig) -> str:
    """What stands for it in the calendar. Tenants see it, so it is not the URL."""
    return f"provider-{stable_hash(provider.url)[:12]}"


def distance(one: Sequence[Mapping[str, float]], other: Sequence[Mapping[str, float]]) -> float | None:
    """The most probability that has moved between tokens at any one step. None if there is nothing to compare."""
    gaps = []
    for ours, theirs in zip(one, other, strict=False):
        gaps += [_moved(ours, theirs), _moved(theirs, ours)]
        if max(ours, key=ours.__getitem__) != max(theirs, key=theirs.__getitem__):
            break  # after a near tie the two go on from different text
    return max(gaps, default=None)


def _moved(ours: Mapping[str, float], theirs: Mapping[str, float]) -> float:
    # A token that is missing from their list is at most as likely as their last.
    least = min(theirs.values())
    return sum(max(0, chance - theirs.get(token, least)) for token, chance in ours.items())
