"""What the cache hands an engine, and what it reports of each model."""

from dataclasses import dataclass
from pathlib import Path

from cluster.config import ModelConfig
from cluster.models.facts import Facts
from cluster.models.progress import Progress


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
    facts: Facts | None = None
    """None, once inspected, for a simulated model with no metadata."""
    fetching: bool = False
    fetched: bool = False
    held: bool = False
    """Kept from eviction."""
    progress: Progress | None = None
    error: str | None = None

    def is_for(self, model: ModelConfig) -> bool:
        return (self.model.engine_settings, self.model.context) == (model.engine_settings, model.context)
