"""What the cache hands an engine, and what it reports of each model."""

from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from pathlib import Path

from cluster.common.ids import stable_hash
from cluster.config.schema import ModelConfig
from cluster.protocol.facts import ModelMetadata
from cluster.protocol.progress import FetchProgress


@dataclass(frozen=True)
class Weights:
    folder: Path
    first_file: str
    digest: str
    """Equal for equal weights, wherever they came from."""

    @property
    def path(self) -> Path:
        return self.folder / self.first_file


@dataclass(frozen=True)
class CacheStatus:
    model: ModelConfig
    inspected: bool = False
    facts: ModelMetadata | None = None
    """None, once inspected, for a simulated model with no metadata."""
    fetching: bool = False
    fetched: bool = False
    held: bool = False
    """Kept from eviction."""
    progress: FetchProgress | None = None
    error: str | None = None
    failed_at: datetime | None = None


@lru_cache(maxsize=4096)
def cache_key(model: ModelConfig) -> str:
    """Not the name alone: an engine may still run, and need, what the name meant before it was replaced."""
    return f"{model.name} {stable_hash(model.engine_settings, model.context)}"
