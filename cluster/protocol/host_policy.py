"""Decides what a host refuses to run, since it does not trust the cluster.

The ledger sells and places by the same rules, so that nothing is sold which the host would refuse. Every field of what
a host is sent is named here, and one that is not named is refused.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Set
from dataclasses import fields
from typing import Any

from cluster.config.engine_args import flag_name
from cluster.config.models import AdapterConfig, ModelConfig
from cluster.protocol.engine_choice import engine_for
from cluster.protocol.engines import EngineSpec
from cluster.protocol.models import ModelMetadata

PERMISSIONS = {
    "engine-args": "any flag of an engine, which can run any code",
    "engine-env": "any variable of an engine, which can run any code",
    "local-paths": "models in any folder of this machine",
    "hub-token": "downloads with this machine's hub token",
    "media-urls": "requests that make an engine fetch a URL, from inside this machine's network",
}
"""An owner may allow each of these. It may also allow single flags, which stand beside them as in `--enforce-eager`."""

_SIMULATOR_FLAGS = frozenset(
    """
    --max-num-batched-tokens --long-prefill-token-threshold --enable-chunked-prefill --no-enable-chunked-prefill
    --enable-prefix-caching --no-enable-prefix-caching --enable-prompt-tokens-details --no-enable-prompt-tokens-details
    --scheduling-policy --block-size --num-gpu-blocks-override --enable-lora --enable-sleep-mode --no-enable-sleep-mode
    --reasoning-parser --tool-call-parser --shape --step-ms --sequence-ms --prefill-ms --context-ms --noise --seed
    --load-s --sleep-s --wake-s --asleep-gib --weights --part-tokens --memory-gib --leak
    """.split()  # noqa: SIM905
)
"""These are Slotbook's own, and none names a file or a port."""
_WORD = re.compile(r"\w[\w.+-]{0,127}", re.ASCII)
_RELATIVE = re.compile(r"(?![/-]|.*\.\.)[^\x00-\x1f]{1,255}")
_NUMBER = re.compile(r"-[\d.]+")

Rule = Callable[[Any, Set[str]], Iterator[str]]
"""A rule takes a field's value and what the owner allows, and yields words that can follow "because"."""


def model_refusal(model: ModelConfig, allows: Set[str]) -> str | None:
    """Says why a host whose owner `allows` these things will not fetch or run the model, or returns None."""
    return _explained(model, _model(model, allows))


def spec_refusal(spec: EngineSpec, allows: Set[str]) -> str | None:
    """Says why the host will not start this engine. Whether its devices are on offer is for the caller to see."""
    if not spec.devices or spec.engine != engine_for(spec.model, spec.devices[0], spec.metadata):
        return _explained(spec.model, iter([f"{spec.engine} is not its engine on that device"]))
    return _explained(spec.model, _each_field(spec, SPEC_RULES, allows))


def _explained(model: ModelConfig, causes: Iterator[str]) -> str | None:
    return next((f"The host does not run {model.name}, because {cause}." for cause in causes), None)


def _each_field(value: Any, rules: Mapping[str, Rule], allows: Set[str]) -> Iterator[str]:
    for name in getattr(type(value), "model_fields", None) or [part.name for part in fields(value)]:
        if name not in rules:
            yield f"it does not know its {name} to be safe"
        elif rules[name] is not _harmless and getattr(value, name):
            yield from (f"its {name} {cause}" for cause in rules[name](getattr(value, name), allows))


def _harmless(value: object, allows: Set[str]) -> Iterator[str]:
    """The value is a number, is held to a few forms by its type, or reaches no command and no path."""
    return iter(())


def _word(value: str, allows: Set[str]) -> Iterator[str]:
    if not _WORD.fullmatch(value):
        yield "is not a plain name"


def _relative(value: str, allows: Set[str]) -> Iterator[str]:
    if not _RELATIVE.fullmatch(value):
        yield "is not a plain name"


def _source(source: str, allows: Set[str]) -> Iterator[str]:
    if source.startswith("/") and "local-paths" not in allows:
        yield "is a local path, which needs `slotbook join --allow local-paths`"


def _variables(variables: Mapping[str, str], allows: Set[str]) -> Iterator[str]:
    if "engine-env" not in allows:
        yield "needs `slotbook join --allow engine-env`"


def _flags(arguments: tuple[str, ...], allows: Set[str]) -> Iterator[str]:
    """The first must be a flag too, or it would be read as a value of Slotbook's own last flag."""
    flags = (arguments[0], *(one for one in arguments if one.startswith("-") and not _NUMBER.fullmatch(one)))
    for flag in map(flag_name, () if "engine-args" in allows else flags):
        if flag not in allows or not flag.startswith("-"):
            is_plain = flag.startswith("-") and _WORD.fullmatch(flag.lstrip("-"))
            yield f"needs `slotbook join --allow{f'={flag}' if is_plain else ' engine-args'}`"


def _model(model: ModelConfig, allows: Set[str]) -> Iterator[str]:
    return _each_field(model, MODEL_RULES, {*allows, *_SIMULATOR_FLAGS} if model.engine == "simulated" else allows)


def _parts(causes: Iterator[str]) -> Iterator[str]:
    return (f"is refused: {cause}" for cause in causes)


def _rules(harmless: str, **checked: Rule) -> Mapping[str, Rule]:
    return dict.fromkeys(harmless.split(), _harmless) | checked


ADAPTER_RULES = _rules("sha256 prices tenants", source=_source, revision=_relative)
MODEL_RULES = _rules(
    """
    name aliases fallbacks sha256 engine task context slots prefill_per_step long_input long_slots pace_seats lend_seats
    min_replicas max_replicas idle_timeout start_timeout stall_timeout check_tolerance gpus providers prices
    """,
    source=_source,
    revision=_relative,
    quantization=_word,
    kv_cache_dtype=_word,
    tool_parser=_word,
    reasoning_parser=_word,
    engine_args=_flags,
    engine_env=_variables,
    adapters=lambda adapters, allows: _parts(
        cause for adapter in adapters.values() for cause in _each_field(adapter, ADAPTER_RULES, allows)
    ),
)
METADATA_RULES = _rules(
    """
    format architecture longest_context weights_bytes bytes_per_weight layers shape native_context draft
    max_seq_length tool_parser reasoning_parser template_has_tools template_has_date onnx_bytes
    """,
    revision=_word,
    projector=_relative,
)
SPEC_RULES = _rules(
    "engine context slots devices footprint sold sleeps lora_error",
    model=lambda model, allows: _parts(_model(model, allows)),
    metadata=lambda metadata, allows: _parts(_each_field(metadata, METADATA_RULES, allows)),
    tool_parser=_word,
    reasoning_parser=_word,
)
RULES = {AdapterConfig: ADAPTER_RULES, ModelConfig: MODEL_RULES, ModelMetadata: METADATA_RULES, EngineSpec: SPEC_RULES}
