"""Describes how a replica's answers and speed are verified, and compares two answers.

A self-check asks a new engine for the same answer twice. A model check compares its answer with a stored fingerprint. A
profile measures its speed. Fingerprints and profiles are stored under keys that hash whatever could change them, so one
measurement serves every replica with the same weights, settings and hardware.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, NamedTuple

from cluster.common.ids import stable_hash
from cluster.config.models import ModelConfig, ProviderConfig
from cluster.protocol.engines import EngineStatus
from cluster.protocol.models import cache_key

Fingerprint = tuple[Mapping[str, float], ...]
"""Holds, for each token of the answer to one fixed prompt, the probabilities of the likeliest candidates."""

WITHOUT_TEMPLATE = " without a template"
"""The key of a fingerprint that was taken of a plain completion ends with this."""

SelfCheck = Literal["passed", "differs", "inconclusive"]
ModelCheck = Literal["passed", "failed", "inconclusive"]


class StepSample(NamedTuple):
    """The time of a step with this many sequences, which held this much context in all."""

    sequences: int
    context_tokens: int
    seconds: float


class PromptSample(NamedTuple):
    """The time to the first token of an uncached prompt, on a replica that had nothing else to do."""

    tokens: int
    seconds: float


@dataclass(frozen=True)
class Profile:
    """The measured speed of a replica, to which `cluster.perf` fits the step model."""

    decode_tokens_per_s: Mapping[int, float]
    """Maps a batch size to the speed of each stream in such a batch, with short contexts."""
    prefill_tokens_per_s: float
    long_steps: tuple[StepSample, ...] = ()
    prompts: tuple[PromptSample, ...] = ()
    """There are none in a profile that was measured with short prompts alone, and no seat is sold from such a one."""
    prefill_per_step: int | None = None
    """Running streams got a token for every so many tokens of another's prompt. With None they stood still."""
    aborts_prefill: bool = False
    """The replica stopped reading a prompt soon after its connection was closed."""
    kv_tokens: int | None = None
    """The replica reported that its KV cache holds this many tokens."""
    context: int | None = None
    """A provider was known to have this context when it was measured, and its seats are sold up to it."""


@dataclass(frozen=True)
class VerificationSpec:
    """What a gateway needs in order to check and profile one replica."""

    fingerprint_key: str | None
    """The key under which the fingerprint is stored, or None for a provider, whose weights are not known."""
    profile_key: str
    context: int
    tolerance: float
    """A check objects if the `distance` between two answers is greater than this."""
    fingerprint: Fingerprint | None = None
    """The stored fingerprint, or None if none has been recorded yet."""
    profiled: bool = False
    files_intact: bool | None = None
    hashes_suffice: bool = False
    """The files' hashes are the whole check, because an embedder has no tokens to take a fingerprint of."""
    skips_template: bool = False
    """The fingerprint is taken of a plain completion, since a chat's prompt may change at midnight."""
    references: frozenset[str] = frozenset()
    """An untrusted host's answers to tenants are compared with those of these trusted replicas."""


@dataclass(frozen=True)
class CheckResults:
    """The results of a replica's checks. Each is None until it has run on the current generation."""

    self_check: SelfCheck | None = None
    model_check: ModelCheck | None = None
    detail: str | None = None
    rejected: bool = False
    """The replica has failed its model check repeatedly, and gets no requests until it passes."""


def engine_keys(engine: EngineStatus, untrusted_host: str | None = None) -> tuple[str, str]:
    """Returns the keys of the engine's fingerprint and of its profile.

    The first hashes whatever can change an answer, and the second whatever can change the speed. An untrusted host
    has keys of its own, whatever it claims to run.
    """
    spec, numerics = engine.spec, _numerics(engine, untrusted_host)
    fingerprint_key = _key(spec.model, spec.reasoning_parser, numerics) + WITHOUT_TEMPLATE * spec.may_show_date
    return fingerprint_key, profile_key_at(engine, spec.context, spec.slots, untrusted_host)


def profile_key_at(engine: EngineStatus, context: int, slots: int, untrusted_host: str | None = None) -> str:
    """Returns the key of the profile that the engine would have with this context and these slots."""
    model = engine.spec.model
    cap = [model.prefill_per_step] if model.prefill_per_step else []  # Without one, stored profiles keep their keys.
    return _key(model, model.reasoning_parser, _numerics(engine, untrusted_host), slots, context, *cap)


def _numerics(engine: EngineStatus, untrusted_host: str | None) -> tuple[str | int | None, ...]:
    spec = engine.spec
    runs = ("host", untrusted_host, cache_key(spec.model)) if untrusted_host else (engine.weights_digest, engine.build)
    return *runs, spec.devices[0].type, len(spec.devices)


@lru_cache(maxsize=4096)
def _key(model: ModelConfig, parser: str | None, numerics: tuple[str | int | None, ...], *sizes: int) -> str:
    settings = (model.quantization, model.kv_cache_dtype, parser, model.engine_args, model.engine_env)
    return stable_hash(*numerics, model.task, *settings, *sizes)


def provider_profile_key(model: ModelConfig, provider: ProviderConfig) -> str:
    return stable_hash(provider.url, provider.served_name or model.name, provider.slots, model.context)


PROVIDER_PREFIX = "provider-"
"""The id by which a provider stands for a device begins with this."""


def provider_replica(model: str, number: int) -> str:
    """Returns the replica id of a model's provider, given its position in the model's list."""
    return f"{model}@provider-{number}"


def provider_device(provider: ProviderConfig) -> str:
    """Returns the id that stands for a provider in the calendar. Tenants see it, so it is not the URL."""
    return f"{PROVIDER_PREFIX}{stable_hash(provider.url)[:12]}"


def distance(one: Sequence[Mapping[str, float]], other: Sequence[Mapping[str, float]]) -> float | None:
    """Returns the most probability that moved between tokens at any one step, or None if no step can be compared."""
    gaps = []
    for ours, theirs in zip(one, other, strict=False):
        gaps += [_probability_moved(ours, theirs), _probability_moved(theirs, ours)]
        if max(ours, key=ours.__getitem__) != max(theirs, key=theirs.__getitem__):
            break  # After a near tie, the two answers continue from different text.
    return max(gaps, default=None)


def _probability_moved(ours: Mapping[str, float], theirs: Mapping[str, float]) -> float:
    # A token that is missing from their list is at most as likely as their last.
    least = min(theirs.values())
    return sum(max(0, probability - theirs.get(token, least)) for token, probability in ours.items())
