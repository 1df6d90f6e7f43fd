"""What the cache hands an engine, and what it reports of each model."""

from dataclasses import dataclass
from pathlib import Path

from cluster.config import ModelConfig
from cluster.models.facts import Facts
from cluster.models.progress import Progress


@dataclass(frozen=True)
class Weights:
    path: Path
    digest: str
    """Equal for equal weights, wherever they came from."""


@dataclass(frozen=True)
class CacheStatus:
    model: ModelConfig
    inspected: bool = False
    facts: Facts | None = None
    """None, once inspected, for a simulated model with no metadata."""
    fetched: bool = False
    progress: Progress | None = None
    error: str | None = None
