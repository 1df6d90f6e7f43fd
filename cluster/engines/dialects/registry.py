"""All dialects, and the rule for a request's fields: each is passed on, translated, or refused by name.

A field that no adapter names is ignored. Nobody defines it, or it cannot change an answer, like `user` and `priority`.
"""

from collections.abc import Mapping
from typing import get_args

from cluster.common.chunks import Json
from cluster.common.errors import Invalid
from cluster.config.engines import Dialect
from cluster.engines.dialects.adapter import DialectAdapter, Endpoint, JsonParser
from cluster.engines.dialects.llamacpp import LlamaCppDialect
from cluster.engines.dialects.openai import OpenAiDialect
from cluster.engines.dialects.vllm import VllmDialect

DIALECT_ADAPTERS: dict[Dialect, DialectAdapter] = {
    "openai": OpenAiDialect(),
    "vllm": VllmDialect(),
    "llamacpp": LlamaCppDialect(),
}
RICHEST_DIALECT: Dialect = "vllm"
"""It honours the most, so a request that no dialect can take is refused with this one's reason."""

_ADAPTERS = DIALECT_ADAPTERS.values()
_ALTERNATIVES = {name: advice for adapter in _ADAPTERS for name, advice in adapter.alternatives.items()}
_NEUTRAL_VALUES = {name: values for adapter in _ADAPTERS for name, values in adapter.neutral_values.items()}


def _defined_by(adapter: DialectAdapter, endpoint: Endpoint) -> frozenset[str]:
    is_pooling = endpoint in ("embeddings", "rerank")
    others = adapter.refused_in_pooling if is_pooling else adapter.refused | adapter.translated
    return adapter.honoured[endpoint] | others


DEFINED_FIELDS: dict[Endpoint, frozenset[str]] = {
    endpoint: frozenset(name for adapter in _ADAPTERS for name in _defined_by(adapter, endpoint))
    for endpoint in get_args(Endpoint)
}
"""Every field that some dialect defines and that can change an answer."""


def translate_fields(
    endpoint: Endpoint, dialect: Dialect, given: Json, parse_json: JsonParser, substitutes: Mapping[str, Json] = {}
) -> Json:
    """Returns the fields that ask the same of `dialect`, and refuses a field that its replicas would ignore.

    A protocol gives `substitutes` for fields that it chose itself: what to send to a dialect that lacks them.
    """
    adapter, fields = DIALECT_ADAPTERS[dialect], dict(given)
    adapter.translate(endpoint, fields, parse_json)
    for name in sorted(fields.keys() - adapter.honoured[endpoint]):
        if not is_neutral(name, fields.pop(name)) and name not in substitutes:
            raise _unsupported(endpoint, name)
        fields |= substitutes.get(name, {})
    return fields


def is_neutral(name: str, value: object) -> bool:
    """Says whether a value asks for nothing. Many clients send every field that they know, with such a value."""
    if name in _NEUTRAL_VALUES:
        return value in _NEUTRAL_VALUES[name]
    return not value or any(name in adapter.inert for adapter in _ADAPTERS)


def _unsupported(endpoint: Endpoint, name: str) -> Invalid:
    if dialects := [dialect for dialect, adapter in DIALECT_ADAPTERS.items() if name in adapter.honoured[endpoint]]:
        cause = f"this model's server would ignore it. Leave it out; it needs the dialect {' or '.join(dialects)}."
    elif any(name in adapter.translated for adapter in _ADAPTERS):
        cause = "this model's server would ignore it. Leave it out, or use response_format."
    else:
        cause = f"Slotbook does not support it. {_ALTERNATIVES.get(name, 'Leave it out.')}"
    return Invalid("unsupported_parameter", f"{name}: {cause}", param=name)
