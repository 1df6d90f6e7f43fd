"""Gives the metadata of well-known models."""

from cluster.models.metadata import from_transformers_config
from tests.support.architectures import ARCHITECTURES

FACTS = {name: from_transformers_config(config, size, None) for name, (size, config) in ARCHITECTURES.items()}
FACTS["Qwen3-8B-AWQ"] = from_transformers_config(
    ARCHITECTURES["Qwen3-8B"][1] | {"quantization_config": {"bits": 4}}, 6_100_000_000, None
)
